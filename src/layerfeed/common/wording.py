"""Phrases that many messages share."""

from collections.abc import Sequence


def some_of(names: Sequence[str], most: int = 1) -> str:
    """The first names of a list, as in "a, b and 3 more"."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def dtype_name(dtype: object) -> str:
    """torch's own name for a dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")
