"""Files on this machine, read around the page cache where the system allows it."""

import builtins
import contextlib
import ctypes
import errno
import mmap
import os
import stat
import sys
import threading
from pathlib import Path

from layerfeed._errors import ChangedError, DeniedError, MissingFileError, StoreError
from layerfeed.storage._protocol import PAGE, FileInfo, LocalFile, check_range
from layerfeed.storage._workers import Workers

_BOUNCE_BYTES = 1 << 20


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


class _OpenFile:
    """Held open, so that it stays readable if its name is given to another file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.raw = path.open("rb", buffering=0)
        self.direct = self._set_direct(True)
        self._position = threading.Lock()

    def _set_direct(self, wanted: bool) -> bool:
        """Switch the page cache off or on. Return whether reads must now be aligned."""
        if sys.platform == "win32":
            return False
        import fcntl

        with contextlib.suppress(OSError):  # Some file systems refuse, and are read buffered.
            if sys.platform == "darwin":
                fcntl.fcntl(self.raw, fcntl.F_NOCACHE, int(wanted))
            elif hasattr(os, "O_DIRECT"):
                flags = fcntl.fcntl(self.raw, fcntl.F_GETFL) & ~os.O_DIRECT
                fcntl.fcntl(self.raw, fcntl.F_SETFL, flags | (os.O_DIRECT if wanted else 0))
                return wanted
        return False

    def fill(self, offset: int, buffer: memoryview, bounce: memoryview) -> None:
        while buffer:
            direct = self.direct
            try:
                count = (
                    self._read_direct(offset, buffer, bounce)
                    if direct
                    else self._read_buffered(offset, buffer)
                )
            except OSError as error:
                if not direct or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                count = 0
            if count <= 0:
                if not direct:
                    raise ChangedError.of(str(self.path))
                self.direct = self._set_direct(False)
                continue
            offset, buffer = offset + count, buffer[count:]

    def _read_buffered(self, offset: int, buffer: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.raw.fileno(), [buffer], offset)
        with self._position:
            self.raw.seek(offset)
            return self.raw.readinto(buffer) or 0

    def _read_direct(self, offset: int, buffer: memoryview, bounce: memoryview) -> int:
        """Read whole pages, as O_DIRECT demands. Return the bytes that reached the buffer."""
        lead = offset % PAGE
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        if address % PAGE != lead or len(buffer) < 2 * PAGE:
            pages = bounce[: -(-(lead + len(buffer)) // PAGE) * PAGE]
            count = min(os.preadv(self.raw.fileno(), [pages], offset - lead) - lead, len(buffer))
            if count > 0:
                buffer[:count] = pages[lead : lead + count]
            return count

        # One call: the partial pages at both ends go to the bounce buffer, the rest in place.
        head = -offset % PAGE
        tail = (len(buffer) - head) % PAGE
        end = len(buffer) - tail
        first, last = bounce[: PAGE if head else 0], bounce[PAGE : 2 * PAGE if tail else 0]
        parts = [part for part in (first, buffer[head:end], last) if part]
        count = min(os.preadv(self.raw.fileno(), parts, offset - lead) - lead, len(buffer))
        buffer[:head] = first[lead:]
        buffer[end:] = last[:tail]
        return count


class LocalStore:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self._open: dict[FileInfo, _OpenFile] = {}
        self._opening = threading.Lock()
        self._workers = Workers("layerfeed-disk")
        self._per_thread = threading.local()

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
        names = []
        for parent, folders, files in os.walk(self.folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            names += [Path(parent, name).relative_to(self.folder).as_posix() for name in files]
        return sorted(names)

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
        if not hasattr(self._per_thread, "bounce"):
            self._per_thread.bounce = memoryview(mmap.mmap(-1, _BOUNCE_BYTES))
        path = self.folder / file.name
        try:
            with self._opening:
                if (opened := self._open.get(file)) is None:
                    opened = self._open[file] = _OpenFile(path)
            opened.fill(offset, buffer, self._per_thread.bounce)
            # After the read, so that a write in the middle of it is seen too.
            if _version(os.fstat(opened.raw.fileno())) != file.version:
                raise ChangedError.of(str(path))
        except OSError as error:
            raise _explain(error, path) from None


def _explain(error: OSError, path: Path) -> StoreError:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        if path.is_symlink():
            return MissingFileError(f"{path} is a link to {path.readlink()}, which is missing.")
        return MissingFileError(f"{path} does not exist.")
    if isinstance(error, PermissionError):
        return DeniedError(f"No permission to read {path}. Check its owner and mode.")
    if error.errno == errno.EMFILE:
        return StoreError(f"Too many open files to read {path}. Raise the limit: ulimit -n 4096.")
    return StoreError(f"Cannot read {path}: {error.strerror}. Check the disk or the mount.")
