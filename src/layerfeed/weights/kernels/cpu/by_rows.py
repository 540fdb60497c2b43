"""Generating `x @ M.T`, in which each stored row gives one output."""

import math
from collections.abc import Callable

from layerfeed.weights.kernels.cpu.decoder import Decoder
from layerfeed.weights.kernels.cpu.emitter import F32, Value, Variable
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.recipes.encoding import Encoding

_CACHE_LINE_BITS = 512
# A turn for each narrow block would spend much of its time on the loop. With 128 it is no faster.
_NARROW_BLOCKS_SPAN = 64
_FURTHER_AHEAD = 4096  # Short rows are done before the next ones could arrive from RAM.
_FEWEST_SUMS = 4  # With fewer, each addition would wait for the one before it.


def span_of(encoding: Encoding, columns: int, lanes: int) -> int:
    """How many columns one turn of the inner loop takes. They lie in one block, or fill several."""
    if encoding.is_shuffled:
        return lanes
    span = math.gcd(encoding.width, _CACHE_LINE_BITS // encoding.bits)
    if encoding.packing == "flat":  # Its blocks run on from one row into the next.
        span = math.gcd(span, columns)
    elif lanes <= span == encoding.width and columns % _NARROW_BLOCKS_SPAN == 0:
        span = max(span, _NARROW_BLOCKS_SPAN)
    return span if span >= lanes else 1


def along_row(
    emit: Function, columns: Value, span: int, visit: Callable[[Value, int, int], None]
) -> None:
    """Call `visit(column, lanes, vectors)` for whole spans, and then for each column left."""
    lanes = min(span, emit.target.lanes)
    whole = columns - columns % span
    with emit.loop(0, whole, span) as column:
        visit(column, lanes, span // lanes)
    if span > 1:
        with emit.loop(whole, columns) as column:
            visit(column, 1, 1)


def multiply(emit: Function, encoding: Encoding, span: int, tokens: int, height: int) -> None:
    """Each weight is decoded once for so many `tokens`, and each input read once for `height` rows.

    Beyond the last row or token, that one is done again. So the edges need no code of their own.
    """
    decoder, job = Decoder(emit, encoding, finishes_sums=True), emit.job
    with (
        emit.shrinking_shares(emit.matrix.rows) as (start, stop),
        emit.loop(0, job.tokens, tokens) as first_token,
        emit.loop(start, stop, height) as first_row,
    ):
        rows = [(first_row + at).at_most(stop - 1) for at in range(height)]
        which = [(first_token + at).at_most(job.tokens - 1) for at in range(tokens)]
        _multiply_block(emit, decoder, span, rows, which)


def _multiply_block(
    emit: Function, decoder: Decoder, span: int, rows: list[Value], tokens: list[Value]
) -> None:
    matrix, job = emit.matrix, emit.job
    inputs = [job.x.offset(token * matrix.columns, F32) for token in tokens]
    widest = min(span, emit.target.lanes)
    chains = max(1, min(span // widest, _FEWEST_SUMS // (len(rows) * len(tokens))))
    sums = {
        (lanes, chain): [[Variable(emit.floats(0, lanes)) for _ in rows] for _ in tokens]
        for lanes, chain in sorted({(1, 0), *((widest, chain) for chain in range(chains))})
    }
    ahead = matrix.row_bytes * len(rows) + _FURTHER_AHEAD

    def visit(column: Value, lanes: int, vectors: int) -> None:
        if lanes > 1:  # The CPU cannot follow several short rows at once by itself.
            for row in rows:
                decoder.address(row, column).offset(ahead).prefetch()
        weights = [decoder.along_row(row, column, lanes, vectors) for row in rows]
        for number, of_rows in enumerate(zip(*weights, strict=True)):
            for x, of_token in zip(inputs, sums[lanes, number % chains], strict=True):
                some = x.offset(column, F32).load(F32, number * lanes, lanes)
                for weight, total in zip(of_rows, of_token, strict=True):
                    total.set(weight.times_plus(some, total.get()))

    along_row(emit, matrix.columns, span, visit)
    for t, token in enumerate(tokens):
        for r, row in enumerate(rows):
            first, *others = (each[t][r].get().total() for each in sums.values())
            job.out.store(token * matrix.rows + row, decoder.finished(sum(others, first)))
