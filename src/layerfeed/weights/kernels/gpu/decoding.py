"""Decoding a block of a stored matrix in Triton, for every encoding. `B` is a `Blocking`.

Each `if` is decided when the kernel is compiled. FP8, FP4 and bfloat16 are converted by moving
their bits, since a T4 has no instructions for them.
"""

# Triton has no types, and is not installed everywhere.
# mypy: disable-error-code="import-not-found, import-untyped, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def decode(
    first_row: tl.tensor,
    first_column: tl.tensor,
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
) -> tl.tensor:
    """The float32 weights of a block. Past the matrix's edges, they mean nothing but are finite."""
    values = _values(_load_codes(codes, first_row, first_column, rows, code_stride, B), B)

    row = first_row + tl.arange(0, B.rows // B.run_down) * B.run_down
    column = first_column + tl.arange(0, B.columns // B.run_across) * B.run_across
    down = _group_of(row, rows, groups, scale_rows, B.height, B.shuffles_rows)[:, None]
    across = _group_of(column, columns, groups, scale_columns, B.width, B.shuffles_columns)[None, :]
    is_inside = (row < rows)[:, None] & (column < columns)[None, :]
    place = down.to(tl.int64) * scale_columns + across
    scale = _scale(tl.load(scales + place, is_inside, other=0), global_scale, B)
    PER_WORD: tl.constexpr = 32 // B.bits

    if B.zeros == "int8":
        zero = tl.load(zeros + place, is_inside, other=0).to(tl.float32)
        values = values - _bias(B) - _spread(zero, B)
    elif B.zeros == "down":
        words = tl.load(zeros + down // PER_WORD * scale_columns + across, is_inside, other=0)
        fields = (words >> (down % PER_WORD * B.bits)) & ((1 << B.bits) - 1)
        values -= _spread(_plus_2_to_the_23(fields), B)
    elif B.zeros != "none":
        word = (first_column // PER_WORD + tl.arange(0, B.columns // PER_WORD))[None, :]
        stride = (scale_columns + PER_WORD - 1) // PER_WORD
        has_word = (row < rows)[:, None] & (word < stride)
        words = tl.load(zeros + down * stride + word, has_word, other=0)
        if B.zeros == "across_less_one":
            words += 0x11111111 if B.bits == 4 else 0x01010101
        values -= _spread(_plus_2_to_the_23(_split(words, B)), B)
    elif B.codes == "int4" or B.codes == "uint8" or B.codes == "int8":
        values -= _bias(B)
    return values * _spread(scale, B)


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """To float32. int16 stands for the bits of bfloat16."""
    if values.dtype == tl.int16:
        wide = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.jit
def _load_codes(
    codes: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:
    """The bits of each code, as int32. Each word is loaded once, and is split in registers."""
    if B.packing == "gptq":
        PER_WORD: tl.constexpr = 32 // B.bits
        line = (first_row // PER_WORD + tl.arange(0, B.rows // PER_WORD))[None, :]
        column = (first_column + tl.arange(0, B.columns))[:, None]
        is_inside = (line * PER_WORD < rows) & (column < stride)
        words = tl.load(codes + line.to(tl.int64) * stride + column, is_inside, other=0)
        fields = tl.trans(_split(words, B))
    else:
        PER_UNIT: tl.constexpr = codes.dtype.element_ty.primitive_bitwidth // B.bits
        row = (first_row + tl.arange(0, B.rows))[:, None]
        unit = (first_column // PER_UNIT + tl.arange(0, B.columns // PER_UNIT))[None, :]
        is_inside = (row < rows) & (unit < stride)
        units = tl.load(codes + row.to(tl.int64) * stride + unit, is_inside, other=0).to(tl.int32)
        if PER_UNIT >= 4:
            fields = _split(units, B)
        elif PER_UNIT == 2:
            fields = tl.interleave(units & 15, units >> 4)
        else:
            fields = units
    return fields


@triton.jit
def _split(words: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Each word becomes its four or eight values along the last dimension."""
    if B.bits == 8:
        fields = _four_fields(words, 16, 8)
    elif B.packing == "awq":
        fields = tl.interleave(_four_fields(words, 8, 4), _four_fields(words >> 16, 8, 4))
    else:
        fields = tl.interleave(_four_fields(words, 16, 8), _four_fields(words >> 4, 16, 8))
    return fields & ((1 << B.bits) - 1)


@triton.jit
def _four_fields(words: tl.tensor, TWO_STEPS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Each word becomes itself shifted by none, one, two and three steps."""
    even = tl.interleave(words, words >> TWO_STEPS)
    return tl.interleave(even, even >> STEP)


@triton.jit
def _values(fields: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """What the codes stand for. Integers are too large by `_bias`."""
    if B.codes == "e2m1":
        bits = ((fields & 8) << 28) | ((fields & 7) << 22)
        values = bits.to(tl.float32, bitcast=True) * 2.0**126
    elif B.codes == "e4m3":
        values = _e4m3(fields)
    elif B.codes == "e5m2":
        values = (fields << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif B.codes == "int8":
        values = _plus_2_to_the_23(fields ^ 128)
    else:
        values = _plus_2_to_the_23(fields)
    return values


@triton.jit
def _e4m3(fields: tl.tensor) -> tl.tensor:
    bits = ((fields & 128) << 24) | ((fields & 127) << 20)
    bits = tl.where((fields & 127) == 127, 0x7FC00000, bits)
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _plus_2_to_the_23(fields: tl.tensor) -> tl.tensor:
    """A float whose last bits are the integer. A real conversion is up to eight times as slow."""
    return (fields | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _bias(B: tl.constexpr) -> tl.tensor:
    if B.codes == "int4" or B.codes == "uint8" or B.codes == "int8":
        bias = tl.full((), 2.0**23 + 2.0 ** (B.bits - 1), tl.float32)
    else:
        bias = tl.full((), 0.0, tl.float32)
    return bias


@triton.jit
def _group_of(
    index: tl.tensor,
    size: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    SIDE: tl.constexpr,
    IS_SHUFFLED: tl.constexpr,
) -> tl.tensor:
    """The row of scales for each row of the matrix, or the same for columns."""
    if IS_SHUFFLED:
        named = tl.load(groups + index, index < size, other=0)
        group = tl.minimum(tl.maximum(named, 0), count - 1)
    elif SIDE == 0:
        group = tl.zeros_like(index)
    else:
        group = index // SIDE
    return group


@triton.jit
def _scale(stored: tl.tensor, global_scale: tl.tensor, B: tl.constexpr) -> tl.tensor:
    if B.scales == "e8m0":
        # The least, 2 ** -127, is subnormal.
        scale = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif B.scales == "e4m3":
        scale = _e4m3(stored.to(tl.int32)) * tl.load(global_scale)
    elif B.scales == "e4m3_divided":
        # Triton's `/` may be two last bits off.
        scale = tl.math.div_rn(_e4m3(stored.to(tl.int32)), tl.load(global_scale))
    else:
        scale = widen(stored)
    return scale


@triton.jit
def _spread(by_run: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """From a value for each run to one for each weight."""
    DOWN: tl.constexpr = B.rows // B.run_down
    ACROSS: tl.constexpr = B.columns // B.run_across
    repeated = tl.broadcast_to(by_run[:, None, :, None], (DOWN, B.run_down, ACROSS, B.run_across))
    return tl.reshape(repeated, (B.rows, B.columns))
