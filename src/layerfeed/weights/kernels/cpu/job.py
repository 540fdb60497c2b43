"""The arguments of a generated function, which all its threads share."""

from typing import Generic, NamedTuple, TypeVar

Field = TypeVar("Field")


class MatrixFields(NamedTuple, Generic[Field]):
    """The addresses of a matrix's operands, and its sizes."""

    codes: Field
    scales: Field
    zeros: Field
    groups: Field
    table: Field
    nested_scales: Field
    nested_table: Field
    global_scale: Field
    nested_offset: Field  # The bits of a float32.
    rows: Field
    columns: Field
    row_bytes: Field
    blocks_down: Field
    blocks_across: Field


class CallFields(NamedTuple, Generic[Field]):
    """What changes from call to call. Threads take `step` rows or columns at a time.

    Where shares shrink, each is what is left divided by `parts`, raised to a multiple of `step`.

    A product has `tokens` rows of `width` inputs and `height` outputs. They go from `input` to `x`,
    `out` and `result`, and the middle two are float32. An expansion writes a tile to `out`, which
    has `height` rows from `top` and `width` columns from `left`.
    """

    out: Field
    step: Field
    height: Field
    width: Field
    top: Field
    left: Field
    tokens: Field
    input: Field
    x: Field
    result: Field
    factors: Field  # Room for the scales and zero points of a strip, for each thread.
    parts: Field


# Two counters come first: of the rows or columns that are taken, and of the threads at work.
COUNTERS = (0, 0)
FIELDS = MatrixFields._fields + CallFields._fields
POINTERS = frozenset((*MatrixFields._fields[:8], "out", "input", "x", "result", "factors"))


def place_of(field: str) -> int:
    return len(COUNTERS) + FIELDS.index(field)
