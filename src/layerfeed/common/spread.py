"""Which part of a cyclic scan to keep."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], room: int, size_of: Callable[[T], int]) -> list[T]:
    """Choose a subset of the items that fits in `room`, spaced evenly among them.

    The spacing lets the slower tier read the next item while kept ones are used. The subset is
    fixed because recency is no guide on a cyclic scan: LRU would never hit.
    """
    sizes = list(map(size_of, items))
    share = room / max(1, sum(sizes))
    chosen: set[int] = set()
    credit = 0.0  # The room that the items so far have earned and not used.
    for number, size in enumerate(sizes):
        credit += share * size
        if size <= room and credit >= size / 2:
            chosen.add(number)
            credit -= size
            room -= size
    for number, size in enumerate(sizes):  # Fill what room is left.
        if number not in chosen and size <= room:
            chosen.add(number)
            room -= size
    return [items[number] for number in sorted(chosen)]
