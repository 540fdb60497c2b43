"""Rows of a model that has recurrent layers beside its attention.

Such a layer carries a state from token to token along a row of the call. So a bundle holds the
tokens of one row, without padding, and a row goes on only from a point whose state was kept.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.planner import Call, Entry, Segment, State, fit_calls
from layerfeed.batch.engines.paged.slots import SlotTable
from layerfeed.batch.rows import shared_length
from layerfeed.models import compat
from layerfeed.models.chunks.shared_pass import MOST_CALLS

_SHORTEST_PREFIX = 32
_MOST_PREFIXES = 16


class Recurrence:
    """Plans the passes of such a model, and keeps the states at the ends of shared prefixes."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._prefixes: OrderedDict[tuple[int, ...], State] = OrderedDict()
        self._most_prefixes = max(1, min(_MOST_PREFIXES, budget.rows // 4))

    def plan_pass(
        self, entries: list[Entry], table: SlotTable, tokens: int, tokens_in_a_call: int
    ) -> list[Call]:
        """The calls for up to this many tokens. Rows that take equally many share a call."""
        filled = {entry: table.filled_length(entry.slots) for entry in entries}
        new = [entry for entry in entries if not (entry.has_cache or entry.runs_apart)]
        for entry in new:
            self._start_from_a_prefix(entry, filled[entry])

        # A prefix takes a pass of its own, which pays if that saves a whole call.
        longest = max(tokens_in_a_call, self._budget.tokens_of_a_lone_call)
        calls, waiting = [], set()
        for group, length in _shared_prefixes(new, least_saving=tokens_in_a_call):
            first = group[0]
            stop = min(length, first.state.length + min(tokens, longest))
            if stop > first.state.length:
                segment = Segment(first, first.state.length, stop, filled[first])
                calls.append(Call([segment], 1, stop - segment.start, is_prefix=True))
                tokens -= stop - segment.start
            waiting.update(group)

        alike: dict[tuple[int, bool, int], list[Segment]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: len(entry.slots) - entry.state.length):
            start = entry.state.length
            width = min(len(entry.slots) - start, tokens, longest)
            if width and entry not in waiting:
                segment = Segment(entry, start, start + width, filled[entry])
                alike[width, bool(start), id(entry) if entry.runs_apart else 0].append(segment)
                tokens -= width
        for (width, _, _), segments in alike.items():
            segments.sort(key=lambda segment: segment.stop)
            count = max(1, tokens_in_a_call // width)
            for number in range(0, len(segments), count):
                calls += fit_calls(segments[number : number + count], self._budget, width)
        return calls[:MOST_CALLS]

    def layers_for(self, call: Call) -> list[Any]:
        """The layers of a cache with copies of the states that the call's rows go on from."""
        states = [segment.entry.state for segment in call.segments]
        if not states[0].length:
            return compat.empty_layers(self._budget.memory.model)
        runs = [list(run) for _, run in groupby(states, key=lambda state: id(state.layers))]
        parts = [(run[0].layers, [state.row for state in run]) for run in runs]
        return compat.join_rows(parts, self._budget.memory.model.device)

    def take_in(self, call: Call, layers: list[Any]) -> None:
        """Keep the states that a call has left in these layers."""
        for row, segment in enumerate(call.segments):
            entry = segment.entry
            entry.state = State(segment.stop, layers, row)
            if call.is_prefix:
                entry.has_cache = False  # It may share more with some of its group.
                self._prefixes[tuple(entry.sequence.tokens[: segment.stop])] = entry.state
                if len(self._prefixes) > self._most_prefixes:
                    self._prefixes.popitem(last=False)

    def forget_prefixes(self) -> None:
        self._prefixes.clear()

    def _start_from_a_prefix(self, entry: Entry, filled: int) -> None:
        most = min(filled, entry.sequence.first_with_logits)
        tokens = tuple(entry.sequence.tokens[:most])
        known = [prefix for prefix in self._prefixes if prefix == tokens[: len(prefix)]]
        best = max(known, key=len, default=())
        if len(best) > entry.state.length:
            entry.state = self._prefixes[best]
            self._prefixes.move_to_end(best)


def _shared_prefixes(entries: list[Entry], least_saving: int) -> Iterator[tuple[list[Entry], int]]:
    """Groups of rows that are at the same point of a prefix, with the length of that prefix."""
    groups: list[list[Entry]] = []
    lengths: list[int] = []
    for entry in sorted(entries, key=lambda entry: entry.slots.tobytes()):
        own = entry.sequence.first_with_logits
        if groups and groups[-1][0].state.length == entry.state.length:
            shared = min(lengths[-1], own, shared_length(groups[-1][0].slots, entry.slots))
            if shared - entry.state.length >= _SHORTEST_PREFIX:
                groups[-1].append(entry)
                lengths[-1] = shared
                continue
        groups.append([entry])
        lengths.append(own)
    for group, length in zip(groups, lengths, strict=True):
        if (len(group) - 1) * (length - group[0].state.length) >= least_saving:
            yield group, length
