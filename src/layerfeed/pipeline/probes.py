"""Brief measurements of the link, the disk and the device."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from layerfeed.pipeline.budget import Tier
from layerfeed.pipeline.host_queue import HostQueue
from layerfeed.pipeline.memory import HostMemory
from layerfeed.pipeline.reader import Reader, chunk_size_for
from layerfeed.pipeline.units import Unit
from layerfeed.storage._direct import DirectFile
from layerfeed.storage._source import Source

_LARGEST_RING, _FIRST_ROUND, _LONGEST_ROUND = 256 << 20, 2 << 20, 1 << 30
_ENOUGH_SECONDS = 0.6
_BEYOND_CACHES = 256 << 20
_DISK_SAMPLE = 32 << 20


class Link(NamedTuple):
    """Per byte as stored."""

    bytes_per_second: float
    cpu_seconds_per_byte: float
    latency: float


class Speeds(NamedTuple):
    multiply_bytes_per_second: float
    copy_bytes_per_second: float
    seconds_per_operation: float
    transfer_bytes_per_second: float | None


def probe_link(source: Source, units: Sequence[Unit], ring_size: int) -> Link:
    """Pass some of the units through a ring like the real one: at most a quarter of them."""
    reader = Reader(source, chunk_size_for(ring_size))
    queue = HostQueue(reader, Tier(ring := min(max(ring_size, 1 << 16), _LARGEST_RING)))

    def run(sample: list[Unit]) -> tuple[int, float, float]:
        before, wall, cpu = source.bytes_read, time.perf_counter(), time.process_time()
        for number, unit in enumerate(sample):
            queue.get(unit, sample[number + 1 :], sample[number - 1 : number])
        elapsed = time.perf_counter() - wall, time.process_time() - cpu
        queue.reset()
        return source.bytes_read - before, *elapsed

    try:
        queue.ring_memory.tensor.zero_()  # Page faults are not the link's doing.
        latency = statistics.median(run(_sample(units, 1, ring))[1] for _ in range(3))
        most = min(max(sum(unit.stored_size for unit in units) // 4, 1), _LONGEST_ROUND)
        size = min(_FIRST_ROUND, most)
        while True:
            sample = _sample(units, size, ring)
            stored, seconds, cpu = run(sample)
            if seconds > _ENOUGH_SECONDS or size == most:
                break
            size = min(most, size * 16, int(size * 2.5 * _ENOUGH_SECONDS / seconds))
    finally:
        queue.reset()
        queue.close()
    # The first request's wait is paid once here, and never in a long run.
    return Link(stored / max(seconds - latency, seconds / 2), cpu / stored, latency)


def _sample(units: Sequence[Unit], size: int, ring: int) -> list[Unit]:
    """The first `size` bytes, in units that fit the ring."""
    sample = []
    for unit in units:
        extents, room = [], min(size, unit.stored_size if unit.host.size <= ring else ring // 4)
        for span in unit.spans:
            if taken := min(span.extent.size, room):
                extents.append(span.extent._replace(size=taken))
                room, size = room - taken, size - taken
        sample.append(Unit(unit.name, extents))
        if not size:
            break
    return sample


def probe_disk(folder: Path) -> float:
    """Bytes per second that a cache in this folder can be read at."""
    memory = HostMemory(_DISK_SAMPLE)
    memory.buffer[:] = os.urandom(1 << 20) * (_DISK_SAMPLE >> 20)
    with tempfile.TemporaryDirectory(dir=folder, prefix="layerfeed-probe-") as temporary:
        with (path := Path(temporary, "sample")).open("wb") as written:
            written.write(memory.buffer)
            written.flush()
            os.fsync(written.fileno())
        file = DirectFile(path)
        with file.raw:
            return _DISK_SAMPLE / _seconds(lambda: file.fill(0, memory.buffer), torch.device("cpu"))


def probe_device(
    device: torch.device, dtype: torch.dtype, shape: Sequence[int], size: int
) -> Speeds:
    """One token times matrices of a typical shape, `size` bytes of them at most."""
    rows = max(1, min(shape[0], _BEYOND_CACHES // 4 // (shape[1] * dtype.itemsize)))
    count = max(1, min(size, _BEYOND_CACHES) // (rows * shape[1] * dtype.itemsize))
    matrices = torch.full((count, rows, shape[1]), 0.01, dtype=dtype, device=device)
    token, target = torch.ones_like(matrices[0, :1]), torch.empty_like(matrices[0])
    multiply = _seconds(lambda: [torch.nn.functional.linear(token, m) for m in matrices], device)
    copy = _seconds(lambda: [target.copy_(matrix) for matrix in matrices], device)
    operation = _seconds(lambda: [token * token for _ in range(500)], device) / 500
    transfer = None
    if device.type != "cpu":
        host = torch.empty(_DISK_SAMPLE, dtype=torch.uint8, pin_memory=device.type == "cuda")
        transfer = host.nbytes / _seconds(lambda: host.to(device), device)
    return Speeds(matrices.nbytes / multiply, matrices.nbytes / copy, operation, transfer)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)
