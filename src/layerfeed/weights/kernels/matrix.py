"""What a kernel is given: a matrix as it is stored, and a description of the product."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from layerfeed.weights.recipes.encoding import Encoding, Operands
from layerfeed.weights.recipes.graph import Parts, Quantized

HALF = {torch.bfloat16: Encoding("bfloat16"), torch.float16: Encoding("float16")}
TILE_ON_CPU = 8 << 20
TILE_ON_DEVICE = 512 << 20  # It holds the largest matrix of a 70B model.


@dataclass(eq=False, slots=True)
class StoredMatrix:
    """The real tensors of a quantized or 16-bit matrix, which may lie in the ring.

    `encoding` and `operands` are None for a format that only its own codec can read. `recipe` is
    None for a matrix that is not quantized.
    """

    shape: tuple[int, int]
    device_type: str
    encoding: Encoding | None
    operands: Operands | None
    recipe: Quantized | None = None
    parts: Parts = field(default_factory=dict)
    arguments: object = None  # What a kernel has worked out from the above, for its next call.

    @classmethod
    def quantized(cls, recipe: Quantized, parts: Parts) -> Self:
        rows, columns = recipe.meta.shape
        codec = recipe.codec
        device_type = next(iter(parts.values())).device.type
        operands = codec.operands(parts) if codec.encoding else None
        return cls((rows, columns), device_type, codec.encoding, operands, recipe, parts)

    @classmethod
    def half(cls, value: Tensor) -> Self:
        """A contiguous bfloat16 or float16 matrix on the CPU."""
        rows, columns = value.shape
        return cls((rows, columns), "cpu", HALF[value.dtype], Operands(value))


class Case(NamedTuple):
    """All that the choice of a kernel depends on.

    The product is `x @ M.T` if `transposed`, and else `x @ M`, for the stored matrix M. `x` has
    `tokens` rows of `dtype`. `device_type` is None if M lies on the CPU and `x` does not.
    `tile_dtype` is the one in which the device multiplies `dtype` fastest.
    """

    device_type: str | None
    encoding: Encoding | None
    is_quantized: bool
    transposed: bool
    tokens: int
    dtype: torch.dtype
    tile_dtype: torch.dtype


class Task(NamedTuple):
    """One product. `tile` is the bytes that its kernel may write to.

    The result may be in float32, and must be if `keeps_sums`, since more will be added to it.
    Otherwise it has the dtype of `x`.
    """

    x: Tensor
    matrix: StoredMatrix
    case: Case
    tile: Tensor
    keeps_sums: bool


# It takes a contiguous input with the elements of a task's `x`, and the shape to give the result.
Call = Callable[[Tensor, tuple[int, ...]], Tensor]


class KernelError(Exception):
    """A kernel cannot run here. The message names the cause and a cure."""


class Kernel(NamedTuple):
    """A row of the table of kernels.

    `device_type` is None for one that runs anywhere. It has no use for a tile of more than
    `largest_tile` bytes, and takes little other memory than a copy of `x` and its result.
    Once it has multiplied for a task, `prepare` may give a call that repeats that with less Python.
    """

    name: str
    device_type: str | None
    supports: Callable[[Case], bool]
    multiply: Callable[[Task], Tensor]
    largest_tile: int = 0
    prepare: Callable[[Task], Call | None] | None = None
