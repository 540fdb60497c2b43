"""A JSONL file of requests, read as a stream."""

import codecs
import contextlib
import hashlib
import io
import json
import tempfile
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from fsspec.utils import infer_compression

from layerfeed.common.errors import LayerfeedError, OptionError, StoreError
from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.urls import redact

_BLOCK = 4 << 20


@dataclass(frozen=True)
class Line:
    """`index` counts rows from 0, and `number` all lines from 1."""

    index: int
    number: int
    custom_id: str | int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None


class Input:
    """It is read twice, and 16 bytes of each row are kept: to know the job, and repeated ids."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options, self.label = url, options, redact(url)
        self._download: tempfile.TemporaryDirectory[str] | None = None
        digest, names, has_a_request = hashlib.sha256(), array("Q"), False
        self._checksums = array("Q")
        for index, (number, text) in enumerate(self._texts()):
            digest.update(text + b"\n")
            self._checksums.append(_checksum(text))
            name = _parse(index, number, text).custom_id
            has_a_request |= name is not None
            names.append(_checksum(repr(name if name is not None else (index,)).encode()))
        if len(names) > 1 and not has_a_request:
            raise OptionError(
                f'No line of {self.label} is an object with a "custom_id". Give one on each line.'
            )
        self.digest, self.count = digest.digest(), len(names)
        self._is_repeat = np.ones(self.count, dtype=bool)
        self._is_repeat[np.unique(np.asarray(names), return_index=True)[1]] = False

    def close(self) -> None:
        if self._download:
            self._download.cleanup()

    def lines(self, skipped: bytearray) -> Iterator[Line]:
        """The rows whose byte in `skipped` is zero."""
        count = 0
        for index, (number, text) in enumerate(self._texts()):
            if index >= self.count or self._checksums[index] != _checksum(text):
                count = -1
                break
            count += 1
            if not skipped[index]:
                line = _parse(index, number, text)
                if self._is_repeat[index]:
                    fault = f"An earlier line has the custom_id {line.custom_id!r}. Give another."
                    line = Line(index, number, fault=fault)
                yield line
        if count != self.count:
            raise OptionError(
                f"{self.label} changed while the job ran. Restore it, and run the same command."
            )

    def _texts(self) -> Iterator[tuple[int, bytes]]:
        try:
            with self._open() as file:
                lines: Any = file
                if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):  # PowerShell's.
                    lines = map(str.encode, io.TextIOWrapper(file, "utf-16", newline="\n"))
                for number, line in enumerate(lines, 1):
                    if text := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield number, text
        except LayerfeedError:
            raise
        except Exception as error:
            reason = "it does not exist" if isinstance(error, FileNotFoundError) else error
            raise StoreError(
                f"Cannot read {self.label}: {redact(str(reason))}. Check the name and the "
                "credentials, and run the command again."
            ) from None

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.BufferedReader]:
        with contextlib.ExitStack() as stack:
            if "://" in self._url:
                fs, path = fsspec.core.url_to_fs(
                    self._url, skip_instance_cache=True, **self._options
                )
                stack.callback(close_file_system, fs)
            else:
                fs, path = fsspec.filesystem("file"), str(local := Path(self._url).expanduser())
                if self._url == "-" or (local.exists() and not local.is_file()):
                    raise OptionError(f"{self.label} is not a file. Save the requests in one.")
            # A web server need not serve ranges, and may hang up on a slow reader.
            if self._url.lower().startswith(("http://", "https://")):
                self._download = self._download or _download(fs, path)
                fs, path = fsspec.filesystem("file"), str(Path(self._download.name, "input"))
            compression = infer_compression(self._url.partition("?")[0])
            file = stack.enter_context(fs.open(path, "rb", _BLOCK, compression=compression))
            yield io.BufferedReader(file, _BLOCK)


def _download(fs: Any, path: str) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="layerfeed-")
    fs.get_file(path, str(Path(folder.name, "input")))
    return folder


def _checksum(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def _parse(index: int, number: int, text: bytes) -> Line:
    try:
        fields = json.loads(text.decode())
    except UnicodeDecodeError:
        return Line(index, number, fault="It is not UTF-8. Save the file in that encoding.")
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too large")
        return Line(index, number, fault=f"It is not valid JSON ({reason}). Correct it.")
    name = fields.get("custom_id") if isinstance(fields, dict) else None
    if type(name) not in (str, int):
        return Line(
            index, number, fault='It must be one JSON object, with a string as "custom_id".'
        )
    return Line(index, number, name, fields)
