"""Generating the product: decode a panel, and multiply all tokens by it while it is in the cache.

Tokens and outputs are taken in blocks of 16. `x` has a tile for each block of tokens and each step.
A thread's memory has its panel, and then a tile of sums for each pair of blocks in its share.
"""

import itertools

from layerfeed.weights.kernels.cpu.amx import panels
from layerfeed.weights.kernels.cpu.amx.panels import LINE_BYTES, LINES, STEP, Part
from layerfeed.weights.kernels.cpu.conversion import rounded
from layerfeed.weights.kernels.cpu.emitter import F32, I8, I16, I32, VOID, Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.recipes.encoding import Encoding

OUTPUTS_TOGETHER = 2 * LINES
# The first four registers have sums.
_WEIGHT_REGISTERS, _INPUT_REGISTERS = (4, 5), (6, 7)
# For `ldtilecfg`, in words: palette 1, then the bytes in a line and the lines of eight registers.
_CONFIGURATION = [1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0]


def multiply(emit: Function, encoding: Encoding, span: int, blocks: int, dtype: str) -> None:
    """Write `result` in `dtype`, taking one or two `blocks` of tokens at once.

    The job's `tokens` and `width` are padded to whole blocks and steps. The result is not: it has
    `top` rows of `height` outputs.
    """
    _Product(emit, encoding, span, blocks, dtype).write()


class _Product:
    def __init__(
        self, emit: Function, encoding: Encoding, span: int, blocks: int, dtype: str
    ) -> None:
        self._emit = emit
        self._blocks = blocks
        self._dtype = dtype
        self._shape = panels.shape_of(encoding)
        self._by_columns = encoding.rows_are_inputs
        room = emit.job.step * emit.job.tokens * 4 + self._shape.size
        memory = emit.job.out.offset(emit.thread_number * room)
        self._sums = memory.offset(self._shape.size)
        self._panel = (
            panels.OfColumns(emit, encoding, memory)
            if self._by_columns
            else panels.OfRows(emit, encoding, span, memory)
        )

    def write(self) -> None:
        emit, shape = self._emit, self._shape
        outputs, inputs = emit.matrix.rows, emit.matrix.columns
        if self._by_columns:
            outputs, inputs = inputs, outputs
        self._sums.store(0, emit.integer(0, I32).repeated(LINES).like(_CONFIGURATION))
        self._instruction("ldtilecfg", self._sums)
        with emit.shares(outputs) as (start, stop):
            with emit.loop(0, emit.job.step * emit.job.tokens, LINES) as at:
                self._sums.store(at, emit.floats(0, LINES))
            with (
                emit.loop(0, inputs, shape.inputs) as first_input,
                emit.loop(start, stop, shape.outputs) as first,
            ):
                goes_on = first + shape.outputs < stop
                part = Part(
                    first,
                    (first + shape.outputs).at_most(stop),
                    first_input,
                    (first_input + shape.inputs).at_most(inputs),
                    outputs_ahead=emit.integer(shape.outputs).where(goes_on, start - first),
                    inputs_ahead=emit.integer(0).where(goes_on, shape.inputs),
                )
                self._panel.decode(part)
                self._add_products(part, first - start)
            self._write_result(start, stop)
        self._instruction("tilerelease")

    def _add_products(self, part: Part, in_share: Value) -> None:
        emit, job = self._emit, self._emit.job
        pairs = list(itertools.product(range(2), range(self._blocks)))
        line, stride = emit.integer(LINE_BYTES), emit.integer(self._shape.stride)
        with (
            emit.loop(0, job.tokens, self._blocks * LINES) as token,
            emit.loop(0, part.end_of_outputs - part.first_output, OUTPUTS_TOGETHER) as output,
        ):
            sums = [
                self._sums_of(in_share + output + o * LINES, token + t * LINES) for o, t in pairs
            ]
            for register, address in enumerate(sums):
                self._instruction("tileloadd64", register, address, line)
            with emit.loop(0, part.end_of_inputs - part.first_input, STEP) as at:
                for register, (o, t) in enumerate(pairs):
                    operands = _WEIGHT_REGISTERS[o], _INPUT_REGISTERS[t]
                    if t == 0:
                        weights = self._panel.tile(output + o * LINES, at)
                        self._instruction("tileloadd64", operands[0], weights, stride)
                    if o == 0:  # With a hint not to keep it, since the panel fills the cache.
                        index = (token + t * LINES) * job.width + (part.first_input + at) * LINES
                        x = job.x.offset(index, I16)
                        self._instruction("tileloaddt164", operands[1], x, line)
                    left, right = operands[::-1] if self._by_columns else operands
                    self._instruction("tdpbf16ps", register, left, right)
            for register, address in enumerate(sums):
                self._instruction("tilestored64", register, address, line)

    def _write_result(self, start: Value, stop: Value) -> None:
        emit, job = self._emit, self._emit.job
        with emit.loop(0, job.top, LINES) as token, emit.loop(start, stop, LINES) as output:
            sums = self._sums_of(output - start, token)
            lines = [sums.load(F32, number * LINES, LINES) for number in range(LINES)]
            for number, line in enumerate(lines if self._by_columns else _transposed(lines)):
                count = (stop - output).where(token + number < job.top, 0)
                index = (token + number) * job.height + output
                job.result.store_first(count, index, rounded(line, self._dtype))

    def _sums_of(self, output: Value, token: Value) -> Value:
        return self._sums.offset(output * self._emit.job.tokens + token * LINES, F32)

    def _instruction(self, name: str, *operands: Value | int) -> None:
        """An integer among the operands names a register."""
        emit = self._emit
        values = (emit.integer(each, I8) if isinstance(each, int) else each for each in operands)
        emit.call(f"llvm.x86.{name}", VOID, *values)


def _transposed(lines: list[Value]) -> list[Value]:
    """Interleaving each line with the one half a tile below, four times over, transposes it."""
    half = LINES // 2
    low = [lane // 2 + lane % 2 * LINES for lane in range(LINES)]
    high = [lane + half for lane in low]
    for _ in range(4):
        pairs = zip(lines[:half], lines[half:], strict=True)
        lines = [upper.mixed_with(lower, lanes) for upper, lower in pairs for lanes in (low, high)]
    return lines
