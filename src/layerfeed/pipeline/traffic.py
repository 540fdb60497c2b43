"""What a pass reads, and from where."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.reader import chunk_size_for, chunks_of
from layerfeed.pipeline.units import Unit, picked_share, split_experts, used_share
from layerfeed.storage.extents import Extent
from layerfeed.storage.protocol import LocalFile


class Traffic(NamedTuple):
    """The bytes, as they are stored, and the requests that some units take with a full cache."""

    network_bytes: int
    network_requests: int
    local_bytes: int
    local_requests: int
    cached_bytes: int

    @property
    def total(self) -> int:
        return self.network_bytes + self.local_bytes + self.cached_bytes


def stored_chunks(source: Source, units: Iterable[Unit], allocation: Allocation) -> list[Extent]:
    """The ranges that the reader asks for, in order."""
    size = chunk_size_for(allocation.host.ring)
    chunks = (
        chunk
        for unit in units
        for read in unit.reads
        for chunk in chunks_of(source, read.extent, size)
    )
    return [stored for chunk in chunks for stored in source.stored(chunk)]


def traffic(source: Source, units: Iterable[Unit], allocation: Allocation) -> Traffic:
    network = []
    local = []
    cached = 0
    for chunk in stored_chunks(source, units, allocation):
        if isinstance(chunk.file, LocalFile):
            local.append(chunk.size)
            continue
        in_cache = source.cache.bytes_chosen(chunk) if source.cache else 0
        cached += in_cache
        if in_cache < chunk.size:
            network.append(chunk.size - in_cache)
    return Traffic(sum(network), len(network), sum(local), len(local), cached)


class PassTraffic(NamedTuple):
    """The traffic that is `sure` in each pass, and that of all `experts`.

    `missed_share` of those must be read when they are picked. A token picks `picked_share` of them.
    """

    sure: Traffic
    experts: Traffic
    missed_share: float
    picked_share: float

    def of_tokens(self, tokens: float) -> Traffic:
        """For so many tokens, if each picks its experts at random."""
        share = self.missed_share * used_share(self.picked_share, tokens)
        pairs = zip(self.sure, self.experts, strict=True)
        return Traffic(*(sure + round(share * routed) for sure, routed in pairs))


def pass_traffic(source: Source, units: Sequence[Unit], allocation: Allocation) -> PassTraffic:
    dense, experts = split_experts(units)
    missed_share = allocation.expert_misses(experts)
    return PassTraffic(
        traffic(source, allocation.streamed(dense), allocation),
        traffic(source, experts if missed_share else [], allocation),
        missed_share,
        picked_share(experts),
    )
