"""Which units come next."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

from layerfeed.pipeline.units import Unit


def _recurring(units: list[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.recurs]


class Forecast:
    """Starts from a guess, and then expects each pass to repeat the one before."""

    def __init__(self, guess: list[Unit]) -> None:
        self._guess = guess
        self._position_in_guess = {unit: position for position, unit in enumerate(guess)}
        self._seen: list[Unit] = []
        self._last_pass = _recurring(guess)
        self._remaining = deque(self._last_pass)
        self._skipped: list[Unit] = []

    def upcoming(self) -> Iterator[Unit]:
        """The rest of this pass, then the next pass."""
        return chain(self._remaining, (u for u in chain(self._seen, self._remaining) if u.recurs))

    def advance(self, unit: Unit) -> None:
        if unit in self._remaining:
            while (passed := self._remaining.popleft()) is not unit:
                self._skipped.append(passed)
        elif unit in self._skipped:  # What was skipped after it is likely to follow it.
            position = self._skipped.index(unit)
            self._remaining.extendleft(reversed(self._skipped[position + 1 :]))
            del self._skipped[position:]
        elif unit in self._position_in_guess and unit not in self._seen:
            self._remaining = deque(self._guess[self._position_in_guess[unit] + 1 :])
        self._seen.append(unit)

    def finish_pass(self) -> None:
        self._last_pass = _recurring(self._seen) or self._last_pass
        self.restart_pass()

    def finish_one_off(self) -> None:
        """What ran so far, such as an encoder, is not part of the passes that follow."""
        self._seen = []

    def restart_pass(self) -> None:
        self._seen, self._skipped = [], []
        self._remaining = deque(self._last_pass)
