"""A set of cache entries that can say which of them hold a given range."""

import contextlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from layerfeed.storage.cache.entries import Entry


class EntrySet:
    """Entries that do not overlap, kept by remote file and in order."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._by_key: defaultdict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self.add(entry)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self._by_key.values() for entry in entries)

    def add(self, entry: Entry) -> bool:
        """Add an entry unless it overlaps one that is here. Return whether it was added."""
        if self.holders(entry):
            return False
        entries = self._by_key[entry.key]
        position = bisect_right(entries, entry.offset, key=lambda other: other.offset)
        entries.insert(position, entry)
        return True

    def discard(self, entry: Entry) -> None:
        with contextlib.suppress(ValueError):
            self._by_key[entry.key].remove(entry)

    def holders(self, whole: Entry) -> list[Entry]:
        """The entries that hold any of a range."""
        return [holder for _, holder in self.split(whole) if holder]

    def gaps(self, whole: Entry) -> list[Entry]:
        """The pieces of a range that no entry holds."""
        return [piece for piece, holder in self.split(whole) if not holder]

    def split(self, whole: Entry) -> list[tuple[Entry, Entry | None]]:
        """Cut a range into pieces, each with the entry that holds it, or None."""
        entries = self._by_key[whole.key]
        position = bisect_right(entries, whole.offset, key=lambda entry: entry.end)
        pieces = []
        start = whole.offset
        while start < whole.end:
            holder = None
            if position == len(entries):
                stop = whole.end
            elif entries[position].offset > start:
                stop = min(whole.end, entries[position].offset)
            else:
                holder = entries[position]
                stop = min(whole.end, holder.end)
                position += 1
            pieces.append((whole._replace(offset=start, size=stop - start), holder))
            start = stop
        return pieces
