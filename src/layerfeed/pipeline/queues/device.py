"""The queue of units in device memory, fed from the host queue by the copy stream."""

import os
import time
from collections.abc import Iterable
from itertools import chain, islice

import torch

from layerfeed.common.timeline import Timeline
from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.devices.device_memory import DeviceMemory
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.devices.interface import Device, Event
from layerfeed.pipeline.queues.expert_cache import ExpertCache
from layerfeed.pipeline.queues.expert_reads import Expected
from layerfeed.pipeline.queues.host import READ_AHEAD_OF_RESIDENT, HostQueue
from layerfeed.pipeline.queues.ring import Ring
from layerfeed.pipeline.units import DEVICE_ALIGNMENT, Loaded, Unit

_HORIZON = 1024  # Units. It keeps the cost of a step apart from the size of the model.
# The pattern is too large to travel inside a command, and is as badly aligned as weights can be.
_PATTERN_BYTES, _PATTERN_OFFSET = 256 << 10, 8


class DeviceQueue:
    """Copies units from the host queue to the device, ahead of the computing.

    It needs no thread: the compute thread queues the copies, and events keep them in order.
    Three waits make it safe. A copy waits for the last kernel that read its target. A kernel
    waits for the copy of its unit. Host memory is refilled only once its copy has ended.
    """

    def __init__(
        self, host: HostQueue, device: Device, tier: Tier, timeline: Timeline, largest_unit: int
    ) -> None:
        self.expert_reads = host.expert_reads
        self._host = host
        self._device = device
        self._timeline = timeline
        ring_size = min(tier.ring, max(device.largest_block, largest_unit))
        ring_size -= ring_size % DEVICE_ALIGNMENT  # The resident units follow it.
        self._ring = Ring(ring_size, lambda unit: unit.device_layout, self._vacate)
        self._resident: dict[Unit, range] = {}
        end = ring_size
        for unit in tier.resident:
            self._resident[unit] = range(end, end + unit.device_layout.size)
            end += unit.device_layout.size
        self._experts = ExpertCache(tier, self._resident, self._vacate, start=end)
        self._memory = DeviceMemory(
            device, [range(ring_size), *self._resident.values(), *self._experts.slots()]
        )
        # The allocator may have handed over memory that queued kernels still use.
        device.copy_waits_for(device.mark_compute())
        self._freed: list[tuple[range, Event]] = []
        self._arrivals: dict[Unit, Event] = {}
        self._leaving_host: dict[Unit, Event] = {}
        self._left_host: list[Unit] = []
        self._sent_at: dict[Unit, float] = {}

    def copies_are_right(self) -> bool:
        """Before any unit is read, send random bytes the way that units will go, and compare."""
        ring, resident = self._host.ring_memory, self._host.resident_memory
        # Every streamed byte crosses the ring, so it has first call on what can be pinned.
        ring.pin(range(len(ring.tensor)))
        try:
            # Twice, since a stale page or cache would still hold the pattern before.
            return all(map(self._delivers_a_pattern, (ring, ring, resident, resident)))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # The driver refuses such a copy.
            return False

    def get(self, unit: Unit, upcoming: Iterable[Unit], used: Iterable[Unit]) -> Loaded:
        """Make a unit ready for the kernels that are queued next."""
        upcoming = list(islice(upcoming, _HORIZON))
        window = self._trim(chain([unit], upcoming), used)
        if unit not in self._arrivals:
            source = self._host.get_if_ready(unit)
            if source is None:
                self._collect_copies(wait=True)  # The read may need their room.
                source = self._host.get(unit, self._not_here(upcoming), self._take_left())
            if unit not in self._resident:
                self._ring.force(unit, window)
            self._send(unit, source)
        self._top_up(window, upcoming)
        self._device.compute_waits_for(self._arrivals[unit])
        return Loaded(self._memory[self._find(unit)], unit.device_layout)

    def read_ahead(self, upcoming: Iterable[Unit], used: Iterable[Unit]) -> None:
        upcoming = list(islice(upcoming, _HORIZON))
        self._top_up(self._trim(upcoming, used), upcoming)

    def expect(self, expected: Expected) -> None:
        self._collect_copies(wait=True)  # The host may give their slots to others.
        self._experts.offer(expected.picked, expected.later, self._ring.placed)
        self._host.expect(expected, kept_nearer=self._resident)

    def keeps(self, unit: Unit) -> bool:
        """Whether it has a place outside the rings, here or on the host, and has arrived there."""
        return (unit in self._resident and unit in self._arrivals) or self._host.keeps(unit)

    def turn_of(self, unit: Unit) -> float:
        """Less for a unit that will be here sooner."""
        return -1 if unit in self._arrivals else self._host.turn_of(unit)

    def unfilled_host_bytes(self) -> int:
        return self._host.unfilled_host_bytes()

    def reset(self) -> None:
        self._device.drain()
        self._host.reset()
        self._arrivals = {
            unit: self._arrivals[unit] for unit in self._resident.keys() & self._arrivals
        }
        self._ring.placed.clear()
        self._freed.clear()
        self._leaving_host.clear()
        self._left_host.clear()

    def close(self) -> None:
        try:
            self._device.drain()  # Kernels on any of the caller's streams may still read weights.
        finally:
            self._host.close()
            del self._memory

    def _delivers_a_pattern(self, memory: HostMemory) -> bool:
        source = memory.tensor[_PATTERN_OFFSET:][:_PATTERN_BYTES]
        target = self._memory.blocks[0][: len(source)]
        size = len(target)
        if not size:
            return True
        memory.pin(range(_PATTERN_OFFSET, _PATTERN_OFFSET + size))
        memory.buffer[_PATTERN_OFFSET:][:size] = pattern = os.urandom(size)
        self._device.compute_waits_for(self._device.copy([(target, source[:size])]))
        # A kernel reads it, as one will read the weights. Fetching the result waits for both.
        return target.clone().cpu().numpy().tobytes() == pattern

    def _trim(self, units: Iterable[Unit], used: Iterable[Unit]) -> list[Unit]:
        needed = (unit for unit in units if not (unit in self._resident and unit in self._arrivals))
        window = self._ring.window(needed, self._resident.__contains__, READ_AHEAD_OF_RESIDENT)
        self._ring.evict_unwanted(window, used)
        return window

    def _top_up(self, window: list[Unit], upcoming: list[Unit]) -> None:
        """Send the units that have been read and have room here, and let the host read on."""
        for unit in self._not_here(window):
            source = self._host.get_if_ready(unit)
            if not source or not (unit in self._resident or self._ring.place(unit)):
                break
            self._send(unit, source)
        self._collect_copies(wait=False)
        self._host.read_ahead(self._not_here(upcoming), self._take_left(), self._leaving_host)

    def _send(self, unit: Unit, source: Loaded) -> None:
        span = self._find(unit)
        elsewhere = []
        for freed, event in self._freed:
            if freed.start < span.stop and span.start < freed.stop:
                self._device.copy_waits_for(event)  # Once will do: the copy stream is in order.
            else:
                elsewhere.append((freed, event))
        self._freed = elsewhere
        target = Loaded(self._memory[span], unit.device_layout)
        copies = [(target.bytes_of(extent), source.bytes_of(extent)) for extent in unit.extents]
        self._sent_at[unit] = time.perf_counter()
        self._arrivals[unit] = self._leaving_host[unit] = self._device.copy(copies)

    def _collect_copies(self, *, wait: bool) -> None:
        """Note the copies that have ended, whose host memory may be used again."""
        for unit, event in list(self._leaving_host.items()):
            if wait:
                self._device.host_waits_for(event)
            elif not self._device.has_passed(event):
                continue
            del self._leaving_host[unit]
            self._left_host.append(unit)
            self._timeline.add("transfer", unit.name, self._sent_at[unit], unit.stored_size)

    def _take_left(self) -> list[Unit]:
        left, self._left_host = self._left_host, []
        return left

    def _not_here(self, units: Iterable[Unit]) -> Iterable[Unit]:
        return (unit for unit in units if unit not in self._arrivals)

    def _find(self, unit: Unit) -> range:
        return self._resident[unit] if unit in self._resident else self._ring.placed[unit]

    def _vacate(self, unit: Unit, span: range) -> None:
        self._arrivals.pop(unit, None)
        self._freed.append((span, self._device.mark_compute()))
