"""Where finished rows are saved. Each row's id names its job, so the rows are the resume state."""

import contextlib
import errno
import logging
import os
import re
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout, lock_descriptor
from fsspec.utils import infer_compression

from layerfeed.batch.jobs.reasons import Reasons
from layerfeed.batch.jobs.tally import VERSION, Tally
from layerfeed.common import text
from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    OptionError,
    StoreError,
    UnreachableError,
)
from layerfeed.storage.destination import Destination, local_path
from layerfeed.storage.mounts import mount_of
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.urls import redact

log = logging.getLogger("layerfeed")
_PART_NAME = re.compile(r"v(?P<version>\d+)_(?P<job>[0-9a-f]+)_[0-9a-f]+\.jsonl")
_LOCKS_KEEP_READERS_OUT = sys.platform == "win32"
_BLANK_PART = b"\n"
_MOST_LOOKS = 10  # A look at a bucket fails only when another worker ends during it.


class Output(ABC):
    """The results of a job. Its properties are those of the `Tally` of the rows that are saved."""

    def __init__(self, label: str, job: str, total: int) -> None:
        self.label = label
        self.job = job
        self._total = total
        self._tally = self._new_tally()

    @property
    def saved(self) -> bytearray:
        return self._tally.saved

    @property
    def count(self) -> int:
        return self._tally.count

    @property
    def failures(self) -> int:
        return self._tally.failures

    @property
    def reasons(self) -> Reasons:
        return self._tally.reasons

    def row_id(self, index: int) -> str:
        return self._tally.row_id(index)

    def save(self, rows: list[bytes]) -> None:
        """Add lines of output. They are durable once this returns."""
        if rows:
            self._append(b"".join(rows))
            for row in rows:
                self._tally.add(row)

    @abstractmethod
    def finish(self) -> None:
        """Give the output its final form, once every row has been saved."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _append(self, data: bytes) -> None: ...

    def _new_tally(self) -> Tally:
        return Tally(self.label, self.job, self._total)


def open_output(url: str, options: Mapping[str, Any], job: str, total: int) -> Output:
    """Open the output of a job of `total` rows, and tally those that it holds already."""
    if url == "-" or url.endswith(("/", "\\")) or infer_compression(url):
        raise OptionError(
            "The output must be a plain file, so that it can resume. Name one, such as out.jsonl."
        )
    if path := local_path(url):
        return _File(path, job, total)
    return _Parts(url, options, job, total)


class _File(Output):
    """An output on this machine, to which rows are appended."""

    def __init__(self, path: Path, job: str, total: int) -> None:
        super().__init__(str(path), job, total)
        if path.exists() and not path.is_file():
            raise OptionError(f"{path} is not a file. Give the name of one, such as out.jsonl.")
        if _is_on_mountpoint(path):
            raise OptionError(
                f"{path} is on Mountpoint for S3, which cannot append to a file. Give the bucket's "
                "own URL, such as s3://bucket/out.jsonl."
            )
        self._path = path
        with self._explained(), contextlib.ExitStack() as on_failure:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = on_failure.enter_context(path.open("a+b"))
            self._lock(on_failure)
            self._resume()
            self._cleanup = on_failure.pop_all()

    def finish(self) -> None:
        """The file is in its final form already."""

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A failed write has been reported.
            self._cleanup.close()

    def _lock(self, cleanup: contextlib.ExitStack) -> None:
        """Keep other jobs out until the output is closed."""
        try:
            if _LOCKS_KEEP_READERS_OUT:
                cleanup.enter_context(FileLock(f"{self._path}.lock", timeout=0, thread_local=False))
                return
            is_ours = lock_descriptor(self._file.fileno(), blocking=False)
        except Timeout:
            is_ours = False
        except OSError as error:  # Some network drives have no locks.
            log.warning("Cannot lock %s: %s. Start no second job on it.", self.label, error)
            return
        if not is_ours:
            raise OptionError(f"Another process is writing {self.label}. Wait for it, or stop it.")

    def _resume(self) -> None:
        """Tally the saved rows, and drop a last line that a kill cut short."""
        self._file.seek(0)
        whole_size = 0
        ends_a_line = True
        for line, _ in self._tally.load(self._file):
            whole_size += len(line)
            ends_a_line = line.endswith(b"\n")
        size = self._file.seek(0, os.SEEK_END)
        if whole_size < size:
            self._file.truncate(whole_size)
        if not ends_a_line:
            self._append(b"\n")

    def _append(self, data: bytes) -> None:
        with self._explained():
            self._file.write(data)
            self._file.flush()
            os.fsync(self._file.fileno())
            written = os.fstat(self._file.fileno())
            if not os.path.samestat(written, self._path.stat()):
                raise FileExistsError(errno.EEXIST, "another file has taken its place")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn an error of the file system into one of ours."""
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot write {self.label}: {error.strerror}. Mend that, and run the same "
                "command: saved rows are kept."
            ) from None


