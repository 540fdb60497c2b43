"""Generating the expansion of one tile of a matrix, for a product with many tokens."""

from layerfeed.weights.kernels.cpu import by_columns, by_rows
from layerfeed.weights.kernels.cpu.conversion import rounded
from layerfeed.weights.kernels.cpu.decoder import Decoder
from layerfeed.weights.kernels.cpu.emitter import Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.recipes.encoding import Encoding

_VECTORS = 4


def whole_rows(emit: Function, encoding: Encoding, span: int, dtype: str) -> None:
    decoder, job = Decoder(emit, encoding), emit.job
    with emit.shares(job.height) as (start, stop), emit.loop(start, stop) as line:

        def visit(column: Value, lanes: int, vectors: int) -> None:
            for at, weights in enumerate(decoder.along_row(job.top + line, column, lanes, vectors)):
                narrow = rounded(decoder.in_column_order(weights), dtype)
                job.out.store(line * job.width + column + at * lanes, narrow)

        by_rows.along_row(emit, emit.matrix.columns, span, visit)


def whole_columns(emit: Function, encoding: Encoding, dtype: str) -> None:
    """For GPTQ and AWQ. Threads take multiples of 128 rows, and `left` is a multiple of 16."""
    decoder, job = Decoder(emit, encoding), emit.job
    together = by_columns.rows_in_a_word(encoding)
    shared_depth = by_columns.depth_of(encoding)
    depth = shared_depth or together
    with emit.shares(job.height) as (start, stop), emit.loop(start, stop, depth) as top:

        def visit(column: Value, lanes: int, vectors: int) -> None:
            columns = [column + at * lanes for at in range(vectors)]
            factors = [decoder.factors_across(decoder.group_of(top), at, lanes) for at in columns]
            with emit.loop(top, (top + depth).at_most(stop), together) as first:
                for below, codes in enumerate(decoder.down_columns(first, column, lanes, vectors)):
                    row = first + below
                    if below and not shared_depth:
                        group = decoder.group_of(row)
                        factors = [decoder.factors_across(group, at, lanes) for at in columns]
                    for at, weights in zip(
                        columns, map(decoder.scaled, codes, factors), strict=True
                    ):
                        narrow = rounded(decoder.in_column_order(weights), dtype)
                        job.out.store(row * job.width + at - job.left, narrow)

        by_columns.in_strips(emit, job.left, job.left + job.width, _VECTORS, visit)
