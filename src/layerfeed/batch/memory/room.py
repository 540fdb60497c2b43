"""How much memory a batch may take, and what fits in it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch

from layerfeed.batch.memory.footprint import Cost, Footprint, Shape
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.pipeline.devices.free_memory import free_bytes, shares_host_memory

# The rest is for what the estimate misses, such as fragmentation and expanded weights.
_SHARE_OF_FREE = 0.6
# Beyond these, a larger micro-batch computes no faster.
_ENOUGH_ON_CPU = 192 << 20
_ENOUGH_ON_DEVICE = 2 << 30
_MOST_ROWS = 256
BYTES_PER_LOGIT = 16  # It, and the float32 copies that scoring makes.


@dataclass(frozen=True, kw_only=True)
class Room:
    """The bytes that a batch may take on the device that computes."""

    waiting: int  # For all micro-batches, while they wait for weights.
    working: int  # For the one that has the turn.
    tokens_at_once: int  # The most in one pass of one micro-batch.
    rows_at_once: int  # The most in one micro-batch.
    free: int  # All that was free at the start.
    overcommits: bool  # Taking more than is free gets the process killed, and raises no error.

    @property
    def total(self) -> int:
        return self.waiting + self.working

    @property
    def most_logits(self) -> int:
        """How many a step of scoring may hold."""
        return max(1, self.working // BYTES_PER_LOGIT)

    def scaled(self, share: float) -> Self:
        """The same room with only this share of its bytes."""
        return replace(self, waiting=int(self.waiting * share), working=int(self.working * share))

    def taken_by(self, costs: Iterable[Cost]) -> int:
        """The bytes of `waiting` that micro-batches with these costs take together.

        One that needs more than `working` takes the rest from `waiting`.
        """
        waiting = 0
        most_working = 0
        for cost in costs:
            waiting += cost.waiting
            most_working = max(most_working, cost.working)
        return waiting + max(0, most_working - self.working)

    def holds(self, footprint: Footprint, shape: Shape) -> bool:
        """Whether a micro-batch of this shape fits. Only its prefill is held to `working`."""
        if footprint.cost(shape.prefill).working > self.working:
            return False
        return self.taken_by([footprint.cost(shape)]) <= self.waiting


def measure_room(model: StreamedModel, footprint: Footprint) -> Room:
    """Divide the memory that is free now, less what the weights have yet to fill."""
    device = model.device
    pipeline = runtime_of(model).pipeline
    on_host = device.type == "cpu" or shares_host_memory(device)
    with pipeline.lifecycle.turn():
        free = free_bytes(device, unfilled=pipeline.unfilled_host_bytes())
        unclaimed = pipeline.unclaimed()
    for_weights = unclaimed.device or 0
    if on_host:
        for_weights += unclaimed.host

    total = int(max(0, free - for_weights) * _SHARE_OF_FREE)
    enough = _ENOUGH_ON_CPU if device.type == "cpu" else _ENOUGH_ON_DEVICE
    working = min(total // 4, enough)
    logits_per_row = BYTES_PER_LOGIT * footprint.vocabulary
    return Room(
        waiting=total - working,
        working=working,
        tokens_at_once=max(1, working // footprint.per_token.working),
        rows_at_once=max(1, min(_MOST_ROWS, working // logits_per_row)),
        free=free,
        overcommits=on_host,
    )


def measure_host_room(model: StreamedModel) -> int:
    """The host's memory that a batch on a GPU may pin, less what the weights have yet to fill."""
    pipeline = runtime_of(model).pipeline
    with pipeline.lifecycle.turn():
        free = free_bytes(torch.device("cpu"), unfilled=pipeline.unfilled_host_bytes())
        for_weights = pipeline.unclaimed().host
    return int(max(0, free - for_weights) * _SHARE_OF_FREE)
