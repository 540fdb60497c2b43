"""Collecting what is wrong with the rows, so that one run tells of it all."""

import logging
from typing import NamedTuple

from layerfeed.common.errors import OptionError

log = logging.getLogger("layerfeed")
_MOST_SHOWN = 10


class Place(NamedTuple):
    """Where a row is. Places sort in the order of the data."""

    file_number: int
    number: int
    unit: str
    label: str

    def __str__(self) -> str:
        return f"{self.unit.capitalize()} {self.number} of {self.label}"


class Faults:
    """Counts all the bad rows, and keeps the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._first: list[tuple[Place, str]] = []
        self._warnings: set[str] = set()

    def add(self, place: Place, fault: str) -> None:
        self.count += 1
        self._first = sorted([*self._first, (place, fault)])[:_MOST_SHOWN]

    def warn(self, place: Place, message: str) -> None:
        """Give a warning only for the first row that it holds for."""
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s, and maybe others: %s", place, message)

    def error(self, good_rows: int, cures: list[str]) -> OptionError:
        lines = [f"{self.count:,} of {self.count + good_rows:,} rows cannot be trained on."]
        last_fault = None
        for place, fault in self._first:
            lines.append(f"{place}: {'The same.' if fault == last_fault else fault}")
            last_fault = fault
        if self.count > len(self._first):
            lines.append(f"{self.count - len(self._first):,} more are not shown.")
        return OptionError("\n".join([*lines, *cures]))
