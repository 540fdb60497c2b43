"""How much memory a batch may take, and what fits in it."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from layerfeed.batch.memory.footprint import Cost, Footprint, Shape
from layerfeed.common.sizes import format_size
from layerfeed.models import traits
from layerfeed.models.running.feed import runtime_of
from layerfeed.pipeline.devices.free_memory import free_bytes, shares_host_memory

log = logging.getLogger("layerfeed")
# The rest is for what the estimate misses, such as fragmentation and expanded weights.
_SHARE_OF_FREE = 0.6
# Beyond this, a larger micro-batch computes no faster.
_ENOUGH_ON_CPU, _ENOUGH_ON_DEVICE = 192 << 20, 2 << 30
_MOST_ROWS = 256
SMALLEST_CHUNK = 64


@dataclass(frozen=True, kw_only=True)
class Room:
    """Bytes where computing is: `waiting` for all micro-batches, `working` for the one that runs.

    `free` is all that was free at the start. Where the system `overcommits`, taking more gets the
    process killed, and not an error that it could recover from.
    """

    waiting: int
    working: int
    tokens_at_once: int
    rows_at_once: int
    free: int
    overcommits: bool

    @property
    def total(self) -> int:
        return self.waiting + self.working

    def scaled(self, share: float) -> Self:
        return replace(self, waiting=int(self.waiting * share), working=int(self.working * share))

    def taken_by(self, costs: Iterable[Cost]) -> int:
        """Of `waiting`. A micro-batch that needs more than `working` takes the rest from it."""
        waiting, working = zip(Cost(), *costs, strict=True)
        return int(sum(waiting) + max(0, max(working) - self.working))

    def holds(self, footprint: Footprint, shape: Shape) -> bool:
        """Whether it makes a good micro-batch. Only its prefill is held to `working`."""
        if footprint.cost(shape.prefill).working > self.working:
            return False
        return self.taken_by([footprint.cost(shape)]) <= self.waiting


def measure(model: Any, footprint: Footprint) -> Room:
    device, pipeline = model.device, runtime_of(model).pipeline
    on_host = device.type == "cpu" or shares_host_memory(device)
    with pipeline.lifecycle.turn():
        free, unclaimed = free_bytes(device), pipeline.unclaimed()
    for_weights = (unclaimed.device or 0) + (unclaimed.host if on_host else 0)
    total = int(max(0, free - for_weights) * _SHARE_OF_FREE)
    working = min(total // 4, _ENOUGH_ON_CPU if device.type == "cpu" else _ENOUGH_ON_DEVICE)
    return Room(
        waiting=total - working,
        working=working,
        tokens_at_once=max(1, working // footprint.per_token.working),
        rows_at_once=max(1, min(_MOST_ROWS, working // (8 * footprint.vocabulary))),
        free=free,
        overcommits=on_host,
    )


def choose_chunk(model: Any, footprint: Footprint, room: Room, shape: Shape) -> int | None:
    """The tokens for each pass of a prompt that does not fit whole. None if it is to go whole."""

    def size(chunk: int | None) -> int:
        return sum(footprint.cost(shape.prefill._replace(chunk=chunk)))

    if size(None) <= room.total or not traits.takes_chunks(model):
        return None
    powers = range(SMALLEST_CHUNK.bit_length() - 1, (shape.prompt - 1).bit_length())
    chunks = [None, *(1 << power for power in reversed(powers))]
    # If the cache alone is too large, smaller chunks would cost many passes and save little.
    enough = max(room.total, 1.1 * min(map(size, chunks)))
    return next(chunk for chunk in chunks if size(chunk) <= enough)


def warn_of_chunks(shape: Shape, room: Room) -> None:
    assert shape.chunk
    log.warning(
        "A prompt of %s tokens does not fit at once in the %s that is free, so it takes %d passes. "
        "A smaller budget for the weights would leave it more room.",
        f"{shape.prompt:,}",
        format_size(room.free),
        -(-shape.prompt // shape.chunk),
    )
