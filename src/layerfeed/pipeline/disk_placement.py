"""Choosing which remote bytes the disk cache keeps."""

import logging
import os
from collections.abc import Sequence
from typing import Literal

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.traffic import stored_chunks
from layerfeed.pipeline.units import Unit, Use, split_experts
from layerfeed.storage.extents import Extent
from layerfeed.storage.protocol import LocalFile

log = logging.getLogger("layerfeed")


def choose_cached(
    source: Source,
    units: Sequence[Unit],
    allocation: Allocation,
    budget: int | Literal["auto"],
    cache_dir: str | os.PathLike[str] | None,
    *,
    warn: bool = True,
) -> None:
    """Give the source a disk cache, and choose the bytes that it will keep.

    The room goes first to what every token reads, then to experts, then to what a later run reads
    once, and last to embeddings. A checkpoint that is all on this machine gets no cache. `warn`
    says whether to tell the user if the disk has less room than the budget.
    """
    if all(isinstance(read.extent.file, LocalFile) for unit in units for read in unit.reads):
        return
    from layerfeed.storage.cache.disk_cache import DiskCache
    from layerfeed.storage.cache.folder import CacheFolder

    folder = CacheFolder(cache_dir)
    cache = DiskCache(folder, budget, source.loop.label, source.loop.workers, source.timeline)
    if warn and budget != "auto" and cache.budget < budget:
        log.warning(
            "disk_cache is capped at %s, which is all the room in %s. For more, free some "
            "space or pass another cache_dir.",
            format_size(cache.budget),
            folder.path,
        )
    streamed = dict.fromkeys(allocation.streamed(units))
    dense, experts = split_experts(units)
    read_once = [unit for unit in dense if unit not in streamed and unit.use is not Use.LOOKUP]
    embeddings = [unit for unit in units if unit.use is Use.LOOKUP]
    tiers = (streamed, experts, read_once, embeddings)
    cache.choose([stored_chunks(source, tier, allocation) for tier in tiers])
    source.use_cache(cache)


def claim_cache(source: Source, side_files: SideFiles, samples: Sequence[Extent]) -> None:
    if source.cache:
        source.cache.claim()
