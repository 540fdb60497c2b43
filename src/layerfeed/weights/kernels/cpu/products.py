"""The fused products and the expansion: which function to generate, and how to call it."""

import ctypes
import functools
import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from layerfeed.pipeline.units import round_up
from layerfeed.weights.kernels import tiles
from layerfeed.weights.kernels.cpu import by_columns, by_rows, compiler, expansion, threads
from layerfeed.weights.kernels.cpu.job import COUNTERS, CallFields, MatrixFields
from layerfeed.weights.kernels.cpu.target import Target, cannot_compile
from layerfeed.weights.kernels.matrix import StoredMatrix, Task
from layerfeed.weights.recipes.encoding import Encoding, grid_of

# By the number of registers: for so many tokens at once, the rows or the vectors that fit.
_HEIGHTS = {32: {1: 4, 2: 4, 4: 4, 6: 3, 8: 3}, 16: {1: 2, 2: 2, 4: 2}}
_VECTORS = {32: {1: 8, 2: 4, 4: 4, 6: 2, 8: 2}, 16: {1: 4, 2: 2, 4: 2}}
_WORK_FOR_THREADS = 1 << 17  # With fewer multiplications, waking the threads takes longer.
_WEIGHTS_IN_A_SHARE = 1 << 18
_COLUMNS_TOGETHER = 128
_Job = ctypes.c_int64 * (len(COUNTERS) + len(MatrixFields._fields) + len(CallFields._fields))


def multiply_fused(target: Target, task: Task) -> Tensor:
    """Decode each weight in a register, and multiply by it there."""
    encoding = task.matrix.encoding
    assert encoding
    multiply = _by_rows if task.case.transposed else _by_columns
    return multiply(target, task.x, task.matrix, encoding)


def multiply_expanded(target: Target, task: Task) -> Tensor:
    """Expand a tile that fits the cache, and let the BLAS multiply by it."""
    matrix, encoding = task.matrix, task.matrix.encoding
    assert encoding
    dtype = str(task.case.tile_dtype).removeprefix("torch.")
    by_column = encoding.rows_are_inputs
    if by_column:
        function = _function(target, expansion.whole_columns, encoding, dtype)
    else:
        span = by_rows.span_of(encoding, matrix.shape[1], target.lanes)
        function = _function(target, expansion.whole_rows, encoding, span, dtype)

    def expand(tile: Tensor, top: int, left: int) -> None:
        height, width = tile.shape
        count = _threads_for(height * width)
        step = round_up(-(-height // count), 128 if by_column else 1)
        call = CallFields(tile.data_ptr(), step, 0, 0, 0, top, left, height, width)
        threads.run(function, _job(matrix, call), count)

    if by_column:
        return tiles.in_tiles_of_columns(task, expand, target.lanes)
    return tiles.in_tiles_of_rows(task, expand)


def _by_rows(target: Target, x: Tensor, matrix: StoredMatrix, encoding: Encoding) -> Tensor:
    rows, columns = matrix.shape
    tokens = x.shape[0]
    reorder, multiply, height = _plan_by_rows(target, encoding, columns, tokens)
    x = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    out = x.new_empty((tokens, rows))
    count = _threads_for(tokens * rows * columns)
    step = round_up(max(1, min(_WEIGHTS_IN_A_SHARE // columns, rows // count)), height)
    job = _job(matrix, CallFields(out.data_ptr(), step, x.data_ptr(), tokens, 0, 0, 0, 0, 0))
    if reorder:
        reorder.call(job)
    threads.run(multiply, job, count)
    return out


@functools.lru_cache(maxsize=1024)
def _plan_by_rows(
    target: Target, encoding: Encoding, columns: int, tokens: int
) -> tuple[compiler.Compiled | None, compiler.Compiled, int]:
    span = by_rows.span_of(encoding, columns, target.lanes)
    at_once, height = _block(_HEIGHTS[target.registers], tokens)
    reorder = None
    if encoding.bits == 4 and min(span, target.lanes) == 16:
        reorder = _function(target, by_rows.reorder, Encoding("e2m1"), span)
    return reorder, _function(target, by_rows.multiply, encoding, span, at_once, height), height


def _by_columns(target: Target, x: Tensor, matrix: StoredMatrix, encoding: Encoding) -> Tensor:
    rows, columns = matrix.shape
    tokens = x.shape[0]
    at_once, vectors = _block(_VECTORS[target.registers], tokens)
    multiply = _function(target, by_columns.multiply, encoding, at_once, vectors)
    x = x.float().contiguous()
    out = x.new_zeros((tokens, columns))
    count = _threads_for(tokens * rows * columns)
    factors = x
    if by_columns.depth_of(encoding) is None:
        factors = x.new_empty((count, _fields_of(matrix).blocks_down, 2, vectors, target.lanes))
    step = round_up(-(-columns // count), _COLUMNS_TOGETHER)
    call = CallFields(out.data_ptr(), step, x.data_ptr(), tokens, factors.data_ptr(), 0, 0, 0, 0)
    threads.run(multiply, _job(matrix, call), count)
    return out


def _block(sizes: dict[int, int], tokens: int) -> tuple[int, int]:
    """The fewest tokens at once that need no more rounds than the most would, and their size."""
    rounds = math.ceil(tokens / max(sizes))
    return next(each for each in sizes.items() if each[0] * rounds >= tokens)


def _threads_for(work: int) -> int:
    # All or one, since OpenMP ends the threads that a smaller team leaves out.
    return torch.get_num_threads() if work >= _WORK_FOR_THREADS else 1


@functools.cache
def _function(target: Target, write: Callable[..., None], *settings: object) -> compiler.Compiled:
    source = compiler.source_of(target, write, *settings)
    try:
        return compiler.load(target, source)
    except (OSError, RuntimeError) as error:
        raise cannot_compile(error) from error


def _job(matrix: StoredMatrix, call: CallFields[int]) -> ctypes.Array[ctypes.c_int64]:
    return _Job(*COUNTERS, *_fields_of(matrix), *call)


def _fields_of(matrix: StoredMatrix) -> MatrixFields[int]:
    fields = matrix.arguments
    if isinstance(fields, MatrixFields):
        return fields
    encoding, operands = matrix.encoding, matrix.operands
    assert encoding
    assert operands
    addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
    offset = matrix.recipe.codec.nested_offset if matrix.recipe else 0.0
    (offset_bits,) = struct.unpack("I", struct.pack("f", offset))
    sizes = *matrix.shape, encoding.row_bytes(matrix.shape[1])
    grid = grid_of(encoding, matrix.shape, operands)
    made: MatrixFields[int] = MatrixFields._make((*addresses, offset_bits, *sizes, *grid))
    matrix.arguments = made
    return made
