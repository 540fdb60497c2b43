"""The disk cache of one remote checkpoint: a fixed subset of its bytes, filled as they are read."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Literal

from layerfeed.common.errors import OptionError
from layerfeed.common.spread import spread
from layerfeed.common.timeline import Timeline
from layerfeed.storage.cache.entries import Entry
from layerfeed.storage.cache.entry_set import EntrySet
from layerfeed.storage.cache.folder import (
    BYTES_PER_FILE,
    OWN_BYTES,
    CachedFile,
    CacheFolder,
    disk_use,
    key_of,
    room_for,
)
from layerfeed.storage.extents import Extent
from layerfeed.storage.files import for_each
from layerfeed.storage.protocol import FileInfo, LocalFile, MountedFile, as_formerly_known
from layerfeed.storage.workers import Workers

log = logging.getLogger("layerfeed")
# What "auto" leaves free on the disk.
_LEAST_MARGIN = 2 << 30
_MARGIN_SHARE = 0.1
_FILLS_AT_ONCE = 4

Fetch = Callable[[Extent, memoryview], Awaitable[None]]


class DiskCache:
    """Keeps some of a remote checkpoint's bytes on this machine, within a budget.

    `choose` decides which, `claim` makes room for them, and then reads go through `read_into`.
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
        self.holds_all = True
        """Whether `choose` found room for all that it was given."""
        self._source = source
        self._workers = workers
        self._timeline = timeline
        self._found = folder.scan()
        self._found_keys = {file.key for file in self._found if file.entries}
        self._keys: dict[FileInfo, str] = {}
        usable = folder.free_bytes() + sum(file.disk_use for file in self._found)
        if budget == "auto":
            margin = max(_LEAST_MARGIN, int(usable * _MARGIN_SHARE))
            budget = max(0, usable - margin)
        self.budget = min(budget, usable)
        self._chosen = EntrySet()
        self._present = EntrySet()
        self._files: dict[str, FileInfo] = {}
        self._writable = True
        self._room = 0
        self._last_tier: Sequence[Extent] = []
        self._records: dict[str, bytes] = {}
        self._tables: dict[Entry, FileInfo] = {}
        self._filling = asyncio.Lock()

    def choose(self, tiers: Sequence[Sequence[Extent]]) -> None:
        """Decide which bytes to keep. Each tier gets the room that those before it leave."""
        found = EntrySet(entry for file in self._found for entry in file.entries)
        room = self.budget - OWN_BYTES
        for tier in tiers:
            extents = [extent for extent in tier if _is_cacheable(extent.file)]
            files = {self._key_of(extent.file): extent.file for extent in extents}
            room -= BYTES_PER_FILE * len(files.keys() - self._files.keys())
            if room <= 0:
                self.holds_all = False
                return
            self._files.update(files)
            wanted = [self._range(extent) for extent in extents]
            room -= self._choose_found(wanted, found, room)
            room -= self._choose_new(wanted, room)
            self._last_tier = extents
            self.holds_all &= not any(map(self._chosen.gaps, wanted))
        self._room = room

    def choose_record(self, key: str, data: bytes) -> bool:
        """Keep the record of a Hub model, if `choose` has left room. Return whether it has."""
        if BYTES_PER_FILE + room_for(len(data)) > self._room:
            return False
        self._records[key] = data
        return True

    def fill_last_tier_together(self) -> None:
        """Fetch all of the last tier when any byte of it is first missed.

        It is for tables that are read by the row, and would otherwise never be whole. If they
        are most of the model, the first token would wait too long, and they are left as they are.
        """
        size = sum(chunk.size for chunk in self._last_tier)
        if 2 * size < sum(entry.size for entry in self._chosen):
            self._tables = {self._range(chunk): chunk.file for chunk in self._last_tier}

    def claim(self) -> None:
        """Evict, least recently used first, until what was chosen fits in the budget."""
        try:
            with self.folder.locked():
                for file in self.folder.scan():
                    self.folder.remove_unfinished(file)
                self._evict(self.folder.scan())
                for key, file_info in self._files.items():
                    self.folder.describe(key, self._source, file_info.name)
                for key, data in self._records.items():
                    self.folder.describe(key, self._source, "")
                    self.folder.save_record(key, data)
                self.folder.recount()
        except OSError as error:
            if not self.folder.path.is_dir():
                raise OptionError(
                    f"Cannot make the cache folder {self.folder.path}: {error.strerror}. "
                    "Pass another cache_dir."
                ) from None
            self._stop_writing(error)
        self._found = []
        self._records = {}

    def bytes_chosen(self, extent: Extent) -> int:
        """How much of a range will come from the disk once the cache has filled."""
        return extent.size - sum(gap.size for gap in self._chosen.gaps(self._range(extent)))

    def has(self, extent: Extent) -> bool:
        """Whether all of a range is on the disk now."""
        return not self._present.gaps(self._range(extent))

    async def read_into(self, extent: Extent, buffer: memoryview, fetch: Fetch) -> None:
        """Fill the buffer from the disk where it can, and by `fetch` where it cannot."""
        if self._tables and not self.has(extent) and self._is_in_a_table(extent):
            await self._fill_tables(fetch)
        for piece, entry in self._present.split(self._range(extent)):
            part = buffer[piece.offset - extent.offset :][: piece.size]
            if not (entry and await self._read_entry(entry, piece.offset, part, extent.file.name)):
                await fetch(Extent(extent.file, piece.offset, piece.size), part)
                await self._keep(piece, part)

    async def forget(self, extent: Extent) -> None:
        """Drop the entries that hold any of a range which proved damaged when it was decoded.

        Their own checksums cannot tell, if the bytes were wrong when they were fetched.
        """
        for entry in self._present.holders(self._range(extent)):
            await self._discard(entry)

    def _is_in_a_table(self, extent: Extent) -> bool:
        wanted = self._range(extent)
        chunks = (chunk for chunk in self._tables if chunk.key == wanted.key)
        return any(chunk.offset <= wanted.offset < chunk.end for chunk in chunks)

    async def _fill_tables(self, fetch: Fetch) -> None:
        """Fetch what the tables lack. If this call is cancelled, the next goes on with it."""

        async def fill(chunk: Entry) -> None:
            for gap in self._present.gaps(chunk) if self._writable else []:
                buffer = memoryview(bytearray(gap.size))
                await fetch(Extent(self._tables[chunk], gap.offset, gap.size), buffer)
                await self._keep(gap, buffer)

        async with self._filling:
            await for_each(self._tables, fill, _FILLS_AT_ONCE)
            self._tables = {}

    async def _discard(self, entry: Entry) -> None:
        self._present.discard(entry)
        with contextlib.suppress(OSError):
            await self._workers.run(lambda: self.folder.discard(entry))

    async def _read_entry(self, entry: Entry, offset: int, buffer: memoryview, name: str) -> bool:
        """Read from an entry. If it is damaged or gone, drop it and return False."""
        with self._timeline.span("cache", name, len(buffer)):
            sound = await self._workers.run(lambda: entry.read_into(offset, buffer))
        if sound:
            self.bytes_hit += len(buffer)
        else:
            await self._discard(entry)
        return sound

    async def _keep(self, fetched: Entry, buffer: memoryview) -> None:
        """Write to the disk those of the fetched bytes that were chosen."""
        for entry, chosen in self._chosen.split(fetched):
            if not (chosen and self._writable) or self._present.holders(entry):
                continue
            data = buffer[entry.offset - fetched.offset :][: entry.size]
            try:
                if await self._workers.run(partial(self.folder.add, entry, data, self.budget)):
                    self._present.add(entry)
            except OSError as error:
                self._stop_writing(error)

    def _choose_found(self, wanted: list[Entry], found: EntrySet, room: int) -> int:
        """Choose among the entries that earlier runs left. Return the room that they take."""
        useful = dict.fromkeys(entry for each in wanted for entry in found.holders(each))
        candidates = [entry for entry in useful if not self._chosen.holders(entry)]
        taken = 0
        for entry in spread(candidates, room, disk_use):
            if self._chosen.add(entry):
                self._present.add(entry)
                taken += disk_use(entry)
        return taken

    def _choose_new(self, wanted: list[Entry], room: int) -> int:
        """Choose among the bytes that no chosen entry holds. Return the room that they take."""
        candidates = []
        seen = EntrySet()  # Chunks may share a frame at their ends.
        for each in wanted:
            for unchosen in self._chosen.gaps(each):
                for gap in seen.gaps(unchosen):
                    seen.add(gap)
                    candidates.append(gap)
        chosen = spread(candidates, room, disk_use)
        for entry in chosen:
            self._chosen.add(entry)
        return sum(map(disk_use, chosen))

    def _evict(self, files: list[CachedFile]) -> None:
        """Remove entries that were not chosen, from the first of `files` on, until all fits."""
        ours = set(self._chosen)
        needed = OWN_BYTES + BYTES_PER_FILE * len(self._files) + sum(map(disk_use, ours))
        needed += sum(BYTES_PER_FILE + room_for(len(data)) for data in self._records.values())
        excess = needed - self.budget
        files = [file for file in files if file.key not in self._records]
        for file in files:
            excess += sum(disk_use(entry) for entry in file.entries if entry not in ours)
            if file.key not in self._files:
                excess += BYTES_PER_FILE + file.record_bytes
        for file in files:
            others = [entry for entry in file.entries if entry not in ours]
            while others and excess > 0:
                entry = others.pop()
                entry.path.unlink(missing_ok=True)
                excess -= disk_use(entry)
            if not others and file.key not in self._files and (excess > 0 or file.entries):
                self.folder.remove(file)
                excess -= BYTES_PER_FILE + file.record_bytes

    def _stop_writing(self, error: OSError) -> None:
        if self._writable:
            self._writable = False
            reason = error.strerror or type(error).__name__
            log.warning("The disk cache in %s grows no further: %s.", self.folder.path, reason)

    def _key_of(self, file: FileInfo) -> str:
        """The file's key, or the one under which the first release has cached it already."""
        if file not in self._keys:
            # A folder may be given by a relative path, which does not tell it from another.
            key = key_of(file.path if isinstance(file, MountedFile) else self._source, file)
            former = key_of(self._source, as_formerly_known(file))
            self._keys[file] = former if former in self._found_keys else key
        return self._keys[file]

    def _range(self, extent: Extent) -> Entry:
        return Entry(self.folder.path, self._key_of(extent.file), extent.offset, extent.size)


def _is_cacheable(file: FileInfo) -> bool:
    """Whether a file is remote, and has a version by which a later run can see it change."""
    return bool(file.version) and not isinstance(file, LocalFile)
