"""A range of a file, and reading one into memory of its own."""

from typing import NamedTuple

from layerfeed.storage.protocol import FileInfo, Store


class Extent(NamedTuple):
    """`size` bytes of one version of a file, from `offset` on."""

    file: FileInfo
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


async def read_bytes(store: Store, file: FileInfo, offset: int, size: int) -> bytearray:
    """Read a range into a new buffer. An empty range makes no request."""
    data = bytearray(size)
    if size:
        await store.read_into(file, offset, memoryview(data))
    return data