class _Parts(Output):
    """An output in a bucket.

    An object cannot grow, so rows are saved as parts beside it, and joined at the end. Several
    workers may share it, since none removes a part that has rows before the output is complete.
    """

    def __init__(self, url: str, options: Mapping[str, Any], job: str, total: int) -> None:
        super().__init__(redact(url), job, total)
        folder, _, self._name = url.rpartition("/")
        if not self._name or folder.endswith(":/"):
            raise OptionError(f"{self.label} is not a file. Give the name of one in a bucket.")
        self._parts_folder = f"{self._name}.parts"
        self._bucket = Destination(folder, options)
        self._is_joined = False
        self._may_remove = True
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            _despite_other_workers(self._resume)
            if not self._is_joined:
                self._try_the_rights()
            on_failure.pop_all()

    def finish(self) -> None:
        """Join the parts into the output, and remove them."""
        parts = [part for part in self._list_parts() if self._is_ours(part)]
        if not self._find_joined():  # Hours may have passed since it was looked for.
            self._join(parts)
        self._remove([part.name for part in parts])

    def close(self) -> None:
        self._bucket.close()

    def _resume(self) -> None:
        """Tally the rows in the output and in its parts."""
        tally = self._new_tally()
        # Listed first, since any part that is gone by then is in the output.
        parts = self._list_parts()
        for part in parts:
            part_name = self._match_name(part)
            if part_name is None:
                raise tally.foreign_content()
            tally.check_job(part_name)
        if output := self._bucket.find(self._name):
            tally.load_all(self._bucket.lines(output))
        self._tally = tally
        self._is_joined = bool(output) and tally.is_complete
        if self._is_joined:
            return
        if output and tally.count:  # An output that was cut short becomes a part.
            self._bucket.write(self._new_part_name(), self._bucket.lines(output))
        for part in filter(_has_rows, parts):
            tally.load_all(self._bucket.lines(part))

    def _try_the_rights(self) -> None:
        """Write, read and remove a blank part, so that a missing right shows before any work."""
        name = self._new_part_name()
        self._bucket.write(name, [_BLANK_PART])
        try:
            with contextlib.suppress(ChangedError):  # Another worker has removed it.
                self._bucket.read(name, 0, len(_BLANK_PART))
        finally:
            self._remove([name])

    def _find_joined(self) -> bool:
        """Whether the output is complete, by whichever worker. It raises for other content."""

        def look() -> None:
            if output := self._bucket.find(self._name):
                tally = self._new_tally()
                tally.load_all(self._bucket.lines(output))
                if tally.is_complete:
                    self._tally = tally
                    self._is_joined = True

        if not self._is_joined:
            _despite_other_workers(look)
        return self._is_joined

    def _join(self, parts: list[FileInfo]) -> None:
        tally = self._new_tally()
        size = sum(part.size for part in parts)
        try:
            self._bucket.write(self._name, self._each_row_once(parts, tally), size)
        except StoreError as error:
            # A faster worker removes the parts, and on Azure its commit voids this upload.
            if isinstance(error, UnreachableError) or not self._find_joined():
                raise
        else:
            self._tally = tally
            self._is_joined = True

    def _each_row_once(self, parts: list[FileInfo], tally: Tally) -> Iterator[bytes]:
        """The rows of these parts without repeats, since two workers may have run at once."""
        for part in filter(_has_rows, parts):
            for line, is_new in tally.load(self._bucket.lines(part)):
                if is_new:
                    yield text.without_mark(line).rstrip() + b"\n"
        if not tally.is_complete:
            raise StoreError(f"Parts of {self.label} have gone. Run the same command again.")

    def _append(self, data: bytes) -> None:
        self._bucket.write(self._new_part_name(), [data])

    def _remove(self, names: list[str]) -> None:
        """Remove parts, if that is allowed. The output is whole either way."""
        if not self._may_remove:
            return
        try:
            self._bucket.remove(*names)
        except DeniedError as error:
            self._may_remove = False
            log.warning("%s The job goes on, and leaves %s.parts behind.", error, self.label)

    def _list_parts(self) -> list[FileInfo]:
        """A part never changes, so it needs no version."""
        sizes = self._bucket.files_in(self._parts_folder)
        return [FileInfo(f"{self._parts_folder}/{name}", sizes[name], "") for name in sizes]

    def _match_name(self, part: FileInfo) -> re.Match[str] | None:
        return _PART_NAME.fullmatch(part.name.removeprefix(f"{self._parts_folder}/"))

    def _is_ours(self, part: FileInfo) -> bool:
        part_name = self._match_name(part)
        return part_name is not None and part_name["job"] == self.job

    def _new_part_name(self) -> str:
        """A name that sorts in the order of writing, and that no other worker would choose."""
        unique = f"{self.count:012x}{uuid.uuid4().hex[:12]}"
        return f"{self._parts_folder}/v{VERSION}_{self.job}_{unique}.jsonl"


def _is_on_mountpoint(path: Path) -> bool:
    """It would fail only when rows are saved, which may be hours after the start."""
    mount = mount_of(path)
    return mount.is_fuse and mount.device == "mountpoint-s3"


def _has_rows(part: FileInfo) -> bool:
    """A blank part is never read, since the worker that wrote it removes it at once."""
    return part.size > len(_BLANK_PART)


def _despite_other_workers(look: Callable[[], None]) -> None:
    """Look again if a worker that ended meanwhile replaced the output or removed a part."""
    for _ in range(_MOST_LOOKS - 1):
        with contextlib.suppress(ChangedError):
            return look()
    return look()
