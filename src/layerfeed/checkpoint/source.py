"""An open checkpoint, and the way from a range of it to its bytes.

A read goes through up to three stages: the decoder of a packed copy, the disk cache, the store.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from layerfeed.checkpoint import index
from layerfeed.checkpoint.file_names import conflict_error, conflicting_names
from layerfeed.checkpoint.json_files import read_json
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import DeniedError, UnreachableError
from layerfeed.common.sizes import ceil_div
from layerfeed.common.timeline import Timeline
from layerfeed.storage.backends.local import LocalStore
from layerfeed.storage.extents import Extent
from layerfeed.storage.files import for_each, stat_if_present
from layerfeed.storage.location import Location
from layerfeed.storage.loop import StoreLoop
from layerfeed.storage.packed.manifest import MANIFEST, Manifest
from layerfeed.storage.protocol import PAGE, CanGoOffline, FileInfo, LocalFile, Store

if TYPE_CHECKING:  # Most models need neither, and their libraries take time to import.
    from layerfeed.storage.cache.disk_cache import DiskCache
    from layerfeed.storage.packed.store import PackedStore

log = logging.getLogger("layerfeed")


def open_source(location: Location, cleanup: ExitStack) -> tuple["Source", SideFiles]:
    """Open the checkpoint at a location. `cleanup` closes it and removes its side files."""
    loop = StoreLoop(location)
    cleanup.callback(loop.close)
    source = Source(loop)
    loop.run(source.connect())
    packed_with = list(source.packed.manifest.plain) if source.packed else None
    side_files = SideFiles(loop, source.files, packed_with)
    cleanup.callback(side_files.remove)
    return source, side_files


class Source:
    """Reads the weights of one checkpoint, and counts what it fetches from the store."""

    def __init__(self, loop: StoreLoop) -> None:
        self.loop = loop
        self.timeline = Timeline()
        self.packed: PackedStore | None = None
        # The loop and the caller each count their own reads, so that neither needs a lock.
        self._on_loop: Counter[str] = Counter()
        self._by_caller: Counter[str] = Counter()
        self.cache: DiskCache | None = None
        """The disk cache that the reads of weights go through, if any."""

    @property
    def bytes_read(self) -> int:
        return self._on_loop["bytes"] + self._by_caller["bytes"]

    @property
    def requests(self) -> int:
        return self._on_loop["requests"] + self._by_caller["requests"]

    @property
    def files(self) -> Store:
        """The checkpoint as it was published, whether or not it has been packed since.

        It is for headers and small files: its reads pass by the disk cache and the counters.
        """
        return self.packed or self.loop.store

    async def connect(self) -> None:
        """Make the first request, and learn from it whether this is a packed copy."""
        file = await self._find_manifest()
        if file is None:
            return
        from layerfeed.storage.packed.store import PackedStore

        store = self.loop.store
        manifest = Manifest.parse(await read_json(store, file), self.loop.label)
        conflicts = await for_each(conflicting_names(manifest), partial(stat_if_present, store))
        for conflict in conflicts:
            if conflict:
                raise conflict_error(self.loop.label, conflict.name)
        self.packed = PackedStore(store, manifest, self.loop.workers, self.timeline)

    def has(self, name: str) -> bool:
        return self.loop.run(stat_if_present(self.files, name)) is not None

    def read_config(self) -> dict[str, Any]:
        """The fields of config.json."""
        return self.loop.run(index.read_config(self.files, self.loop.label))

    def read_checkpoint(self, candidates: list[str]) -> index.Checkpoint:
        """The tensors in the first of `candidates` that exists: a weight file or an index."""
        return self.loop.run(index.read_checkpoint(self.files, self.loop.label, candidates))

    def is_packed(self, file: FileInfo) -> bool:
        return self.packed is not None and file.name in self.packed.manifest.packed

    def cut(self, extent: Extent, chunk_size: int) -> Iterator[Extent]:
        """Cut a range into chunks of about equal size, which meet where pages or frames do."""
        count = ceil_div(extent.size, chunk_size)
        start = extent.offset
        for number in range(1, count + 1):
            stop = extent.offset + extent.size * number // count
            if number < count:
                stop = self._boundary_before(extent.file, stop)
            if stop > start:
                yield Extent(extent.file, start, stop - start)
                start = stop

    def stored(self, extent: Extent) -> list[Extent]:
        """The ranges of the store's own files that must be fetched to read this range."""
        if self.packed and self.is_packed(extent.file):
            return self.packed.stored(extent)
        return [extent]

    def is_on_disk(self, extent: Extent) -> bool:
        """Whether reading the range now would need no network."""
        if isinstance(extent.file, LocalFile):
            return True
        return self.cache is not None and all(map(self.cache.has, self.stored(extent)))

    async def read_into(self, extent: Extent, buffer: memoryview) -> None:
        """Fill the buffer with a range of the checkpoint as it was published."""
        if self.packed and self.is_packed(extent.file):
            forget = self.cache.forget if self.cache else None
            await self.packed.decode_into(extent, buffer, self._read_stored, forget)
        else:
            await self._read_stored(extent, buffer)

    def can_read_now(self, extent: Extent) -> bool:
        """Whether the range lies as it is in a folder on this machine's own disk."""
        is_plain = isinstance(extent.file, LocalFile) and not self.is_packed(extent.file)
        return is_plain and isinstance(self.loop.store.inner, LocalStore)

    def read_now(self, extent: Extent, buffer: memoryview) -> None:
        """Do as `read_into` does on the caller's own thread, if `can_read_now`."""
        store = self.loop.store.inner
        assert isinstance(store, LocalStore)
        assert isinstance(extent.file, LocalFile)
        with self.timeline.span("read", extent.file.name, extent.size):
            store.read_now(extent.file, extent.offset, buffer)
        self._by_caller.update(bytes=extent.size, requests=1)

    async def _read_stored(self, extent: Extent, buffer: memoryview) -> None:
        if self.cache:
            await self.cache.read_into(extent, buffer, self._fetch)
        else:
            await self._fetch(extent, buffer)

    async def _fetch(self, extent: Extent, buffer: memoryview) -> None:
        with self.timeline.span("read", extent.file.name, extent.size):
            await self.loop.store.read_into(extent.file, extent.offset, buffer)
        self._on_loop.update(bytes=extent.size, requests=1)

    async def _find_manifest(self) -> FileInfo | None:
        """Look for a packed copy's manifest, in the caches if the Hub fails or refuses."""
        store = self.loop.store
        try:
            return await stat_if_present(store, MANIFEST)
        except (UnreachableError, DeniedError) as error:
            if not isinstance(store.inner, CanGoOffline):
                raise
            # Anyone may download the README of a gated model, which must not hide the refusal.
            is_refused = isinstance(error, DeniedError)
            commit = await store.inner.go_offline(needs_weights=is_refused)
            if commit is None:
                raise
        if is_refused:
            log.warning(
                "The Hub refuses access to %s, so its cached commit %s is used. To get updates, "
                "pass a token that may read it.",
                self.loop.label,
                commit,
            )
        else:
            log.warning("The Hub cannot be reached. Using commit %s from the Hub cache.", commit)
        return await stat_if_present(store, MANIFEST)

    def _boundary_before(self, file: FileInfo, offset: int) -> int:
        if self.packed and self.is_packed(file):
            return self.packed.frame_start(file, offset)
        return offset // PAGE * PAGE
