"""What a destination needs from each kind of place, and what the remote ones share."""

import io
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from layerfeed.storage.heartbeat import own_heartbeat
from layerfeed.storage.protocol import FileInfo
from layerfeed.storage.retrying_calls import RetryingCalls

BLOCK_BYTES = 16 << 20
_MOST_BLOCKS = 10_000  # S3 takes no more for one object.
Pieces = Iterable[bytes | bytearray]


class Target(ABC):
    """A place that holds files. Its calls block. Names are relative to it, and "" is the place."""

    @abstractmethod
    def list(self, folder: str) -> dict[str, int]:
        """The sizes of all the files in a folder and below it, by their names within it."""

    @abstractmethod
    def stat(self, name: str) -> FileInfo:
        """Describe a file, or raise `FileNotFoundError` or `IsADirectoryError`."""

    @abstractmethod
    def read(self, name: str, start: int, end: int) -> bytes:
        """Read a range that is not empty."""

    @abstractmethod
    def write(self, name: str, pieces: Pieces, size: int) -> None:
        """Write a file, replacing any of that name. `size` is a hint, and is 0 if unknown."""

    @abstractmethod
    def remove(self, names: Iterable[str]) -> None:
        """Remove files. One that is gone already is no error."""

    @abstractmethod
    def close(self) -> None: ...


class Block(NamedTuple):
    """One request's share of a file. `number` counts from 1."""

    number: int
    offset: int
    data: bytes
    is_last: bool


class RemoteTarget(Target):
    """A place to which a file goes in blocks, so that a fault costs one block and not the file."""

    def __init__(self, label: str) -> None:
        self._calls = RetryingCalls(label)

    def write(self, name: str, pieces: Pieces, size: int) -> None:
        least_mebibytes = size // _MOST_BLOCKS // (1 << 20) + 1
        blocks = _in_blocks(pieces, max(BLOCK_BYTES, least_mebibytes << 20))
        first = next(blocks)
        if first.is_last:
            self._put(name, first.data)
        else:
            self._upload(name, itertools.chain([first], blocks))

    def close(self) -> None:
        self._calls.close()

    @abstractmethod
    def _put(self, name: str, data: bytes) -> None:
        """Write a file of one block."""

    @abstractmethod
    def _upload(self, name: str, blocks: Iterator[Block]) -> None:
        """Write a file of several blocks, and publish none of it if `blocks` raises."""


class Body(io.RawIOBase):
    """The bytes of one request. It reports as they are sent, so a slow link is not a silent one."""

    def __init__(self, data: bytes) -> None:
        self._file = io.BytesIO(data)
        self._heartbeat = own_heartbeat()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int | None = -1) -> bytes:
        piece = self._file.read(size)
        self._heartbeat.report(self._file.tell())
        return piece


def sizes_under(prefix: str, found: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    """The sizes in what fsspec found, which may also hold a file of the folder's own name."""
    inside = (path for path in found if path.startswith(prefix))
    return {path.removeprefix(prefix): found[path]["size"] for path in inside}


def _in_blocks(pieces: Pieces, block_bytes: int) -> Iterator[Block]:
    """Cut pieces into blocks. All but the last have one size, as R2 and GCS demand."""
    waiting = bytearray()
    done = 0
    for piece in pieces:
        waiting += piece
        while len(waiting) > block_bytes:
            data = bytes(memoryview(waiting)[:block_bytes])
            del waiting[:block_bytes]
            yield Block(done + 1, done * block_bytes, data, is_last=False)
            done += 1
    yield Block(done + 1, done * block_bytes, bytes(waiting), is_last=True)
