"""Timing the pipeline on a sample of the weights, from their source and from a disk cache."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.pipeline.budget import Allocation, Tier
from layerfeed.pipeline.disk_placement import choose_cached
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.reader import Reader, chunk_size_for
from layerfeed.pipeline.units import Unit
from layerfeed.planning.workload import ENOUGH_SECONDS

_SMALLEST_RING = 64 << 10
_LARGEST_RING = 256 << 20
_FIRST_SAMPLE = 2 << 20
_LARGEST_SAMPLE = 1 << 30
_CACHED_SAMPLE = 128 << 20
_CACHED_REPEATS = 9


class Timing(NamedTuple):
    """Seconds for each byte of the units, in all and with a read in flight."""

    elapsed: float
    reading: float


class PipelineProbe:
    """Passes the first units through a ring like the real one, while the workload runs.

    Reading, unpacking and computing share cores and memory, so they cannot be timed apart.
    `compute` is given the size of each unit that arrives. `sample` is what was read last.
    """

    def __init__(
        self,
        source: Source,
        units: Sequence[Unit],
        ring_size: int,
        compute: Callable[[int], None],
        *,
        read_ahead: bool,
    ) -> None:
        self.sample: list[Unit] = []
        self._source = source
        self._units = units
        self._compute = compute
        self._read_ahead = read_ahead
        largest_unit = max(unit.host_layout.size for unit in units)
        self._overlaps = read_ahead and ring_size >= 3 * largest_unit
        self._ring_size = min(max(ring_size, _SMALLEST_RING), _LARGEST_RING)
        self._reader = Reader(source, chunk_size_for(ring_size))
        self._queue = HostQueue(self._reader, Tier(self._ring_size))
        self._queue.ring_memory.tensor.zero_()  # Page faults are not the link's doing.

    def time_source(self) -> Timing:
        """Time ever larger samples, until one takes long enough or is a quarter of the units."""
        self.sample = self._first_bytes(1)
        latency = statistics.median(self._time_sample().reading for _ in range(3))
        quarter = max(1, stored_size(self._units) // 4)
        largest = min(quarter, _LARGEST_SAMPLE)
        size = min(_FIRST_SAMPLE, largest // 4 + 1)
        while True:
            self.sample = self._first_bytes(size)
            timing = self._time_sample()
            if timing.elapsed * size > ENOUGH_SECONDS or size == largest:
                return _without_latency(timing, latency / size)
            ample_size = int(2.5 * ENOUGH_SECONDS / timing.elapsed)
            size = min(size * 16, ample_size)
            if 2 * size > largest:
                size = largest

    def time_cache(self, folder: Path, ring_size: int) -> Timing:
        """Time half of the last sample through a temporary disk cache in `folder`.

        The source must have no cache of its own attached. `ring_size` is that of the real run.
        """
        size = min(_CACHED_SAMPLE, stored_size(self.sample) // 2 + 1)
        self.sample = self._first_bytes(size)
        none_resident = Allocation(Tier(ring_size), None)
        budget = 2 * _CACHED_SAMPLE
        source = self._source
        try:
            with tempfile.TemporaryDirectory(dir=folder, prefix="layerfeed-probe-") as temporary:
                choose_cached(source, self.sample, none_resident, budget, temporary, warn=False)
                assert source.cache
                source.cache.claim()
                self._time_sample()  # This fills the cache.
                self._time_sample()  # The first direct read of a new file flushes it.
                timings = sorted(self._time_sample() for _ in range(_CACHED_REPEATS))
        except OSError as error:
            raise OptionError(
                f"Cannot write in {folder}: {error.strerror}. Pass another cache_dir."
            ) from None
        return timings[_CACHED_REPEATS // 2]

    def _time_sample(self) -> Timing:
        """Read the sample once, and compute on each of its units."""
        began = time.perf_counter()
        cpu_before = time.process_time()
        reading_before = self._reader.read_seconds
        for number, unit in enumerate(self.sample):
            upcoming = self.sample[number + 1 :] if self._read_ahead else []
            previous = self.sample[number - 1 : number]
            self._queue.get(unit, upcoming, previous)
            self._compute(unit.stored_size)
        elapsed = time.perf_counter() - began
        reading = self._reader.read_seconds - reading_before
        busy = (time.process_time() - cpu_before) / torch.get_num_threads()
        self._queue.reset()
        if self._overlaps:  # In a long run, reading goes on while the last units are computed.
            elapsed = min(elapsed, max(reading, busy))
        size = stored_size(self.sample)
        return Timing(elapsed / size, reading / size)

    def _first_bytes(self, size: int) -> list[Unit]:
        """The first `size` bytes, in units that fit the ring."""
        sample = []
        for unit in self._units:
            fits = unit.host_layout.size <= self._ring_size
            most = unit.stored_size if fits else self._ring_size // 4
            room = min(size, most)
            extents = []
            for read in unit.reads:
                taken = min(read.extent.size, room)
                if taken:
                    extents.append(read.extent._replace(size=taken))
                    room -= taken
                    size -= taken
            sample.append(Unit(unit.name, extents))
            if not size:
                break
        return sample


def stored_size(units: Sequence[Unit]) -> int:
    """The bytes that these units take in the checkpoint, before any packing."""
    return sum(unit.stored_size for unit in units)


def _without_latency(timing: Timing, latency: float) -> Timing:
    """Take off the wait for the first request, which a long run hides, but never more than half."""
    elapsed = max(timing.elapsed - latency, timing.elapsed / 2)
    reading = max(timing.reading - latency, timing.reading / 2)
    return Timing(elapsed, reading)
