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
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.paged.slots import SlotTable
from layerfeed.batch.rows import shared_length
from layerfeed.models import compat
from layerfeed.models.chunks.shared_pass import MOST_CALLS

_SHORTEST_PREFIX = 32
_MOST_PREFIXES = 16


class Recurrence:
    """Plans the passes of such a model, and keeps the states at the ends of shared prefixes.

    With a `retention`, it also keeps those from which a conversation may go on.
    """

    def __init__(self, budget: Budget, retention: Retention | None) -> None:
        self._budget = budget
        self._retention = retention
        self._prefixes: OrderedDict[tuple[int, ...], State] = OrderedDict()
        self._most_prefixes = max(1, min(_MOST_PREFIXES, budget.rows // 4))
        if retention:
            self._most_prefixes = max(1, retention.states)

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

        alike: dict[tuple[int, bool, bool, int], list[Segment]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: len(entry.slots) - entry.state.length):
            start = entry.state.length
            checkpoint = self._checkpoint_ahead(entry)
            width = min((checkpoint or len(entry.slots)) - start, tokens, longest)
            if width and entry not in waiting:
                segment = Segment(entry, start, start + width, filled[entry])
                apart = id(entry) if entry.runs_apart else 0
                alike[width, segment.stop == checkpoint, bool(start), apart].append(segment)
                tokens -= width
        for (width, is_prefix, _, _), segments in alike.items():
            segments.sort(key=lambda segment: segment.stop)
            count = max(1, tokens_in_a_call // width)
            for number in range(0, len(segments), count):
                for call in fit_calls(segments[number : number + count], self._budget, width):
                    call.is_prefix = is_prefix
                    calls.append(call)
        return calls[:MOST_CALLS]

    def layers_for(self, call: Call) -> list[Any]:
        """The layers of a cache with copies of the states that the call's rows go on from."""
        states = [segment.entry.state for segment in call.segments]
        if states[0].length:
            runs = [list(run) for _, run in groupby(states, key=lambda state: id(state.layers))]
            parts = [(run[0].layers, [state.row for state in run]) for run in runs]
            layers = compat.join_rows(parts, self._budget.memory.model.device)
        else:
            layers = compat.empty_layers(self._budget.memory.model)
        if call.guesses.ids:
            compat.record_states(layers, len(call.guesses.ids))
        return layers

    def take_in(self, call: Call, layers: list[Any]) -> None:
        """Keep the states that a call has left in these layers."""
        for row, segment in enumerate(call.segments):
            entry = segment.entry
            entry.state = State(segment.stop, layers, row)
            if call.is_prefix:
                entry.has_cache = False  # It may share more with some of its group.
                self.keep(entry)

    def take_in_guesses(self, call: Call, layers: list[Any], right: int) -> None:
        """Move a lone row's state to the last of its right guesses."""
        (segment,) = call.segments
        compat.roll_back_states(layers, len(call.guesses.ids) - right)
        segment.entry.state = State(segment.stop + right, layers, 0)

    def keep(self, entry: Entry) -> None:
        """Let later rows that begin with the same tokens start from this row's state."""
        length, layers, row = entry.state
        if length < _SHORTEST_PREFIX:
            return
        own = compat.join_rows([(layers, [row])], self._budget.memory.model.device)
        tokens = tuple(entry.sequence.tokens[:length])
        self._prefixes[tokens] = State(length, own, 0)
        self._prefixes.move_to_end(tokens)
        if len(self._prefixes) > self._most_prefixes:
            self._prefixes.popitem(last=False)

    def forget_prefixes(self) -> None:
        self._prefixes.clear()

    def _checkpoint_ahead(self, entry: Entry) -> int:
        """Where the row's prompt must stop to have its state kept, or 0."""
        checkpoint = self._retention.checkpoint_of(entry.sequence.row) if self._retention else 0
        is_worth_it = checkpoint - entry.state.length >= _SHORTEST_PREFIX
        return checkpoint if is_worth_it and checkpoint <= len(entry.slots) else 0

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
