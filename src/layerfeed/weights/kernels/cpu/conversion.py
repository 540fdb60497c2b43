"""Generating the conversions of a product's input to float32, and of its result from that.

torch would do them as well, but each of its operations gives up the GIL, and must then wait for
the reader's threads to return it.
"""

from layerfeed.weights.kernels.cpu import by_rows
from layerfeed.weights.kernels.cpu.blocks import widen
from layerfeed.weights.kernels.cpu.decoder import lane_order
from layerfeed.weights.kernels.cpu.emitter import F16, F32, I16, I32, Value
from layerfeed.weights.kernels.cpu.function import Function


def read_input(emit: Function, dtype: str, span: int, interleaves: bool) -> None:
    """Copy `tokens` rows of `width` from `input` to `x`, in the order in which weights come."""
    job = emit.job
    with emit.loop(0, job.tokens) as token:

        def visit(column: Value, lanes: int, vectors: int) -> None:
            for number in range(vectors):
                at = token * job.width + column + number * lanes
                if dtype == "float32":
                    values = job.input.load(F32, at, lanes)
                else:
                    values = widen(job.input.load(I16, at, lanes), dtype)
                job.x.store(at, values.pick(lane_order(lanes)) if interleaves else values)

        by_rows.along_row(emit, job.width, span, visit)


def write_result(emit: Function, dtype: str) -> None:
    """Copy `tokens` rows of `height` from `out` to `result`."""
    job = emit.job

    def visit(at: Value, lanes: int, _: int) -> None:
        job.result.store(at, rounded(job.out.load(F32, at, lanes), dtype))

    by_rows.along_row(emit, job.tokens * job.height, emit.target.lanes, visit)


def rounded(values: Value, dtype: str) -> Value:
    if dtype == "float16":
        return values.to(F16)
    if dtype == "float32":
        return values
    bits = values.view(I32)
    nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    is_number = bits & 0x7FFFFFFF < 0x7F800001
    return nearest_even.where(is_number, 0x7FC0).to(I16)
