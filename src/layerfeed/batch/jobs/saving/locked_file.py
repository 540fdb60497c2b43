"""A file on this machine that one job at a time appends to."""

import contextlib
import errno
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout, lock_descriptor

from layerfeed.common.errors import OptionError, StoreError
from layerfeed.storage.mounts import mount_of

log = logging.getLogger("layerfeed")
_LOCKS_KEEP_READERS_OUT = sys.platform == "win32"


class LockedFile:
    """It is made if it is missing, and locked until it is closed. Messages call it `label`."""

    def __init__(self, path: Path, label: str) -> None:
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is not a file. Give the name of one, such as out.jsonl.")
        if _is_on_mountpoint(path):
            raise OptionError(
                f"{label} is on Mountpoint for S3, which cannot append to a file. Give the "
                "bucket's own URL, such as s3://bucket/out.jsonl."
            )
        self._path = path
        self._label = label
        self._replacement = path.with_name(f"{path.name}.layerfeed-new")
        with self._explained(), contextlib.ExitStack() as on_failure:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file: BinaryIO = on_failure.enter_context(path.open("a+b"))
            self._lock(self._file, on_failure)
            self._remove_replacement()  # A kill may have left one.
            self._cleanup = on_failure.pop_all()

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failed write has been reported.
            self._cleanup.close()

    def lines(self) -> Iterator[bytes]:
        with self._explained():
            self._file.seek(0)
            yield from iter(self._file.readline, b"")

    def keep_only(self, first_lines: Iterable[bytes]) -> None:
        """Drop what follows these lines, such as one that a kill cut short, and end the last."""
        whole_size = 0
        ends_a_line = True
        for line in first_lines:
            whole_size += len(line)
            ends_a_line = line.endswith(b"\n")
        with self._explained():
            if whole_size < self._file.seek(0, os.SEEK_END):
                self._file.truncate(whole_size)
        if not ends_a_line:
            self.append([b"\n"])

    def append(self, pieces: Iterable[bytes]) -> None:
        """They are durable once this returns."""
        with self._explained():
            _write_through(self._file, pieces)
            self._check_is_in_place()

    def replace(self, lines: Iterable[bytes]) -> None:
        """Give the file other content. A kill leaves either all the old or all the new."""
        with self._explained():
            try:
                self._replace_through(self._replacement, lines)
            finally:
                self._remove_replacement()

    def _remove_replacement(self) -> None:
        with contextlib.suppress(OSError):
            self._replacement.unlink()

    def _replace_through(self, unfinished: Path, lines: Iterable[bytes]) -> None:
        with unfinished.open("wb") as file:
            _write_through(file, lines)
        with contextlib.suppress(OSError):  # Some drives have no modes.
            shutil.copymode(self._path, unfinished)
        self._check_is_in_place()
        if _LOCKS_KEEP_READERS_OUT:  # There the lock is on another file, and an open one stays put.
            self._file.close()
            unfinished.replace(self._path)
            self._file = self._cleanup.enter_context(self._path.open("a+b"))
            return
        new = self._cleanup.enter_context(unfinished.open("a+b"))
        self._lock(new, self._cleanup)
        unfinished.replace(self._path)
        self._file.close()
        self._file = new

    def _check_is_in_place(self) -> None:
        if not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
            raise FileExistsError(errno.EEXIST, "another file has taken its place")

    def _lock(self, file: BinaryIO, cleanup: contextlib.ExitStack) -> None:
        """Keep other jobs out until the file is closed."""
        try:
            if _LOCKS_KEEP_READERS_OUT:
                cleanup.enter_context(FileLock(f"{self._path}.lock", timeout=0, thread_local=False))
                return
            is_ours = lock_descriptor(file.fileno(), blocking=False)
        except Timeout:
            is_ours = False
        except OSError as error:  # Some network drives have no locks.
            log.warning("Cannot lock %s: %s. Start no second job on it.", self._label, error)
            return
        if not is_ours:
            raise OptionError(f"Another process is writing {self._label}. Wait for it, or stop it.")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn an error of the file system into one of ours."""
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write {self._label}: {error.strerror}. Mend that, and run the same "
                "command: saved rows are kept."
            ) from None


def _write_through(file: BinaryIO, pieces: Iterable[bytes]) -> None:
    file.writelines(pieces)
    file.flush()
    os.fsync(file.fileno())


def _is_on_mountpoint(path: Path) -> bool:
    """It would fail only when rows are saved, which may be hours after the start."""
    mount = mount_of(path)
    return mount.is_fuse and mount.device == "mountpoint-s3"
