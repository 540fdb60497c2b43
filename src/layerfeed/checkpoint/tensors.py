"""Where a tensor's bytes lie."""

from dataclasses import dataclass

from layerfeed.storage.extents import Extent


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """One tensor of a checkpoint, as its file's header describes it.

    `dtype` is torch's name for the type. `strides` count elements, and None means row-major.
    """

    extent: Extent
    dtype: str
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


def elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last, with any that its strides skip."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
