"""The bookkeeping of a ring of reused memory."""

from collections.abc import Callable, Iterable

from layerfeed.common.sizes import round_up
from layerfeed.pipeline.units import Layout, Unit

MOST_UNITS = 128
# A unit that drops out of the forecast is often wanted a step or two later.
_STEPS_OF_GRACE = 2


class Ring:
    """Places units one after another, wrapping round. Any unit can leave at any time.

    `vacate` is told of a unit and its byte range before that range can be given out again.
    """

    def __init__(
        self,
        capacity: int,
        layout_of: Callable[[Unit], Layout],
        vacate: Callable[[Unit, range], None],
    ) -> None:
        self.capacity = capacity
        self.placed: dict[Unit, range] = {}
        self._layout_of = layout_of
        self._vacate = vacate
        self._unwanted_steps: dict[Unit, int] = {}
        self._cursor = 0

    def place(self, unit: Unit) -> bool:
        """Give a unit the next gap that is large enough. Return whether there is one."""
        size, alignment, _ = self._layout_of(unit)
        taken = sorted((span.start, span.stop) for span in self.placed.values())
        starts = [round_up(stop, alignment) for _, stop in [(0, 0), *taken]]
        stops = [start for start, _ in taken] + [self.capacity]
        gaps = list(zip(starts, stops, strict=True))
        cursor = round_up(self._cursor, alignment)
        gaps_after_cursor = [(max(start, cursor), stop) for start, stop in gaps]
        for start, stop in gaps_after_cursor + gaps:
            if start + size <= stop:
                self.placed[unit] = range(start, start + size)
                self._cursor = start + size
                return True
        return False

    def force(self, unit: Unit, wanted: Iterable[Unit]) -> None:
        """Place a unit, evicting those that are wanted last or not at all."""
        rank = {other: position for position, other in enumerate(wanted)}
        while not self.place(unit):
            self.evict(max(self.placed, key=lambda other: rank.get(other, len(rank))))

    def evict(self, unit: Unit) -> None:
        self._vacate(unit, self.placed[unit])
        del self.placed[unit]
        self._unwanted_steps.pop(unit, None)
        if not self.placed:
            self._cursor = 0

    def evict_unwanted(self, wanted: Iterable[Unit], used: Iterable[Unit]) -> None:
        """Evict what has not been `wanted` for a few steps, or at once if it has been `used`."""
        wanted = set(wanted)
        used = set(used)
        for unit in list(self.placed):
            steps = 0 if unit in wanted else self._unwanted_steps.get(unit, 0) + 1
            self._unwanted_steps[unit] = steps
            grace = 0 if unit in used else _STEPS_OF_GRACE
            if steps > grace:
                self.evict(unit)

    def window(
        self, units: Iterable[Unit], is_resident: Callable[[Unit], bool], reach: int
    ) -> list[Unit]:
        """The first units that fit together.

        Resident units need no room here, but are taken up to `reach` bytes only.
        """
        window: dict[Unit, None] = {}
        room = self.capacity
        for unit in units:
            if unit in window:
                continue
            size = self._layout_of(unit).size
            if is_resident(unit):
                reach -= size
            else:
                room -= size
            if window and (room < 0 or reach < 0 or len(window) == MOST_UNITS):
                break
            window[unit] = None
        return list(window)
