"""Random matrices in every encoding, packed here from plain arrays, with their float64 values."""

import math
from fractions import Fraction

import torch

from layerfeed.weights.kernels.matrix import StoredMatrix
from layerfeed.weights.recipes.encoding import ALL, Encoding, Operands, describes
from layerfeed.weights.recipes.graph import Codec, Constant, Quantized

# As checkpoints usually have them.
USUAL = {
    "nf4": Encoding("table", "flat", "float32", 1, 64),
    "nf4 nested": Encoding("table", "flat", "nested", 1, 64, nested_width=256),
    "gptq": Encoding("int4", "gptq", "float16", 128, 1, "across_less_one"),
    "gptq act-order": Encoding("int4", "gptq", "float16", 128, 1, "across_less_one", True),
    "awq": Encoding("int4", "awq", "float16", 128, 1, "across"),
    "int4": Encoding("int4", "rows", "bfloat16", 1, 128),
    "int4 asymmetric": Encoding("int4", "rows", "bfloat16", 1, 128, "down"),
    "mxfp4": Encoding("e2m1", "rows", "e8m0", 1, 32),
    "nvfp4": Encoding("e2m1", "rows", "e4m3", 1, 16),
    "gptq 8-bit": Encoding("uint8", "gptq", "float16", 128, 1, "across_less_one"),
    "int8": Encoding("int8", "rows", "bfloat16", 1, ALL),
    "int8 packed": Encoding("uint8", "rows", "bfloat16", 1, 128),
    "fp8": Encoding("e4m3", "rows", "float32", 128, 128),
    "mxfp8": Encoding("e4m3", "rows", "e8m0", 1, 32),
}
RARE = {
    "gptq v2 by channel": Encoding("int4", "gptq", "bfloat16", ALL, 1, "across"),
    "gptq odd groups": Encoding("int4", "gptq", "float32", 12, 1, "across"),
    "gptq 8-bit act-order": Encoding("uint8", "gptq", "float16", 32, 1, "across", True),
    "awq small groups": Encoding("int4", "awq", "float32", 20, 1, "across"),
    "int4 act-order": Encoding("int4", "rows", "float16", 1, 32, "down", True),
    "int4 odd groups": Encoding("int4", "rows", "float32", 1, 20, "down"),
    "int8 packed asymmetric": Encoding("uint8", "rows", "float16", 1, 48, "down"),
    "int8 asymmetric": Encoding("int8", "rows", "float32", ALL, ALL, "int8"),
    "nvfp4 divided": Encoding("e2m1", "rows", "e4m3_divided", 1, 16),
    "fp8 e5m2": Encoding("e5m2", "rows", "e8m0", 3, 32),
}
# They take the code of "int4", but for a loop that goes through several blocks in a turn.
SMALL_GROUPS = {
    "int4 by 32": Encoding("int4", "rows", "bfloat16", 1, 32),
    "int4 by 32 asymmetric": Encoding("int4", "rows", "bfloat16", 1, 32, "down"),
}
PLAIN = {"bfloat16": Encoding("bfloat16"), "float16": Encoding("float16")}
QUANTIZED = USUAL | RARE

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # The column in each nibble, from the lowest.
_FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_FLOATS |= {"bfloat16": torch.bfloat16, "float16": torch.float16}


def possible_shape(encoding, rows, columns):
    """The next shape that the encoding can store."""
    in_a_word = 32 // encoding.bits
    if encoding.packing == "gptq":
        rows = math.ceil(rows / in_a_word) * in_a_word
    if encoding.rows_are_inputs:
        columns = math.ceil(columns / in_a_word) * in_a_word
    return rows, columns


def random_matrix(encoding, shape, *, exponent=0, seed=0, place=lambda tensor: tensor):
    """A `StoredMatrix` and its float64 value. Its scales are about `2 ** exponent`.

    Each operand goes through `place`, which may move it to a device or next to a guard page.
    """
    generator = torch.Generator().manual_seed(seed)
    parts = {}
    parts["codes"], value = _codes(encoding, shape, parts, generator)
    offset = 0.0
    if encoding.scales != "none":
        grid, block_of = _blocks(encoding, shape, parts, generator)
        scales, offset = _scales(encoding, grid, exponent, parts, generator)
        zeros = _zeros(encoding, grid, parts, generator)
        value = (value - zeros.flatten()[block_of]) * scales.flatten()[block_of]
    parts = {name: place(part.contiguous()) for name, part in parts.items()}
    assert describes(encoding, shape, Operands(**parts))
    if encoding.scales == "none":
        return StoredMatrix.half(parts["codes"]), value

    def dequantize(some, out):
        out.copy_(value[some["row_numbers"]])

    roles = {name: name for name in parts}
    codec = Codec(dequantize, encoding=encoding, roles=roles, nested_offset=offset)
    parts["row_numbers"] = torch.arange(shape[0])
    recipes = {name: Constant(part) for name, part in parts.items()}
    shares = {"row_numbers": Fraction(1)}
    recipe = Quantized(codec, recipes, shares, torch.empty(shape, device="meta"), True)
    return StoredMatrix.quantized(recipe, parts), value


