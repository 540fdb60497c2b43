"""The steps that codecs share. They work in bytes and in place, and upload no constant.

So they make few temporaries, and the host never waits for a GPU.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor


def nibbles(packed: Tensor, dim: int) -> Tensor:
    """Split bytes into their low and high halves, which follow each other in a new `dim`."""
    shape = (*packed.shape[:dim], 2, *packed.shape[dim:])
    halves = packed.new_empty(shape)
    torch.bitwise_and(packed, 15, out=halves.select(dim, 0))
    torch.bitwise_right_shift(packed, 4, out=halves.select(dim, 1))
    return halves


def bytes_of(words: Tensor) -> Tensor:
    """The four bytes of each word, the lowest first, in a new last dimension."""
    return words.unsqueeze(-1).view(torch.uint8)


def across(words: Tensor, bits: int) -> Tensor:
    """Each word of a matrix becomes columns of 4 or 8 bits, the lowest bits first."""
    codes = bytes_of(words)
    return (nibbles(codes, 3) if bits == 4 else codes).flatten(1)


def down(words: Tensor, bits: int) -> Tensor:
    """Each word of a matrix becomes rows of 4 or 8 bits, the lowest bits first."""
    codes = bytes_of(words).transpose(1, 2)
    return (nibbles(codes, 2) if bits == 4 else codes).flatten(0, -2)


def for_each_block(
    change: Callable[[Tensor, Tensor], object],
    matrix: Tensor,
    values: Tensor,
    block: tuple[int, int],
) -> None:
    """Change a matrix in place by one value for each block. Its edges may cut the blocks."""
    for rows, row_blocks, height in _runs(matrix.shape[0], block[0]):
        for columns, column_blocks, width in _runs(matrix.shape[1], block[1]):
            blocks = matrix[rows, columns].unflatten(1, (-1, width)).unflatten(0, (-1, height))
            change(blocks, values[row_blocks, None, column_blocks, None])


def _runs(size: int, side: int) -> Iterator[tuple[slice, slice, int]]:
    """The lines, the blocks and their side: of the whole blocks, and then of one that is cut."""
    whole, rest = divmod(size, side)
    if whole:
        yield slice(0, size - rest), slice(0, whole), side
    if rest:
        yield slice(size - rest, size), slice(whole, whole + 1), rest


@contextlib.contextmanager
def at_most_float32(out: Tensor) -> Iterator[Tensor]:
    """Where to expand a format whose weights are defined as products in float32."""
    if out.dtype != torch.float64:
        yield out
        return
    narrow = torch.empty_like(out, dtype=torch.float32)
    yield narrow
    out.copy_(narrow)
