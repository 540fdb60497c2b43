"""The bounded queue of units in host memory."""

import math
from collections.abc import Container, Iterable

from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.devices.interface import Pinner
from layerfeed.pipeline.queues.expert_cache import ExpertCache
from layerfeed.pipeline.queues.expert_reads import Expected, ExpertReads
from layerfeed.pipeline.queues.ring import Ring
from layerfeed.pipeline.reader import Priority, Read, Reader
from layerfeed.pipeline.units import Loaded, Unit, Use, stored_size

# Resident units need no room in the ring, so this bounds how far ahead they are read.
READ_AHEAD_OF_RESIDENT = 512 << 20


class HostQueue:
    """A ring that units pass through, and a place beside it for each resident unit.

    It is driven by the compute thread, so nothing is read unless the model has moved on. With a
    `pinner`, memory is pinned just before it is first filled.
    """

    def __init__(self, reader: Reader, tier: Tier, pinner: Pinner | None = None) -> None:
        self._reader = reader
        self._ring = Ring(tier.ring, lambda unit: unit.host_layout, self._vacate)
        self._resident: dict[Unit, range] = {}
        end = 0
        for unit in sorted(tier.resident, key=lambda unit: -unit.host_layout.alignment):
            self._resident[unit] = range(end, end + unit.host_layout.size)
            end += unit.host_layout.size
        self._experts = ExpertCache(tier, self._resident, self._vacate, start=end)
        self.ring_memory = HostMemory(tier.ring, pinner)
        self.resident_memory = HostMemory(self._experts.end, pinner)
        self.expert_reads = ExpertReads(reader)
        self._reads: dict[Unit, Read] = {}

    def get(self, unit: Unit, upcoming: Iterable[Unit], used: Iterable[Unit]) -> Loaded:
        """Wait for a unit. The `used` ones may be overwritten from now on."""
        window = self._trim([unit], upcoming, used)
        read = self._reads.get(unit)
        if read is None:  # It was not forecast.
            if unit not in self._resident:
                self._ring.force(unit, window)
            self._start(unit, urgent=bool(self._reads), is_alone=len(window) == 1)
        elif read.error:  # The fault may have passed since.
            self._reader.cancel(read)
            self._start(unit)
        self._fill(window)
        self._reader.wait(self._reads[unit])
        return self._loaded(unit)

    def read_ahead(
        self, upcoming: Iterable[Unit], used: Iterable[Unit], held: Iterable[Unit] = ()
    ) -> None:
        """Start reading as many `upcoming` units as fit. The `held` ones stay where they are."""
        self._fill(
            self._trim([unit for unit in held if unit not in self._resident], upcoming, used)
        )

    def expect(self, expected: Expected, kept_nearer: Container[Unit] = ()) -> None:
        """Note which experts come next, and stop reading those that were expected in vain.

        Those that are `kept_nearer` the computing get no slot here.
        """
        for unit in self.expert_reads.in_vain(expected):
            if unit in self._ring.placed:
                self._ring.evict(unit)
            elif not self._has_arrived(unit):
                self._stop(unit)
        picked = [unit for unit in expected.picked if unit not in kept_nearer]
        later = [unit for unit in expected.later if unit not in kept_nearer]
        self._experts.offer(picked, later, self._ring.placed)
        missing = (unit for unit in picked if unit not in self._reads)
        self.expert_reads.expect(expected, stored_size(missing))

    def keeps(self, unit: Unit) -> bool:
        """Whether it has a place outside the ring, and has arrived there."""
        return unit in self._resident and self._has_arrived(unit)

    def turn_of(self, unit: Unit) -> float:
        """Less for a unit that will be here sooner, and 0 for one that is."""
        read = self._reads.get(unit)
        if read is None:
            return math.inf
        return 0 if read.done.is_set() else read.began

    def get_if_ready(self, unit: Unit) -> Loaded | None:
        read = self._reads.get(unit)
        return self._loaded(unit) if read and read.done.is_set() and not read.error else None

    def unfilled_host_bytes(self) -> int:
        """The bytes for resident units that have yet to be read, and so take no RAM for now."""
        filled = sum(len(span) for unit, span in self._resident.items() if unit in self._reads)
        return self._experts.end - filled

    def give_back_idle_pages(self) -> None:
        if not self._ring.placed:
            self.ring_memory.give_back_pages()

    def reset(self) -> None:
        """Forget all but the resident units that have arrived."""
        self._reader.cancel_all()
        self._reads = {
            unit: read
            for unit, read in self._reads.items()
            if unit in self._resident and not read.error
        }
        self._ring.placed.clear()
        self.expert_reads.reset()

    def close(self) -> None:
        self._reads.clear()
        self.ring_memory.discard()
        self.resident_memory.discard()

    def _trim(
        self, first: list[Unit], upcoming: Iterable[Unit], used: Iterable[Unit]
    ) -> list[Unit]:
        """The next units that fit together. What lies in the ring and is not among them may go."""

        def needed() -> Iterable[Unit]:
            yield from first
            yield from (unit for unit in upcoming if not self.keeps(unit))

        window = self._ring.window(needed(), self._resident.__contains__, READ_AHEAD_OF_RESIDENT)
        # A guess that no longer fits makes room for a pick at once.
        self._ring.evict_unwanted([*first, *window], [*used, *self.expert_reads.guessed])
        return window

    def _has_arrived(self, unit: Unit) -> bool:
        return unit in self._reads and self._reads[unit].done.is_set()

    def _fill(self, window: list[Unit]) -> None:
        for unit in window:
            if unit not in self._reads:
                if not (unit in self._resident or self._ring.place(unit)):
                    return
                self._start(unit)

    def _start(self, unit: Unit, *, urgent: bool = False, is_alone: bool = False) -> None:
        """Begin a read. It `is_alone` if it is awaited, and no other is to be begun after it."""
        memory, span = self._find(unit)
        memory.pin(span)
        buffer = memory.buffer[span.start : span.stop]
        if unit.use is Use.ROUTED:
            read = self.expert_reads.start(unit, buffer, urgent=urgent, is_alone=is_alone)
        else:
            priority = Priority.URGENT if urgent else Priority.AHEAD
            read = self._reader.start(unit, buffer, priority, is_alone=is_alone)
        self._reads[unit] = read

    def _loaded(self, unit: Unit) -> Loaded:
        memory, span = self._find(unit)
        return Loaded(memory.tensor[span.start : span.stop], unit.host_layout)

    def _find(self, unit: Unit) -> tuple[HostMemory, range]:
        if unit in self._resident:
            return self.resident_memory, self._resident[unit]
        return self.ring_memory, self._ring.placed[unit]

    def _vacate(self, unit: Unit, _: range) -> None:
        self._stop(unit)

    def _stop(self, unit: Unit) -> None:
        if read := self._reads.pop(unit, None):
            self._reader.cancel(read)
