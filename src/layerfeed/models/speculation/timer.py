"""Timing each pass for the cost model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from layerfeed.models.speculation.costs import CostModel, Timing
from layerfeed.models.speculation.pass_bytes import Link
from layerfeed.pipeline.devices.interface import TransferTimes
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.stats import Stats


class PassTimer:
    """Splits the time of a pass into reading and computing, and records it in `costs`.

    Copying weights to a device counts as reading, since it too follows the bytes.
    """

    def __init__(self, pipeline: Pipeline, costs: CostModel) -> None:
        self.costs = costs
        self._pipeline = pipeline

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        metrics = self._pipeline.metrics
        transfer_before = self._transfer_times()
        before = metrics.stats()
        began = time.perf_counter()
        yield
        transfer_after = self._transfer_times()  # Until now, a device's work was only queued.
        seconds = time.perf_counter() - began
        after = metrics.stats()

        reading = after.read_seconds - before.read_seconds
        stalled = after.stall_seconds - before.stall_seconds
        copying = transfer_after.copying - transfer_before.copying
        waiting = transfer_after.waiting - transfer_before.waiting
        computing = max(1e-6, seconds - stalled - waiting)
        moved = self._moved(before, after)
        if not before.passes:  # The first also loads the resident weights, which no other will.
            loaded = max(1, after.bytes_read + after.bytes_from_cache)
            growth = self.costs.pass_bytes.growth(tokens)
            read_again = min(1, growth * metrics.streamed_bytes / loaded)
            copied_again = min(1, growth * metrics.transferred_bytes / loaded)
            reading *= read_again
            copying *= copied_again
            seconds = computing + stalled * read_again + waiting * copied_again
        self.costs.record(Timing(tokens, seconds, computing, max(reading, copying), moved))

    def _moved(self, before: Stats, after: Stats) -> int | None:
        """The bytes that crossed the slowest link, if they tell what later passes will move."""
        link = self.costs.pass_bytes.link
        if link is Link.DEVICE or not before.passes:
            return None
        from_cache = after.bytes_from_cache - before.bytes_from_cache
        return after.bytes_read - before.bytes_read + (from_cache if link is Link.DISK else 0)

    def _transfer_times(self) -> TransferTimes:
        if self._pipeline.allocation.device is None:
            return TransferTimes()
        with self._pipeline.lifecycle.turn():
            return self._pipeline.metrics.transfer_times()
