"""What a pass over one token uses, and how long the device works on it."""

from dataclasses import dataclass

import torch

from layerfeed.common.spread import spread
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.units import Unit, picked_share, split_experts, stored_size
from layerfeed.planning.contents import packed_in
from layerfeed.planning.workload import Workload, conversion_seconds
from layerfeed.weights.partition import Partition


@dataclass(frozen=True, kw_only=True)
class TypicalPass:
    """The units of a typical pass over one token, if all experts are equally likely."""

    recurring: list[Unit]  # Every token uses these.
    streamed: list[Unit]  # Those of them that must be read.
    experts: list[Unit]
    picked: list[Unit]
    missed_share: float  # Of the picked experts, those that must be read.

    @property
    def missed_size(self) -> float:
        return self.missed_share * picked_share(self.experts) * stored_size(self.experts)


@dataclass(frozen=True, kw_only=True)
class DeviceTimes:
    """The seconds that the device works in one pass."""

    shared: float  # Computing with what every token uses.
    experts: float  # Computing with the picks.
    converting: float  # The part of both that casts, stacks and dequantizes.
    transfer: float
    expert_transfer: float
    per_copied_byte: float

    @property
    def compute(self) -> float:
        return self.shared + self.experts


def typical_pass(partition: Partition, allocation: Allocation) -> TypicalPass:
    recurring = [unit for unit in partition.units if unit.recurs] or partition.units
    _, experts = split_experts(partition.units)
    picks = round(picked_share(experts) * len(experts))
    return TypicalPass(
        recurring=recurring,
        streamed=allocation.streamed(recurring),
        experts=experts,
        picked=spread(experts, picks, lambda _: 1),
        missed_share=allocation.expert_misses(experts),
    )


def time_device(
    workload: Workload,
    partition: Partition,
    one_pass: TypicalPass,
    allocation: Allocation,
    device: torch.device,
) -> DeviceTimes:
    """Measure the seconds that a pass takes to compute, and to copy to the device."""
    used = one_pass.recurring + one_pass.picked
    packed = packed_in(partition, used)
    plain_size = workload.size - sum(recipe.meta.nbytes for recipe in packed)
    multiplying = plain_size / workload.bytes_per_second + workload.seconds_for_packed(packed)
    converting = conversion_seconds(partition, used, allocation, device)
    expert_share = stored_size(one_pass.picked) / max(1, stored_size(used))
    dense, experts = split_experts(partition.units)
    copying = 0 if device.type == "cpu" else 1 / workload.transfer_bytes_per_second()
    return DeviceTimes(
        shared=(multiplying + converting) * (1 - expert_share),
        experts=(multiplying + converting) * expert_share,
        converting=converting,
        transfer=allocation.transferred_bytes(dense, experts) * copying,
        expert_transfer=allocation.transferred_bytes([], experts) * copying,
        per_copied_byte=copying,
    )
