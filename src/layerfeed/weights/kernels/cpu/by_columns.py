"""Generating `x @ M`, in which each stored column gives one output, as in GPTQ and AWQ."""

import math
from collections.abc import Callable
from functools import partial

from layerfeed.weights.kernels.cpu.decoder import Decoder, Factors
from layerfeed.weights.kernels.cpu.emitter import F32, Value, Variable
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.kernels.cpu.job import MatrixFields
from layerfeed.weights.recipes.encoding import Encoding

# The rows that are summed in registers before the next columns are begun. Together with the next as
# many, which are being fetched, they must fit in the second cache.
_DEPTHS = {("gptq", 4): 128, ("gptq", 8): 32, ("awq", 4): 32, ("rows", 16): 16}
_ROWS_AHEAD = 128
_CACHE_LINE = 64


def rows_in_a_word(encoding: Encoding) -> int:
    return encoding.codes_in_a_word if encoding.packing == "gptq" else 1


def depth_of(encoding: Encoding) -> int | None:
    """How many rows in a run share their factors. None if each row must look its own up."""
    depth = math.gcd(encoding.height, _DEPTHS[encoding.packing, encoding.bits])
    return None if encoding.is_shuffled or depth < 8 else depth


def room_for_factors(encoding: Encoding, matrix: MatrixFields[int], strip: int) -> int:
    """The floats that each thread's `StripFactors` needs for a strip of so many columns."""
    looks_them_up = encoding.rows_are_inputs and depth_of(encoding) is None
    return 2 * strip * matrix.blocks_down if looks_them_up else 0


def in_strips(
    emit: Function,
    start: Value,
    stop: Value,
    vectors: int,
    visit: Callable[[Value, int, int], None],
) -> None:
    """Call `visit(column, lanes, vectors)` for wide strips, and then for narrower ones."""
    lanes = emit.target.lanes
    for strip in dict.fromkeys([(lanes, vectors), (lanes, 1), (1, 1)]):
        width = strip[0] * strip[1]
        end = stop - (stop - start) % width
        with emit.loop(start, end, width) as column:
            visit(column, *strip)
        start = end


class StripFactors:
    """The scales and zero points of a strip of so many `vectors`."""

    def __init__(self, emit: Function, decoder: Decoder, encoding: Encoding, vectors: int) -> None:
        self._emit = emit
        self._decoder = decoder
        self._depth = depth_of(encoding)
        self._of_a_group = 2 * vectors * emit.target.lanes
        room = emit.matrix.blocks_down * self._of_a_group
        self._table = emit.job.factors.offset(emit.thread_number * room, F32)

    def prepare(
        self, top: Value, columns: list[Value], lanes: int
    ) -> Callable[[Value], list[Factors]]:
        """Decode a strip's factors, and return what gives those of a row."""
        emit, decoder = self._emit, self._decoder
        if self._depth:
            shared = [decoder.factors_across(decoder.group_of(top), at, lanes) for at in columns]
            return lambda _: shared

        with emit.loop(0, emit.matrix.blocks_down) as group:
            place = self._table.offset(group * self._of_a_group, F32)
            for number, at in enumerate(columns):
                for which, factor in enumerate(decoder.factors_across(group, at, lanes)):
                    assert factor
                    place.store((2 * number + which) * lanes, factor)

        def look_up(row: Value) -> list[Factors]:
            place = self._table.offset(decoder.group_of(row) * self._of_a_group, F32)
            factors = [place.load(F32, at * lanes, lanes) for at in range(2 * len(columns))]
            return list(map(Factors, factors[::2], factors[1::2]))

        return look_up


def multiply(emit: Function, encoding: Encoding, tokens: int, vectors: int) -> None:
    """Each weight is decoded once for so many `tokens`, in strips of `vectors`."""
    _Product(emit, encoding, tokens, vectors).write()


