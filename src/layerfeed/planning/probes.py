"""Timing the pipeline on a sample of the weights, from their source and from a disk cache."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import OptionError
from layerfeed.pipeline.budget import Allocation, Tier
from layerfeed.pipeline.disk_placement import choose_cached
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.reader import Reader, chunk_size_for, chunks_of
from layerfeed.pipeline.traffic import traffic
from layerfeed.pipeline.units import Unit, stored_size
from layerfeed.planning.workload import ENOUGH_SECONDS
from layerfeed.storage.extents import Extent
from layerfeed.storage.network.concurrency import MOST_IN_FLIGHT, REAL_GAIN
from layerfeed.storage.protocol import PAGE

_SMALLEST_RING = 64 << 10
_LARGEST_RING = 512 << 20
_FIRST_SAMPLE = 256 << 10
_LARGEST_SAMPLE = 1 << 30
_CACHED_SAMPLE = 128 << 20
_CACHED_REPEATS = 9
_DISK_SAMPLES = 3
_LATENCIES_IN_A_SAMPLE = 5


class _Timing(NamedTuple):
    """Seconds for each byte of the units, in all and with a read in flight."""

    elapsed: float
    reading: float


class Speed(NamedTuple):
    """A `_Timing` of one place in a long run, and the seconds of a request for one byte."""

    elapsed: float
    reading: float
    latency: float


class PipelineProbe:
    """Passes the first units through a ring like the real one, while the workload runs.

    Reading, unpacking and computing share cores and memory, so they cannot be timed apart.
    `compute` is given the size of each unit that arrives. `overlaps` says whether the ring has room
    to read while it computes.
    """

    def __init__(
        self,
        source: Source,
        units: Sequence[Unit],
        ring_size: int,
        allocation: Allocation,
        compute: Callable[[int], None],
        *,
        read_ahead: bool,
    ) -> None:
        largest_unit = max(unit.host_layout.size for unit in units)
        self.overlaps = read_ahead and ring_size >= 3 * largest_unit
        self._sample: list[Unit] = []
        self._source = source
        self._units = units
        self._allocation = allocation
        self._compute = compute
        self._read_ahead = read_ahead
        self._is_remote = not source.is_on_disk(units[0].reads[0].extent)
        useful_size = min(_LARGEST_RING, 2 * stored_size(units))
        self._ring_size = max(min(ring_size, useful_size), _SMALLEST_RING)
        self._most_in_flight = self._ring_size if read_ahead else min(largest_unit, self._ring_size)
        self._chunk_size = chunk_size_for(allocation.host.ring)
        self._reader = Reader(source, self._chunk_size)
        self._queue = HostQueue(self._reader, Tier(self._ring_size))
        self._queue.ring_memory.tensor.zero_()  # Page faults are not the link's doing.

    def time_source(self) -> Speed:
        """Time ever larger samples, until one takes long enough or is a quarter of the units."""
        latency = self._time_one_request()
        enough_seconds = max(ENOUGH_SECONDS, _LATENCIES_IN_A_SAMPLE * latency)
        quarter = max(1, stored_size(self._units) // 4)
        largest = min(quarter, _LARGEST_SAMPLE)
        size = min(_FIRST_SAMPLE, largest // 4 + 1)
        while True:
            speed = self._time_bytes(size, latency)
            size = max(size, self._sample_size())  # A packed model is read in whole frames.
            if speed.elapsed * size > enough_seconds or size >= largest:
                settle = self._with_more_connections if self._is_remote else self._with_more_samples
                return settle(speed, size)
            ample_size = int(2.5 * enough_seconds / speed.elapsed)
            size = min(size * 16, ample_size)
            if 2 * size > largest:
                size = largest

    def packed_share(self) -> float:
        """The bytes that the last sample took from the store for each that it gave."""
        return traffic(self._source, self._sample, self._allocation).total / self._sample_size()

    def time_cache(self, folder: Path) -> Speed:
        """Time half of the last sample through a temporary disk cache in `folder`."""
        size = min(_CACHED_SAMPLE, self._sample_size() // 2 + 1)
        self._sample = self._first_bytes(size)
        none_resident = Allocation(Tier(self._allocation.host.ring), None)
        budget = 2 * _CACHED_SAMPLE
        source = self._source
        try:
            with tempfile.TemporaryDirectory(dir=folder, prefix="layerfeed-probe-") as temporary:
                choose_cached(source, self._sample, none_resident, budget, temporary, warn=False)
                assert source.cache
                source.cache.claim()
                self._time_sample()  # This fills the cache.
                self._time_sample()  # The first direct read of a new file flushes it.
                timings = sorted(self._time_sample() for _ in range(_CACHED_REPEATS))
                source.cache = None
        except OSError as error:
            raise OptionError(
                f"Cannot write in {folder}: {error.strerror}. Pass another cache_dir."
            ) from None
        return Speed(*timings[_CACHED_REPEATS // 2], latency=0)

    def _time_one_request(self) -> float:
        self._sample = self._first_bytes(1)
        return statistics.median(self._time_sample().reading for _ in range(3))

    def _with_more_connections(self, speed: Speed, size: int) -> Speed:
        """Find the speed that a run reaches once it has tuned its number of connections."""
        concurrency = self._source.loop.store.concurrency
        most = len(self._first_requests())
        while concurrency.limit < most:
            concurrency.limit = min(2 * concurrency.limit, most)
            before = speed
            speed = min(before, self._time_bytes(size, speed.latency))
            if before.elapsed < speed.elapsed * REAL_GAIN:
                break
        return speed

    def _with_more_samples(self, speed: Speed, size: int) -> Speed:
        """Steady the speed of a disk, whose largest sample may be over in a moment.

        Each sample begins at another unit, since a cache may hold the last one.
        """
        speeds = [speed]
        while len(speeds) < _DISK_SAMPLES and speed.elapsed * size < ENOUGH_SECONDS:
            step = len(self._units) // _DISK_SAMPLES
            self._units = [*self._units[step:], *self._units[:step]]
            speeds.append(self._time_bytes(size, speed.latency))
        return statistics.median_low(speeds)

    def _time_bytes(self, size: int, latency: float) -> Speed:
        """Time a sample, less the wait for its first request, which a long run hides."""
        choose = self._for_all_connections if self._is_remote else self._first_bytes
        self._sample = choose(size)
        timing = self._time_sample()
        wait = latency / self._sample_size()
        elapsed = max(timing.elapsed - wait, timing.elapsed / 2)
        reading = max(timing.reading - wait, timing.reading / 2)
        return Speed(elapsed, reading, latency)

    def _time_sample(self) -> _Timing:
        """Read the sample once, and compute on each of its units."""
        began = time.perf_counter()
        cpu_before = time.process_time()
        reading_before = self._reader.read_seconds
        for number, unit in enumerate(self._sample):
            upcoming = self._sample[number + 1 :] if self._read_ahead else []
            previous = self._sample[number - 1 : number]
            self._queue.get(unit, upcoming, previous)
            self._compute(unit.stored_size)
        elapsed = time.perf_counter() - began
        reading = self._reader.read_seconds - reading_before
        busy = (time.process_time() - cpu_before) / torch.get_num_threads()
        self._queue.reset()
        if self.overlaps:  # In a long run, reading goes on while the last units are computed.
            elapsed = min(elapsed, max(reading, busy))
        size = self._sample_size()
        return _Timing(elapsed / size, reading / size)

    def _sample_size(self) -> int:
        return stored_size(self._sample)

    def _for_all_connections(self, size: int) -> list[Unit]:
        """A sample of about `size` bytes that keeps every connection busy until it ends.

        Each connection is slow, so a few requests alone would not show what the link can do.
        """
        in_flight = self._first_requests()[: self._source.loop.store.concurrency.limit]
        if not in_flight:
            return self._first_bytes(size)
        totals = itertools.accumulate(request.size for request in self._requests())
        fitting = list(itertools.takewhile(lambda total: total <= size, totals))
        rounds = len(fitting) // len(in_flight)
        if rounds:
            return self._first_bytes(fitting[rounds * len(in_flight) - 1])
        share = max(size // len(in_flight), 2 * PAGE)
        beginnings = [next(chunks_of(self._source, request, share)) for request in in_flight]
        sample = Unit("sample", beginnings)
        return [sample] if sample.host_layout.size <= self._ring_size else self._first_bytes(size)

    def _first_requests(self) -> list[Extent]:
        """The first requests of a run, as many as could be in flight together."""
        requests = list(itertools.islice(self._requests(), MOST_IN_FLIGHT))
        totals = itertools.accumulate(request.size for request in requests)
        return requests[: sum(total <= self._most_in_flight for total in totals)]

    def _requests(self) -> Iterator[Extent]:
        for unit in self._units:
            for read in unit.reads:
                yield from chunks_of(self._source, read.extent, self._chunk_size)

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
