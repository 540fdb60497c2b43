"""The disk cache of one remote checkpoint: a fixed subset of its bytes, filled as they are read."""

import contextlib
import logging
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Literal

from layerfeed.common.errors import OptionError
from layerfeed.common.spread import spread
from layerfeed.common.timeline import Timeline
from layerfeed.storage.cache.entries import Entry
from layerfeed.storage.cache.folder import (
    BYTES_PER_FILE,
    OWN_BYTES,
    CachedFile,
    CacheFolder,
    disk_use,
    key_of,
)
from layerfeed.storage.extents import Extent
from layerfeed.storage.protocol import FileInfo, LocalFile
from layerfeed.storage.workers import Workers

log = logging.getLogger("layerfeed")
_LEAST_MARGIN, _MARGIN_SHARE = 2 << 30, 0.1


class _Ranges:
    """Entries that do not overlap, by key and in order."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._by_key: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self.add(entry)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self._by_key.values() for entry in entries)

    def add(self, entry: Entry) -> bool:
        if any(owner for _, owner in self.split(entry)):
            return False
        entries = self._by_key[entry.key]
        entries.insert(bisect_right(entries, entry.offset, key=lambda e: e.offset), entry)
        return True

    def discard(self, entry: Entry) -> None:
        with contextlib.suppress(ValueError):
            self._by_key[entry.key].remove(entry)

    def split(self, whole: Entry) -> list[tuple[Entry, Entry | None]]:
        """Cut a range into pieces, each with the entry that holds it, if any does."""
        entries, at, pieces = self._by_key[whole.key], whole.offset, []
        position = bisect_right(entries, at, key=lambda entry: entry.end)
        while at < whole.end:
            ahead = entries[position] if position < len(entries) else None
            owner = ahead if ahead and ahead.offset <= at else None
            stop = min(whole.end, owner.end if owner else ahead.offset if ahead else whole.end)
            pieces.append((whole._replace(offset=at, size=stop - at), owner))
            at, position = stop, position + (owner is not None)
        return pieces


class DiskCache:
    """`choose` looks at the folder, `claim` makes room in it, and then reads go through it.

    A fault of the disk costs only speed: the bytes come from the source instead.
    """

    def __init__(
        self,
        folder: CacheFolder,
        budget: int | Literal["auto"],
        source: str,
        workers: Workers,
        timeline: Timeline,
    ) -> None:
        self.folder = folder
        self.bytes_hit = 0
        self._source, self._workers, self._timeline = source, workers, timeline
        self._key_of = cache(partial(key_of, source))
        self._found = folder.scan()
        usable = folder.free_bytes() + sum(file.disk_use for file in self._found)
        if budget == "auto":
            budget = max(0, usable - max(_LEAST_MARGIN, int(usable * _MARGIN_SHARE)))
        self.budget = min(budget, usable)
        self._chosen, self._present = _Ranges(), _Ranges()
        self._files: dict[str, FileInfo] = {}
        self._writable = True

    def choose(self, tiers: Sequence[Sequence[Extent]]) -> None:
        """Give the room to each tier in turn, and first to what earlier runs left of it."""
        found = _Ranges(entry for file in self._found for entry in file.entries)
        room = self.budget - OWN_BYTES
        for tier in tiers:
            extents = [extent for extent in tier if _is_cacheable(extent.file)]
            files = {self._key_of(extent.file): extent.file for extent in extents}
            if (room := room - BYTES_PER_FILE * len(files.keys() - self._files.keys())) <= 0:
                return
            self._files |= files
            wanted = [self._range(extent) for extent in extents]
            left = {owner: None for each in wanted for _, owner in found.split(each) if owner}
            fresh = [entry for entry in left if not self._chosen.split(entry)[0][1]]
            for entry in spread(fresh, room, disk_use):
                if self._chosen.add(entry):
                    self._present.add(entry)
                    room -= disk_use(entry)
            gaps = _Ranges()  # Chunks may share a frame at their ends.
            in_order = []
            for each in wanted:
                for piece in (piece for piece, owner in self._chosen.split(each) if not owner):
                    in_order += [
                        gap for gap, owner in gaps.split(piece) if not owner and gaps.add(gap)
                    ]
            for entry in spread(in_order, room, disk_use):
                self._chosen.add(entry)
                room -= disk_use(entry)

    def claim(self) -> None:
        """Evict, least recently used first, until what was chosen fits in the budget."""
        try:
            with self.folder.locked():
                for file in self.folder.scan():
                    self.folder.remove_unfinished(file)
                self._evict(self.folder.scan())
                for key, file_info in self._files.items():
                    self.folder.describe(key, self._source, file_info.name)
                self.folder.recount()
        except OSError as error:
            if not self.folder.path.is_dir():
                raise OptionError(
                    f"Cannot make the cache folder {self.folder.path}: {error.strerror}. "
                    "Pass another cache_dir."
                ) from None
            self._stop_writing(error)
        self._found = []

    def bytes_chosen(self, extent: Extent) -> int:
        """How much of it will come from the disk once the cache has filled."""
        return sum(piece.size for piece, owner in self._chosen.split(self._range(extent)) if owner)

    def has(self, extent: Extent) -> bool:
        return all(owner for _, owner in self._present.split(self._range(extent)))

    async def read_into(
        self,
        extent: Extent,
        buffer: memoryview,
        fetch: Callable[[Extent, memoryview], Awaitable[None]],
    ) -> None:
        for piece, entry in self._present.split(self._range(extent)):
            part = buffer[piece.offset - extent.offset :][: piece.size]
            if not (entry and await self._read_entry(entry, piece.offset, part, extent.file.name)):
                await fetch(Extent(extent.file, piece.offset, piece.size), part)
                await self._keep(piece, part)

    async def forget(self, extent: Extent) -> None:
        """Drop the entries that hold any of it. Their checksums cannot tell that it came wrong."""
        for _, entry in self._present.split(self._range(extent)):
            if entry:
                await self._discard(entry)

    async def _discard(self, entry: Entry) -> None:
        self._present.discard(entry)
        with contextlib.suppress(OSError):
            await self._workers.run(lambda: self.folder.discard(entry))

    async def _read_entry(self, entry: Entry, offset: int, buffer: memoryview, name: str) -> bool:
        with self._timeline.span("cache", name, len(buffer)):
            sound = await self._workers.run(lambda: entry.read_into(offset, buffer))
        if sound:
            self.bytes_hit += len(buffer)
        else:
            await self._discard(entry)
        return sound

    async def _keep(self, fetched: Entry, buffer: memoryview) -> None:
        for entry, chosen in self._chosen.split(fetched):
            if not (chosen and self._writable) or any(o for _, o in self._present.split(entry)):
                continue
            data = buffer[entry.offset - fetched.offset :][: entry.size]
            try:
                if await self._workers.run(partial(self.folder.add, entry, data, self.budget)):
                    self._present.add(entry)
            except OSError as error:
                self._stop_writing(error)

    def _evict(self, files: list[CachedFile]) -> None:
        ours = set(self._chosen)
        excess = (
            OWN_BYTES + BYTES_PER_FILE * len(self._files) + sum(map(disk_use, ours)) - self.budget
        )
        for file in files:
            excess += sum(disk_use(entry) for entry in file.entries if entry not in ours)
            excess += BYTES_PER_FILE * (file.key not in self._files)
        for file in files:
            others = [entry for entry in file.entries if entry not in ours]
            while others and excess > 0:
                (entry := others.pop()).path.unlink(missing_ok=True)
                excess -= disk_use(entry)
            if not others and file.key not in self._files and (excess > 0 or file.entries):
                self.folder.remove(file)
                excess -= BYTES_PER_FILE

    def _stop_writing(self, error: OSError) -> None:
        if self._writable:
            self._writable = False
            reason = error.strerror or type(error).__name__
            log.warning("The disk cache in %s grows no further: %s.", self.folder.path, reason)

    def _range(self, extent: Extent) -> Entry:
        return Entry(self.folder.path, self._key_of(extent.file), extent.offset, extent.size)


def _is_cacheable(file: FileInfo) -> bool:
    """Without a version, a later run could not tell that the file had changed."""
    return bool(file.version) and not isinstance(file, LocalFile)
