"""Spare memory for the experts that are picked most often."""

from collections import Counter
from collections.abc import Callable, Container, Sequence

from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.units import Unit

_SAMPLE = 16
_HALVED_AT = 64
# An expert of a later layer has not had its turn in this pass, so a lead of one means nothing.
_LEAD = 2


class ExpertCache:
    """Gives homes of equal size, from `start` to `end`, by frequency.

    Recency would never hit when a pass picks more experts than there are slots.
    """

    def __init__(
        self,
        tier: Tier,
        homes: dict[Unit, range],
        vacate: Callable[[Unit, range], None],
        *,
        start: int,
    ) -> None:
        self.end = start + tier.slots * tier.slot_size
        self._tier, self._resident, self._vacate, self._start = tier, homes, vacate, start
        self._occupants: list[Unit] = []
        self._uses: Counter[Unit] = Counter()
        self._hand = 0

    def slots(self) -> list[range]:
        size = self._tier.slot_size
        starts = (self._start + slot * size for slot in range(self._tier.slots))
        return [range(start, start + size) for start in starts]

    def offer(self, picked: Sequence[Unit], likely: Sequence[Unit], busy: Container[Unit]) -> None:
        """Units that are `busy` are in the ring already, and stay there."""
        if not self._tier.slots:
            return
        self._uses.update(picked)
        if any(self._uses[unit] >= _HALVED_AT for unit in picked):
            self._uses = Counter({unit: uses // 2 for unit, uses in self._uses.items()})
        wanted = {*picked, *likely}
        for unit in (*picked, *likely):
            if unit not in self._resident and unit not in busy:
                self._admit(unit, wanted)

    def _admit(self, unit: Unit, wanted: set[Unit]) -> None:
        occupants = self._occupants
        if (slot := len(occupants)) < self._tier.slots:
            occupants.append(unit)
        else:
            self._hand += _SAMPLE
            sample = {(self._hand + step) % len(occupants) for step in range(_SAMPLE)}
            idle = [slot for slot in sample if occupants[slot] not in wanted]
            slot = min(idle, key=lambda slot: self._uses[occupants[slot]], default=-1)
            if slot < 0 or self._uses[unit] < self._uses[occupants[slot]] + _LEAD:
                return
            if span := self._resident.get(occupants[slot]):
                self._vacate(occupants[slot], span)
                del self._resident[occupants[slot]]
            occupants[slot] = (
                unit  # Before it has the home, so that Ctrl-C cannot leave two in one.
            )
        start = self._start + slot * self._tier.slot_size
        self._resident[unit] = range(start, start + self._tier.slot_size)
