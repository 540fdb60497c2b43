"""Generating the product with a panel in AMX's tile registers."""

import contextlib
import itertools
from collections.abc import Iterator

from layerfeed.weights.kernels.cpu.emitter import I8, I32, VOID, Value
from layerfeed.weights.kernels.cpu.function import Function
from layerfeed.weights.kernels.cpu.panels.decoding import LINE_BYTES, LINES, STEP, OfColumns
from layerfeed.weights.kernels.cpu.panels.operands import Operands

# The first four registers have sums.
_WEIGHT_REGISTERS, _INPUT_REGISTERS = (4, 5), (6, 7)
# For `ldtilecfg`, in words: palette 1, then the bytes in a line and the lines of eight registers.
_CONFIGURATION = [1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, *[0x10101010] * 2, 0, 0]


@contextlib.contextmanager
def registers(emit: Function, scratch: Value) -> Iterator[None]:
    scratch.store(0, emit.integer(0, I32).repeated(LINES).like(_CONFIGURATION))
    _instruction(emit, "ldtilecfg", scratch)
    yield
    _instruction(emit, "tilerelease")


def add_products(operands: Operands, blocks: int) -> None:
    """Take two blocks of outputs at once, and one or two `blocks` of tokens."""
    emit, panel = operands.emit, operands.panel
    pairs = list(itertools.product(range(2), range(blocks)))
    line, stride = emit.integer(LINE_BYTES), emit.integer(panel.stride)
    with (
        emit.loop(0, emit.job.tokens, blocks * LINES) as token,
        emit.loop(0, operands.outputs, 2 * LINES) as output,
    ):
        sums = [operands.sums(output + o * LINES, token + t * LINES) for o, t in pairs]
        for register, address in enumerate(sums):
            _instruction(emit, "tileloadd64", register, address, line)
        with emit.loop(0, operands.inputs, STEP) as at:
            for register, (o, t) in enumerate(pairs):
                factors = _WEIGHT_REGISTERS[o], _INPUT_REGISTERS[t]
                if t == 0:
                    weights = panel.tile(output + o * LINES, at)
                    _instruction(emit, "tileloadd64", factors[0], weights, stride)
                if o == 0:  # With a hint not to keep it, since the panel fills the cache.
                    x = operands.x(token + t * LINES, at)
                    _instruction(emit, "tileloaddt164", factors[1], x, line)
                left, right = factors[::-1] if isinstance(panel, OfColumns) else factors
                _instruction(emit, "tdpbf16ps", register, left, right)
        for register, address in enumerate(sums):
            _instruction(emit, "tilestored64", register, address, line)


def _instruction(emit: Function, name: str, *operands: Value | int) -> None:
    """An integer among the operands names a register."""
    values = (emit.integer(each, I8) if isinstance(each, int) else each for each in operands)
    emit.call(f"llvm.x86.{name}", VOID, *values)
