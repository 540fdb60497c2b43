"""The memory that a batch would have on a model that is placed, but not open yet.

A batch sizes itself by asking the open model's pipeline a few questions. They are answered here
from the placement, so that a plan comes from the code that the run will use.
"""

import contextlib
import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from transformers import PreTrainedModel

from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.models.running.feed import Feed
from layerfeed.models.running.runtime import Runtime
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.models.settings import Settings
from layerfeed.pipeline.budget import Allocation, Budget
from layerfeed.pipeline.units import Unit, split_experts
from layerfeed.weights.partition import Partition


@dataclass(frozen=True)
class Placement:
    """A model without weights, the units that it is cut into, and where each would be kept."""

    model: PreTrainedModel
    settings: Settings
    partition: Partition
    allocation: Allocation

    @property
    def units(self) -> list[Unit]:
        return self.partition.units


class _UntouchedPipeline:
    """Answers as a pipeline that has taken none of its memory yet."""

    def __init__(self, units: list[Unit], allocation: Allocation) -> None:
        dense, experts = split_experts(units)
        self.allocation = allocation
        self.routes_experts = bool(experts)
        self.lends_whole_blocks = not (experts or allocation.companion)
        self.lifecycle = SimpleNamespace(turn=contextlib.nullcontext)
        self.metrics = SimpleNamespace(
            streamed_bytes=allocation.streamed_bytes(dense, experts),
            transferred_bytes=allocation.transferred_bytes(dense, experts),
        )

    def unfilled_host_bytes(self) -> int:
        return 0  # Nothing is mapped yet.

    def unclaimed(self) -> Budget:
        return self.allocation.total


def memory_once_open(placement: Placement) -> MemoryEstimate:
    """What a batch would measure if the model were opened now."""
    pipeline = _UntouchedPipeline(placement.units, placement.allocation)
    runtime = SimpleNamespace(pipeline=pipeline, settings=placement.settings)
    kind: Any = type(placement.model)
    members = {
        "__module__": kind.__module__,
        "device": placement.settings.device,
        "feed": Feed(cast(Runtime, runtime)),
    }
    model = copy.copy(placement.model)  # The original may yet be opened.
    model.__class__ = type(kind)(kind.__name__, (kind,), members)
    return MemoryEstimate.of(cast(StreamedModel, model))
