"""Spare memory for the experts that are picked most often."""

from collections import Counter
from collections.abc import Callable, Container, Sequence

from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.units import Unit

_SAMPLE = 16  # Slots that are compared to find one to evict.
_HALVED_AT = 64  # Counts are halved when one gets this high, so that old habits fade.
# An expert of a later layer has not had its chance in this pass, so a lead of one means nothing.
_LEAD = 2


class ExpertCache:
    """Gives experts slots of equal size, and evicts the least frequently used (LFU).

    Evicting the least recently used would never hit when a pass picks more experts than there are
    slots. The slots lie from `start` to `end`, and each one in use is entered in `spans`. `vacate`
    is told of an expert and its slot before another gets that slot.
    """

    def __init__(
        self,
        tier: Tier,
        spans: dict[Unit, range],
        vacate: Callable[[Unit, range], None],
        *,
        start: int,
    ) -> None:
        self.end = start + tier.slots * tier.slot_size
        self._tier = tier
        self._spans = spans
        self._vacate = vacate
        self._start = start
        self._occupants: list[Unit] = []
        self._uses: Counter[Unit] = Counter()
        self._hand = 0

    def slots(self) -> list[range]:
        return [self._span_of(slot) for slot in range(self._tier.slots)]

    def offer(self, picked: Sequence[Unit], likely: Sequence[Unit], busy: Container[Unit]) -> None:
        """Count a router's picks, and give slots to those that have earned one.

        Units that are `busy` are in the ring already, and stay there.
        """
        if not self._tier.slots:
            return
        self._uses.update(picked)
        if any(self._uses[unit] >= _HALVED_AT for unit in picked):
            self._uses = Counter({unit: uses // 2 for unit, uses in self._uses.items()})
        wanted = {*picked, *likely}
        for unit in (*picked, *likely):
            if unit not in self._spans and unit not in busy:
                self._admit(unit, wanted)

    def _admit(self, unit: Unit, wanted: set[Unit]) -> None:
        occupants = self._occupants
        if len(occupants) < self._tier.slots:
            occupants.append(unit)
            self._spans[unit] = self._span_of(len(occupants) - 1)
            return
        slot = self._least_used_slot(wanted)
        if slot is None or self._uses[unit] < self._uses[occupants[slot]] + _LEAD:
            return
        evicted = occupants[slot]
        if evicted in self._spans:  # Ctrl-C may have left it without.
            self._vacate(evicted, self._spans[evicted])
            del self._spans[evicted]
        occupants[slot] = unit  # Before it has the span, so that Ctrl-C cannot leave two in one.
        self._spans[unit] = self._span_of(slot)

    def _least_used_slot(self, wanted: set[Unit]) -> int | None:
        """The best slot to free among the next few. None if their experts are all `wanted`."""
        occupants = self._occupants
        self._hand += _SAMPLE
        sample = {(self._hand + step) % len(occupants) for step in range(_SAMPLE)}
        idle = [slot for slot in sample if occupants[slot] not in wanted]
        return min(idle, key=lambda slot: self._uses[occupants[slot]], default=None)

    def _span_of(self, slot: int) -> range:
        start = self._start + slot * self._tier.slot_size
        return range(start, start + self._tier.slot_size)
