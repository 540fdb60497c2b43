"""How a matrix lies in memory, as data. Kernels are generated from this, and not for each format.

Every weight is `(value of its code - zero point) * scale`. Rows and columns are those of the stored
matrix, so for GPTQ and AWQ a row is an input.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

from layerfeed.common.sizes import ceil_div

# "table" has 16 values in an operand. "int4" and "uint8" are stored plus 8 and plus 128.
Codes = Literal["table", "e2m1", "int4", "uint8", "int8", "e4m3", "e5m2", "bfloat16", "float16"]
# "rows": each row begins at a byte, or at a word for "int4" and "uint8". Low bits come first.
# "flat": rows follow each other with no gap, also within a byte or a block. High bits come first.
# "gptq": a word has eight rows of one column, or four with 8 bits. Low bits come first.
# "awq": a word has eight columns of one row, in the order of `AWQ_SHIFTS`.
Packing = Literal["rows", "flat", "gptq", "awq"]
# "e8m0" is 2 ** (byte - 127). "nested" is nested_table[byte] * nested_scale + nested_offset.
# "e4m3" is the byte as FP8 times `global_scale`, and "e4m3_divided" is that byte divided by it.
Scales = Literal["none", "float32", "bfloat16", "float16", "e8m0", "e4m3", "e4m3_divided", "nested"]
# "int8" has one for each scale. The others are stored as the codes are, plus 8 or plus 128:
# "down" with a word for several rows, and "across" with a word for several columns, which are in
# the order of `AWQ_SHIFTS` for AWQ. "across_less_one" needs 0x11111111 added to each word first,
# or 0x01010101 with 8 bits.
Zeros = Literal["none", "int8", "down", "across", "across_less_one"]

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Of the three low bits. The fourth is sign.
AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
ALL = 0  # As the side of a block: the whole matrix.
BYTE_CODES: Mapping[torch.dtype, Codes] = {
    torch.int8: "int8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}

_BITS = {"table": 4, "e2m1": 4, "int4": 4, "bfloat16": 16, "float16": 16}
_SCALE_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e8m0": torch.uint8,
    "e4m3": torch.uint8,
    "e4m3_divided": torch.uint8,
    "nested": torch.uint8,
}


class Encoding(NamedTuple):
    """A block of `height` rows and `width` columns shares a scale and a zero point.

    If it `is_shuffled` (act-order), the `groups` operand names the block of each input instead.
    `nested_width` scales share a nested scale.
    """

    codes: Codes
    packing: Packing = "rows"
    scales: Scales = "none"
    height: int = ALL
    width: int = ALL
    zeros: Zeros = "none"
    is_shuffled: bool = False
    nested_width: int = 0

    @property
    def bits(self) -> int:
        return _BITS.get(self.codes, 8)

    @property
    def codes_in_a_word(self) -> int:
        return 32 // self.bits

    @property
    def has_global_scale(self) -> bool:
        return self.scales in ("e4m3", "e4m3_divided")

    @property
    def rows_are_inputs(self) -> bool:
        return self.packing in ("gptq", "awq")

    def row_bytes(self, columns: int) -> int:
        """The distance from one row of codes to the next. For "gptq", that is of words."""
        if self.packing == "gptq":
            return 4 * columns
        if self.codes in ("int4", "uint8"):
            return 4 * _blocks(columns * self.bits, 32)
        return _blocks(columns * self.bits, 8)


class Operands(NamedTuple):
    """The contiguous tensors of one matrix. Those that its encoding has no use for are None."""

    codes: torch.Tensor
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    groups: torch.Tensor | None = None
    table: torch.Tensor | None = None
    nested_scales: torch.Tensor | None = None
    nested_table: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None


def scales_in(dtype: torch.dtype) -> Scales | None:
    """The name for floating-point scales of this dtype, if kernels read it."""
    names: Mapping[torch.dtype, Scales] = {
        torch.float32: "float32",
        torch.bfloat16: "bfloat16",
        torch.float16: "float16",
    }
    return names.get(dtype)


def side_of_block(side: int, whole: int) -> int:
    """A block's height or width in an encoding. Matrices of any size share a kernel for `ALL`."""
    return ALL if side >= whole else side


def grid_of(encoding: Encoding, shape: tuple[int, int], operands: Operands) -> tuple[int, int]:
    """The number of blocks down the matrix, and across it."""
    rows, columns = shape
    if encoding.packing == "flat":
        return 1, _blocks(rows * columns, encoding.width)
    down = _blocks(rows, encoding.height)
    if encoding.is_shuffled and encoding.rows_are_inputs and operands.scales is not None:
        down = max(1, len(operands.scales))  # A slice of the rows still has every group.
    return down, _blocks(columns, encoding.width)


def describes(encoding: Encoding, shape: tuple[int, int], operands: Operands) -> bool:
    """Whether the operands hold just what a kernel will read. They may be meta tensors.

    Kernels check no bounds, so nothing may be given to them that fails this.
    """
    rows, columns = shape
    in_a_word = encoding.codes_in_a_word
    has_part_of_a_word = (encoding.packing == "gptq" and rows % in_a_word) or columns % in_a_word
    if encoding.rows_are_inputs and has_part_of_a_word:
        return False
    needed = _needed(encoding, shape, operands)
    for name, tensor in operands._asdict().items():
        if tensor is None:
            if name in needed:
                return False
            continue
        dtype, count = needed.get(name, (None, None))
        found = tensor.nbytes if dtype is None else tensor.numel()
        if found != count or dtype not in (None, tensor.dtype) or not tensor.is_contiguous():
            return False
    return min(shape) > 0


def _needed(
    encoding: Encoding, shape: tuple[int, int], operands: Operands
) -> dict[str, tuple[torch.dtype | None, int]]:
    """The dtype and the elements of each operand. Codes may have any dtype, and count in bytes."""
    rows, columns = shape
    down, across = grid_of(encoding, shape, operands)
    code_bytes = rows * encoding.row_bytes(columns)
    if encoding.packing == "flat":
        code_bytes = _blocks(rows * columns, 2)
    elif encoding.packing == "gptq":
        code_bytes = _blocks(rows, encoding.codes_in_a_word) * encoding.row_bytes(columns)

    needed: dict[str, tuple[torch.dtype | None, int]] = {"codes": (None, code_bytes)}
    if encoding.scales != "none":
        needed["scales"] = _SCALE_DTYPES[encoding.scales], down * across
    if encoding.scales == "nested":
        needed["nested_scales"] = torch.float32, _blocks(across, encoding.nested_width)
        needed["nested_table"] = torch.float32, 256
    if encoding.has_global_scale:
        needed["global_scale"] = torch.float32, 1
    if encoding.codes == "table":
        needed["table"] = torch.float32, 16
    if encoding.is_shuffled:
        needed["groups"] = torch.int32, rows if encoding.rows_are_inputs else columns
    if encoding.zeros == "int8":
        needed["zeros"] = torch.int8, down * across
    elif encoding.zeros == "down":
        needed["zeros"] = torch.int32, _blocks(down * encoding.bits, 32) * across
    elif encoding.zeros != "none":
        needed["zeros"] = torch.int32, down * _blocks(across, encoding.codes_in_a_word)
    return needed


def _blocks(count: int, size: int) -> int:
    return 1 if size == ALL else ceil_div(count, size)