class _Product:
    def __init__(self, emit: Function, encoding: Encoding, tokens: int, vectors: int) -> None:
        self._emit = emit
        self._encoding = encoding
        self._decoder = Decoder(emit, encoding)
        self._tokens = tokens
        self._vectors = vectors
        self._depth = depth_of(encoding)
        self._factors = StripFactors(emit, self._decoder, encoding, vectors)

    def write(self) -> None:
        emit, rows = self._emit, self._emit.matrix.rows
        depth = self._depth or rows
        with emit.shares(emit.matrix.columns) as (start, stop):
            in_strips(emit, start, stop, 1, self._clear)
            with emit.loop(0, rows, depth) as top:
                bottom = (top + depth).at_most(rows)
                in_strips(emit, start, stop, self._vectors, partial(self._strip, top, bottom))

    def _clear(self, column: Value, lanes: int, _: int) -> None:
        emit = self._emit
        with emit.loop(0, emit.job.tokens) as token:
            emit.job.out.store(token * emit.matrix.columns + column, emit.floats(0, lanes))

    def _strip(self, top: Value, bottom: Value, column: Value, lanes: int, vectors: int) -> None:
        emit, decoder = self._emit, self._decoder
        matrix, job = emit.matrix, emit.job
        columns = [column + at * lanes for at in range(vectors)]
        factors_of = self._factors.prepare(top, columns, lanes)
        if self._tokens == 1 and self._depth and self._encoding.scales != "none":
            self._one_token(top, bottom, columns, lanes, factors_of(top))
            return
        with emit.loop(0, job.tokens, self._tokens) as first:
            # Beyond the last token it is done again, and the same sums are stored twice.
            tokens = [(first + at).at_most(job.tokens - 1) for at in range(self._tokens)]
            inputs = [job.x.offset(token * matrix.rows, F32) for token in tokens]
            outputs = [job.out.offset(token * matrix.columns, F32) for token in tokens]
            sums = [
                [Variable(decoder.in_lane_order(out.load(F32, at, lanes))) for at in columns]
                for out in outputs
            ]
            with emit.loop(top, bottom, rows_in_a_word(self._encoding)) as row:
                self._prefetch(row, column, lanes * vectors)
                for below, codes in enumerate(decoder.down_columns(row, column, lanes, vectors)):
                    weights = list(map(decoder.scaled, codes, factors_of(row + below)))
                    for x, of_token in zip(inputs, sums, strict=True):
                        one = x.offset(row, F32).load(F32, below)
                        for weight, total in zip(weights, of_token, strict=True):
                            total.set(weight.times_plus(one, total.get()))
            for out, of_token in zip(outputs, sums, strict=True):
                for at, total in zip(columns, of_token, strict=True):
                    out.store(at, decoder.in_column_order(total.get()))

    def _one_token(
        self, top: Value, bottom: Value, columns: list[Value], lanes: int, factors: list[Factors]
    ) -> None:
        """With one token, it saves a quarter of the work to scale the sums and not the weights."""
        emit, decoder, job = self._emit, self._decoder, self._emit.job
        sums = [Variable(emit.floats(0, lanes)) for _ in columns]
        sum_of_x = Variable(emit.floats(0, lanes))
        with emit.loop(top, bottom, rows_in_a_word(self._encoding)) as row:
            self._prefetch(row, columns[0], lanes * len(columns))
            for below, codes in enumerate(decoder.down_columns(row, columns[0], lanes, len(sums))):
                one = job.x.offset(row, F32).load(F32, below).repeated(lanes)
                sum_of_x.set(sum_of_x.get() + one)
                for code, total in zip(codes, sums, strict=True):
                    total.set(decoder.scaled(code, Factors()).times_plus(one, total.get()))
        for at, total, (scale, shift) in zip(columns, sums, factors, strict=True):
            assert scale
            assert shift
            added = total.get().times_plus(scale, sum_of_x.get() * shift)
            job.out.store(at, job.out.load(F32, at, lanes) + decoder.in_column_order(added))

    def _prefetch(self, row: Value, column: Value, width: int) -> None:
        """The CPU cannot foresee a walk down columns."""
        encoding = self._encoding
        ahead = self._decoder.address(row + (self._depth or _ROWS_AHEAD), column)
        size = width * encoding.bits * rows_in_a_word(encoding) // 8
        for at in range(0, size, _CACHE_LINE):
            ahead.offset(at).prefetch()
