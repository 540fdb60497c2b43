"""Choosing which remote bytes the disk cache keeps."""

import contextlib
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.traffic import stored_chunks
from layerfeed.pipeline.units import Unit, Use, split_experts
from layerfeed.storage.extents import Extent, read_bytes
from layerfeed.storage.mounts import mount_of
from layerfeed.storage.protocol import FileInfo, LocalFile, MountedFile

if TYPE_CHECKING:
    from layerfeed.storage.cache.disk_cache import DiskCache
    from layerfeed.storage.cache.offline import OfflineRecord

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
    says whether to tell the user if the cache will hold less than the budget.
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
    chunks = [stored_chunks(source, tier, allocation) for tier in tiers]
    if warn:
        files = {chunk.file for tier in chunks for chunk in tier}
        _warn_of_no_gain(files, folder.path, source.loop.label)
    cache.choose(chunks)
    source.cache = cache


def claim_cache(source: Source, side_files: SideFiles, samples: Sequence[Extent]) -> None:
    """Make room for what was chosen. If that is all of a Hub model, let it open offline too.

    `samples` are ranges that may be read later, and need not belong to any weight.
    """
    if source.cache is None:
        return
    from layerfeed.storage.cache.offline import KeepsRecord

    cache = source.cache
    store = source.loop.store.inner
    if isinstance(store, KeepsRecord):
        if store.offline:  # It is saved again, so that it is evicted no sooner than the weights.
            if store.record.files:
                cache.choose_record(store.record.key, store.record.to_bytes())
        else:
            if cache.holds_all and store.record.is_open:
                _record(store.record, cache, source, side_files, samples)
            store.record.drop_ranges()
    cache.claim()


def _record(
    record: "OfflineRecord",
    cache: "DiskCache",
    source: Source,
    side_files: SideFiles,
    samples: Sequence[Extent],
) -> None:
    """Read now what a later call might, and have the cache keep it with the rest of the record."""
    side_files.sentence_files()
    with contextlib.suppress(CheckpointError):  # It is raised again if the tokenizer is wanted.
        side_files.fetch_for_tokenizer()
        side_files.fetch_tokenizer_code()  # It is only copied.
    for sample in samples:
        stored = source.stored(sample)
        if any(cache.bytes_chosen(extent) < extent.size for extent in stored):
            source.loop.run(read_bytes(source.files, *sample))
    if cache.choose_record(record.key, record.to_bytes()):
        cache.fill_last_tier_together()


def _warn_of_no_gain(files: set[FileInfo], folder: Path, label: str) -> None:
    """Say so if the cache cannot keep some remote files, or would keep them no nearer."""
    if unversioned := sorted(file.name for file in files if not file.version):
        log.warning(
            "disk_cache cannot keep %s, since %s gives no version of it, such as an ETag or a time "
            "of modification. Copy the model to a local disk instead.",
            unversioned[0],
            label,
        )
    if any(isinstance(file, MountedFile) for file in files) and mount_of(folder).is_remote:
        log.warning(
            "The disk cache in %s is on a network mount, as the model is. Pass a cache_dir on a "
            "local disk. If cache_dir names your Hub cache, set HF_HUB_CACHE to that instead.",
            folder,
        )
