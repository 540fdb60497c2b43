"""Which tokens a pass computes, and in which calls of the model."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.bundles import Layout, Span
from layerfeed.batch.engines.paged.slots import NO_SLOTS, Slots, SlotTable
from layerfeed.models.chunks.shared_pass import MOST_CALLS

_NOBODY = -1
_FEW_TOKENS = 64  # A row with a cache and no more new tokens than this counts as decoding.
# A call is split if padding makes its keys this many times as many, unless they are few anyway.
_MOST_PADDING = 3
_FEW_KEYS = 1 << 16


class State(NamedTuple):
    """The recurrent state after a row's first `length` tokens: a `row` of some cache's `layers`."""

    length: int
    layers: list[Any]
    row: int


NO_STATE = State(0, [], 0)


@dataclass(eq=False)
class Entry:
    """A row in the engine. `slots` has one for each of its tokens that the model is to take in."""

    sequence: Sequence[Any]
    slots: Slots = field(default_factory=lambda: NO_SLOTS)
    state: State = NO_STATE
    admitted_at: int = 0  # The number of the step.
    has_cache: bool = False
    runs_apart: bool = False  # A call of its own will show whether a failure was its fault.
    shares_nothing: bool = False  # Likewise for numbers that are not finite, which spread.


class Segment(NamedTuple):
    """A row's tokens from `start` to `stop`. It caches those from `first_new` on."""

    entry: Entry
    start: int
    stop: int
    first_new: int

    @property
    def span(self) -> Span:
        return Span(self.entry.slots[: self.stop], self.start)

    @property
    def new_slots(self) -> Slots:
        return self.entry.slots[max(self.start, self.first_new) : self.stop]


class Guesses(NamedTuple):
    """A draft's tokens, which branch off the end of a call's last segment."""

    ids: list[int]
    spans: list[Span]


NO_GUESSES = Guesses([], [])


@dataclass(eq=False)
class Call:
    """One call of the model. It reads keys that the calls `after` write in the same pass."""

    segments: list[Segment]
    bundles: int
    width: int
    after: list[int] = field(default_factory=list)
    is_prefix: bool = False  # The recurrent state at its end is kept for other rows.
    guesses: Guesses = NO_GUESSES

    @property
    def tokens(self) -> int:
        return _count(self.segments) + len(self.guesses.ids)

    @property
    def spans(self) -> list[Span]:
        return [*(segment.span for segment in self.segments), *self.guesses.spans]

    @property
    def new_slots(self) -> Slots:
        """Those that it writes, in the order of its tokens."""
        of_guesses = (slots[start:] for slots, start in self.guesses.spans)
        return np.concatenate([*(segment.new_slots for segment in self.segments), *of_guesses])


def plan_pass(
    entries: list[Entry], table: SlotTable, budget: Budget, tokens: int, tokens_in_a_call: int
) -> list[Call]:
    """The calls for up to this many tokens. Decoding goes first, and then the oldest prompts."""
    filled = {entry: table.filled_length(entry.slots) for entry in entries}

    def group_of(entry: Entry) -> tuple[bool, int]:
        is_decoding = entry.has_cache and len(entry.slots) - filled[entry] <= _FEW_TOKENS
        return not is_decoding, id(entry) if entry.runs_apart else 0

    def order(entry: Entry) -> tuple[object, ...]:
        is_prompt, _ = group = group_of(entry)
        rank = entry.admitted_at if is_prompt else len(entry.slots).bit_length()
        return group, rank, entry.slots.tobytes()  # Rows that share slots become neighbours.

    is_claimed = np.zeros(table.size, dtype=bool)
    calls: list[Call] = []
    for _, group in groupby(sorted(entries, key=order), group_of):
        segments = []
        for entry in group:
            segment = _claim(entry, filled[entry], is_claimed, tokens)
            if segment:
                segments.append(segment)
                tokens -= segment.stop - segment.start
        for part in _cut_evenly(segments, -(-_count(segments) // tokens_in_a_call)):
            calls += fit_calls(part, budget)
    calls = calls[:MOST_CALLS]
    _find_dependencies(calls, table.size)
    return calls


def _claim(entry: Entry, filled: int, is_claimed: np.ndarray, most: int) -> Segment | None:
    """The row's tokens that no row before it computes, and any others whose logits it needs."""
    first_new = filled + int(is_claimed[entry.slots[filled:]].sum())
    start = min(first_new, entry.sequence.first_with_logits)
    stop = min(len(entry.slots), start + most)
    if stop <= start:
        return None
    is_claimed[entry.slots[first_new:stop]] = True
    return Segment(entry, start, stop, first_new)


def fit_calls(segments: list[Segment], budget: Budget, width: int | None = None) -> list[Call]:
    """One call for these segments, or several if their keys take too much room."""
    total = 0 if width else budget.padded_size(_count(segments))
    layout = Layout.choose([segment.span for segment in segments], width, total)
    keys = layout.padded_keys
    is_wasteful = keys > max(_FEW_KEYS, _MOST_PADDING * int(layout.key_counts.sum()))
    fits = budget.holds_call(_count(segments), keys) and not is_wasteful
    # One row's tokens need its keys however few they are, and `tokens_in_a_call` bounds the rest.
    if len(segments) == 1 and not fits:
        return [Call(segments, 1, _count(segments))]
    if fits:
        return [Call(segments, len(layout.key_counts), layout.width)]
    ends = np.cumsum([segment.stop for segment in segments])
    half = min(len(segments) - 1, max(1, int(np.searchsorted(ends, ends[-1] / 2, side="right"))))
    return fit_calls(segments[:half], budget, width) + fit_calls(segments[half:], budget, width)


def _cut_evenly(segments: list[Segment], count: int) -> list[list[Segment]]:
    if not segments:
        return []
    size = -(-_count(segments) // count)
    parts: list[list[Segment]] = []
    room = 0
    for segment in segments:
        start = segment.start
        while start < segment.stop:
            if not room:
                parts.append([])
                room = size
            stop = min(segment.stop, start + room)
            parts[-1].append(segment._replace(start=start, stop=stop))
            room -= stop - start
            start = stop
    return parts


def _find_dependencies(calls: list[Call], slot_count: int) -> None:
    writers = np.full(slot_count, _NOBODY, dtype=np.int16)
    for number, call in enumerate(calls):
        if number:
            read = np.concatenate([writers[segment.span.slots] for segment in call.segments])
            call.after = np.unique(read[read != _NOBODY])[::-1].tolist()
        writers[call.new_slots] = number


def _count(segments: list[Segment]) -> int:
    return sum(segment.stop - segment.start for segment in segments)
