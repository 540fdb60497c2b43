"""Launching the Triton kernels: a fused product for a few tokens, and expanded tiles for many."""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerfeed.weights.kernels import tiles
from layerfeed.weights.kernels.gpu.blocking import blocking_of, steps_of_a_program
from layerfeed.weights.kernels.gpu.trial import Trial
from layerfeed.weights.kernels.matrix import Case, StoredMatrix, Task
from layerfeed.weights.recipes.encoding import grid_of

# Each token decodes the matrix again. Expanding it, and reading that back, moves nine times the
# bytes of 4-bit codes and five times those of 8-bit ones.
_MOST_FUSED_TOKENS = {4: 8, 8: 4}
_COLUMN_GRANULE = 16  # Triton stores whole vectors only if a tile's width is a multiple of this.

TRIAL = Trial(
    "Triton",
    "They need a C compiler and Triton 3.4 or later, which `pip install 'torch>=2.8'` brings on "
    "Linux. On Windows, install triton-windows.",
)


class _Arguments(NamedTuple):
    """The matrix, as both kernels take it."""

    codes: Tensor
    scales: Tensor
    global_scale: Tensor | None
    zeros: Tensor | None
    groups: Tensor | None
    rows: int
    columns: int
    code_stride: int
    scale_rows: int
    scale_columns: int


@functools.cache
def _programs() -> ModuleType:
    """Triton is imported only now, since it takes time and may be missing."""
    return importlib.import_module("layerfeed.weights.kernels.gpu.programs")


def _launcher(kernel: Any, *grid: int) -> Callable[..., object]:
    # Triton 3.9 warns unless this is given, since later releases no longer fuse by default.
    return functools.partial(kernel[grid], enable_fp_fusion=True)


def _can_expand(case: Case) -> bool:
    return case.is_quantized and case.encoding is not None and case.encoding.packing != "flat"


def _can_fuse(case: Case) -> bool:
    if case.encoding is None or not _can_expand(case):
        return False
    return case.tokens <= _MOST_FUSED_TOKENS[case.encoding.bits]


def multiply_fused(task: Task) -> Tensor:
    x, matrix, transposed = task.x.contiguous(), task.matrix, task.case.transposed
    assert matrix.encoding
    blocking = blocking_of(matrix.encoding)
    rows, columns = matrix.shape
    down, across = math.ceil(rows / blocking.rows), math.ceil(columns / blocking.columns)
    output_blocks, input_blocks = (down, across) if transposed else (across, down)
    steps = steps_of_a_program(output_blocks, input_blocks)
    shares = math.ceil(input_blocks / steps)
    sums = x.new_empty((shares, len(x), rows if transposed else columns), dtype=torch.float32)
    # The programs for one block's tokens are neighbours, so they find its codes in the cache.
    launch = _launcher(_programs().multiply, len(x) * output_blocks, shares)
    with torch.cuda.device_of(x):
        launch(_as_bits(x), sums, len(x), steps, *_arguments(matrix), blocking, transposed)
    # Atomic additions would save this launch, but their order varies from run to run.
    return sums[0] if shares == 1 else sums.sum(0, dtype=torch.float32)


def multiply_in_tiles(task: Task) -> Tensor:
    matrix = task.matrix
    assert matrix.encoding
    blocking = blocking_of(matrix.encoding)

    def expand(tile: Tensor, row: int, column: int) -> None:
        height, width = tile.shape
        down = _blocks_touched(row, height, blocking.rows)
        across = _blocks_touched(column, width, blocking.columns)
        launch = _launcher(_programs().expand, down * across)
        with torch.cuda.device_of(tile):
            launch(
                _as_bits(tile), row, column, height, width, across, *_arguments(matrix), blocking
            )

    if task.case.transposed:
        return tiles.in_tiles_of_rows(task, expand)
    return tiles.in_tiles_of_columns(task, expand, _COLUMN_GRANULE)


def _blocks_touched(start: int, count: int, side: int) -> int:
    return (start + count - 1) // side - start // side + 1


def _as_bits(tensor: Tensor) -> Tensor:
    """Cards before Ampere cannot convert bfloat16, so the kernels take its bits as int16."""
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def _arguments(matrix: StoredMatrix) -> _Arguments:
    if isinstance(matrix.arguments, _Arguments):
        return matrix.arguments
    encoding, operands = matrix.encoding, matrix.operands
    assert encoding
    assert operands
    assert operands.scales is not None
    rows, columns = matrix.shape
    # Triton refuses even a pointer to FP8 on a card that lacks it.
    unit = torch.int32 if encoding.codes in ("int4", "uint8") else torch.uint8
    scale_rows, scale_columns = grid_of(encoding, matrix.shape, operands)
    arguments = matrix.arguments = _Arguments(
        operands.codes.view(unit),
        _as_bits(operands.scales),
        operands.global_scale,
        operands.zeros,
        operands.groups,
        rows,
        columns,
        code_stride=encoding.row_bytes(columns) // unit.itemsize,
        scale_rows=scale_rows,
        scale_columns=scale_columns,
    )
    return arguments


KERNELS = (
    TRIAL.kernel("Triton, fused", _can_fuse, multiply_fused, uses_tile=False),
    TRIAL.kernel("Triton, in tiles", _can_expand, multiply_in_tiles, uses_tile=True),
)
