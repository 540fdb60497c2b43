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
_TOKENS_SUMMED_AT_ONCE = 256  # So is the product of this many, when it is added to the sums.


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
    gives_outputs = task.case.transposed
    memory, step = _room_for_lines(task, columns, rows, granule, gives_outputs=gives_outputs)

    def tiles() -> sliced.Slices:
        for start in range(0, rows, step):
            count = min(step, rows - start)
            tile = memory[: count * columns].view(count, columns)
            expand(tile, start, 0)
            yield slice(start, start + count), tile

    return _multiply_by(task, tiles(), rows, gives_outputs=gives_outputs)


def in_tiles_of_columns(task: Task, expand: Expand, granule: int) -> Tensor:
    """Multiply by tiles of whole stored columns, with which `x @ M` sums each output at once."""
    rows, columns = task.matrix.shape
    gives_outputs = not task.case.transposed
    memory, step = _room_for_lines(task, rows, columns, granule, gives_outputs=gives_outputs)

    def transposed_tiles() -> sliced.Slices:
        for start in range(0, columns, step):
            count = min(step, columns - start)
            tile = memory[: rows * count].view(rows, count)
            expand(tile, 0, start)
            yield slice(start, start + count), tile.T

    return _multiply_by(task, transposed_tiles(), columns, gives_outputs=gives_outputs)


def _multiply_by(task: Task, tiles: sliced.Slices, rows: int, *, gives_outputs: bool) -> Tensor:
    """Each row of a tile gives an output, or else takes an input."""
    x = task.x.to(task.case.tile_dtype)
    if gives_outputs:
        parts = ((some, functional.linear(x, tile)) for some, tile in tiles)
        return sliced.join(parts, rows, _result_dtype(task), dim=-1)
    if not x.is_cpu or len(x) <= _TOKENS_SUMMED_AT_ONCE:
        return sliced.times_w(x, tiles, rows, None, _result_dtype(task))
    sums = None
    for some, tile in tiles:
        if sums is None:
            sums = x.new_zeros((len(x), tile.shape[1]), dtype=torch.float32)
        for start in range(0, len(x), _TOKENS_SUMMED_AT_ONCE):
            tokens = slice(start, start + _TOKENS_SUMMED_AT_ONCE)
            sums[tokens].add_(x[tokens, some] @ tile)
    assert sums is not None
    return sums.to(_result_dtype(task))


def _room_for_lines(
    task: Task, length: int, count: int, granule: int, *, gives_outputs: bool
) -> tuple[Tensor, int]:
    """The memory of a tile, and how many of the `count` rows or columns of that length it holds."""
    dtype = task.case.tile_dtype
    lines = len(task.tile) // (length * dtype.itemsize)
    # Otherwise each tile is added to all the sums, so fewer are better.
    if task.x.is_cpu and gives_outputs:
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
