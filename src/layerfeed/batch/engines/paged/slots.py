"""Which slot of the cache holds each token. Rows that begin alike share those tokens' slots."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
NO_SLOTS: Slots = np.empty(0, dtype=np.int64)
_FEW_SHARED = 4096  # So many slots of shared prefixes are kept, however few rows run at once.
_START = -1  # What comes before a first token.


class SlotTable:
    """A tree of tokens, with a slot for each. A row holds the slots of a path from the root.

    A slot that no row holds keeps its token until another needs the room, so a later row finds it.
    Those that several rows have used go last. Within each kind the oldest goes first, and that is
    always a leaf, since a row lets go of its path from the end.

    With `most_kept`, every slot counts as shared, since a later turn may want any. Up to that many
    then stay before the oldest goes.
    """

    def __init__(self, most_kept: int | None = None) -> None:
        self._most_kept = most_kept
        self.size = 0
        """The slots that have ever been used, which are the lowest."""
        self.held = 0
        self.unfilled = 0
        """The slots that are held, and have yet to get their keys and values."""
        self._most_held = 0
        self._children: dict[tuple[int, int], int] = {}  # By the parent's slot and the token.
        self._edges: list[tuple[int, int] | None] = []
        self._holders: list[int] = []
        self._was_shared: list[bool] = []
        self._is_filled = np.zeros(0, dtype=bool)
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._idle_shared: OrderedDict[int, None] = OrderedDict()

    def cost_of(self, tokens: Sequence[int]) -> int:
        """How many more slots would be held for a new row with these tokens."""
        slot: int | None = _START
        for count, token in enumerate(tokens):
            assert slot is not None
            slot = self._children.get((slot, token))
            if slot is None or not self._holders[slot]:
                return len(tokens) - count
        return 0

    def has_child(self, slot: int, token: int) -> bool:
        return (slot, token) in self._children

    def extend(self, path: Slots, tokens: Sequence[int], limit: int, *, shares: bool) -> Slots:
        """The path with slots for further tokens. It grows past `limit` only if none is idle."""
        slot = int(path[-1]) if len(path) else _START
        added = []
        for token in tokens:
            edge = (slot, token) if shares else None
            found = self._children.get(edge) if edge else None
            slot = self._new_slot(edge, limit) if found is None else self._reuse(found)
            if not self._holders[slot]:
                self.held += 1
                self.unfilled += not self._is_filled[slot]
            self._holders[slot] += 1
            added.append(slot)
        self._most_held = max(self._most_held, self.held)
        return np.concatenate([path, np.array(added, dtype=np.int64)])

    def release(self, path: Slots) -> None:
        for slot in reversed(path.tolist()):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self.held -= 1
                self.unfilled -= not self._is_filled[slot]
                (self._idle_shared if self._was_shared[slot] else self._idle)[slot] = None

    def forget(self, path: Slots) -> None:
        """Keep later rows from finding these slots."""
        for slot in path.tolist():
            self._unlink(slot)

    def filled_length(self, path: Slots) -> int:
        """How many slots at the start of the path have their keys and values."""
        is_filled = self._is_filled[path]
        return len(path) if is_filled.all() else int(is_filled.argmin())

    def mark_filled(self, slots: Slots) -> None:
        """Note that these held slots have their keys and values."""
        self.unfilled -= int((~self._is_filled[slots]).sum())
        self._is_filled[slots] = True

    def settle(self, right: list[int], wrong: list[int]) -> None:
        """Of guesses in idle slots, keep the right ones. The wrong ones' slots are reused first."""
        self._is_filled[right] = True
        for slot in wrong:
            self._unlink(slot)
            self._idle_shared.pop(slot, None)
            self._idle[slot] = None

    def _reuse(self, slot: int) -> int:
        self._idle.pop(slot, None)
        self._idle_shared.pop(slot, None)
        self._was_shared[slot] = True
        return slot

    def _new_slot(self, edge: tuple[int, int] | None, limit: int) -> int:
        most_kept = self._most_kept
        if most_kept is None:  # Prefixes may double the cache, whatever the size of the job.
            most_kept = max(self._most_held, _FEW_SHARED)
        may_grow = self.size < limit and len(self._idle_shared) <= most_kept
        if self._idle:
            slot, _ = self._idle.popitem(last=False)
        elif self._idle_shared and not may_grow:
            slot, _ = self._idle_shared.popitem(last=False)
        else:
            slot = self._grow()
        self._unlink(slot)
        self._edges[slot] = edge
        self._was_shared[slot] = self._most_kept is not None
        self._is_filled[slot] = False
        if edge:
            self._children[edge] = slot
        return slot

    def _grow(self) -> int:
        self._edges.append(None)
        self._holders.append(0)
        self._was_shared.append(False)
        self.size += 1
        if self.size > len(self._is_filled):
            self._is_filled = np.pad(self._is_filled, (0, self.size))
        return self.size - 1

    def _unlink(self, slot: int) -> None:
        edge = self._edges[slot]
        if edge:
            del self._children[edge]
            self._edges[slot] = None
