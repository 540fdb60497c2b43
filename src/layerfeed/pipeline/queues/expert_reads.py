"""The reads of experts: how urgent each is, and what came of those that were guessed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerfeed.pipeline.reader import Priority, Read, Reader
from layerfeed.pipeline.units import Unit


class Expected(NamedTuple):
    """The experts that a router has `picked`, and those that later ones may pick.

    The `likely` are a whole layer, of which nearly all will be needed.
    """

    picked: Sequence[Unit] = ()
    likely: Sequence[Unit] = ()
    guessed: Sequence[Unit] = ()

    @property
    def later(self) -> list[Unit]:
        return [*self.likely, *self.guessed]


@dataclass
class GuessCounts:
    """Totals for the experts that were read on a guess, once it is known whether it was right."""

    judged: int = 0
    hits: int = 0
    wasted_bytes: int = 0


class ExpertReads:
    """Starts each expert's read with the priority that the latest routing gives it."""

    def __init__(self, reader: Reader) -> None:
        self.counts = GuessCounts()
        self._reader = reader
        self.reset()

    def reset(self) -> None:
        self.guessed: set[Unit] = set()
        self._expected = Expected()
        self._awaited_bytes = 0
        self._on_a_guess: dict[Unit, Read] = {}
        self._started: dict[Unit, Read] = {}

    def start(self, unit: Unit, buffer: memoryview, *, urgent: bool, is_alone: bool) -> Read:
        if urgent or unit not in self.guessed:
            priority = Priority.URGENT if urgent else self._priority_of_picks
            among = self._awaited_bytes if priority is Priority.URGENT else 0
            read = self._reader.start(unit, buffer, priority, among, is_alone=is_alone)
        else:
            self._write_off(unit)  # An earlier read of it may have had to make room.
            read = self._on_a_guess[unit] = self._reader.start(unit, buffer, Priority.GUESS)
        self._started[unit] = read
        return read

    def in_vain(self, expected: Expected) -> list[Unit]:
        """The experts that were read before their router ran, and are expected no longer."""
        wanted = {*expected.picked, *expected.later}
        return [unit for unit in self._expected.later if unit not in wanted]

    def expect(self, expected: Expected, awaited_bytes: int) -> None:
        """Judge the guesses, and hurry the right ones. The reads `in_vain` must have ended."""
        picked = set(expected.picked)
        self.guessed = set(expected.guessed) - picked
        for unit, read in list(self._on_a_guess.items()):
            if unit in picked and not read.error:
                del self._on_a_guess[unit]
                self.counts.judged += 1
                self.counts.hits += 1
            elif unit not in self.guessed:
                self._write_off(unit)
        early = {*self._expected.later} & {*picked, *expected.later}
        self._started = {unit: read for unit, read in self._started.items() if unit in early}
        self._expected = expected
        self._awaited_bytes = awaited_bytes
        for unit in expected.picked:
            if unit in self._started:
                self._reader.hurry(self._started[unit], self._priority_of_picks)

    def slowest_pick(self) -> float:
        """The seconds that the latest picks would have been waited for, had none been guessed."""
        reads = (self._started.get(unit) for unit in self._expected.picked)
        return max((read.seconds for read in reads if read), default=0)

    @property
    def _priority_of_picks(self) -> Priority:
        """Whole layers are a steady stream, by which the number of connections is tuned."""
        return Priority.AHEAD if self._expected.likely else Priority.URGENT

    def _write_off(self, unit: Unit) -> None:
        if read := self._on_a_guess.pop(unit, None):
            self.counts.judged += 1
            self.counts.wasted_bytes += read.bytes_begun
