"""Brief measurements of the device, and of the pipeline at work."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.devices.interface import synchronize
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.reader import Reader, chunk_size_for
from layerfeed.pipeline.units import Unit

_LARGEST_RING, _FIRST_ROUND, _LONGEST_ROUND = 256 << 20, 2 << 20, 1 << 30
_ENOUGH_SECONDS = 0.6
_BEYOND_CACHES = 256 << 20
_TRANSFER_BYTES = 64 << 20
# What a decoder does beside each product costs about as much as normalising this many times, and
# lending it a streamed weight as much again.
_NORMS_PER_MATRIX = 2


class Workload:
    """Stands in for decoding: one token times matrices of a typical shape."""

    def __init__(self, device: torch.device, like: torch.Tensor, model_size: int) -> None:
        columns = like.shape[-1]
        rows = max(1, min(like.nbytes, _BEYOND_CACHES // 4) // (columns * like.itemsize))
        count = max(1, min(model_size, _BEYOND_CACHES) // (rows * columns * like.itemsize))
        self._device = device
        self._all = torch.full((count, rows, columns), 0.01, dtype=like.dtype, device=device)
        self._token = torch.ones_like(self._all[0, :1])
        self._matrices = itertools.cycle(self._all)
        self._owed = 0.0

    def run(self, size: float, *, streamed: bool = False) -> None:
        """Compute on that many bytes of weights."""
        self._owed += size
        while self._owed > 0:
            functional.linear(self._token, matrix := next(self._matrices))
            for _ in range(_NORMS_PER_MATRIX * (1 + streamed)):
                wide = torch.cat(self._token.float().chunk(2, -1), -1)
                (wide * (wide.pow(2).mean(-1, keepdim=True) + 1).rsqrt()).to(matrix.dtype)
            self._owed -= matrix.nbytes

    def bytes_per_second(self) -> float:
        return self._all.nbytes / self._seconds(lambda: self.run(self._all.nbytes))

    def seconds_per_further_token(self, size: int) -> float:
        """What one more token adds to a pass over that many bytes."""
        matrix, count = self._all[0], 64
        tokens = self._token.repeat(count, 1)
        ways = [lambda: functional.linear(tokens, matrix)]
        if matrix.is_cpu:
            ways.append(lambda: functional.linear(tokens.float(), matrix.float()))
        return min(map(self._seconds, ways)) / count * size / matrix.nbytes

    def transfer_bytes_per_second(self) -> float:
        pinned = self._device.type == "cuda"
        host = torch.empty(_TRANSFER_BYTES, dtype=torch.uint8, pin_memory=pinned)
        return host.nbytes / self._seconds(lambda: host.to(self._device))

    def _seconds(self, work: Callable[[], object]) -> float:
        times: list[float] = []
        synchronize(self._device)
        while len(times) < 3 or (sum(times) < _ENOUGH_SECONDS and len(times) < 40):
            began = time.perf_counter()
            work()
            synchronize(self._device)
            times.append(time.perf_counter() - began)
        return statistics.median(times)


class Timing(NamedTuple):
    """Seconds for each byte of the units, in all and with a read in flight."""

    elapsed: float
    reading: float


class PipelineProbe:
    """Passes the first units through a ring like the real one, while the workload runs.

    Reading, unpacking and computing share cores and memory, so they cannot be timed apart.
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
        self._units, self._compute, self._read_ahead = units, compute, read_ahead
        self._ring_size = min(max(ring_size, 1 << 16), _LARGEST_RING)
        self._overlaps = read_ahead and ring_size >= 3 * max(
            unit.host_layout.size for unit in units
        )
        self._reader = Reader(source, chunk_size_for(ring_size))
        self._queue = HostQueue(self._reader, Tier(self._ring_size))
        self._queue.ring_memory.tensor.zero_()  # Page faults are not the link's doing.

    def grow(self) -> Timing:
        """Time longer and longer samples, up to a quarter of the units."""
        self.sample = self._first(1)
        latency = statistics.median(self.repeat().reading for _ in range(3))
        most = min(max(sum(unit.stored_size for unit in self._units) // 4, 1), _LONGEST_ROUND)
        size = min(_FIRST_ROUND, most // 4 + 1)
        while True:
            self.sample = self._first(size)
            elapsed, reading = self.repeat()
            if elapsed * size > _ENOUGH_SECONDS or size == most:
                # The wait for the first request is paid here, and hidden in a long run.
                return Timing(*(max(t - latency / size, t / 2) for t in (elapsed, reading)))
            size = min(size * 16, int(2.5 * _ENOUGH_SECONDS / elapsed))
            size = most if 2 * size > most else size

    def shorten(self, size: int) -> None:
        self.sample = self._first(min(size, sum(unit.stored_size for unit in self.sample) // 2 + 1))

    def repeat(self) -> Timing:
        began, cpu, reading = time.perf_counter(), time.process_time(), self._reader.read_seconds
        for number, unit in enumerate(self.sample):
            upcoming = self.sample[number + 1 :] if self._read_ahead else []
            self._queue.get(unit, upcoming, self.sample[number - 1 : number])
            self._compute(unit.stored_size)
        elapsed, reading = time.perf_counter() - began, self._reader.read_seconds - reading
        busy = (time.process_time() - cpu) / torch.get_num_threads()
        self._queue.reset()
        if self._overlaps:  # In a long run, reading goes on while the last units are computed.
            elapsed = min(elapsed, max(reading, busy))
        size = sum(unit.stored_size for unit in self.sample)
        return Timing(elapsed / size, reading / size)

    def _first(self, size: int) -> list[Unit]:
        """The first `size` bytes, in units that fit the ring."""
        sample = []
        for unit in self._units:
            fits = unit.host_layout.size <= self._ring_size
            extents, room = [], min(size, unit.stored_size if fits else self._ring_size // 4)
            for span in unit.reads:
                if taken := min(span.extent.size, room):
                    extents.append(span.extent._replace(size=taken))
                    room, size = room - taken, size - taken
            sample.append(Unit(unit.name, extents))
            if not size:
                break
        return sample
