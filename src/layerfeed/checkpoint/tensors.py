"""Where a tensor's bytes lie."""

from dataclasses import dataclass
from typing import NamedTuple

from layerfeed.storage.protocol import FileInfo, Store


class Extent(NamedTuple):
    file: FileInfo
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """`dtype` is torch's name for it. `strides` count elements, and None means row-major."""

    extent: Extent
    dtype: str
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


def elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


async def read_bytes(store: Store, file: FileInfo, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    if size:
        await store.read_into(file, offset, memoryview(data))
    return data
