"""One file of the disk cache: a range of a remote file, with a checksum for each block."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from layerfeed.common.errors import ChangedError
from layerfeed.storage.backends.direct_io import DirectFile
from layerfeed.storage.protocol import PAGE, PAGE_ALIGNED_FROM

_BLOCK = 1 << 16


class Entry(NamedTuple):
    """The checksums, padding, then the data. `key` names the remote file and its version."""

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
        """A large range has the same place in a page as in the remote file, for O_DIRECT."""
        checksums = 8 * -(-self.size // _BLOCK)
        return checksums + (
            (self.offset - checksums) % PAGE if self.size >= PAGE_ALIGNED_FROM else 0
        )

    def write(self, file: BinaryIO, data: memoryview) -> None:
        file.write(b"".join(self._checksums(0, data)).ljust(self._data_start, b"\0"))
        file.write(data)

    def read_into(self, offset: int, buffer: memoryview) -> bool:
        """Return False if the entry is gone, cut or altered."""
        start = offset - self.offset
        first, stop = start // _BLOCK, min(self.size, -(-(start + len(buffer)) // _BLOCK) * _BLOCK)
        aligned = (first * _BLOCK, stop) == (start, start + len(buffer))
        blocks = buffer if aligned else memoryview(bytearray(stop - first * _BLOCK))
        expected = memoryview(bytearray(8 * -(-len(blocks) // _BLOCK)))
        try:
            file = DirectFile(self.path)
            with file.raw:
                file.fill(8 * first, expected)
                file.fill(self._data_start + first * _BLOCK, blocks)
        except (OSError, ChangedError):
            return False
        if b"".join(self._checksums(first, blocks)) != expected:
            return False
        if not aligned:
            buffer[:] = blocks[start - first * _BLOCK :][: len(buffer)]
        return True

    def _checksums(self, first_block: int, data: memoryview) -> Iterator[bytes]:
        """Seeded with the key and the offset, so that good bytes in the wrong place fail too."""
        seed = int(self.key[:16], 16) + self.offset + first_block * _BLOCK
        for at in range(0, len(data), _BLOCK):
            digest = xxhash.xxh3_64_intdigest(data[at : at + _BLOCK], (seed + at) % 2**64)
            yield struct.pack("<Q", digest)
