"""Finding the files that an input names, and reading their lines."""

import contextlib
import glob
import gzip
import io
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.compression import compr
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from layerfeed.batch.jobs.range_reader import RangeReader
from layerfeed.common import text
from layerfeed.common.errors import DeniedError, OptionError, StoreError, UnreachableError
from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.retrying_calls import RetryingCalls
from layerfeed.storage.urls import redact, refuse_s3_keys

_BLOCK = 4 << 20
_HIDING_MARKS = (".", "_")  # As in Spark's `_SUCCESS` and `.part-0.crc`.
# What a job keeps beside its output, whose own name comes before these.
_BESIDE_OUTPUT = re.compile(r"(\.layerfeed-\w+)?(\.lock|\.unfinished|/.*)?|\.parts/.*")
# The parts of a URL that fsspec takes out of the path. "fo" is the file of an archive.
_OPTIONS_OF_PLACE = ("fo", "host", "port", "account_name")
_DAMAGE = (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error)


def _from_first_wildcard(parts: Iterable[str]) -> list[str]:
    """The parts of a path that make it a glob. A plain path has none."""
    return list(dropwhile(lambda part: not glob.has_magic(part), parts))


class InputFiles:
    """One file, or those under a folder or a bucket's prefix, or those that a glob matches.

    They are listed once. `names` are in order, and relative to the folder. A lone file's is None.
    `left_out` names the hidden files. The job's own output is never among either.
    """

    def __init__(self, url: str, options: Mapping[str, Any], output_url: str | None = None) -> None:
        refuse_s3_keys(url)
        self.label = redact(url)
        self.left_out: list[str] = []
        self._url = url
        self._is_on_web = url.lower().startswith(("http://", "https://"))
        self._paths: dict[str | None, str] = {}
        self._cleanup = contextlib.ExitStack()
        if url in ("", "-"):
            raise self._not_a_file(url)
        try:
            with self._explained(self.label):
                self._connect(options)
                self._list(output_url)
        except BaseException:
            self.close()
            raise

    @property
    def names(self) -> list[str | None]:
        return list(self._paths)

    def close(self) -> None:
        self._cleanup.close()

    def shared_with(self, other: "InputFiles") -> list[str | None]:
        """The names of the files that the other input has too, however it spells them."""
        theirs = set(map(other._address_of, other.names))
        return [name for name in self.names if self._address_of(name) in theirs]

    def drop(self, names: Iterable[str | None]) -> None:
        for name in names:
            del self._paths[name]

    def label_of(self, name: str | None) -> str:
        return f"{name} in {self.label}" if name else self.label

    def no_rows(self) -> OptionError:
        message = f"{self.label} has no rows. Check the name, and that the rows were saved."
        if self.left_out:
            message += f" Hidden files, such as {self.left_out[0]}, count only if named."
        return OptionError(message)

    def changed(self) -> OptionError:
        """The error for rows that are not what they were when they were first read."""
        return OptionError(
            f"{self.label} changed while the job ran. Restore it, and run the same command."
        )

    def suffix_of(self, name: str | None) -> str:
        """What a file's name says that it holds, such as ".csv" for `reviews.CSV.gz`."""
        path = PurePosixPath(self._own_name(name))
        if infer_compression(path.name):
            path = PurePosixPath(path.stem)
        return path.suffix.lower()

    def lines(self, name: str | None) -> Iterator[str]:
        """The lines of one file."""
        with self.opened(name) as file:
            yield from text.decode_lines(io.BufferedReader(file, _BLOCK))

    @contextlib.contextmanager
    def opened(self, name: str | None) -> Iterator[Any]:
        """One file, for reading bytes. It is decompressed if its name says so."""
        compression = infer_compression(self._own_name(name))
        with (
            self._explained(self.label_of(name)),
            self._open(self._paths[name]) as stored,
            compr[compression](stored, mode="rb") as file,
        ):
            yield file

    def _address_of(self, name: str | None) -> str:
        if self._is_on_web:
            return self._url
        if isinstance(self._fs, LocalFileSystem):
            return str(Path(self._paths[name]).resolve())
        place = [self._fs.storage_options.get(option) for option in _OPTIONS_OF_PLACE]
        return f"{type(self._fs).__name__}:{place}:{self._paths[name]}"

    def _own_name(self, name: str | None) -> str:
        return name or self._url.partition("?")[0]

    def _open(self, path: str) -> Any:
        self._fs.invalidate_cache()  # A size from an old listing would hide a change.
        if not self._fs.async_impl:
            return self._fs.open(path, "rb", _BLOCK)

        def read_range(start: int, end: int) -> bytes:
            return bytes(
                self._call(self._fs.cat_file, path, start=start, end=end, moves=end - start)
            )

        return RangeReader(path, self._call(self._fs.info, path)["size"], read_range, _BLOCK)

    def _call(self, method: Callable[..., Any], path: str, *, moves: int = 0, **named: Any) -> Any:
        """Call the file system, which `moves` some bytes. A bucket gets the patience of a store.

        Other file systems may have one connection, which a second try could not share.
        """
        call = partial(method, path, **named)
        return self._calls.call("a read", call, moves) if self._fs.async_impl else call()

    def _connect(self, options: Mapping[str, Any]) -> None:
        if "://" not in self._url:
            self._fs = LocalFileSystem()
            self._path = Path(self._url).expanduser().absolute().as_posix()
            # The name of the working folder or the home may only look like a glob.
            self._pattern = _from_first_wildcard(Path(self._url).parts)
            return
        self._fs, self._path = fsspec.core.url_to_fs(self._url, skip_instance_cache=True, **options)
        self._pattern = _from_first_wildcard(self._path.rstrip("/").split("/"))
        self._cleanup.callback(close_file_system, self._fs)
        self._calls = RetryingCalls(self.label)
        self._cleanup.callback(self._calls.close)
        if self._is_on_web:
            # A web server need not serve ranges, and may hang up on a slow reader.
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="layerfeed-"))
            copy = Path(folder, "input").as_posix()
            self._fs.get_file(self._path, copy)
            self._fs = LocalFileSystem()
            self._path = copy

    def _list(self, output_url: str | None) -> None:
        about = self._about_path()
        # A bucket may have an empty object under the name of a prefix.
        is_marker = about and self._url.endswith("/") and not about["size"]
        if about and about["type"] != "directory" and not is_marker:
            self._check_is_file(self._path)
            self._paths[None] = self._path
            return

        parts = self._path.rstrip("/").split("/")
        depth = len(parts) if about else len(parts) - len(self._pattern)
        folder = "/".join([*parts[:depth], ""])
        paths = self._files_under(self._path) if about else self._files_matched_in(folder)
        asked_for = {part[:1] for part in parts[depth:]}  # As in the glob `_*.jsonl`.
        marks = tuple(mark for mark in _HIDING_MARKS if mark not in asked_for)

        for path in sorted(paths):
            name = path.removeprefix(folder)
            if output_url and self._is_of_output(path, output_url):
                continue
            if any(part.startswith(marks) for part in name.split("/")):
                self.left_out.append(name)
            else:
                self._check_is_file(path)
                self._paths[name] = path

    def _about_path(self) -> dict[str, Any] | None:
        """What lies under the input's very name. None if nothing does, and it is a glob."""
        try:
            about: dict[str, Any] = self._call(self._fs.info, self._path)
        except (OSError, DeniedError):  # Some stores deny a missing name, and Windows refuses `*`.
            if self._pattern:
                return None
            raise
        return about

    def _files_matched_in(self, folder: str) -> set[str]:
        if not isinstance(self._fs, LocalFileSystem):
            return self._files_among(self._call(self._fs.glob, self._path, detail=True))
        # fsspec would look for wildcards in the folder's name too.
        matches = Path(folder).glob("/".join(self._pattern))
        return self._files_among({path.as_posix(): self._fs.info(path) for path in matches})

    def _files_under(self, folder: str) -> set[str]:
        # By default a folder that may not be read is passed over in silence.
        options: dict[str, Any] = {} if self._fs.async_impl else {"on_error": "raise"}
        found = self._call(self._fs.find, folder, detail=True, **options)
        return self._files_among({path: found[path] for path in found if path != folder})

    def _files_among(self, entries: dict[str, dict[str, Any]]) -> set[str]:
        """The paths of these files, and of those in these folders. Empty ones have no rows."""
        paths = set()
        for path, listed in entries.items():
            about = self._fs.info(path) if listed.get("islink") else listed
            is_empty = about["type"] == "file" and about["size"] == 0
            if path.endswith("/") or is_empty:
                continue
            paths |= self._files_under(path) if about["type"] == "directory" else {path}
        return paths

    def _is_of_output(self, path: str, output_url: str) -> bool:
        """Whether it is the job's output or a part of that, which may lie beside the requests."""
        scheme, output = fsspec.core.split_protocol(output_url)
        scheme = (scheme or "file").lower()
        if fsspec.get_filesystem_class(scheme) is not type(self._fs):
            return False
        if isinstance(self._fs, LocalFileSystem):
            output = Path(output).expanduser().resolve().as_posix()
            path = Path(path).resolve().as_posix()
        else:
            output = fsspec.core.strip_protocol(f"{scheme}://{output}")
        return path.startswith(output) and bool(_BESIDE_OUTPUT.fullmatch(path, len(output)))

    def _check_is_file(self, path: str) -> None:
        """Refuse a pipe, which could not be read twice."""
        if isinstance(self._fs, LocalFileSystem) and not Path(path).is_file():
            raise self._not_a_file(path)

    def _not_a_file(self, path: str) -> OptionError:
        return OptionError(f"The input {path!r} is not a file. Save the rows in one.")

    @contextlib.contextmanager
    def _explained(self, label: str) -> Iterator[None]:
        """Turn any error of the file system into one of ours, without the URL's secrets."""
        try:
            yield
        except (OptionError, UnreachableError):
            raise
        except _DAMAGE as error:
            raise OptionError(
                f"{label} is damaged, cut short, or not what its name says ({error}). "
                "Copy it again, or save it as UTF-8 in a file that ends in .jsonl or .csv."
            ) from None
        except FileNotFoundError as error:
            missing = f"{error.filename} does" if error.filename else "it does"
            raise StoreError(
                f"Cannot read {label}: {redact(missing)} not exist. Check the name. "
                "To give only the start of some names, end it with *."
            ) from None
        except Exception as error:
            raise StoreError(
                f"Cannot read {label}: {redact(str(error)) or type(error).__name__}. Check the "
                "name and the credentials, and run the command again."
            ) from None
