"""The cache of all rows: the slots that each holds, and a store that grows to have them."""

from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.planner import NO_STATE, Entry
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.paged.slots import NO_SLOTS, SlotTable
from layerfeed.batch.engines.paged.store import Store
from layerfeed.pipeline.devices.interface import Device

_GROWTH = 1.5


class Cache:
    """`device` is None when the CPU computes."""

    def __init__(self, budget: Budget, device: Device | None, retention: Retention | None) -> None:
        self.table = SlotTable(retention.slots if retention else None)
        self.limit = budget.cache // budget.slot if retention else budget.slots
        """The size beyond which the table gives up ended rows' slots. They stay off the host."""
        self.store = Store(budget.layers, device)
        self._budget = budget
        self._keeps_nothing = bool(retention and not retention.slots)

    def cost_of(self, entry: Entry) -> int:
        """The slots that a row would take, beyond those that it shares with running ones."""
        sequence = entry.sequence
        if entry.shares_nothing:
            return sequence.length
        return self.table.cost_of(sequence.tokens[: sequence.length])

    def hold(self, entry: Entry) -> None:
        """Give a row slots for the tokens that have none."""
        tokens = entry.sequence.tokens[len(entry.slots) : entry.sequence.length]
        shares = not entry.shares_nothing
        entry.slots = self.table.extend(entry.slots, tokens, self.limit, shares=shares)

    def release(self, entry: Entry) -> None:
        if self._keeps_nothing:
            self.table.forget(entry.slots)
        self.table.release(entry.slots)
        entry.slots = NO_SLOTS
        entry.state = NO_STATE
        entry.has_cache = False

    def size_for(self, held: int, expected: int) -> int:
        """The slots that take memory, once this many are held and room for more is kept."""
        if self._budget.memory.room.overcommits:  # Memory that is never touched costs nothing.
            return max(held, self.table.size)
        return self.store.capacity if held <= self.store.capacity else held + expected

    def grow(self, expected: int) -> None:
        """Have the store hold every slot. Growing copies it, so it grows for `expected` more."""
        needed = self.table.size
        if needed <= self.store.capacity:
            return
        budget = self._budget
        wanted = max(needed + expected, int(self.store.capacity * _GROWTH))
        # Room that may never be used is no reason to cross any of these.
        bounds = (budget.cache // budget.slot, budget.slots, budget.slots_for_one_row)
        capacity = min([wanted, *(bound for bound in bounds if bound >= needed)])
        self.store.resize(capacity, budget.layers_on_host(capacity))

    def close(self) -> None:
        self.store.close()
