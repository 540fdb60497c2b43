"""Generating the decoding of a panel: a part of a matrix in bfloat16, which stays in the cache."""

from typing import NamedTuple

from layerfeed.weights.kernels.cpu import by_columns, by_rows
from layerfeed.weights.kernels.cpu.conversion import rounded
from layerfeed.weights.kernels.cpu.decoder import Decoder
from layerfeed.weights.kernels.cpu.emitter import I16, I32, Value, vector
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.recipes.encoding import Encoding

# A tile has 16 lines of 64 bytes. One step of a product takes 32 inputs.
LINES, LINE_BYTES, STEP = 16, 64, 32
_VECTORS = 4
STRIP = _VECTORS * LINES  # The columns that are decoded together.


class Shape(NamedTuple):
    """`stride` is an odd number of cache lines, or the panel's lines would evict each other."""

    outputs: int
    inputs: int
    stride: int
    size: int


def shape_of(encoding: Encoding) -> Shape:
    """These were the fastest. Each is wide enough to use all of a cache line of codes."""
    outputs, inputs = {"gptq": (64, 256), "awq": (128, 64)}.get(encoding.packing, (32, 1024))
    lines, width = (inputs // 2, 4 * outputs) if encoding.rows_are_inputs else (outputs, 2 * inputs)
    return Shape(outputs, inputs, width + LINE_BYTES, lines * (width + LINE_BYTES))


class Part(NamedTuple):
    """The outputs and inputs of a panel, and how far on the next panel begins."""

    first_output: Value
    end_of_outputs: Value
    first_input: Value
    end_of_inputs: Value
    outputs_ahead: Value
    inputs_ahead: Value


class OfRows:
    """A line has the weights of one output, as the left operand of a product needs them."""

    def __init__(self, emit: Function, encoding: Encoding, span: int, memory: Value) -> None:
        self._emit = emit
        self._decoder = Decoder(emit, encoding)
        self._span = span
        self._memory = memory
        self.stride = shape_of(encoding).stride

    def tile(self, output: Value, first_input: Value) -> Value:
        """The address of the tile that begins so far into the panel."""
        return self._memory.offset(output * self.stride).offset(first_input, I16)

    def decode(self, part: Part) -> None:
        emit, decoder = self._emit, self._decoder
        count = part.end_of_inputs - part.first_input
        with emit.loop(part.first_output, part.end_of_outputs) as row:
            line = self._memory.offset((row - part.first_output) * self.stride)
            # A last step that is not whole must add nothing.
            line.store((count - 1) // STEP * STEP, emit.integer(0, I16).repeated(STEP))
            ahead = decoder.address(row + part.outputs_ahead, part.first_input + part.inputs_ahead)
            distance = ahead.distance_from(decoder.address(row, part.first_input))

            def visit(at: Value, lanes: int, vectors: int) -> None:
                column = part.first_input + at
                decoder.address(row, column).offset(distance).prefetch()
                weights = list(decoder.along_row(row, column, lanes, vectors))
                if vectors == 1:
                    line.store(at, rounded(decoder.in_column_order(weights[0]), "bfloat16"))
                    return
                places = _places(decoder)
                for number in range(0, vectors, 2):
                    both = _in_bfloat16(*weights[number : number + 2])
                    ordered = both.pick(places + [lanes + place for place in places])
                    line.store(at + number * lanes, ordered)

            by_rows.along_row(emit, count, self._span, visit)


class OfColumns:
    """A line has a pair of inputs for each output, as the right operand of a product needs them."""

    def __init__(self, emit: Function, encoding: Encoding, memory: Value) -> None:
        self._emit = emit
        self._encoding = encoding
        self._decoder = Decoder(emit, encoding)
        self._factors = by_columns.StripFactors(emit, self._decoder, encoding, _VECTORS)
        self._memory = memory
        self._shape = shape_of(encoding)
        self.stride = self._shape.stride

    def tile(self, output: Value, first_input: Value) -> Value:
        """The address of the tile that begins so far into the panel."""
        return self._memory.offset((first_input >> 1) * self.stride).offset(output, I32)

    def decode(self, part: Part) -> None:
        emit, shape = self._emit, self._shape
        count = part.end_of_inputs - part.first_input
        # A last step that is not whole must add nothing.
        with emit.loop(count - count % 2, (count + STEP - 1) // STEP * STEP, 2) as beyond:
            zeros = emit.integer(0, I32).repeated(shape.outputs)
            self.tile(emit.integer(0), beyond).store(0, zeros)
        depth = by_columns.depth_of(self._encoding) or shape.inputs
        with emit.loop(part.first_input, part.end_of_inputs, depth) as top:
            bottom = (top + depth).at_most(part.end_of_inputs)

            def visit(column: Value, lanes: int, vectors: int) -> None:
                self._strip(part, top, bottom, [column + n * lanes for n in range(vectors)], lanes)

            by_columns.in_strips(emit, part.first_output, part.end_of_outputs, _VECTORS, visit)

    def _strip(self, part: Part, top: Value, bottom: Value, at: list[Value], lanes: int) -> None:
        emit, decoder = self._emit, self._decoder
        factors_of = self._factors.prepare(top, at, lanes)
        together = by_columns.rows_in_a_word(self._encoding)
        size = lanes * len(at) * together * self._encoding.bits // 8
        with emit.loop(top, bottom, max(2, together)) as first:
            rows = [first + below for below in range(max(2, together))]
            if together == 1:  # If the last row has no partner, it is done again for an input of 0.
                rows[1] = rows[1].at_most(bottom - 1)
            codes = []
            for row in rows[::together]:
                ahead = decoder.address(row + part.inputs_ahead, at[0] + part.outputs_ahead)
                for offset in range(0, size, LINE_BYTES):
                    ahead.offset(offset).prefetch()
                codes += decoder.down_columns(row, at[0], lanes, len(at))
            for pair in range(0, len(rows), 2):
                line = self.tile(at[0] - part.first_output, rows[pair] - part.first_input)
                upper, lower = (
                    map(decoder.scaled, codes[n], factors_of(rows[n])) for n in (pair, pair + 1)
                )
                for number, both in enumerate(zip(upper, lower, strict=True)):
                    places = _places(decoder)[:lanes]
                    pairs = [place + side for place in places for side in (0, LINES)]
                    wide = (each.repeated(LINES) for each in both)
                    line.store(2 * number * lanes, _in_bfloat16(*wide).pick(pairs))


def _places(decoder: Decoder) -> list[int]:
    """The lane in which the decoder gives each column."""
    order = decoder.order(LINES)
    return [order.index(column) for column in range(LINES)]


def _in_bfloat16(low: Value, high: Value) -> Value:
    """Two vectors of floats as one, rounded to nearest."""
    return low.emit.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", vector(I16, STEP), high, low)
