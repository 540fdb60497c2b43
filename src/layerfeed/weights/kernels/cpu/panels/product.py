"""Generating the product: decode a panel, and multiply all tokens by it while it is cached."""

import contextlib

from layerfeed.weights.kernels.cpu.conversion import rounded
from layerfeed.weights.kernels.cpu.emitter import F32, Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.kernels.cpu.panels import decoding, in_tiles, in_vectors
from layerfeed.weights.kernels.cpu.panels.decoding import LINES, Part
from layerfeed.weights.kernels.cpu.panels.operands import Operands, tile_of_sums
from layerfeed.weights.kernels.cpu.target import AMX
from layerfeed.weights.recipes.encoding import Encoding


def multiply(emit: Function, encoding: Encoding, span: int, blocks: int, dtype: str) -> None:
    """Write `result` in `dtype`. AMX takes one or two `blocks` of tokens at once.

    The job's `tokens` and `width` are padded to whole blocks and steps. The result is not: it has
    `top` rows of `height` outputs.
    """
    job, shape, on_amx = emit.job, decoding.shape_of(encoding), emit.target is AMX
    memory = job.out.offset(emit.thread_number * (job.step * job.tokens * 4 + shape.size))
    sums = memory.offset(shape.size)
    panel: decoding.OfRows | decoding.OfColumns
    if encoding.rows_are_inputs:
        panel = decoding.OfColumns(emit, encoding, memory)
        outputs, inputs = emit.matrix.columns, emit.matrix.rows
    else:
        panel = decoding.OfRows(emit, encoding, span, memory)
        outputs, inputs = emit.matrix.rows, emit.matrix.columns

    with (
        in_tiles.registers(emit, sums) if on_amx else contextlib.nullcontext(),
        emit.shares(outputs) as (start, stop),
    ):
        with emit.loop(0, job.step * job.tokens, LINES) as at:
            sums.store(at, emit.floats(0, LINES))
        with (
            emit.loop(0, inputs, shape.inputs) as first_input,
            emit.loop(start, stop, shape.outputs) as first,
        ):
            goes_on = first + shape.outputs < stop
            part = Part(
                first,
                (first + shape.outputs).at_most(stop),
                first_input,
                (first_input + shape.inputs).at_most(inputs),
                outputs_ahead=emit.integer(shape.outputs).where(goes_on, start - first),
                inputs_ahead=emit.integer(0).where(goes_on, shape.inputs),
            )
            panel.decode(part)
            operands = Operands(emit, panel, part, sums, first - start)
            if on_amx:
                in_tiles.add_products(operands, blocks)
            else:
                in_vectors.add_products(operands)
        _write_result(emit, encoding, sums, start, stop, dtype)


def _write_result(
    emit: Function, encoding: Encoding, sums: Value, start: Value, stop: Value, dtype: str
) -> None:
    job = emit.job
    with emit.loop(0, job.top, LINES) as token, emit.loop(start, stop, LINES) as output:
        tile = tile_of_sums(emit, sums, output - start, token)
        lines = [tile.load(F32, number * LINES, LINES) for number in range(LINES)]
        for number, line in enumerate(lines if encoding.rows_are_inputs else _transposed(lines)):
            count = (stop - output).where(token + number < job.top, 0)
            index = (token + number) * job.height + output
            job.result.store_first(count, index, rounded(line, dtype))


def _transposed(lines: list[Value]) -> list[Value]:
    """Interleaving each line with the one half a tile below, four times over, transposes it."""
    half = LINES // 2
    low = [lane // 2 + lane % 2 * LINES for lane in range(LINES)]
    high = [lane + half for lane in low]
    for _ in range(4):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [upper.mixed_with(lower, lanes) for upper, lower in pairs for lanes in (low, high)]
    return lines
