"""Generating the product with a panel by AVX-512's dot products of bfloat16 pairs.

It does what a tile instruction does: a pair from each line of the left operand goes into all lanes,
and is multiplied by the line of the right operand that has that pair of inputs.
"""

from collections.abc import Callable

from layerfeed.weights.kernels.cpu.emitter import F32, I32, Value, Variable, vector
from layerfeed.weights.kernels.cpu.panels.decoding import LINE_BYTES, LINES, STEP, OfColumns
from layerfeed.weights.kernels.cpu.panels.operands import Operands

_SUMS = 16  # So many are kept in registers, which hides the instruction's latency.
# Gives the address of a tile, from its first input.
Tile = Callable[[Value], Value]


def add_products(operands: Operands) -> None:
    if isinstance(operands.panel, OfColumns):
        _by_columns(operands)
    else:
        _by_rows(operands)


def _by_rows(operands: Operands) -> None:
    """Take two blocks of tokens at once, and then the one that may be left."""
    emit, tokens = operands.emit, operands.emit.job.tokens
    in_pairs = tokens - tokens % (2 * LINES)
    for blocks, start, stop in ((2, emit.integer(0), in_pairs), (1, in_pairs, tokens)):
        with (
            emit.loop(start, stop, blocks * LINES) as token,
            emit.loop(0, operands.outputs, _SUMS // blocks) as output,
        ):
            _multiply_rows(operands, output, [token + at * LINES for at in range(blocks)])


def _multiply_rows(operands: Operands, output: Value, tokens: list[Value]) -> None:
    panel, line = operands.panel, output % LINES
    _multiply(
        operands,
        [operands.sums(output - line, each).offset(line * LINE_BYTES) for each in tokens],
        (lambda at: panel.tile(output, at), panel.stride),
        (lambda at: [operands.x(each, at) for each in tokens], LINE_BYTES),
    )


def _by_columns(operands: Operands) -> None:
    """Take two blocks of outputs at once. Most of the tokens that are padding are left out."""
    emit, panel = operands.emit, operands.panel
    with (
        emit.loop(0, operands.outputs, 2 * LINES) as output,
        emit.loop(0, emit.job.top, _SUMS // 2) as token,
    ):
        outputs, line = (output, output + LINES), token % LINES
        _multiply(
            operands,
            [operands.sums(each, token - line).offset(line * LINE_BYTES) for each in outputs],
            (lambda at: operands.x(token - line, at).offset(line * LINE_BYTES), LINE_BYTES),
            (lambda at: [panel.tile(each, at) for each in outputs], panel.stride),
        )


def _multiply(
    operands: Operands,
    places: list[Value],
    left: tuple[Tile, int],
    right: tuple[Callable[[Value], list[Value]], int],
) -> None:
    """Add to some lines of the tiles of sums at `places`. Each operand comes with its stride."""
    emit, lines = operands.emit, range(_SUMS // len(places))
    (left_at, left_stride), (rights_at, right_stride) = left, right
    sums = [[Variable(each.load(F32, line * LINES, LINES)) for each in places] for line in lines]
    with emit.loop(0, operands.inputs, STEP) as at:
        first_left, first_rights = left_at(at), rights_at(at)
        with emit.loop(0, emit.integer(LINES)) as pair:
            rights = [each.offset(pair * right_stride).load(I32, 0, LINES) for each in first_rights]
            for line, of_line in zip(lines, sums, strict=True):
                one = first_left.offset(pair, I32).offset(line * left_stride).load(I32)
                for other, total in zip(rights, of_line, strict=True):
                    total.set(_dot(total.get(), other, one.repeated(LINES)))
    for line, of_line in zip(lines, sums, strict=True):
        for place, total in zip(places, of_line, strict=True):
            place.store(line * LINES, total.get())


def _dot(total: Value, *factors: Value) -> Value:
    return total.emit.call("llvm.x86.avx512bf16.dpbf16ps.512", vector(F32, LINES), total, *factors)
