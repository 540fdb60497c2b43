"""One file of the disk cache: a range of a remote file, with a checksum for each block."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from layerfeed.common.errors import ChangedError
from layerfeed.common.sizes import ceil_div
from layerfeed.storage.backends.direct_io import DirectFile
from layerfeed.storage.protocol import PAGE, PAGE_ALIGNED_FROM

_BLOCK = 1 << 16
_CHECKSUM = struct.Struct("<Q")


class Entry(NamedTuple):
    """A range of a remote file, and the file in the cache that holds it or would.

    That file has the checksums, padding, and then the data. `key` names the remote file and its
    version.
    """

    folder: Path
    key: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    @property
    def path(self) -> Path:
        return self.folder / self.key / f"{self.offset}-{self.size}.range"

    @property
    def file_size(self) -> int:
        return self._data_start + self.size

    @property
    def _data_start(self) -> int:
        """Where the data begins in the entry's file.

        A large range has the same place in a page as in the remote file, which O_DIRECT needs.
        """
        checksums_size = _CHECKSUM.size * _blocks_in(self.size)
        if self.size < PAGE_ALIGNED_FROM:
            return checksums_size
        return checksums_size + (self.offset - checksums_size) % PAGE

    def write(self, file: BinaryIO, data: memoryview) -> None:
        file.write(b"".join(self._checksums(0, data)).ljust(self._data_start, b"\0"))
        file.write(data)

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Fill the buffer from `offset` of the remote file on.

        Return False if the entry is gone, cut or altered. Only whole blocks can be checked, so a
        range that begins or ends inside one is read by way of another buffer.
        """
        start = offset - self.offset
        stop = start + len(buffer)
        first_block = start // _BLOCK
        blocks_start = first_block * _BLOCK
        blocks_stop = min(self.size, _blocks_in(stop) * _BLOCK)
        aligned = (blocks_start, blocks_stop) == (start, stop)
        blocks = buffer if aligned else memoryview(bytearray(blocks_stop - blocks_start))
        expected = memoryview(bytearray(_CHECKSUM.size * _blocks_in(len(blocks))))
        try:
            file = DirectFile(self.path)
            with file.raw:
                file.fill(_CHECKSUM.size * first_block, expected)
                file.fill(self._data_start + blocks_start, blocks)
        except (OSError, ChangedError):
            return False
        if b"".join(self._checksums(first_block, blocks)) != expected:
            return False
        if not aligned:
            buffer[:] = blocks[start - blocks_start : stop - blocks_start]
        return True

    def _checksums(self, first_block: int, data: memoryview) -> Iterator[bytes]:
        """The checksum of each block.

        Each is seeded with the key and the offset, so that good bytes in the wrong place fail too.
        """
        seed = int(self.key[:16], 16) + self.offset + first_block * _BLOCK
        for at in range(0, len(data), _BLOCK):
            digest = xxhash.xxh3_64_intdigest(data[at : at + _BLOCK], (seed + at) % 2**64)
            yield _CHECKSUM.pack(digest)


def _blocks_in(size: int) -> int:
    return ceil_div(size, _BLOCK)
