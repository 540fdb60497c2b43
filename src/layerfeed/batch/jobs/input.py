"""A JSONL file of requests, read as a stream."""

import contextlib
import hashlib
import io
import json
import string
import tempfile
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from fsspec import AbstractFileSystem
from fsspec.utils import infer_compression

from layerfeed.common import text
from layerfeed.common.errors import LayerfeedError, OptionError, StoreError
from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.urls import redact

_BLOCK = 4 << 20
_DOWNLOAD_NAME = "input"


@dataclass(frozen=True)
class Line:
    """One row of the input, with its JSON `fields` or with the `fault` that keeps it from running.

    `index` counts rows from 0. `number` counts all lines from 1, as an editor does.
    """

    index: int
    number: int
    custom_id: str | int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None
    file: str | None = None

    @property
    def place(self) -> str:
        """Where the user finds it."""
        return f"line {self.number} of {self.file}" if self.file else f"line {self.number}"


class Input:
    """The requests of a job, in a file that may be larger than memory.

    Making one reads the file, to find its `digest`, its `count` of rows and the ids that repeat.
    `lines` reads it again. In between, only a checksum and a flag of each row are kept.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.label = redact(url)
        self._url = url
        self._options = options
        self._download: tempfile.TemporaryDirectory[str] | None = None
        self._checksums = array("Q")

        digest = hashlib.sha256()
        id_checksums = array("Q")
        has_a_request = False
        for index, (number, row) in enumerate(self._rows()):
            digest.update(text.encode(row) + b"\n")
            self._checksums.append(_checksum(row))
            custom_id = _parse(index, number, row).custom_id
            if custom_id is None:
                id_checksums.append(_checksum(f"row {index}"))  # It repeats no other.
            else:
                id_checksums.append(_checksum(repr(custom_id)))
                has_a_request = True

        self.digest = digest.digest()
        self.count = len(self._checksums)
        if self.count > 1 and not has_a_request:
            raise OptionError(
                f'No line of {self.label} is an object with a "custom_id". Give one on each line.'
            )
        _, first_uses = np.unique(np.asarray(id_checksums), return_index=True)
        self._is_repeat = np.ones(self.count, dtype=bool)
        self._is_repeat[first_uses] = False

    def close(self) -> None:
        if self._download:
            self._download.cleanup()

    def lines(self, skipped: bytearray) -> Iterator[Line]:
        """Parse the rows whose byte in `skipped` is zero. It raises if the file has changed."""
        seen = 0
        for index, (number, row) in enumerate(self._rows()):
            if index >= self.count or self._checksums[index] != _checksum(row):
                raise self._changed()
            seen += 1
            if skipped[index]:
                continue
            line = _parse(index, number, row)
            if self._is_repeat[index]:
                fault = f"An earlier line has the custom_id {line.custom_id!r}. Give another."
                line = Line(index, number, fault=fault)
            yield line
        if seen < self.count:
            raise self._changed()

    def _changed(self) -> OptionError:
        return OptionError(
            f"{self.label} changed while the job ran. Restore it, and run the same command."
        )

    def _rows(self) -> Iterator[tuple[int, str]]:
        """The number and the text of each line that is not blank."""
        try:
            with contextlib.ExitStack() as cleanup:
                file = self._open(cleanup)
                for number, line in enumerate(text.decode_lines(file), 1):
                    row = line.strip(string.whitespace)  # Other spaces count in the digest.
                    if row:
                        yield number, row
        except LayerfeedError:
            raise
        except Exception as error:
            reason = "it does not exist" if isinstance(error, FileNotFoundError) else error
            raise StoreError(
                f"Cannot read {self.label}: {redact(str(reason))}. Check the name and the "
                "credentials, and run the command again."
            ) from None

    def _open(self, cleanup: contextlib.ExitStack) -> io.BufferedReader:
        """Open the file from its start, and decompress it if its name says so."""
        if "://" in self._url:
            fs, path = fsspec.core.url_to_fs(self._url, skip_instance_cache=True, **self._options)
            cleanup.callback(close_file_system, fs)
        else:
            fs = fsspec.filesystem("file")
            path = self._local_path()
        if self._url.lower().startswith(("http://", "https://")):
            path = self._downloaded(fs, path)
            fs = fsspec.filesystem("file")
        compression = infer_compression(self._url.partition("?")[0])
        file = cleanup.enter_context(fs.open(path, "rb", _BLOCK, compression=compression))
        return io.BufferedReader(file, _BLOCK)

    def _local_path(self) -> str:
        """The path, unless it is a folder, or a pipe that could not be read twice."""
        path = Path(self._url).expanduser()
        if self._url == "-" or (path.exists() and not path.is_file()):
            raise OptionError(f"{self.label} is not a file. Save the requests in one.")
        return str(path)

    def _downloaded(self, fs: AbstractFileSystem, path: str) -> str:
        """The path of a temporary copy, which the first call makes.

        A web server need not serve ranges, and may hang up on a slow reader.
        """
        if self._download is None:
            self._download = tempfile.TemporaryDirectory(prefix="layerfeed-")
            fs.get_file(path, str(Path(self._download.name, _DOWNLOAD_NAME)))
        return str(Path(self._download.name, _DOWNLOAD_NAME))


def _checksum(value: str) -> int:
    digest = hashlib.blake2b(text.encode(value), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _parse(index: int, number: int, row: str) -> Line:
    """Read a row as far as its id. Checking the request in it is left to `openai.py`."""
    if text.has_invalid_bytes(row):
        return Line(index, number, fault="It is not UTF-8. Save the file in that encoding.")
    try:
        fields = json.loads(row)
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else "too large"
        return Line(index, number, fault=f"It is not valid JSON ({reason}). Correct it.")
    custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
    if type(custom_id) not in (str, int):  # `isinstance` would take true for a number.
        fault = 'It must be one JSON object, with a string as "custom_id".'
        return Line(index, number, fault=fault)
    return Line(index, number, custom_id, fields)
