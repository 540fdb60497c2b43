"""Where a tensor's bytes lie."""

from dataclasses import dataclass

from layerfeed.storage.extents import Extent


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
