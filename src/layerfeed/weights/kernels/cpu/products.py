"""The fused products and the expansion: which function to generate, and how to call it."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from layerfeed.common.sizes import ceil_div, round_up
from layerfeed.common.wording import dtype_name
from layerfeed.weights.kernels import tiles
from layerfeed.weights.kernels.cpu import (
    by_columns,
    by_rows,
    calls,
    compiler,
    conversion,
    expansion,
    threads,
)
from layerfeed.weights.kernels.cpu.calls import Room
from layerfeed.weights.kernels.cpu.job import COUNTERS, CallFields, place_of
from layerfeed.weights.kernels.cpu.target import Target
from layerfeed.weights.kernels.matrix import Call, Task
from layerfeed.weights.recipes.encoding import Encoding

# By the number of registers: for so many tokens at once, the rows or the vectors that fit.
_HEIGHTS = {32: {1: 4, 2: 4, 4: 4, 6: 3, 8: 3}, 16: {1: 1, 2: 2, 4: 2}}
_VECTORS = {32: {1: 8, 2: 4, 4: 4, 6: 2, 8: 2}, 16: {1: 4, 2: 2, 4: 2}}
_VECTORS_OF_AWQ = 8  # For one token. Unlike GPTQ, it keeps no words in registers for later rows.
_WEIGHTS_IN_A_SHARE = 1 << 18
_PARTS_FOR_A_THREAD = 2
_COLUMNS_TOGETHER = 128
_INPUT, _X, _OUT, _RESULT, _FACTORS = map(place_of, ("input", "x", "out", "result", "factors"))
_CPU = torch.device("cpu")


class _Plan(NamedTuple):
    """The functions of a fused product, which takes `at_once` tokens by `size` rows or vectors."""

    read_input: compiler.Compiled
    multiply: compiler.Compiled
    write_result: compiler.Compiled
    at_once: int
    size: int


class _Fused:
    """A product for which all is worked out but the addresses of its input and its result.

    It must first be given room for its `floats`.
    """

    def __init__(self, target: Target, task: Task) -> None:
        matrix, x, transposed = task.matrix, task.x, task.case.transposed
        assert matrix.encoding
        tokens, inputs = x.shape
        outputs = matrix.shape[0 if transposed else 1]
        self._dtype = torch.float32 if task.keeps_sums else x.dtype
        plan = _plan(target, matrix.encoding, transposed, inputs, tokens, x.dtype, self._dtype)
        count = calls.threads_for(tokens * inputs * outputs)
        if transposed:
            step = round_up(max(1, min(_WEIGHTS_IN_A_SHARE // inputs, outputs // count)), plan.size)
        else:
            step = round_up(ceil_div(outputs, count), _COLUMNS_TOGETHER)
        # Shares that are read again for further tokens stay at `step`, to fit the second cache.
        parts = _PARTS_FOR_A_THREAD * count if tokens <= plan.at_once else outputs + 1
        call = CallFields(0, step, outputs, inputs, 0, 0, tokens, 0, 0, 0, 0, parts)
        self._job = calls.job(matrix, call)
        self._matrix, self._plan, self._count = matrix, plan, count

        strip = plan.size * target.lanes
        factors = by_columns.room_for_factors(matrix.encoding, calls.fields_of(matrix), strip)
        self.floats = [tokens * inputs, tokens * outputs, count * factors]

    def work_in(self, room: Room) -> None:
        job = self._job
        self._memory, (job[_X], job[_OUT], job[_FACTORS]) = room

    def __call__(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        job, plan = self._job, self._plan
        result = torch.empty(shape, dtype=self._dtype, device=_CPU)
        job[0], job[1] = COUNTERS
        job[_INPUT], job[_RESULT] = x.data_ptr(), result.data_ptr()
        plan.read_input.call_briefly(job)
        threads.run(plan.multiply, job, self._count)
        plan.write_result.call_briefly(job)
        return result


def multiply_fused(target: Target, task: Task) -> Tensor:
    """Decode each weight in a register, and multiply by it there."""
    outputs = task.matrix.shape[0 if task.case.transposed else 1]
    fused = _Fused(target, task)
    fused.work_in(calls.zeros(fused.floats))
    return fused(task.x.contiguous(), (len(task.x), outputs))


def prepare_fused(target: Target, task: Task) -> Call | None:
    """The same, to be called for many inputs. It works in the tile, and is None without the room.

    Memory of its own would add up over a model's matrices, and no budget counts it.
    """
    fused = _Fused(target, task)
    room = calls.room_in(task.tile, fused.floats)
    if room is None:
        return None
    fused.work_in(room)
    return fused


def multiply_expanded(target: Target, task: Task) -> Tensor:
    """Expand a tile that fits the cache, and let the BLAS multiply by it."""
    matrix, encoding = task.matrix, task.matrix.encoding
    assert encoding
    dtype = dtype_name(task.case.tile_dtype)
    by_column = encoding.rows_are_inputs
    if by_column:
        function = calls.function(target, expansion.whole_columns, encoding, dtype)
    else:
        span = by_rows.span_of(encoding, matrix.shape[1], target.lanes)
        function = calls.function(target, expansion.whole_rows, encoding, span, dtype)

    def expand(tile: Tensor, top: int, left: int) -> None:
        height, width = tile.shape
        count = calls.threads_for(height * width)
        step = round_up(ceil_div(height, count), 128 if by_column else 1)
        call = CallFields(tile.data_ptr(), step, height, width, top, left, 0, 0, 0, 0, 0, 0)
        threads.run(function, calls.job(matrix, call), count)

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
    at_once, size = _block(_sizes(target, encoding, transposed), tokens)
    order = target.lanes, False
    if transposed:
        span = by_rows.span_of(encoding, inputs, target.lanes)
        multiply = calls.function(target, by_rows.multiply, encoding, span, at_once, size)
        if encoding.bits == 4:
            order = span, True
    else:
        if at_once == 1 and encoding.packing == "awq":
            size = _VECTORS_OF_AWQ
        multiply = calls.function(target, by_columns.multiply, encoding, at_once, size)
    return _Plan(
        calls.function(target, conversion.read_input, dtype_name(dtype), *order),
        multiply,
        calls.function(target, conversion.write_result, dtype_name(result_dtype)),
        at_once,
        size,
    )


def _sizes(target: Target, encoding: Encoding, transposed: bool) -> dict[int, int]:
    if not transposed:
        return _VECTORS[target.registers]
    heights = _HEIGHTS[target.registers]
    # These need more registers to decode than the sums of eight tokens leave.
    if encoding.codes == "int4" or (encoding.codes, encoding.scales) == ("e4m3", "e8m0"):
        return {tokens: height for tokens, height in heights.items() if tokens < 8}
    return heights


def _block(sizes: dict[int, int], tokens: int) -> tuple[int, int]:
    """The fewest tokens at once that need no more rounds than the most would, and their size."""
    rounds = math.ceil(tokens / max(sizes))
    return next(each for each in sizes.items() if each[0] * rounds >= tokens)
