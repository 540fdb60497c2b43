"""Choosing which remote bytes the disk cache keeps."""

import os
from collections.abc import Sequence
from typing import Literal

from layerfeed.checkpoint.source import Source
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.traffic import stored_chunks
from layerfeed.pipeline.units import Unit, Use, split_experts
from layerfeed.storage.protocol import LocalFile


def choose_cached(
    source: Source,
    units: Sequence[Unit],
    allocation: Allocation,
    budget: int | Literal["auto"],
    cache_dir: str | os.PathLike[str] | None,
) -> None:
    """In this order: what every token reads, experts, what a later run reads once, and tables."""
    if all(isinstance(span.extent.file, LocalFile) for unit in units for span in unit.reads):
        return
    from layerfeed.storage.cache.disk_cache import DiskCache
    from layerfeed.storage.cache.folder import CacheFolder

    streamed = dict.fromkeys(allocation.streamed(units))
    dense, experts = split_experts(units)
    once = [unit for unit in dense if unit not in streamed and unit.use is not Use.LOOKUP]
    tables = [unit for unit in units if unit.use is Use.LOOKUP]
    loop = source.loop
    source.cache = DiskCache(
        CacheFolder(cache_dir), budget, loop.label, loop.workers, source.timeline
    )
    source.cache.choose(
        [stored_chunks(source, tier, allocation) for tier in (streamed, experts, once, tables)]
    )
