"""A folder or a bucket that a job writes its files to."""

import contextlib
import io
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    LayerfeedError,
    OptionError,
    StoreError,
    UnreachableError,
)
from layerfeed.storage.location import Location
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.urls import redact, refuse_s3_keys, service_of
from layerfeed.storage.writing.folder import FolderTarget
from layerfeed.storage.writing.target import Pieces, Target

_READ_BYTES = 4 << 20
_EXTRAS = {"gs": "gcs", "az": "azure"}
_HUB_OPTIONS = {"endpoint", "token"}
_RIGHTS = {
    "list": "s3:ListBucket",
    "read": "s3:GetObject",
    "write": "s3:PutObject",
    "delete": "s3:DeleteObject",
}


class Destination:
    """A place to write files. Its calls block, and are tried again as reads are.

    `local` is its folder if it is on this machine. `sizes` has the files that `look` last saw.
    """

    def __init__(self, dest: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        url = os.fspath(dest)
        self.label = redact(url)
        self.local = local_path(url)
        self._service = service_of(url)
        self.sizes: dict[str, int] = {}
        with self._explained("write"):
            self._target = FolderTarget(self.local) if self.local else self._open(url, options)

    def close(self) -> None:
        self._target.close()

    def lies_in(self, url: str) -> bool:
        """Whether it is that place or inside it, under any of the service's schemes."""
        _, is_url, path = url.partition("://")
        if not is_url or service_of(url) != self._service:
            return False
        if self.local:
            return self.local.is_relative_to(Path(path).expanduser().resolve())
        inner = posixpath.normpath(self.label.partition("://")[2].strip("/"))
        outer = posixpath.normpath(path.strip("/"))
        return f"{inner}/".startswith(f"{outer}/")

    def look(self) -> None:
        """List the files that are there now, into `sizes`."""
        self.sizes = self.files_in("")
        if self.sizes:
            return
        # Rights that cover only the folder's content do not reach a file of its own name.
        is_no_file = (FileNotFoundError, IsADirectoryError, DeniedError)
        with self._explained("list"), contextlib.suppress(*is_no_file):
            self._target.stat("")
            raise OptionError(f"{self.label} is a file. Give a new or empty folder.")

    def files_in(self, folder: str) -> dict[str, int]:
        """The sizes of the files in a subfolder, by their names within it, in order of name."""
        found: dict[str, int] = {}
        with self._explained("list"), contextlib.suppress(FileNotFoundError):
            found = self._target.list(folder)
        return {name: found[name] for name in sorted(found) if name and name[-1] != "/"}

    def find(self, name: str) -> FileInfo | None:
        """Describe a file, if it exists. It raises if a folder has that name."""
        with self._explained("read"):
            try:
                return self._target.stat(name)
            except FileNotFoundError:
                return None
            except IsADirectoryError:
                message = f"{self.label}/{name} is a folder. Give the name of a file."
                raise OptionError(message) from None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Read a range of a file, or to the end of one that `look` has seen.

        It raises `ChangedError` if the file is gone, or has become too short.
        """
        if end is None:
            end = self.sizes[name]
        if start == end:
            return b""  # S3 refuses an empty range.
        data = b""
        with self._explained("read"), contextlib.suppress(FileNotFoundError, ChangedError):
            data = self._target.read(name, start, end)
        if len(data) != end - start:
            raise self._changed(name)
        return data

    def lines(self, file: FileInfo) -> Iterator[bytes]:
        """Read a file by lines. If it has a version, no line of another version is yielded."""
        cut_line = b""
        for start in range(0, file.size, _READ_BYTES):
            block = self.read(file.name, start, min(start + _READ_BYTES, file.size))
            if file.version and self.find(file.name) != file:
                raise self._changed(file.name)
            whole_lines, newline, cut_line = (cut_line + block).rpartition(b"\n")
            yield from io.BytesIO(whole_lines + newline)
        if cut_line:
            yield cut_line

    def write(self, name: str, pieces: Pieces, size: int = 0) -> None:
        """Write a file. It appears whole or not at all, where the file system can promise that.

        A file of over 160 GB needs its `size`.
        """
        source_errors: list[LayerfeedError] = []

        def noting_errors() -> Iterator[bytes | bytearray]:
            try:
                yield from pieces
            except LayerfeedError as error:
                source_errors.append(error)
                raise

        try:
            with self._explained("write"):
                self._target.write(name, noting_errors(), size)
        except LayerfeedError:
            if source_errors:  # The fault is the source's, and its own message names the cure.
                raise source_errors[0] from None
            raise

    def remove(self, *names: str) -> None:
        """Remove files. One that is gone already is no error."""
        with self._explained("delete"):
            self._target.remove(names)

    def _open(self, url: str, options: Mapping[str, Any]) -> Target:
        """Open a remote place. Each kind is imported on first use, as its libraries are large."""
        scheme, _, path = url.partition("://")
        url = f"{scheme.lower()}://{path}"
        if self._service == "s3":
            from layerfeed.storage.writing.s3 import S3Target

            return S3Target(url, self.label, options)
        if self._service == "hf":
            from layerfeed.storage.writing.hub import HubTarget

            return HubTarget(url, self.label, options)
        if self._service == "gs":
            from layerfeed.storage.writing.gcs import GcsTarget

            return GcsTarget(url, self.label, options)
        if self._service == "az":
            from layerfeed.storage.writing.azure import AzureTarget

            return AzureTarget(url, self.label, options)
        from layerfeed.storage.writing.fsspec import FsspecTarget

        return FsspecTarget(url, self.label, options)

    def _changed(self, name: str) -> ChangedError:
        return ChangedError(
            f"{self.label}/{name} was changed or removed while it was read. Run the same command."
        )

    @contextlib.contextmanager
    def _explained(self, right: str) -> Iterator[None]:
        """Turn any error of the place into one that names a cure, without the URL's secrets."""
        try:
            yield
        except DeniedError as error:
            raise self._denial(right, error) from None
        except UnreachableError as error:
            message = f"{error} What was written is kept, and the same command goes on from there."
            raise UnreachableError(message) from None
        except (OptionError, ChangedError):
            raise
        except ImportError as error:
            extra = _EXTRAS.get(self._service)
            cure = f'pip install "layerfeed[{extra}]"' if extra else "install its fsspec package"
            raise OptionError(f"Cannot write to {self.label}: {error}. Try: {cure}") from None
        except Exception as error:
            is_missing = isinstance(error, FileNotFoundError) and not self.local
            reason = "it does not exist" if is_missing else redact(str(error))
            if isinstance(error, LayerfeedError) and not is_missing:
                raise StoreError(f"Cannot write to {self.label}. {reason}") from None
            raise StoreError(
                f"Cannot write to {self.label}: {reason or type(error).__name__}. "
                "Check that it exists, the space and the credentials, then run the same command: "
                "finished parts are kept."
            ) from None

    def _denial(self, right: str, error: DeniedError) -> DeniedError:
        """Name the right that is missing."""
        cure = f"Give credentials that may {right} files there"
        if self._service == "s3":
            cure += f" ({_RIGHTS[right]})"
        elif self._service == "hf":
            cure = "Check the bucket's name, and pass a token that may write to it"
        reason = str(error).partition(". ")[0].rstrip(".")
        return DeniedError(f"Cannot {right} files in {self.label}: {reason}. {cure}.")


def options_for(
    dest: str | os.PathLike[str], source: Location, own: Mapping[str, Any] | None = None
) -> Mapping[str, Any]:
    """The options with which to reach `dest`: its `own`, or else those of the job's source.

    Options that were meant for one service never go to another.
    """
    service = service_of(os.fspath(dest))
    meant_for = service_of(os.fspath(source.source))
    if meant_for == "hf" and source.storage_options.keys() - _HUB_OPTIONS:
        meant_for = service
    shared = source.storage_options if meant_for in (service, "file") else {}
    if service == "hf" and source.token is not None:
        shared = {**shared, "token": source.token}
        return shared if own is None else {"token": source.token, **own}
    return shared if own is None else own


def local_path(url: str) -> Path | None:
    """The path on this machine that a destination names, or None if it is remote.

    It raises if no such place can be written to.
    """
    refuse_s3_keys(url)
    _check_writable(url)
    if service_of(url) != "file":
        return None
    scheme, is_url, path = url.partition("://")
    try:
        path = fsspec.core.url_to_fs(f"{scheme.lower()}://{path}")[1] if is_url else url
        # Resolved once, so that the place that is checked is the place that is written.
        return Path(path).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"Cannot write to {url!r}: {error}. Give another path.") from None


def _check_writable(url: str) -> None:
    """Refuse a kind of place that cannot be written to, and a URL that would become a folder."""
    scheme, is_url, path = url.partition("://")
    if scheme.lower() == "hf" and is_url and not path.startswith("buckets/"):
        raise OptionError(
            f"Cannot write to {redact(url)!r}, which is a repository. Give a folder or a bucket, "
            "such as hf://buckets/OWNER/BUCKET/FOLDER."
        )
    if is_url:
        is_chained = "::" in scheme or re.search(r"::\w+://", path)
        is_read_only = scheme.lower() in ("http", "https")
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
