"""What a pass reads, and from where."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.reader import chunk_size_for, chunks_of
from layerfeed.pipeline.units import Unit, picked_share, split_experts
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


def traffic_per_token(source: Source, units: Sequence[Unit], allocation: Allocation) -> Traffic:
    """The traffic for one token of one sequence, if all experts are equally likely."""
    dense, experts = split_experts(units)
    sure = traffic(source, allocation.streamed(dense), allocation)
    share = allocation.expert_misses(experts) * picked_share(experts)
    if not share:
        return sure
    routed = traffic(source, experts, allocation)
    return Traffic(*(one + round(share * other) for one, other in zip(sure, routed, strict=True)))
