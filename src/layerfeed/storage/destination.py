"""A folder or a bucket that a job writes its files to."""

import contextlib
import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from layerfeed.common.errors import LayerfeedError, OptionError, StoreError
from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.urls import redact

_UPLOAD_BLOCK = 16 << 20
UNFINISHED_SUFFIX = ".unfinished"


class Destination:
    """A place to write files, on this machine or behind fsspec. Its calls block.

    `local` is its folder if it is on this machine. `sizes` has the files that `look` last saw.
    """

    def __init__(self, dest: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        url = os.fspath(dest)
        self.label = redact(url)
        _check_writable(url)
        scheme, is_url, path = url.partition("://")
        with self._explained():
            if is_url:
                url = f"{scheme.lower()}://{path}"
                self._fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True, **options)
            else:
                self._fs = LocalFileSystem()
                root = url
            # Resolved once, so that the place that is checked is the place that is written.
            is_local = isinstance(self._fs, LocalFileSystem)
            self.local = Path(root).expanduser().resolve() if is_local else None
        self._root = (self.local.as_posix() if self.local else root).rstrip("/")
        self.sizes: dict[str, int] = {}

    def close(self) -> None:
        close_file_system(self._fs)

    def lies_in(self, url: str) -> bool:
        """Whether it is that place or inside it, under any of the file system's schemes."""
        scheme, _, path = url.partition("://")
        schemes = self._fs.protocol
        if scheme.lower() not in ([schemes] if isinstance(schemes, str) else schemes):
            return False
        if self.local:
            return self.local.is_relative_to(Path(path).expanduser().resolve())
        inner = posixpath.normpath(self.label.partition("://")[2].strip("/"))
        outer = posixpath.normpath(path.strip("/"))
        return f"{inner}/".startswith(f"{outer}/")

    def look(self) -> None:
        """List the files that are there now, into `sizes`."""
        with self._explained(), contextlib.suppress(FileNotFoundError):
            if self._fs.isfile(self._root):
                raise OptionError(f"{self.label} is a file. Give a new or empty folder.")
            found = self._fs.find(self._root + "/", detail=True)
            names = {path.removeprefix(self._root + "/"): about for path, about in found.items()}
            self.sizes = {
                name: about["size"] for name, about in names.items() if name and name[-1] != "/"
            }

    def make_folder(self) -> None:
        """Create the destination itself, on a file system that has folders."""
        with self._explained():
            self._make_folder(self._root)

    def remove(self, name: str) -> None:
        with self._explained():
            self._fs.rm_file(self._path(name))

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Read a range of a file that `look` has seen, or all of it."""
        if end is None:
            end = self.sizes[name]
        if start == end:
            return b""  # S3 refuses an empty range.
        with self._explained():
            return bytes(self._fs.cat_file(self._path(name), start=start, end=end))

    def has_file(self, name: str) -> bool:
        """Whether the file exists. It raises if a folder has that name."""
        with self._explained():
            try:
                kind = self._fs.info(self._path(name))["type"]
            except FileNotFoundError:
                return False
        if kind != "file":
            raise OptionError(f"{self.label}/{name} is a folder. Give the name of a file.")
        return True

    def lines(self, name: str) -> Iterator[bytes]:
        with self._explained(), self._fs.open(self._path(name), "rb", _UPLOAD_BLOCK) as file:
            yield from io.BufferedReader(file, 1 << 20)

    def write(self, name: str, pieces: Iterable[bytes | bytearray]) -> None:
        """Write a file. It appears whole or not at all, where the file system can promise that."""
        with self._explained():
            if self.local:
                _write_local(self.local / name, pieces)
                return
            if "/" in name:
                self._make_folder(self._path(name).rpartition("/")[0])
            file = self._fs.open(self._path(name), "wb", block_size=_UPLOAD_BLOCK)
            try:
                for piece in pieces:
                    file.write(piece)
            except BaseException:
                with contextlib.suppress(Exception):  # Closing would publish a cut file.
                    file.discard()
                    file.closed = True
                raise
            file.close()

    def _make_folder(self, path: str) -> None:
        if not self._fs.async_impl:  # Object stores have no folders, and would make a bucket.
            self._fs.makedirs(path, exist_ok=True)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn any error of the file system into one of ours, without the URL's secrets."""
        try:
            yield
        except LayerfeedError:
            raise
        except Exception as error:
            raise StoreError(
                f"Cannot write to {self.label}: {redact(str(error)) or type(error).__name__}. "
                "Check that it exists, the space and the credentials, then run the same command: "
                "finished parts are kept."
            ) from None


def _check_writable(url: str) -> None:
    """Refuse a kind of place that cannot be written to, and a URL that would become a folder."""
    scheme, is_url, path = url.partition("://")
    if is_url:
        is_chained = "::" in scheme or re.search(r"::\w+://", path)
        is_read_only = scheme.lower() in ("http", "https", "hf")
        is_usable = bool(path) and not (is_chained or is_read_only)
    else:
        is_usable = bool(url)
    if not is_usable:
        raise OptionError(f"Cannot write to {redact(url)!r}. Give a folder or a bucket.")
    if not is_url and (mistyped := re.match(r"([a-zA-Z][\w+.-]+):([/\\]?)", url)):
        scheme, slash = mistyped.groups()
        if slash or scheme.lower() in fsspec.available_protocols():
            raise OptionError(
                f'The destination starts like a URL, but lacks "://". Write {scheme}://… as '
                f"a string, or ./{scheme}:… for a folder."
            )


def _write_local(path: Path, pieces: Iterable[bytes | bytearray]) -> None:
    """Write under another name first, so that a crash leaves no cut file under this one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(path.name + UNFINISHED_SUFFIX)
    try:
        with unfinished.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
