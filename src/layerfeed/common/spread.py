"""Which part of a cyclic scan to keep."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(items: Sequence[T], room: int, size_of: Callable[[T], int]) -> list[T]:
    """An evenly spaced subset that fits, so that the slower tier works while kept items are used.

    It is fixed because recency is no guide on a cyclic scan: LRU would never hit.
    """
    sizes = list(map(size_of, items))
    share = room / max(1, sum(sizes))
    chosen: set[int] = set()
    credit = 0.0
    for number, size in enumerate(sizes):
        credit += share * size
        if size <= room and credit >= size / 2:
            chosen.add(number)
            credit, room = credit - size, room - size
    for number, size in enumerate(sizes):
        if number not in chosen and size <= room:
            chosen.add(number)
            room -= size
    return [items[number] for number in sorted(chosen)]
