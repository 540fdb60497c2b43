"""A range of a file, and reading one into memory of its own."""

from typing import NamedTuple

from layerfeed.storage.protocol import FileInfo, Store


class Extent(NamedTuple):
    file: FileInfo
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


async def read_bytes(store: Store, file: FileInfo, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    if size:
        await store.read_into(file, offset, memoryview(data))
    return data
