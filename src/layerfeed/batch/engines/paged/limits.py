"""Doing less at once after memory has run out in spite of the budget."""

import sys

from layerfeed.batch.memory.estimate import SMALLEST_CHUNK

# For each roomful of rows that ends well. A pass that ends well proves nothing, since a row may run
# out of memory only at its end, again and again.
_REGROWTH = 1 / 4
_UNLIMITED = float(sys.maxsize >> 16)


class Limits:
    """The most rows that run, and the most tokens in a pass and in a call."""

    def __init__(self, tokens_in_a_call: int) -> None:
        self._most = (_UNLIMITED, _UNLIMITED, float(tokens_in_a_call))
        self._now = self._most
        self._is_second_try = False

    @property
    def rows(self) -> int:
        return int(self._now[0])

    @property
    def tokens_in_a_pass(self) -> int:
        return int(self._now[1])

    @property
    def tokens_in_a_call(self) -> int:
        return int(self._now[2])

    def note_finished(self, rows: int) -> None:
        self._is_second_try = False
        growth = 1 + _REGROWTH * min(1, rows / self._now[0])
        most_rows, in_a_pass, in_a_call = map(min, self._most, (now * growth for now in self._now))
        self._now = (most_rows, in_a_pass, in_a_call)

    def shrink(self, rows: int, calls: list[int]) -> bool:
        """Halve a pass that had this many rows, and calls of these sizes.

        It returns False if nothing is left to try for a lone row. The limits are then lifted,
        since that row was the cause.
        """
        if rows == 1 and sum(calls) <= SMALLEST_CHUNK:
            self._is_second_try = not self._is_second_try  # The shortage may have passed.
            if not self._is_second_try:
                self._now = self._most
            return self._is_second_try
        _, in_a_pass, in_a_call = self._now
        if calls:
            in_a_pass = max(SMALLEST_CHUNK, sum(calls) / 2)
            in_a_call = min(in_a_call, max(SMALLEST_CHUNK, max(calls) / 2))
        self._now = (max(1, rows / 2), in_a_pass, in_a_call)
        return True
