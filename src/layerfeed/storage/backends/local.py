"""A folder, on a disk of this machine or on a network mount."""

import asyncio
import builtins
import contextlib
import errno
import os
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    LayerfeedError,
    MissingFileError,
    StoreError,
    TransientError,
)
from layerfeed.storage.backends.direct_io import DirectFile
from layerfeed.storage.backends.mounted import MountReader, expect_a_slow_answer, version_on_mount
from layerfeed.storage.heartbeat import own_heartbeat
from layerfeed.storage.mounts import Mount, mount_of
from layerfeed.storage.network.patience import Patience
from layerfeed.storage.protocol import FileInfo, LocalFile, MountedFile, check_range
from layerfeed.storage.workers import Workers

T = TypeVar("T")
_MOST_HELD_OPEN = 128  # macOS allows a process 256 descriptors.
_TEMPLATES = "additional_chat_templates"
_CLOSE_SECONDS = 1.0
_LASTING = (errno.EMFILE, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.EISDIR)


def _version(status: os.stat_result, *, with_inode: bool) -> str:
    version = f"{status.st_size}-{status.st_mtime_ns}"
    return f"{status.st_ino}-{version}" if with_inode else version


class LocalStore:
    """A folder, read in worker threads and around the page cache.

    Each file is judged by where its links lead. Those on a network mount count as remote.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._open: dict[FileInfo, DirectFile] = {}
        self._opening = threading.Lock()
        self._reading_now: set[int] = set()  # Threads. Ctrl-C could leave a lock held.
        self._is_closed = False
        self._workers = Workers("layerfeed-disk")
        self._patience = Patience(str(self.folder))
        self._mounts: dict[Path, Mount] = {}
        self._mounted = MountReader(self._workers, self._patience)

    async def list(self) -> builtins.list[str]:
        return await self._look(self._list)

    async def list_folder(self, folder: str) -> builtins.list[str]:
        """A walk of all the subfolders is slow on a mount."""
        return await self._look(lambda: self._list_folder(folder))

    async def stat(self, name: str) -> FileInfo:
        return await self._look(lambda: self._stat(name))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        if not isinstance(file, MountedFile):
            await self._workers.run(lambda: self._read(file, offset, buffer))
            return
        path = Path(file.path)
        mount = self._mount_of(path)
        try:
            await self._mounted.read_into(file, mount, offset, buffer)
        except FileNotFoundError as error:  # So it looks between an unmount and the next mount.
            raise _passing(error, mount) from None
        except OSError as error:
            raise _explain(error, path, mount) from None

    def read_now(self, file: LocalFile, offset: int, buffer: memoryview) -> None:
        """Read on the caller's own thread, which need not be the loop's."""
        check_range(file, offset, buffer)
        try:
            self._reading_now.add(threading.get_ident())
            if self._is_closed:
                raise StoreError(f"{self.folder} has been closed. Open the model again.")
            self._read(file, offset, buffer)
        finally:
            self._reading_now.discard(threading.get_ident())
            if self._is_closed:
                self._close_files()

    async def aclose(self) -> None:
        if any(mount.is_remote for mount in self._mounts.values()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look(self._mounted.close), _CLOSE_SECONDS)
        self._workers.close()
        self._is_closed = True
        self._close_files()

    def _close_files(self) -> None:
        """Leave them to a read that is going on, since their numbers could be given out again."""
        if not self._reading_now:
            for opened in list(self._open.values()):
                opened.raw.close()
            self._open.clear()

    async def _look(self, call: Callable[[], T]) -> T:
        """Run a call that writes to no buffer, and so can be left behind if a mount hangs."""
        heartbeat = own_heartbeat()
        expect_a_slow_answer(heartbeat, self._patience)
        try:
            return await self._workers.run_detached(call)
        finally:
            heartbeat.report(0)  # The Hub's store goes on to ask a server, which gets less time.

    def _mount_of(self, real_path: Path) -> Mount:
        """The mount of a file that has been found. Before that, it may not be mounted yet."""
        if real_path.parent not in self._mounts:
            self._mounts[real_path.parent] = mount_of(real_path)
        return self._mounts[real_path.parent]

    def _list(self) -> builtins.list[str]:
        """Name the files, in subfolders too, but not those in hidden folders.

        A linked or forbidden folder is named as if it were a file, so that `pack` reports it.
        """
        paths = []

        def on_error(error: OSError) -> None:
            path = Path(error.filename)
            if isinstance(error, PermissionError) and path != self.folder:
                paths.append(path)
            elif not isinstance(error, FileNotFoundError):
                raise _explain(error, path, mount_of(path))

        for parent, folders, files in os.walk(self.folder, onerror=on_error, followlinks=True):
            visible = [Path(parent, name) for name in folders if not name.startswith(".")]
            # Other links may lead anywhere, or in a circle.
            links = [p for p in visible if p.is_symlink() and p != self.folder / _TEMPLATES]
            folders[:] = [path.name for path in visible if path not in links]
            paths += [*links, *(Path(parent, name) for name in files)]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def _list_folder(self, folder: str) -> builtins.list[str]:
        path = self.folder / folder
        try:
            with os.scandir(path) as entries:
                names = [entry.name for entry in entries if not entry.is_dir()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise _explain(error, path, mount_of(path)) from None
        return sorted(f"{folder}/{name}" if folder else name for name in names)

    def _stat(self, name: str) -> FileInfo:
        path = self.folder / name
        try:
            status = path.stat()
        except OSError as error:
            raise _explain(error, path, mount_of(path)) from None
        if not stat.S_ISREG(status.st_mode):
            raise MissingFileError(f"{path} is not a regular file.")
        real_path = Path(os.path.realpath(path))
        mount = self._mount_of(real_path)
        former = _version(status, with_inode=True)
        if mount.is_remote:
            version = version_on_mount(status)
            return MountedFile(name, status.st_size, version, former, str(real_path))
        version = _version(status, with_inode=mount.keeps_inodes)
        return LocalFile(name, status.st_size, version, former)

    def _read(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        try:
            with contextlib.ExitStack() as afterwards:
                opened = self._open.get(file) or self._open_file(file, afterwards)
                opened.fill(offset, buffer)
                # After the read, so that a write in the middle of it is seen too.
                status = opened.status()
                versions = (_version(status, with_inode=each) for each in (True, False))
                if file.version not in versions:
                    raise ChangedError.of(str(opened.path))
        except OSError as error:
            raise _explain(error, self.folder / file.name, None) from None

    def _open_file(self, file: FileInfo, afterwards: contextlib.ExitStack) -> DirectFile:
        with self._opening:
            opened = self._open.get(file) or DirectFile(self.folder / file.name)
            # Held open, it stays readable if its name is given to another file.
            if file in self._open or len(self._open) < _MOST_HELD_OPEN:
                self._open[file] = opened
            else:
                afterwards.callback(opened.raw.close)
        return opened


def _passing(error: OSError, mount: Mount) -> TransientError:
    return TransientError(f"the {mount.kind} mount at {mount.point} failed ({error.strerror})")


def _explain(error: OSError, path: Path, mount: Mount | None) -> LayerfeedError:
    """Turn the system's error into one that names the cause and a cure."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        if path.is_symlink():
            return MissingFileError(f"{path} is a link to {path.readlink()}, which is missing.")
        return MissingFileError(f"{path} does not exist.")
    if isinstance(error, PermissionError):
        return DeniedError(f"No permission to read {path}. Check its owner and mode.")
    if error.errno == errno.EMFILE:
        return StoreError(f"Too many open files to read {path}. Raise the limit: ulimit -n 4096.")
    if mount and mount.is_remote and error.errno not in _LASTING:
        return _passing(error, mount)
    return StoreError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount.")
