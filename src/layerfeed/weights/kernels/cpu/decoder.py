"""The code that turns stored bytes into float32 weights, for any encoding."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from layerfeed.weights.kernels.cpu.blocks import Block, Blocks, widen
from layerfeed.weights.kernels.cpu.emitter import F32, I8, I16, I32, I64, Value, vector
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.kernels.cpu.target import AVX2, AVX512
from layerfeed.weights.recipes.encoding import AWQ_SHIFTS, E2M1_VALUES, Encoding

_LOW_FIRST = tuple(range(0, 32, 4))
_HIGH_FIRST = tuple(shift ^ 4 for shift in _LOW_FIRST)
_E2M1_TABLE = (*E2M1_VALUES, *(-value for value in E2M1_VALUES))
_INT4_TABLE = tuple(map(float, range(-16, 16)))  # Codes less their zero points.
_E4M3_IN_HALF = 256.0  # Its exponent's bias is 8 less than that of a float16.


class Factors(NamedTuple):
    """A weight is `value * scale + shift`. Either may be absent."""

    scale: Value | None = None
    shift: Value | None = None

    def apply(self, value: Value) -> Value:
        if self.scale is None:
            return value
        if self.shift is None:
            return value * self.scale
        return value.times_plus(self.scale, self.shift)


def lane_order(lanes: int) -> list[int]:
    """The column in each lane, when a vector of 4-bit codes is read along a row.

    The CPU can copy two words into alternate lanes as it loads them, so 16 columns are interleaved.
    Activations and results are put in that order instead, since there are far fewer of them.
    """
    return [lane % 2 * 8 + lane // 2 for lane in range(16)] if lanes == 16 else list(range(lanes))


class Decoder:
    """Reads the matrix of one function. A method that takes `lanes` also serves for a single one.

    No method reads a byte that does not hold a part of what it returns, or of the same word.
    A caller that `finishes_sums` passes each sum of weights times inputs through `finished`.
    """

    def __init__(self, emit: Function, encoding: Encoding, *, finishes_sums: bool = False) -> None:
        self._emit = emit
        self._matrix = emit.matrix
        self._encoding = encoding
        self._blocks = Blocks(emit, encoding)
        self._shifts = {"flat": _HIGH_FIRST, "awq": AWQ_SHIFTS}.get(encoding.packing, _LOW_FIRST)
        self._made_up_in = _where_to_make_up(encoding, finishes_sums)
        self._table = emit.matrix.table
        if encoding.codes == "e2m1":
            self._table = emit.table(_E2M1_TABLE)
        elif encoding.codes == "int4":
            self._table = emit.table(_INT4_TABLE).offset(_INT4_TABLE.index(0), F32)

    def order(self, lanes: int) -> list[int]:
        """The column in each lane of the vectors that it gives."""
        interleaves = self._encoding.bits == 4 and self._encoding.packing != "gptq"
        return lane_order(lanes) if interleaves else list(range(lanes))

    def in_lane_order(self, value: Value) -> Value:
        return value.pick(self.order(value.lanes))

    def in_column_order(self, value: Value) -> Value:
        return value.pick(_inverse(self.order(value.lanes)))

    def address(self, row: Value, column: Value) -> Value:
        """The byte, or for GPTQ and AWQ the word, that holds a code."""
        matrix, packing, bits = self._matrix, self._encoding.packing, self._encoding.bits
        if packing == "flat":
            return matrix.codes.offset((row * matrix.columns + column) >> 1)
        if packing == "gptq":
            line = row // self._encoding.codes_in_a_word
            return matrix.codes.offset(line * matrix.row_bytes).offset(column, I32)
        start = matrix.codes.offset(row * matrix.row_bytes)
        if packing == "awq":
            return start.offset(column >> 3, I32)
        return start.offset(column >> 1 if bits == 4 else column * (bits // 8))

    def along_row(self, row: Value, column: Value, lanes: int, count: int) -> Iterator[Value]:
        """The weights of `count` vectors side by side, where a row's blocks are wide.

        They must lie in one block or be whole blocks, unless the matrix is shuffled.
        """
        encoding = self._encoding
        start = self.address(row, column)
        if encoding.is_shuffled:
            for at in range(0, count * lanes, lanes):
                codes = self._codes(start.offset(at * encoding.bits // 8), row, column, lanes)
                yield self.scaled(codes, self._factors_by_lane(row, column + at, lanes))
            return
        width = min(count * lanes, encoding.width or count * lanes)
        first = self._blocks.at(row, column)
        for number in range(count * lanes // width):
            block = first._replace(across=first.across + number)
            address = start.offset(number * width * encoding.bits // 8)
            yield from self._in_block(block, address, row, column, lanes, width // lanes)

    def down_columns(self, row: Value, column: Value, lanes: int, count: int) -> list[list[Value]]:
        """The unscaled values of `count` vectors side by side, in the rows that share their words.

        For GPTQ `row` must be the first in its word. Other packings give that one row.
        """
        start = self.address(row, column)
        if self._encoding.packing == "gptq":
            words = [start.load(I32, number * lanes, lanes) for number in range(count)]
            if self._encoding.bits == 8:
                return [[_byte_of(each, place) for each in words] for place in range(4)]
            return [[each >> shift for each in words] for shift in _LOW_FIRST]
        size = lanes * self._encoding.bits // 8
        return [[self._codes(start.offset(n * size), row, column, lanes) for n in range(count)]]

    def scaled(self, codes: Value, factors: Factors) -> Value:
        return factors.apply(self._values(codes))

    def finished(self, total: Value) -> Value:
        return total * _E4M3_IN_HALF if self._made_up_in == "sums" else total

    def group_of(self, index: Value) -> Value:
        return self._blocks.group_of(index)

    def factors_across(self, group: Value, column: Value, lanes: int) -> Factors:
        """Those of GPTQ and AWQ, where each column has its own in each group of rows."""
        encoding = self._encoding
        if encoding.scales == "none":
            return Factors()
        index = group * self._matrix.columns + column
        scale = self.in_lane_order(self._blocks.scales(index, lanes))
        in_a_word = encoding.codes_in_a_word
        words = self._matrix.zeros.load(I32, index // in_a_word, max(1, lanes // in_a_word))
        if encoding.zeros == "across_less_one":
            words = words + (0x11111111 if encoding.bits == 4 else 0x01010101)
        if encoding.bits == 4:
            fields = self._nibbles(words, column, lanes)
            if encoding.packing == "gptq":
                fields = fields.pick(_inverse(lane_order(lanes)))
        elif lanes == 1:
            fields = (words >> (column % 4 * 8).to(I32)) & 255
        else:
            fields = words.view(I8).to(I32)
        return Factors(scale, self._values(fields) * scale * -1.0)

    def _in_block(
        self, block: Block, start: Value, row: Value, column: Value, lanes: int, count: int
    ) -> Iterator[Value]:
        """The weights of `count` vectors from the address `start`."""
        encoding = self._encoding
        size = lanes * encoding.bits // 8
        codes = (self._codes(start.offset(n * size), row, column, lanes) for n in range(count))
        if count > 1 and self._permutes():  # It is less work to scale the table than the weights.
            table = self._table_of(block)
            yield from (self._permute(table, each) for each in codes)
            return
        factors = self._factors_of(block)
        if encoding.codes == "e4m3" and count % 2 == 0:
            # It is decoded in 16 bits, so one instruction serves two vectors.
            for at in range(0, count * lanes, 2 * lanes):
                both = self._values(start.load(I8, at, 2 * lanes))
                yield factors.apply(both.pick(range(lanes)))
                yield factors.apply(both.pick(range(lanes, 2 * lanes)))
        else:
            yield from (self.scaled(each, factors) for each in codes)

    def _codes(self, address: Value, row: Value, column: Value, lanes: int) -> Value:
        """Codes along a row. Those of 4 bits are the low bits of an int32, below any others."""
        encoding = self._encoding
        if encoding.bits > 4:
            return address.load(I8 if encoding.bits == 8 else I16, 0, lanes)
        if lanes > 1 or encoding.packing == "awq":
            return self._nibbles(address.load(I32, 0, max(1, lanes // 8)), column, lanes)
        is_high = column & 1
        if encoding.packing == "flat":
            is_high = (row * self._matrix.columns + column) & 1 ^ 1
        return address.load(I8).to(I32) >> (is_high * 4).to(I32)

    def _nibbles(self, words: Value, column: Value, lanes: int) -> Value:
        if lanes == 1:
            places = sum(shift // 4 << 4 * place for place, shift in enumerate(self._shifts))
            return words >> ((words.like(places) >> (column % 8 * 4).to(I32)) & 7) * 4
        order = lane_order(lanes)
        return words.pick([at // 8 for at in order]) >> [self._shifts[at % 8] for at in order]

    def _values(self, codes: Value) -> Value:
        kind = self._encoding.codes
        if self._encoding.bits == 4:
            if codes.lanes > 1 and self._permutes():
                return self._permute(self._table_in_registers(), codes)
            if kind == "int4":
                return (codes & 15).to(F32)
            indices = (codes & 15).to(I64)
            if codes.lanes == 1:
                return self._table.load(F32, indices)
            lanes = [self._table.load(F32, indices.lane(lane)) for lane in range(codes.lanes)]
            return self._emit.from_lanes(lanes)
        if self._encoding.packing == "gptq":
            return codes.to(F32)  # Its zero points are too large by the same 128.
        if kind in ("int8", "uint8"):
            return (codes ^ -128 if kind == "uint8" else codes).to(I32, signed=True).to(F32)
        if kind == "e5m2":
            codes = codes.to(I16) << 8
        elif kind == "e4m3":
            # The sign fills the top bit of the exponent too. Only NaN carries into that bit.
            codes = codes.to(I16, signed=True) << 7
            codes = codes ^ ((codes + 0x80) & 0x4000)
        values = widen(codes, "bfloat16" if kind == "bfloat16" else "float16")
        return values * _E4M3_IN_HALF if self._made_up_in == "values" else values

    def _permutes(self) -> bool:
        """Whether codes are looked up in registers. AVX2 converts integers faster."""
        target, encoding = self._emit.target, self._encoding
        on_avx2 = target is AVX2 and encoding.codes != "int4"
        return encoding.bits == 4 and (target.lanes == AVX512.lanes or on_avx2)

    def _table_in_registers(self) -> list[Value]:
        lanes = self._emit.target.lanes
        return [self._table.load(F32, start, lanes) for start in range(0, 16, lanes)]

    def _permute(self, table: Sequence[Value], codes: Value) -> Value:
        result = vector(F32, codes.lanes)
        if len(table) == 1:
            return self._emit.call("llvm.x86.avx512.permvar.sf.512", result, table[0], codes)
        if self._encoding.codes == "e2m1":
            # The shift that brings the sign into place brings the other three bits too. The table
            # has them flipped already, so one lookup serves for both signs.
            flipped = (table[0].view(I32) ^ [code << 28 for code in range(8)]).view(F32)
            found = self._emit.call("llvm.x86.avx2.permps", result, flipped, codes)
            return (found.view(I32) ^ codes << 28).view(F32)
        low, high = (self._emit.call("llvm.x86.avx2.permps", result, t, codes) for t in table)
        return low.where(codes << 28 < 1 << 31, high)

    def _factors_of(self, block: Block) -> Factors:
        encoding = self._encoding
        if encoding.scales == "none":
            return Factors()
        scale = self._blocks.scale_of(block)
        if self._made_up_in == "scales":
            scale = scale * _E4M3_IN_HALF
        if encoding.zeros == "none" and encoding.codes != "int4":
            return Factors(scale)
        zero = self._blocks.zero_of(block)
        return Factors(scale, (zero.like(0) - zero).to(F32) * scale)

    def _table_of(self, block: Block) -> list[Value]:
        """The 16 weights that the codes of a block stand for."""
        encoding = self._encoding
        if encoding.codes == "int4" and encoding.zeros != "int8":
            # Loading the integers from further down subtracts the zero point at no cost.
            fifteen_less_zero = self._blocks.zero_of(block).to(I64) ^ 15
            integers = self._table.offset(-15, F32).load(F32, fifteen_less_zero, AVX512.lanes)
            return [integers * self._blocks.scale_of(block)]
        factors = self._factors_of(block)
        return [factors.apply(part) for part in self._table_in_registers()]

    def _factors_by_lane(self, row: Value, column: Value, lanes: int) -> Factors:
        each = [self._factors_of(self._blocks.at(row, column + at)) for at in self.order(lanes)]
        if lanes == 1:
            return each[0]
        fields = zip(*each, strict=True)
        return Factors(*(self._emit.from_lanes(field) if field[0] else None for field in fields))


def _where_to_make_up(
    encoding: Encoding, finishes_sums: bool
) -> Literal["scales", "sums", "values"] | None:
    """What is multiplied by `_E4M3_IN_HALF`. The largest e8m0 scales would overflow."""
    if encoding.codes != "e4m3":
        return None
    if encoding.scales != "e8m0":
        return "scales"
    return "sums" if finishes_sums else "values"


def _byte_of(words: Value, place: int) -> Value:
    """One byte of each word. x86 moves it down and clears the others in one shuffle."""
    if words.lanes == 1:
        return (words >> 8 * place) & 255
    stored = words.view(I8)
    lanes = [at + place if at % 4 == 0 else stored.lanes for at in range(stored.lanes)]
    return stored.mixed_with(stored.like(0), lanes).view(I32)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(place) for place in range(len(order))]
