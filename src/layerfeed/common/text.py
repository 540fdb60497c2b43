"""Turning the bytes of users' text files into text. JSON goes to `json.loads` as bytes.

Text is UTF-8, unless a byte order mark says that it is UTF-16, as Windows tools write it. The
mark is dropped, and line ends stay as they are. A byte that is not valid UTF-8 becomes a lone
surrogate, so the caller can refuse one line and go on. Damaged UTF-16 raises `UnicodeDecodeError`.
"""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator

_ERRORS = "surrogateescape"
_MARK = "\ufeff"
_MARK_SIZE = 3
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def decode(data: bytes | bytearray, errors: str | None = None) -> str:
    """The text of a whole file. With `errors="replace"`, any bytes at all will do."""
    encoding = _encoding_of(data)
    return data.decode(encoding, errors or _errors_for(encoding))


def decode_lines(file: io.BufferedReader) -> Iterator[str]:
    """The lines of a file of any size, each with its line end. Only a line feed ends a line.

    Any line may start with a mark, as it does where files were joined.
    """
    encoding = _encoding_of(file.peek(_MARK_SIZE)).removesuffix("-sig")
    with io.TextIOWrapper(file, encoding, _errors_for(encoding), newline="\n") as lines:
        for line in lines:
            if line != _MARK:  # That is all there is of an empty file.
                yield line.removeprefix(_MARK)


def read_standard_input() -> str:
    """All the text on standard input. Python decodes that itself, as the user's locale says."""
    return sys.stdin.read().removeprefix(_MARK)


def encode(text: str) -> bytes:
    """Decoded text as UTF-8, with the bytes that were not valid put back as they were."""
    return text.encode("utf-8", _ERRORS)


def has_invalid_bytes(text: str) -> bool:
    """Whether decoded text came from bytes that were not all valid."""
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


def without_mark(data: bytes) -> bytes:
    """UTF-8 that stays as bytes, less the mark that an editor may have put before it."""
    return data.removeprefix(codecs.BOM_UTF8)


def _errors_for(encoding: str) -> str:
    """Only UTF-8 can be put back as it was, and goes on in step after a bad byte."""
    return _ERRORS if encoding.startswith("utf-8") else "strict"


def _encoding_of(start: bytes | bytearray) -> str:
    # Given exactly three bytes, the function goes by the mark alone. Given two or four, it also
    # takes a zero byte for a sign of UTF-16, and a vocabulary may well begin with one.
    return json.detect_encoding(start[:_MARK_SIZE].ljust(_MARK_SIZE))
