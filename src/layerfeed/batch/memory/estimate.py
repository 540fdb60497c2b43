"""What a batch needs and what it has, and splitting a prompt that needs more into chunks."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from layerfeed.batch.memory.footprint import Footprint, Shape, measure_footprint
from layerfeed.batch.memory.room import Room, measure_room
from layerfeed.common.sizes import format_size
from layerfeed.models import traits
from layerfeed.models.running.streamed_model import StreamedModel

log = logging.getLogger("layerfeed")
SMALLEST_CHUNK = 64


@dataclass(frozen=True)
class MemoryEstimate:
    """What a model's micro-batches take, and the room that there is for them."""

    model: StreamedModel
    footprint: Footprint
    room: Room

    @classmethod
    def of(cls, model: StreamedModel) -> Self:
        """Estimate from the model's config, and from the memory that is free now."""
        footprint = measure_footprint(model)
        return cls(model, footprint, measure_room(model, footprint))

    @cached_property
    def takes_chunks(self) -> bool:
        """Whether a prompt may be split. Finding out walks all of the model's modules."""
        return traits.takes_chunks(self.model)

    def choose_chunk(self, shape: Shape) -> int | None:
        """The tokens for each pass of a prompt that does not fit whole. None if it goes whole."""

        def size(chunk: int | None) -> int:
            return self.footprint.cost(shape.prefill.in_chunks(chunk)).total

        if size(None) <= self.room.total or not self.takes_chunks:
            return None
        largest_first = [None, *reversed(_chunks_shorter_than(shape.prompt))]
        least = min(size(chunk) for chunk in largest_first)
        # If the cache alone is too large, smaller chunks would cost many passes and save little.
        enough = max(self.room.total, 1.1 * least)
        return next(chunk for chunk in largest_first if size(chunk) <= enough)

    def warn_of_passes(self, prompt: int, passes: int) -> None:
        """Tell the user why a prompt of this length takes several passes."""
        log.warning(
            "A prompt of %s tokens does not fit at once in the %s that is free, so it takes %d "
            "passes. A smaller budget for the weights would leave it more room.",
            f"{prompt:,}",
            format_size(self.room.free),
            passes,
        )


def chunk_for_prompt(model: StreamedModel, prompt: int, new: int) -> int | None:
    """Choose the chunk for a prompt of this length outside a batch, and warn if it needs one."""
    if prompt <= SMALLEST_CHUNK or not traits.takes_chunks(model):
        return None
    memory = MemoryEstimate.of(model)
    chunk = memory.choose_chunk(Shape(rows=1, prompt=prompt, new=new))
    if chunk and traits.obstacle_to_own_masks(model):
        memory.warn_of_passes(prompt, math.ceil(prompt / chunk))
    return chunk


def chunk_options(chunk: int | None) -> dict[str, Any]:
    """The arguments that make `generate` take its prompt in chunks of this length."""
    return {"prefill_chunk_size": chunk, "use_cache": True} if chunk else {}


def _chunks_shorter_than(prompt: int) -> list[int]:
    """Powers of two, from the smallest chunk up."""
    chunks = []
    chunk = SMALLEST_CHUNK
    while chunk < prompt:
        chunks.append(chunk)
        chunk *= 2
    return chunks
