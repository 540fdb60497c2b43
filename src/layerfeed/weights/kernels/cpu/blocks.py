"""The code that finds a weight's block, and reads that block's scale and zero point."""

from typing import NamedTuple

import torch

from layerfeed.weights.kernels.cpu.emitter import F16, F32, I8, I16, I32, I64, Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.recipes.encoding import ALL, Encoding

_POWERS_OF_TWO = (*(2.0 ** (byte - 127) for byte in range(255)), float("inf"))
_E4M3_VALUES = torch.arange(256, device="cpu").byte().view(torch.float8_e4m3fn).tolist()


class Block(NamedTuple):
    """The row and the column of a block's scale."""

    down: Value
    across: Value


class Blocks:
    """Reads the blocks of the matrix of one function. It must be made outside any loop."""

    def __init__(self, emit: Function, encoding: Encoding) -> None:
        self._emit = emit
        self._matrix = emit.matrix
        self._encoding = encoding
        if encoding.scales == "e8m0":
            self._scale_of_byte = emit.table(_POWERS_OF_TWO)
        elif encoding.has_global_scale:
            self._scale_of_byte = self._with_global_scale()

    def group_of(self, index: Value) -> Value:
        """The block that an input belongs to."""
        encoding, matrix = self._encoding, self._matrix
        if encoding.is_shuffled:
            count = matrix.blocks_down if encoding.rows_are_inputs else matrix.blocks_across
            return matrix.groups.load(I32, index).to(I64).at_most(count - 1)
        return _block_of(index, encoding.height if encoding.rows_are_inputs else encoding.width)

    def at(self, row: Value, column: Value) -> Block:
        """That of one weight, where a row's blocks are wide."""
        encoding = self._encoding
        if encoding.packing == "flat":
            return Block(row.like(0), (row * self._matrix.columns + column) // encoding.width)
        return Block(_block_of(row, encoding.height), self.group_of(column))

    def scale_of(self, block: Block) -> Value:
        return self.scales(self._index_of(block), 1)

    def zero_of(self, block: Block) -> Value:
        """The zero point as an int32. That of "int4" includes the 8 that codes are stored plus."""
        encoding, zeros = self._encoding, self._matrix.zeros
        zero = self._emit.integer(8 if encoding.codes == "int4" else 0, I32)
        if encoding.zeros == "int8":
            return zero + zeros.load(I8, self._index_of(block)).to(I32, signed=True)
        if encoding.zeros == "down":
            bits, in_a_word = encoding.bits, encoding.codes_in_a_word
            word = zeros.load(I32, self._index_of(block._replace(down=block.down // in_a_word)))
            field = (word >> (block.down % in_a_word * bits).to(I32)) & (1 << bits) - 1
            return zero + field - (1 << bits - 1)
        return zero

    def scales(self, index: Value, lanes: int) -> Value:
        """So many from this place. Those that are stored as bytes come one at a time."""
        kind, matrix = self._encoding.scales, self._matrix
        if kind == "float32":
            return matrix.scales.load(F32, index, lanes)
        if kind in ("bfloat16", "float16"):
            return widen(matrix.scales.load(I16, index, lanes), kind)
        byte = matrix.scales.load(I8, index).to(I64)
        if kind != "nested":
            return self._scale_of_byte.load(F32, byte)
        outer = matrix.nested_scales.load(F32, index // self._encoding.nested_width)
        offset = matrix.nested_offset.to(I32).view(F32)
        return matrix.nested_table.load(F32, byte).times_plus(outer, offset)

    def _index_of(self, block: Block) -> Value:
        return block.down * self._matrix.blocks_across + block.across

    def _with_global_scale(self) -> Value:
        """Work out the scale for each of the 256 bytes once, so that no block has to divide."""
        emit, lanes = self._emit, self._emit.target.lanes
        values, scales = emit.table(_E4M3_VALUES), emit.room(256)
        global_scale = self._matrix.global_scale.load(F32)
        divides = self._encoding.scales == "e4m3_divided"
        with emit.loop(0, emit.integer(256), lanes) as at:
            some = values.load(F32, at, lanes)
            scales.store(at, some / global_scale if divides else some * global_scale)
        return scales


def widen(bits: Value, dtype: str) -> Value:
    return (bits.to(I32) << 16).view(F32) if dtype == "bfloat16" else bits.view(F16).to(F32)


def _block_of(index: Value, side: int) -> Value:
    return index.like(0) if side == ALL else index // side
