"""The way from a range of a checkpoint to its bytes: unpacking, then the cache, then the store."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from layerfeed.common.errors import UnreachableError
from layerfeed.common.timeline import Timeline
from layerfeed.storage.extents import Extent
from layerfeed.storage.files import for_each, read_json, stat_if_present
from layerfeed.storage.loop import StoreLoop
from layerfeed.storage.packed.manifest import MANIFEST, Manifest, holds_both
from layerfeed.storage.protocol import PAGE, FileInfo, LocalFile, Store

if TYPE_CHECKING:
    from layerfeed.storage.cache.disk_cache import DiskCache
    from layerfeed.storage.packed.store import PackedStore


log = logging.getLogger("layerfeed")


class Source:
    """`files` is the checkpoint as it was published, whether or not it has been packed since."""

    def __init__(self, loop: StoreLoop) -> None:
        self.loop = loop
        self.timeline = Timeline()
        self.packed: PackedStore | None = None
        self.cache: DiskCache | None = None
        self.bytes_read = 0
        self.requests = 0

    @property
    def files(self) -> Store:
        return self.packed or self.loop.store

    async def connect(self) -> None:
        store = self.loop.store
        try:
            file = await stat_if_present(store, MANIFEST)
        except UnreachableError:
            if not (commit := getattr(store.inner, "go_offline", lambda: None)()):
                raise
            log.warning("The Hub cannot be reached. Using commit %s from the Hub cache.", commit)
            file = await stat_if_present(store, MANIFEST)
        if file:
            manifest = Manifest.parse(await read_json(store, file), self.loop.label)
            rivals = await for_each(manifest.conflicting_names(), partial(stat_if_present, store))
            if rival := next(filter(None, rivals), None):
                raise holds_both(self.loop.label, rival.name)
            from layerfeed.storage.packed.store import PackedStore

            self.packed = PackedStore(store, manifest, self.loop.workers, self.timeline)

    def is_packed(self, file: FileInfo) -> bool:
        return self.packed is not None and file.name in self.packed.manifest.packed

    def cut(self, extent: Extent, chunk_size: int) -> Iterator[Extent]:
        """Chunks of about equal size that meet where pages, or frames, do."""
        file, offset, size = extent
        count = -(-size // chunk_size)
        for number in range(1, count + 1):
            stop = extent.offset + size * number // count
            if number < count:
                packed = self.packed if self.is_packed(file) else None
                stop = packed.frame_start(file, stop) if packed else stop // PAGE * PAGE
            if stop > offset:
                yield Extent(file, offset, stop - offset)
                offset = stop

    def stored(self, extent: Extent) -> list[Extent]:
        return (
            self.packed.stored(extent) if self.packed and self.is_packed(extent.file) else [extent]
        )

    def is_on_disk(self, extent: Extent) -> bool:
        if isinstance(extent.file, LocalFile):
            return True
        return self.cache is not None and all(map(self.cache.has, self.stored(extent)))

    async def read_into(self, extent: Extent, buffer: memoryview) -> None:
        if self.packed and self.is_packed(extent.file):
            forget = self.cache.forget if self.cache else None
            await self.packed.decode_into(extent, buffer, self._read_stored, forget)
        else:
            await self._read_stored(extent, buffer)

    async def _read_stored(self, extent: Extent, buffer: memoryview) -> None:
        if self.cache:
            await self.cache.read_into(extent, buffer, self._fetch)
        else:
            await self._fetch(extent, buffer)

    async def _fetch(self, extent: Extent, buffer: memoryview) -> None:
        with self.timeline.span("read", extent.file.name, extent.size):
            await self.loop.store.read_into(extent.file, extent.offset, buffer)
        self.bytes_read += extent.size
        self.requests += 1
