"""Timing the steps of any trainer in the same way, in the process that trains."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import NotRequired, TypedDict

from benchmarks import harness


class Record(TypedDict):
    """`times` has the start of the first step, and then the end of each."""

    times: list[float]
    bytes_read: list[int]
    losses: list[float]
    peak: int
    micro_batches: NotRequired[list[int]]


class Recorder:
    """A step ends when an optimizer has stepped, and the next one starts there.

    The bytes of the first step include all that was read before it.
    """

    def __init__(self, bytes_so_far: Callable[[], int]) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        self._bytes_so_far = bytes_so_far
        self._times: list[float] = []
        self._totals = [0]
        self._losses: list[float] = []
        self._loss = 0.0
        register_optimizer_step_post_hook(self._end_step)

    def start(self) -> None:
        """Only the first call counts."""
        if not self._times:
            self._times.append(time.time())

    def add_loss(self, share: float) -> None:
        """Note a micro-batch's share of the step's mean loss."""
        self._loss += share

    def record(self, steps: int) -> Record:
        if len(self._losses) != steps:
            raise RuntimeError(f"The optimizer took {len(self._losses)} steps, and not {steps}.")
        return Record(
            times=self._times,
            bytes_read=[after - before for before, after in itertools.pairwise(self._totals)],
            losses=self._losses,
            peak=harness.peak_rss(),
        )

    def _end_step(self, *_: object) -> None:
        self._times.append(time.time())
        self._totals.append(self._bytes_so_far())
        self._losses.append(self._loss)
        self._loss = 0.0


def bytes_from_disk() -> int:
    """What this process has read from storage, by any means. The page cache does not count."""
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


def step_seconds(record: Record) -> list[float]:
    return [end - start for start, end in itertools.pairwise(record["times"])]
