"""The rows that have yet to start, and the order in which they do."""

import heapq
import itertools
from collections.abc import Callable, Iterable

from layerfeed.batch.rows import Row

# The rows that are put off take about 100 MB at most. Each counts for some tokens beyond its own.
_MOST_TOKENS = 2_000_000
_TOKENS_PER_ROW = 200


class Backlog:
    """Gives out rows in their order, except that the large ones come last, smallest first.

    A large row may get the process killed, or make every pass take hours. The others are to be
    saved by then. `size_if_large` gives the bytes that a large row takes, and 0 for any other.
    """

    def __init__(self, rows: Iterable[Row | None], size_if_large: Callable[[Row], int]) -> None:
        self._rows = iter(rows)
        self._size_if_large = size_if_large
        self._has_read_all = False
        self._large: list[tuple[int, int, Row]] = []  # A heap.
        self._large_tokens = 0
        self._arrivals = itertools.count()
        self._gives_large = False

    def __bool__(self) -> bool:
        return bool(self._large or not self._has_read_all)

    @property
    def is_ready(self) -> bool:
        """Whether `take` may give a row now."""
        if not self._has_read_all:
            return True
        return self._gives_large and bool(self._large)

    def note_idle(self) -> None:
        """Say that every row that was taken has ended. The large ones wait for that."""
        if self._has_read_all:
            self._gives_large = True

    def take(self) -> Row | None:
        """The next row, or None if this step has found none. It needs `is_ready`."""
        if self._has_read_all or self._large_tokens > _MOST_TOKENS:
            return self._take_large()
        try:
            row = next(self._rows)
        except StopIteration:
            self._has_read_all = True
            return None
        size = self._size_if_large(row) if row else 0
        if not (row and size):
            return row
        heapq.heappush(self._large, (size, next(self._arrivals), row))
        self._large_tokens += len(row.ids) + _TOKENS_PER_ROW
        return None

    def _take_large(self) -> Row:
        _, _, row = heapq.heappop(self._large)
        self._large_tokens -= len(row.ids) + _TOKENS_PER_ROW
        return row