def with_every_scale(name):
    """A matrix in NVFP4 or MXFP8 with a row for each byte of a scale, and its float32 value.

    The codes of MXFP8 are below 2, so that its largest scale leaves them finite.
    """
    encoding = QUANTIZED[name]
    stored = torch.arange(255 if name == "mxfp8" else 256).byte()[:, None]  # 255 is no e8m0 number.
    matrix, _ = random_matrix(encoding, (len(stored), 64))
    codes, global_scale = matrix.operands.codes, matrix.operands.global_scale
    matrix.operands.scales.copy_(stored)
    if name == "mxfp8":
        codes.view(torch.uint8).copy_(torch.arange(64) + torch.arange(64) % 2 * 128)
        return matrix, (codes.double() * (stored.double() - 127).exp2()).float()
    codes.copy_(_pack(torch.arange(64) % 16, 4, 8))
    scales = stored.view(torch.float8_e4m3fn).float()
    scales = scales * global_scale if encoding.scales == "e4m3" else scales / global_scale
    return matrix, torch.tensor(_E2M1 * 4) * scales


def _pack(fields, bits, total):
    """Along the last dimension, with the first field in the lowest bits of `total`."""
    count = total // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % count))
    words = (fields.unflatten(-1, (-1, count)) << (torch.arange(count) * bits)).sum(-1)
    return words.to(torch.int32 if total == 32 else torch.uint8)


def _across(encoding, fields):
    if encoding.packing == "awq":
        fields = fields.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    return _pack(fields, encoding.bits, 32)


def _codes(encoding, shape, parts, generator):
    kind = encoding.codes
    if kind in PLAIN:
        codes = torch.randn(shape, generator=generator).to(_FLOATS[kind])
        return codes, codes.double()
    fields = torch.randint(1 << encoding.bits, shape, generator=generator)
    if kind in _FLOATS:
        is_finite = fields.byte().view(_FLOATS[kind]).float().isfinite()
        codes = fields.where(is_finite, 1).byte().view(_FLOATS[kind])
        return codes, codes.double()
    if kind == "int8":
        return (fields - 128).to(torch.int8), fields.double() - 128
    if kind == "e2m1":
        return _pack(fields, 4, 8), torch.tensor(_E2M1).double()[fields]
    if kind == "table":
        parts["table"] = torch.randn(16, generator=generator)
        pairs = torch.nn.functional.pad(fields.flatten(), (0, fields.numel() % 2)).view(-1, 2)
        return _pack(pairs.flip(1), 4, 8).flatten(), parts["table"].double()[fields]
    is_gptq = encoding.packing == "gptq"
    codes = _pack(fields.T, encoding.bits, 32).T if is_gptq else _across(encoding, fields)
    return codes, fields.double() - (1 << encoding.bits - 1)


def _blocks(encoding, shape, parts, generator):
    """The shape of the scales, and the place among them of each weight's."""
    rows, columns = shape
    if encoding.packing == "flat":
        block_of = torch.arange(rows * columns).view(shape) // encoding.width
        return (int(block_of.max()) + 1,), block_of
    down = torch.arange(rows) // (encoding.height or rows)
    across = torch.arange(columns) // (encoding.width or columns)
    grid = int(down.max()) + 1, int(across.max()) + 1
    if encoding.is_shuffled and encoding.rows_are_inputs:
        down = parts["groups"] = down[torch.randperm(rows, generator=generator)].int()
    elif encoding.is_shuffled:
        across = parts["groups"] = across[torch.randperm(columns, generator=generator)].int()
    return grid, (down[:, None] * grid[1] + across).long()


def _scales(encoding, grid, exponent, parts, generator):
    if encoding.scales == "e8m0":
        parts["scales"] = (torch.randint(124, 130, grid, generator=generator) + exponent).byte()
        return (parts["scales"].double() - 127).exp2(), 0.0
    if encoding.scales in ("e4m3", "e4m3_divided"):
        # Real scales are positive, and most lie within a few powers of two of the largest.
        parts["scales"] = torch.randint(88, 127, grid, generator=generator).byte()
        stored = parts["scales"].view(torch.float8_e4m3fn).float()
        factor = (1 + torch.rand(1, generator=generator)) * 2.0 ** (exponent - 8)
        if encoding.scales == "e4m3":
            parts["global_scale"] = factor
            return (stored * factor).double(), 0.0
        parts["global_scale"] = 1 / factor
        return (stored / parts["global_scale"]).double(), 0.0
    if encoding.scales == "nested":
        parts["scales"] = torch.randint(256, grid, generator=generator).byte()
        parts["nested_table"] = torch.rand(256, generator=generator) - 0.5
        nest_of = torch.arange(grid[0]) // encoding.nested_width
        count = int(nest_of.max()) + 1
        parts["nested_scales"] = torch.rand(count, generator=generator) * 2.0**exponent
        inner = parts["nested_table"].double()[parts["scales"].long()]
        return inner * parts["nested_scales"].double()[nest_of] + 2.0**exponent, 2.0**exponent
    if encoding.scales == "float16":
        exponent = max(-24, min(exponent, 13))  # From subnormal numbers to the largest.
    scales = torch.randn(grid, generator=generator).clamp(-4, 4) * 2.0**exponent
    parts["scales"] = scales.to(getattr(torch, encoding.scales))
    return parts["scales"].double(), 0.0


def _zeros(encoding, grid, parts, generator):
    if encoding.zeros == "none":
        return torch.zeros(grid)
    if encoding.zeros == "int8":
        parts["zeros"] = torch.randint(-128, 128, grid, generator=generator).to(torch.int8)
        return parts["zeros"].double()
    fields = torch.randint(1 << encoding.bits, grid, generator=generator)
    if encoding.zeros == "down":
        parts["zeros"] = _pack(fields.T, encoding.bits, 32).T
    else:
        ones = 0x11111111 if encoding.bits == 4 else 0x01010101
        less = ones if encoding.zeros == "across_less_one" else 0
        parts["zeros"] = (_across(encoding, fields).long() - less).to(torch.int32)
    return fields.double() - (1 << encoding.bits - 1)
