"""Checking a draft's guesses in the pass of a row that runs alone.

The cache is a tree of tokens already, so each guess gets a slot below its parent's. The row then
chooses every token as it would without a draft, and finds the slots of the right guesses filled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
from torch import Tensor

from layerfeed.batch.decoding.reply import Reply
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.bundles import Layout, Span
from layerfeed.batch.engines.paged.cache import Cache
from layerfeed.batch.engines.paged.planner import Call, Entry, Guesses
from layerfeed.batch.engines.paged.slots import SlotTable
from layerfeed.batch.rows import Row
from layerfeed.models import traits

if TYPE_CHECKING:
    from layerfeed.models.speculation.grower import TreeGrower
    from layerfeed.models.speculation.speculator import Speculator
    from layerfeed.models.speculation.tree import Node

_MOST_PATH_SLOTS = 1 << 22  # Each branch lists all of the row's slots again.


@dataclass(frozen=True)
class _Tree:
    """The `nodes` of one pass in the call's order, after the root. `slots` has one for each."""

    entry: Entry
    root: Node
    nodes: list[Node]
    slots: dict[Node, int]
    is_new: set[Node]  # The others were in the cache before, and stay there.


class Drafting:
    """For each pass of a lone row: `add_guesses`, run the calls in `timing`, and `follow`."""

    def __init__(self, speculator: Speculator, budget: Budget) -> None:
        self._speculator = speculator
        self._budget = budget
        self._model = budget.memory.model
        self._context = traits.context_length(self._model)
        self._is_recurrent = traits.has_recurrence(self._model)
        self._grower: TreeGrower | None = None
        self._is_for_sampling = False
        self._followed: Row | None = None  # The row whose last tree the grower has learned from.
        self._given_up: Row | None = None
        self._tree: _Tree | None = None

    def add_guesses(self, calls: list[Call], cache: Cache, tokens_in_a_call: int) -> bool:
        """Put guesses at the end of a lone row's calls. It returns False if they take none."""
        call = calls[-1]
        segment = call.segments[-1]
        entry, reply = segment.entry, cast(Reply, segment.entry.sequence)
        reaches_the_end = reply.wants_token and segment.stop == len(reply.tokens)
        if not reaches_the_end or call.is_prefix or entry.runs_apart or reply.row is self._given_up:
            return False

        depth = reply.row.tokens_left - 1
        if self._context:
            depth = min(depth, self._context - len(reply.tokens))
        most = min(
            self._budget.rows,
            self._budget.slots_for_one_row - cache.table.held,
            tokens_in_a_call - call.tokens,
            _MOST_PATH_SLOTS // len(reply.tokens),
        )
        if depth <= 0 or most <= 0:
            return False
        pending = sum(each.tokens for each in calls) - 1
        root, *nodes = self._grower_for(reply).grow(reply.tokens, depth, pending)[: most + 1]
        nodes = list(_depth_first(root, set(nodes)))
        self._tree = _plant(entry, root, nodes, cache)
        if nodes:
            call.guesses = _guesses_of(self._tree)
            self._lay_out(call)
        return True

    def timing(self, calls: list[Call]) -> AbstractContextManager[None]:
        assert self._grower
        return self._grower.timing(sum(call.tokens for call in calls))

    def follow(self, logits: Tensor, table: SlotTable, choose: Callable[[Tensor], None]) -> int:
        """Have the row `choose` tokens until one is not in the tree, and count the right guesses.

        `logits` are those after the root, and then after each guess.
        """
        assert self._tree
        assert self._grower
        tree, self._tree = self._tree, None
        reply = cast(Reply, tree.entry.sequence)
        places = {node: place for place, node in enumerate([tree.root, *tree.nodes])}
        first = len(reply.tokens)
        path: list[Node] = []
        node: Node | None = tree.root
        while node in places:
            position = first + len(path)
            if position == len(reply.tokens):  # Or the grammar has forced the token.
                choose(logits[places[node]])
            if not len(tree.entry.slots):  # The row has failed, or must start again.
                break
            path.append(node)
            goes_on = reply.wants_token and not reply.unscored
            node = node.children.get(reply.tokens[position]) if goes_on else None

        right = path[1:]
        wrong = [node for node in tree.nodes if node in tree.is_new and node not in right]
        table.settle([tree.slots[node] for node in right], [tree.slots[node] for node in wrong])
        if len(tree.entry.slots):
            chosen = reply.tokens[first : first + len(path)]
            self._grower.learn(path, chosen, is_last=not reply.wants_token)
            self._followed = reply.row
        return len(right)

    def give_up(self, row: Row) -> None:
        """Go without guesses for the rest of this row, since memory ran out."""
        self._given_up = row
        self._grower = None
        self._speculator.decline("memory ran out")

    def _grower_for(self, reply: Reply) -> TreeGrower:
        is_sampling = bool(reply.sampling.temperature)
        if not self._grower or is_sampling != self._is_for_sampling:
            self._grower = self._speculator.grower(self._model, sampling=is_sampling)
            self._is_for_sampling = is_sampling
        elif reply.row is not self._followed:
            self._grower.restart(reply.tokens)
        self._followed = None
        return self._grower

    def _lay_out(self, call: Call) -> None:
        if self._is_recurrent:  # The guesses are one chain, which goes on along the row.
            call.width = call.tokens
            return
        layout = Layout.choose(call.spans, None, self._budget.padded_size(call.tokens))
        call.bundles, call.width = len(layout.key_counts), layout.width


def _depth_first(parent: Node, wanted: set[Node]) -> Iterator[Node]:
    for child in parent.children.values():
        if child in wanted:
            yield child
            yield from _depth_first(child, wanted)


def _plant(entry: Entry, root: Node, nodes: list[Node], cache: Cache) -> _Tree:
    """Give each node a slot. No row holds those, and no slot is given out again during a pass."""
    table = cache.table
    slots = {root: int(entry.slots[-1])}
    is_new = set()
    for node in nodes:
        assert node.parent
        parent = slots[node.parent]
        if not table.has_child(parent, node.token):
            is_new.add(node)
        path = table.extend(np.array([parent]), [node.token], cache.limit, shares=True)
        slots[node] = int(path[-1])
    table.release(np.array([slots[node] for node in nodes], dtype=np.int64))
    return _Tree(entry, root, nodes, slots, is_new)


def _guesses_of(tree: _Tree) -> Guesses:
    """A span ends at each leaf, and starts where its branch leaves the one before."""
    spans = []
    length = 0
    for node, following in zip(tree.nodes, [*tree.nodes[1:], None], strict=True):
        length += 1
        if following is None or following.parent is not node:
            branch = [tree.slots[each] for each in reversed(node.lineage()[:-1])]
            slots = np.concatenate([tree.entry.slots, branch])
            spans.append(Span(slots, len(slots) - length))
            length = 0
    return Guesses([node.token for node in tree.nodes], spans)
