"""The bytes that a job's passes take from the source. What the disk cache gives is not counted."""

from typing import NamedTuple

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.traffic import traffic
from layerfeed.pipeline.units import Unit, split_experts
from layerfeed.planning.jobs.passes import Passes
from layerfeed.planning.jobs.unopened import Placement
from layerfeed.planning.jobs.wide_pass import WidePass

# A pass with more tokens of prompts is taken to read the whole embedding, and not single rows.
_MOST_ROWS_LOOKED_UP = 256


class Fetched(NamedTuple):
    """Bytes as the source stores them, and the part of them that crosses the network."""

    total: float = 0
    network: float = 0

    def plus(self, other: "Fetched", times: float) -> "Fetched":
        return Fetched(self.total + times * other.total, self.network + times * other.network)


class JobReads:
    """Make it while the source has its disk cache. `once` is what memory or that cache keeps."""

    def __init__(self, source: Source, placement: Placement) -> None:
        allocation = placement.allocation

        def with_full_cache(units: list[Unit]) -> Fetched:
            found = traffic(source, units, allocation)
            return Fetched(found.network_bytes + found.local_bytes, found.network_bytes)

        dense, experts = split_experts(placement.units)
        resident = {*allocation.resident, *allocation.host.resident}
        embeddings = [unit for unit in dense if unit.is_embedding and unit not in resident]
        self._embeddings = with_full_cache(embeddings)
        self._streamed = with_full_cache(allocation.streamed(dense))
        self._missed = Fetched().plus(with_full_cache(experts), allocation.expert_misses(experts))

        used = [unit for unit in dense if unit.recurs or (unit.is_embedding and unit in resident)]
        cold = traffic(source, used + experts, allocation)
        everything = Fetched(cold.total, cold.network_bytes + cold.cached_bytes)
        self.once = everything.plus(self._streamed, -1).plus(self._missed, -1)

    def of_weights(self, wide: WidePass) -> Fetched:
        """What one such pass reads for its products, once memory and the cache have filled."""
        return self._streamed.plus(self._missed, wide.used_share)

    def of_embeddings(self, passes: Passes) -> Fetched:
        """What one of these passes reads to look its tokens up. Single rows are next to nothing."""
        return self._embeddings if passes.prompt_tokens > _MOST_ROWS_LOOKED_UP else Fetched()
