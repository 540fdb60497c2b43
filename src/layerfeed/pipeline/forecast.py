"""Which units come next, so that they can be read before the model asks for them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from layerfeed.pipeline.tape import Tape
from layerfeed.pipeline.units import Unit, Use


class Forecast:
    """Starts from the order of the units, and then expects each pass to repeat the one before."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self._guess = [unit for unit in units if unit.use is not Use.LOOKUP]
        self._position_in_guess = {unit: position for position, unit in enumerate(self._guess)}
        self._last_pass = _recurring(self._guess)
        self._has_run = False
        self._seen: list[Unit] = []
        self._skipped: list[Unit] = []
        self._remaining = deque(self._last_pass)

    def upcoming(self) -> Iterator[Unit]:
        """The rest of this pass, then the next pass."""
        return chain(self._remaining, self._next_pass())

    def to_read(self, one_off: Sequence[Unit], *, in_pass: bool) -> Iterable[Unit]:
        """What to read ahead, after the `one_off` units. A model that never ran gets no more."""
        if in_pass or self._has_run:
            return chain(one_off, self.upcoming())
        return one_off

    def to_read_with(self, tape: Tape, one_off: Sequence[Unit], *, in_pass: bool) -> Iterable[Unit]:
        """The same when a backward pass comes before the next pass."""
        forward = self._remaining if in_pass and not tape.has_begun else ()
        next_pass = self._next_pass() if in_pass or self._has_run else ()
        return chain(one_off, forward, tape.upcoming(), next_pass)

    def due_before(self, unit: Unit) -> Sequence[Unit]:
        """The units that must be loaded before this one, whatever the model asks for."""
        return ()

    def advance(self, unit: Unit) -> None:
        """Note that the pass has reached a unit."""
        if unit in self._remaining:
            while self._remaining[0] is not unit:
                self._skipped.append(self._remaining.popleft())
            self._remaining.popleft()
        elif unit in self._skipped:  # What was skipped after it is likely to follow it.
            position = self._skipped.index(unit)
            self._remaining.extendleft(reversed(self._skipped[position + 1 :]))
            del self._skipped[position:]
        elif unit in self._position_in_guess and unit not in self._seen:
            self._remaining = deque(self._guess[self._position_in_guess[unit] + 1 :])
        self._seen.append(unit)

    def finish_pass(self) -> None:
        """Expect the next pass to repeat this one."""
        self._has_run = True
        self._last_pass = _recurring(self._seen) or self._last_pass
        self.restart_pass()

    def finish_one_off(self) -> None:
        """End a pass that those after it will not repeat, such as an encoder's."""
        self._has_run = True
        self._seen = []

    def restart_pass(self) -> None:
        self._seen = []
        self._skipped = []
        self._remaining = deque(self._last_pass)

    def _next_pass(self) -> Iterator[Unit]:
        return (unit for unit in chain(self._seen, self._remaining) if unit.recurs)


class LoadOrder(Forecast):
    """The forecast for a model that will be resident as a whole.

    Each unit is read once, in a fixed order, so that no wrong guess can waste a read. Encoders and
    towers come last, and only once the model has asked for a part of one.
    """

    def __init__(self, units: Sequence[Unit]) -> None:
        super().__init__(units)
        self._order = sorted(units, key=lambda unit: (unit.use is Use.ONCE, not unit.is_embedding))
        self._wants_encoders = False

    def to_read(self, one_off: Sequence[Unit], *, in_pass: bool) -> Iterable[Unit]:
        if not in_pass:
            return one_off
        return (unit for unit in self._order if self._wants_encoders or unit.use is not Use.ONCE)

    def to_read_with(self, tape: Tape, one_off: Sequence[Unit], *, in_pass: bool) -> Iterable[Unit]:
        return self.to_read(one_off, in_pass=in_pass)

    def due_before(self, unit: Unit) -> Sequence[Unit]:
        if unit.use is Use.ONCE:
            self._wants_encoders = True
        return self._order[: self._order.index(unit)]


def _recurring(units: list[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.recurs]
