"""The two Triton kernels. Their arguments from `codes` to `B` are those of `decode`."""

# Triton has no types, and is not installed everywhere.
# mypy: disable-error-code="import-not-found, import-untyped, untyped-decorator"

import triton
import triton.language as tl

from layerfeed.weights.kernels.gpu.decoding import decode, widen


# Triton would compile again for a number that is 1 or a multiple of 16. That helps only with
# those that decide whether vectors can be loaded.
@triton.jit(do_not_specialize=["tokens", "steps", "global_scale", "scale_rows"])
def multiply(
    x: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    steps: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    code_stride: tl.tensor,
    scale_rows: tl.tensor,
    scale_columns: tl.tensor,
    B: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Sum `steps` blocks of inputs, for one token and one block of outputs.

    `sums` has the shape [shares of the inputs, tokens, outputs].
    """
    OUTPUTS: tl.constexpr = B.rows if TRANSPOSED else B.columns
    INPUTS: tl.constexpr = B.columns if TRANSPOSED else B.rows
    outputs = rows if TRANSPOSED else columns
    inputs = columns if TRANSPOSED else rows
    token = tl.program_id(0) % tokens
    first_output = tl.program_id(0) // tokens * OUTPUTS
    share = tl.program_id(1)

    # Threads add up their own products, and exchange sums only at the end.
    total = tl.full((B.rows, B.columns), 0, tl.float32)
    step = share * steps
    stop = tl.minimum(step + steps, (inputs + INPUTS - 1) // INPUTS)
    while step < stop:
        first_input = step * INPUTS
        index = first_input + tl.arange(0, INPUTS)
        values = widen(tl.load(x + token * inputs + index, index < inputs, other=0))
        weights = decode(
            first_output if TRANSPOSED else first_input,
            first_input if TRANSPOSED else first_output,
            codes, scales, global_scale, zeros, groups,
            rows, columns, code_stride, scale_rows, scale_columns, B,
        )  # fmt: skip
        total += weights * (values[None, :] if TRANSPOSED else values[:, None])
        step += 1

    output = first_output + tl.arange(0, OUTPUTS)
    line = sums + (share * tokens + token).to(tl.int64) * outputs
    tl.store(line + output, tl.sum(total, 1 if TRANSPOSED else 0), output < outputs)


@triton.jit(do_not_specialize=["top", "height", "blocks_across", "global_scale", "scale_rows"])
def expand(
    tile: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    blocks_across: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    code_stride: tl.tensor,
    scale_rows: tl.tensor,
    scale_columns: tl.tensor,
    B: tl.constexpr,
) -> None:
    """Write one block's part of a tile, which may begin at any row and column of the matrix."""
    first_row = (top // B.rows + tl.program_id(0) // blocks_across) * B.rows
    first_column = (left // B.columns + tl.program_id(0) % blocks_across) * B.columns
    weights = decode(
        first_row, first_column,
        codes, scales, global_scale, zeros, groups,
        rows, columns, code_stride, scale_rows, scale_columns, B,
    )  # fmt: skip
    row = (first_row - top + tl.arange(0, B.rows))[:, None]
    column = (first_column - left + tl.arange(0, B.columns))[None, :]
    is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    narrowed = _narrow(weights, tile.dtype.element_ty)
    tl.store(tile + row.to(tl.int64) * width + column, narrowed, is_inside)


@triton.jit
def _narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to the nearest, and to even in a tie. int16 stands for the bits of bfloat16."""
    if tl.int16 == DTYPE:
        bits = values.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrowed = tl.where(values == values, rounded, 0x7FC0).to(tl.int16)  # NaN would carry.
    else:
        narrowed = values.to(DTYPE)
    return narrowed
