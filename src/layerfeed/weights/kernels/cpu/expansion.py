"""Generating the expansion of one tile of a matrix, for a product with many tokens."""

from layerfeed.weights.kernels.cpu import by_columns, by_rows
from layerfeed.weights.kernels.cpu.decoder import Decoder
from layerfeed.weights.kernels.cpu.emitter import F16, I16, I32, Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.recipes.encoding import Encoding

_VECTORS = 4


def whole_rows(emit: Function, encoding: Encoding, span: int, dtype: str) -> None:
    decoder, job = Decoder(emit, encoding), emit.job
    with emit.shares(job.height) as (start, stop), emit.loop(start, stop) as line:

        def visit(column: Value, lanes: int, vectors: int) -> None:
            for at, weights in enumerate(decoder.along_row(job.top + line, column, lanes, vectors)):
                rounded = _rounded(decoder.in_column_order(weights), dtype)
                job.out.store(line * job.width + column + at * lanes, rounded)

        by_rows.along_rows(emit, span, visit)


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
                        rounded = _rounded(decoder.in_column_order(weights), dtype)
                        job.out.store(row * job.width + at - job.left, rounded)

        by_columns.in_strips(emit, job.left, job.left + job.width, _VECTORS, visit)


def _rounded(weights: Value, dtype: str) -> Value:
    if dtype == "float16":
        return weights.to(F16)
    if dtype == "float32":
        return weights
    bits = weights.view(I32)
    nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    is_number = bits & 0x7FFFFFFF < 0x7F800001
    return nearest_even.where(is_number, 0x7FC0).to(I16)
