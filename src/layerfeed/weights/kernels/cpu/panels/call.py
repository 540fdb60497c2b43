"""Preparing the operands of the product, and calling it."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.common.errors import UnsupportedError
from layerfeed.common.sizes import ceil_div, round_up
from layerfeed.common.wording import dtype_name
from layerfeed.weights import compat
from layerfeed.weights.kernels.cpu import by_columns, by_rows, calls, threads
from layerfeed.weights.kernels.cpu.job import CallFields
from layerfeed.weights.kernels.cpu.panels import decoding, product
from layerfeed.weights.kernels.cpu.panels.decoding import LINES, STEP
from layerfeed.weights.kernels.cpu.target import AMX, Target
from layerfeed.weights.kernels.matrix import KernelError, Task

_SUMS_IN_A_SHARE = 1 << 16  # They stay in the second cache.
_ROWS_IN_A_SHARE = 256
_PADDED_AT_ONCE = 1 << 19  # Activations, so that there is only one whole copy of them.


def multiply(target: Target, task: Task) -> Tensor:
    if target is AMX:
        _ask_for_amx()
    matrix, encoding = task.matrix, task.matrix.encoding
    assert encoding
    by_column, shape = encoding.rows_are_inputs, decoding.shape_of(encoding)
    outputs = matrix.shape[by_column]
    blocks = 2 if target is AMX and len(task.x) > LINES else 1
    tokens, inputs = round_up(len(task.x), blocks * LINES), round_up(task.x.shape[1], STEP)
    dtype = torch.float32 if task.keeps_sums else task.x.dtype
    span = 0 if by_column else by_rows.span_of(encoding, matrix.shape[1], target.lanes)
    function = calls.function(target, product.multiply, encoding, span, blocks, dtype_name(dtype))

    count = calls.threads_for(tokens * inputs * outputs)
    step = _outputs_in_a_share(task, outputs, tokens, count)
    size = count * (shape.size + 4 * step * tokens)
    memory = task.tile if size <= len(task.tile) else task.tile.new_empty(size)
    floats = by_columns.room_for_factors(encoding, calls.fields_of(matrix), decoding.STRIP)
    _factors, (factors,) = calls.zeros([count * floats])
    x = _in_tiles(task.x, tokens, inputs, is_left=by_column)
    result = x.new_empty((len(task.x), outputs), dtype=dtype)
    sizes = step, outputs, inputs, len(result), 0, tokens
    call = CallFields(memory.data_ptr(), *sizes, 0, x.data_ptr(), result.data_ptr(), factors, 0)
    threads.run(function, calls.job(matrix, call), count)
    return result


def _outputs_in_a_share(task: Task, outputs: int, tokens: int, count: int) -> int:
    """Whole panels. Unless one is too many, the sums of `count` threads fit in the tile."""
    encoding = task.matrix.encoding
    assert encoding
    shape = decoding.shape_of(encoding)
    best = min(ceil_div(outputs, count), _SUMS_IN_A_SHARE // tokens)
    if not encoding.rows_are_inputs:
        best = min(best, _ROWS_IN_A_SHARE)
    fitting = (len(task.tile) // count - shape.size) // (4 * tokens * shape.outputs)
    return min(round_up(best, shape.outputs), max(1, fitting) * shape.outputs)


def _in_tiles(x: Tensor, tokens: int, inputs: int, *, is_left: bool) -> Tensor:
    """A left operand has a token in each line, and a right one has a pair of inputs."""
    tiles = x.new_empty((tokens // LINES, inputs // STEP, LINES, LINES), dtype=torch.int32)
    height = round_up(ceil_div(_PADDED_AT_ONCE, inputs), 2 * LINES)
    for top in range(0, tokens, height):
        some, bottom = x[top : top + height], min(top + height, tokens)
        padding = 0, inputs - x.shape[1], 0, bottom - top - len(some)
        pairs = functional.pad(some, padding).contiguous().view(torch.int32)
        pairs = pairs.view(-1, LINES, inputs // STEP, LINES)
        order = (0, 2, 1, 3) if is_left else (0, 2, 3, 1)
        tiles[top // LINES : bottom // LINES] = pairs.permute(order)
    return tiles


@functools.cache
def _ask_for_amx() -> None:
    try:
        is_allowed = compat.ask_for_amx()
    except UnsupportedError as error:
        raise KernelError(str(error)) from error
    if not is_allowed:
        raise KernelError(
            "The system does not let programs use this CPU's AMX, so products of several tokens "
            "take a slower kernel. It needs Linux 5.16 or later, and a sandbox that allows it."
        )
