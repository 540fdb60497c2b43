"""What the pipeline reports of itself: statistics, the timeline and the progress bar."""

import time
from collections.abc import Sequence

from layerfeed.checkpoint.source import Source
from layerfeed.common.progress import ProgressBar
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.devices.interface import Device, TransferTimes
from layerfeed.pipeline.guessing import Guessing
from layerfeed.pipeline.queues.expert_reads import GuessCounts
from layerfeed.pipeline.reader import Reader
from layerfeed.pipeline.residency import Residency
from layerfeed.pipeline.scheduler import Scheduler
from layerfeed.pipeline.stats import Stats
from layerfeed.pipeline.units import Unit, split_experts

_RESIDENT = "resident weights"


class Metrics:
    """Is told what the pipeline does. Nothing that it records changes what the pipeline does.

    `streamed_bytes` are read again for every token, and `transferred_bytes` are copied to the
    device again for every token.
    """

    def __init__(
        self,
        source: Source,
        reader: Reader,
        scheduler: Scheduler,
        units: Sequence[Unit],
        allocation: Allocation,
        device: Device | None,
        guessing: Guessing,
        guess_counts: GuessCounts,
        *,
        progress: bool,
    ) -> None:
        dense, experts = split_experts(units)
        self.streamed_bytes = allocation.streamed_bytes(dense, experts)
        self.transferred_bytes = allocation.transferred_bytes(dense, experts)
        self.progress = ProgressBar(progress)
        self.passes = 0
        self._tokens = 0
        self._source = source
        self._reader = reader
        self._scheduler = scheduler
        self._device = device
        self._guessing = guessing
        self._guess_counts = guess_counts
        self._memory = allocation.total
        self._recurring = [unit for unit in dense if unit.recurs]
        self._compute_seconds = 0.0
        self._pass_began = 0.0
        self._stalled_before_pass = 0.0
        self._computing: tuple[str, float] | None = None

    def begin_pass(self, residency: Residency) -> None:
        self._pass_began = time.perf_counter()
        self._stalled_before_pass = self._reader.stall_seconds
        to_read = (unit.stored_size for unit in self._recurring if unit not in residency)
        self.progress.begin_pass(self.passes + 1, lambda: sum(to_read))
        self.stop_computing()
        if not residency.is_empty:
            self.compute_on()

    def end_pass(self, *, succeeded: bool) -> None:
        self.stop_computing()
        self._source.timeline.add("pass", f"pass {self.passes + 1}", self._pass_began)
        stalled = self._reader.stall_seconds - self._stalled_before_pass
        self._compute_seconds += time.perf_counter() - self._pass_began - stalled
        if succeeded:
            self.passes += 1

    def compute_on(self, unit: Unit | None = None) -> None:
        """Start the timeline's span for computing on a unit, or else on resident weights."""
        self.stop_computing()
        if self._scheduler.in_pass():
            self._computing = (unit.name if unit else _RESIDENT, time.perf_counter())

    def stop_computing(self) -> None:
        if self._computing:
            self._source.timeline.add("compute", *self._computing)
            self._computing = None

    def count_tokens(self, count: int) -> None:
        self._tokens += count

    def transfer_times(self) -> TransferTimes:
        """Wait for the queued computing, and return the totals since the first such call."""
        return self._device.transfer_times() if self._device else TransferTimes()

    def stats(self) -> Stats:
        """The totals so far. It needs no turn."""
        source = self._source
        return Stats(
            passes=self.passes,
            tokens=self._tokens,
            bytes_read=source.bytes_read,
            bytes_from_cache=source.cache.bytes_hit if source.cache else 0,
            requests=source.requests,
            retries=source.loop.store.retries,
            read_seconds=self._reader.read_seconds,
            stall_seconds=self._reader.stall_seconds,
            compute_seconds=self._compute_seconds,
            host_bytes=self._memory.host,
            device_bytes=self._memory.device or 0,
            streamed_bytes=self.streamed_bytes,
            guessing=self._guessing.state,
            guesses=self._guess_counts.judged,
            guess_hits=self._guess_counts.hits,
            guess_wasted_bytes=self._guess_counts.wasted_bytes,
        )
