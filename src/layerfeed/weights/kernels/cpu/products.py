"""The fused products and the expansion: which function to generate, and how to call it."""

import ctypes
import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from layerfeed.pipeline.units import CACHE_LINE, round_up
from layerfeed.weights.kernels import tiles
from layerfeed.weights.kernels.cpu import (
    by_columns,
    by_rows,
    compiler,
    conversion,
    expansion,
    threads,
)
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


class _Plan(NamedTuple):
    """The functions of a fused product. `size` is the rows or the vectors that it takes at once."""

    read_input: compiler.Compiled
    multiply: compiler.Compiled
    write_result: compiler.Compiled
    size: int
    looks_factors_up: bool


def multiply_fused(target: Target, task: Task) -> Tensor:
    """Decode each weight in a register, and multiply by it there."""
    matrix, x, transposed = task.matrix, task.x.contiguous(), task.case.transposed
    tokens, inputs = x.shape
    outputs = matrix.shape[0 if transposed else 1]
    dtype = torch.float32 if task.keeps_sums else x.dtype
    plan = _plan(target, matrix.encoding, transposed, inputs, tokens, x.dtype, dtype)
    count = _threads_for(tokens * inputs * outputs)
    if transposed:
        step = round_up(max(1, min(_WEIGHTS_IN_A_SHARE // inputs, outputs // count)), plan.size)
    else:
        step = round_up(-(-outputs // count), _COLUMNS_TOGETHER)

    sizes = [tokens * inputs, tokens * outputs, 0]
    if plan.looks_factors_up:
        sizes[2] = count * _fields_of(matrix).blocks_down * 2 * plan.size * target.lanes
    _memory, (wide_x, out, factors) = _zeros(sizes)
    result = torch.empty((tokens, outputs), dtype=dtype, device="cpu")
    addresses = x.data_ptr(), wide_x, result.data_ptr(), factors
    job = _job(matrix, CallFields(out, step, outputs, inputs, 0, 0, tokens, *addresses))
    plan.read_input.call_briefly(job)
    threads.run(plan.multiply, job, count)
    plan.write_result.call_briefly(job)
    return result


def multiply_expanded(target: Target, task: Task) -> Tensor:
    """Expand a tile that fits the cache, and let the BLAS multiply by it."""
    matrix, encoding = task.matrix, task.matrix.encoding
    assert encoding
    dtype = _name_of(task.case.tile_dtype)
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
        call = CallFields(tile.data_ptr(), step, height, width, top, left, 0, 0, 0, 0, 0)
        threads.run(function, _job(matrix, call), count)

    if by_column:
        return tiles.in_tiles_of_columns(task, expand, target.lanes)
    return tiles.in_tiles_of_rows(task, expand)


@functools.lru_cache(maxsize=1024)
def _plan(
    target: Target,
    encoding: Encoding,
    transposed: bool,
    inputs: int,
    tokens: int,
    dtype: torch.dtype,
    result_dtype: torch.dtype,
) -> _Plan:
    at_once, size = _block((_HEIGHTS if transposed else _VECTORS)[target.registers], tokens)
    order = target.lanes, False
    if transposed:
        span = by_rows.span_of(encoding, inputs, target.lanes)
        multiply = _function(target, by_rows.multiply, encoding, span, at_once, size)
        if encoding.bits == 4:
            order = span, True
    else:
        multiply = _function(target, by_columns.multiply, encoding, at_once, size)
    return _Plan(
        _function(target, conversion.read_input, _name_of(dtype), *order),
        multiply,
        _function(target, conversion.write_result, _name_of(result_dtype)),
        size,
        looks_factors_up=not transposed and by_columns.depth_of(encoding) is None,
    )


def _zeros(counts: list[int]) -> tuple[object, list[int]]:
    """Room for so many floats each: what keeps it alive, and addresses at the start of a line."""
    sizes = [round_up(4 * count, CACHE_LINE) for count in counts]
    memory = bytearray(sum(sizes) + CACHE_LINE)
    first = round_up(ctypes.addressof(ctypes.c_char.from_buffer(memory)), CACHE_LINE)
    return memory, list(itertools.accumulate(sizes[:-1], initial=first))


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
