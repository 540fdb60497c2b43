"""Letting a blocking parser, such as zipfile or pickle, read a small share of a remote file."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

from layerfeed.storage.extents import read_bytes
from layerfeed.storage.protocol import FileInfo, Store

T = TypeVar("T")
MAX_TABLE_BYTES = 100_000_000
_BLOCK = 1 << 14


class _NotFetchedError(Exception):
    """The parser wants bytes that are not here yet. The arguments are their offset and size."""


class SparseFile(io.RawIOBase):
    """A file of which only the ranges that a parser has asked for are here."""

    def __init__(self, store: Store, file: FileInfo) -> None:
        self._store = store
        self._file = file
        self._parts: dict[int, bytearray] = {}
        self._position = 0

    async def parse(self, parser: Callable[[], T]) -> T:
        """Run a parser that reads this file. When it misses bytes, fetch them and run it again."""
        while True:
            try:
                self._position = 0
                return parser()
            except _NotFetchedError as missed:
                offset, size = missed.args
            fetched = sum(map(len, self._parts.values()))
            if fetched + size > MAX_TABLE_BYTES:
                raise ValueError("its tensor table is over the limit of 100 MB")
            # Each fetch doubles what is here, so that the parser is run only a few times.
            size = min(max(size, fetched, _BLOCK), self._file.size - offset)
            self._parts[offset] = await read_bytes(self._store, self._file, offset, size)

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if not size:
            return b""
        for offset, part in self._parts.items():
            at = self._position - offset
            if 0 <= at <= len(part) - size:
                self._position += size
                return bytes(part[at : at + size])
        raise _NotFetchedError(self._position, size)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def seekable(self) -> bool:
        return True
