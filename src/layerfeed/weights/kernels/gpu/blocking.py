"""How a matrix is cut into the blocks that a Triton program decodes at once."""

import functools
import math
from dataclasses import dataclass

from layerfeed.weights.recipes.encoding import ALL, Encoding

# With 128 threads, each has 32 weights. A row of 4-bit codes is then 128 bytes, which is the most
# that a GPU fetches at once. For GPTQ that is 32 words, each of which has eight rows.
_BLOCK = 16, 256
_GPTQ_BLOCK = 128, 32
# An H100 holds about this many programs at once.
_ENOUGH_PROGRAMS = 1024
_FEWEST_STEPS = 4


@dataclass(frozen=True)
class Blocking:
    """An encoding and its blocks of `rows` by `columns`. Triton compiles a kernel for each.

    A scale is loaded once for `run_down` rows and `run_across` columns, which surely share it.
    """

    codes: str
    packing: str
    scales: str
    zeros: str
    bits: int
    height: int
    width: int
    shuffles_rows: bool
    shuffles_columns: bool
    rows: int
    columns: int
    run_down: int
    run_across: int


@functools.cache
def blocking_of(encoding: Encoding) -> Blocking:
    rows, columns = _GPTQ_BLOCK if encoding.packing == "gptq" else _BLOCK
    shuffles_rows = encoding.is_shuffled and encoding.rows_are_inputs
    shuffles_columns = encoding.is_shuffled and not encoding.rows_are_inputs
    return Blocking(
        encoding.codes,
        encoding.packing,
        encoding.scales,
        encoding.zeros,
        encoding.bits,
        encoding.height,
        encoding.width,
        shuffles_rows,
        shuffles_columns,
        rows,
        columns,
        run_down=1 if shuffles_rows else _run(encoding.height, rows),
        run_across=1 if shuffles_columns else _run(encoding.width, columns),
    )


def steps_of_a_program(output_blocks: int, input_blocks: int) -> int:
    """How many blocks of inputs one program sums. With few outputs, several share the inputs.

    It goes by the shape alone, so the order of a sum is the same on any card, in any batch.
    """
    shares = math.ceil(_ENOUGH_PROGRAMS / output_blocks)
    return max(_FEWEST_STEPS, math.ceil(input_blocks / shares))


def _run(group: int, block: int) -> int:
    return block if group == ALL else math.gcd(group, block)
