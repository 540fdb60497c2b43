"""Writing to a folder on this machine."""

import contextlib
import errno
import os
from collections.abc import Iterable
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from layerfeed.common.errors import OptionError
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.writing.target import Pieces, Target, sizes_under

UNFINISHED_SUFFIX = ".unfinished"


class FolderTarget(Target):
    """A file is written under another name first, so that a crash leaves no cut file."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def list(self, folder: str) -> dict[str, int]:
        prefix = (self._root / folder).as_posix().rstrip("/") + "/"
        found = LocalFileSystem().find(prefix, detail=True)
        return sizes_under(prefix, found)

    def stat(self, name: str) -> FileInfo:
        path = self._root / name
        if path.is_dir():
            raise IsADirectoryError(name)
        status = path.stat()
        return FileInfo(name, status.st_size, str(status.st_mtime_ns))

    def read(self, name: str, start: int, end: int) -> bytes:
        with (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def write(self, name: str, pieces: Pieces, size: int) -> None:
        path = self._root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
        try:
            if unfinished.is_symlink():  # It would be written through.
                unfinished.unlink()
            with unfinished.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            self._rename(unfinished, path)
        except BaseException:
            with contextlib.suppress(OSError):  # It would hide the cause.
                unfinished.unlink()
            raise

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def close(self) -> None:
        """It holds nothing open."""

    def _rename(self, old: Path, new: Path) -> None:
        try:
            old.replace(new)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            raise OptionError(
                f"{self._root} is on a drive that cannot rename files, such as Mountpoint for S3. "
                "Give the bucket's own URL, such as s3://bucket/folder."
            ) from None
