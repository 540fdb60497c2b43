"""Products in which a tile of the matrix is expanded at a time, and torch multiplies by it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.weights.kernels import sliced
from layerfeed.weights.kernels.matrix import Task
from layerfeed.weights.recipes.evaluation import dequantize_rows

# Fills a tile with the part of the matrix that begins at this row and column.
Expand = Callable[[Tensor, int, int], object]

_ROW_TILE = 64  # The BLAS works on tiles of rows, and is fastest on whole ones.
_MOST_ROWS_ON_CPU = 256  # A small tile is still in the cache when it is multiplied.


def multiply_by_codec(task: Task) -> Tensor:
    """The plain path, for any format on any device: its own codec expands whole rows."""
    recipe, parts = task.matrix.recipe, task.matrix.parts
    assert recipe

    def expand(tile: Tensor, row: int, _: int) -> None:
        dequantize_rows(recipe, parts, row, tile)

    return in_tiles_of_rows(task, expand, recipe.granule)


def multiply_upcast(task: Task) -> Tensor:
    """For a 16-bit matrix on a CPU that multiplies float32 faster."""
    assert task.matrix.operands
    value = task.matrix.operands.codes

    def expand(tile: Tensor, row: int, _: int) -> None:
        tile.copy_(value[row : row + len(tile)])

    return in_tiles_of_rows(task, expand)


def in_tiles_of_rows(task: Task, expand: Expand, granule: int = 1) -> Tensor:
    """Multiply by tiles of whole stored rows, each of which begins at a multiple of `granule`."""
    rows, columns = task.matrix.shape
    memory, step = _room_for_lines(task, columns, rows, granule)

    def tiles() -> sliced.Slices:
        for start in range(0, rows, step):
            count = min(step, rows - start)
            tile = memory[: count * columns].view(count, columns)
            expand(tile, start, 0)
            yield slice(start, start + count), tile

    x = task.x.to(memory.dtype)
    if task.case.transposed:
        parts = ((some, functional.linear(x, tile)) for some, tile in tiles())
        return sliced.join(parts, rows, _result_dtype(task), dim=-1)
    return sliced.times_w(x, tiles(), rows, None, _result_dtype(task))


def in_tiles_of_columns(task: Task, expand: Expand, granule: int) -> Tensor:
    """`x @ M` by tiles of whole stored columns, so that each output is summed in one product."""
    rows, columns = task.matrix.shape
    memory, step = _room_for_lines(task, rows, columns, granule)
    x = task.x.to(memory.dtype)

    def products() -> sliced.Slices:
        for start in range(0, columns, step):
            count = min(step, columns - start)
            tile = memory[: rows * count].view(rows, count)
            expand(tile, 0, start)
            yield slice(start, start + count), x @ tile

    return sliced.join(products(), columns, _result_dtype(task), dim=-1)


def _room_for_lines(task: Task, length: int, count: int, granule: int) -> tuple[Tensor, int]:
    """The memory of a tile, and how many of the `count` rows or columns of that length it holds."""
    dtype = task.case.tile_dtype
    lines = len(task.tile) // (length * dtype.itemsize)
    if task.x.is_cpu:
        lines = min(lines, _MOST_ROWS_ON_CPU)
    if lines < count:
        if lines > _ROW_TILE:
            lines -= lines % _ROW_TILE
        lines = max(granule, lines - lines % granule)
    lines = min(lines, count)
    size = lines * length * dtype.itemsize
    if size > len(task.tile):  # The least that can be expanded is more than the budget's tile.
        return torch.empty(lines * length, dtype=dtype, device=task.x.device), lines
    return task.tile[:size].view(dtype), lines


def _result_dtype(task: Task) -> torch.dtype:
    return torch.float32 if task.keeps_sums else task.x.dtype
