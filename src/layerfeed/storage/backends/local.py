"""Files on this machine."""

import builtins
import contextlib
import errno
import os
import stat
import threading
from pathlib import Path

from layerfeed.common.errors import ChangedError, DeniedError, MissingFileError, StoreError
from layerfeed.storage.backends.direct_io import DirectFile
from layerfeed.storage.protocol import FileInfo, LocalFile, check_range
from layerfeed.storage.workers import Workers

_MOST_HELD_OPEN = 128  # macOS allows a process 256 descriptors.
_TEMPLATES = "additional_chat_templates"


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


class LocalStore:
    """A folder, read in worker threads and around the page cache."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._open: dict[FileInfo, DirectFile] = {}
        self._opening = threading.Lock()
        self._workers = Workers("layerfeed-disk")

    async def list(self) -> builtins.list[str]:
        return await self._workers.run(self._list)

    async def stat(self, name: str) -> FileInfo:
        return await self._workers.run(lambda: self._stat(name))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        check_range(file, offset, buffer)
        await self._workers.run(lambda: self._read(file, offset, buffer))

    async def aclose(self) -> None:
        self._workers.close()
        while self._open:
            self._open.popitem()[1].raw.close()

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
                raise _explain(error, path)

        for parent, folders, files in os.walk(self.folder, onerror=on_error, followlinks=True):
            visible = [Path(parent, name) for name in folders if not name.startswith(".")]
            # Other links may lead anywhere, or in a circle.
            links = [p for p in visible if p.is_symlink() and p != self.folder / _TEMPLATES]
            folders[:] = [path.name for path in visible if path not in links]
            paths += [*links, *(Path(parent, name) for name in files)]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def _stat(self, name: str) -> FileInfo:
        path = self.folder / name
        try:
            status = path.stat()
        except OSError as error:
            raise _explain(error, path) from None
        if not stat.S_ISREG(status.st_mode):
            raise MissingFileError(f"{path} is not a regular file.")
        return LocalFile(name, status.st_size, _version(status))

    def _read(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        path = self.folder / file.name
        try:
            with contextlib.ExitStack() as afterwards:
                with self._opening:
                    opened = self._open.get(file) or DirectFile(path)
                    # Held open, it stays readable if its name is given to another file.
                    if file in self._open or len(self._open) < _MOST_HELD_OPEN:
                        self._open[file] = opened
                    else:
                        afterwards.callback(opened.raw.close)
                opened.fill(offset, buffer)
                # After the read, so that a write in the middle of it is seen too.
                if _version(os.fstat(opened.raw.fileno())) != file.version:
                    raise ChangedError.of(str(path))
        except OSError as error:
            raise _explain(error, path) from None


def _explain(error: OSError, path: Path) -> StoreError:
    """Turn the system's error into one that names the cause and a cure."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        if path.is_symlink():
            return MissingFileError(f"{path} is a link to {path.readlink()}, which is missing.")
        return MissingFileError(f"{path} does not exist.")
    if isinstance(error, PermissionError):
        return DeniedError(f"No permission to read {path}. Check its owner and mode.")
    if error.errno == errno.EMFILE:
        return StoreError(f"Too many open files to read {path}. Raise the limit: ulimit -n 4096.")
    return StoreError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount.")
