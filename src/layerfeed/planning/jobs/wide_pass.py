"""The weights that a pass over many tokens reads, and copies to the device."""

from dataclasses import dataclass
from typing import Self

from layerfeed.pipeline.units import picked_share, split_experts, stored_size, used_share
from layerfeed.planning.jobs.unopened import Placement


@dataclass(frozen=True, kw_only=True)
class WidePass:
    """Its bytes, once memory has filled. `used_share` of the experts are picked by some token."""

    used_share: float
    dense_read: int
    experts_read: float
    transferred: float

    @classmethod
    def of(cls, placement: Placement, tokens: float) -> Self:
        """For this many tokens, if all experts are equally likely."""
        allocation = placement.allocation
        dense, experts = split_experts(placement.units)
        for_one = picked_share(experts)
        used = used_share(for_one, tokens)
        transferred: float = allocation.transferred_bytes(dense, [])
        if experts:
            transferred += allocation.transferred_bytes([], experts) * used / for_one
        return cls(
            used_share=used,
            dense_read=stored_size(allocation.streamed(dense)),
            experts_read=allocation.expert_misses(experts) * used * stored_size(experts),
            transferred=transferred,
        )

    @property
    def read(self) -> float:
        return self.dense_read + self.experts_read
