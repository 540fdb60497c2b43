"""The units that a backward pass will need, which its forward pass has noted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerfeed.pipeline.units import Unit

_MOST_UNITS = 1 << 18  # Parts of a model that are called for ever must not fill the memory.


class Tape:
    """It is written, and then rewound. It only guides reading, so it may be wrong."""

    def __init__(self) -> None:
        self._units: list[Unit] = []
        self._cursor: int | None = None
        self._reached: Unit | None = None

    @property
    def is_rewinding(self) -> bool:
        """Whether its backward pass has begun, and is not over."""
        return bool(self._cursor)

    @property
    def has_begun(self) -> bool:
        """Whether its backward pass has begun. It may be over."""
        return self._cursor is not None

    @property
    def is_blank(self) -> bool:
        return not self._units

    @property
    def is_full(self) -> bool:
        return len(self._units) >= _MOST_UNITS

    @property
    def progress(self) -> int:
        """How many notes have been rewound."""
        return 0 if self._cursor is None else len(self._units) - self._cursor

    def note(self, units: Sequence[Unit]) -> "Note":
        """These will be needed in this order, and before all that has been noted so far."""
        start = len(self._units)
        self._units += reversed(units)
        return Note(self, start, len(self._units))

    def upcoming(self) -> Iterator[Unit]:
        end = len(self._units) - self.progress
        return (self._units[position] for position in reversed(range(end)))

    def wind_to(self, position: int) -> None:
        self._cursor = position
        self._reached = None

    def advance(self, unit: Unit) -> None:
        """Note that the backward pass has reached a unit."""
        if unit is self._reached:
            return
        self._reached = unit
        for position in reversed(range(self._cursor or 0)):
            if self._units[position] is unit:
                self._cursor = position
                return


class Note(NamedTuple):
    """The stretch of a tape that one step of a backward pass uses."""

    tape: Tape
    start: int
    stop: int
