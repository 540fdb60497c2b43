"""Preparing the operands of the product, and calling it."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.pipeline.units import round_up
from layerfeed.weights.kernels.cpu import by_columns, by_rows, calls, threads
from layerfeed.weights.kernels.cpu.amx import panels, product
from layerfeed.weights.kernels.cpu.amx.panels import LINES, STEP
from layerfeed.weights.kernels.cpu.job import CallFields
from layerfeed.weights.kernels.cpu.target import AMX
from layerfeed.weights.kernels.matrix import KernelError, Task

_SUMS_IN_A_SHARE = 1 << 16  # They stay in the second cache.
_ROWS_IN_A_SHARE = 256


def multiply(task: Task) -> Tensor:
    if not _is_allowed():
        raise KernelError(
            "The system does not let programs use this CPU's AMX, so products of several tokens "
            "take a slower kernel. It needs Linux 5.16 or later, and a sandbox that allows it."
        )
    matrix, encoding = task.matrix, task.matrix.encoding
    assert encoding
    by_column, shape = encoding.rows_are_inputs, panels.shape_of(encoding)
    outputs = matrix.shape[by_column]
    blocks = 1 if len(task.x) <= LINES else 2
    tokens, inputs = round_up(len(task.x), blocks * LINES), round_up(task.x.shape[1], STEP)
    dtype = torch.float32 if task.keeps_sums else task.x.dtype
    span = 0 if by_column else by_rows.span_of(encoding, matrix.shape[1], AMX.lanes)
    function = calls.function(AMX, product.multiply, encoding, span, blocks, calls.name_of(dtype))

    count = calls.threads_for(tokens * inputs * outputs)
    step = min(-(-outputs // count), _SUMS_IN_A_SHARE // tokens)
    step = round_up(step if by_column else min(step, _ROWS_IN_A_SHARE), shape.outputs)
    size = count * (shape.size + 4 * step * tokens)
    memory = task.tile if size <= len(task.tile) else task.tile.new_empty(size)
    floats = by_columns.room_for_factors(encoding, calls.fields_of(matrix), panels.STRIP)
    _factors, (factors,) = calls.zeros([count * floats])
    x = _in_tiles(task.x, tokens, inputs, is_left=by_column)
    result = x.new_empty((tokens, round_up(outputs, LINES)), dtype=dtype)
    sizes = step, result.shape[1], inputs, 0, 0, tokens
    call = CallFields(memory.data_ptr(), *sizes, 0, x.data_ptr(), result.data_ptr(), factors)
    threads.run(function, calls.job(matrix, call), count)
    return result[: len(task.x), :outputs].contiguous()


def _in_tiles(x: Tensor, tokens: int, inputs: int, *, is_left: bool) -> Tensor:
    """A left operand has a token in each line, and a right one has a pair of inputs."""
    padded = functional.pad(x, (0, inputs - x.shape[1], 0, tokens - len(x))).contiguous()
    pairs = padded.view(torch.int32).view(tokens // LINES, LINES, inputs // STEP, LINES)
    return pairs.permute((0, 2, 1, 3) if is_left else (0, 2, 3, 1)).contiguous()


@functools.cache
def _is_allowed() -> bool:
    """Linux ends a process that uses the tile registers without asking first."""
    return bool(torch.cpu._init_amx())
