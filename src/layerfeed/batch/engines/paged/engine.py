"""The engine's loop: admit rows, run one pass, choose tokens, and retire the rows that are done."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, cast

import torch
from torch import Tensor

from layerfeed.batch.decoding.reply import Reply
from layerfeed.batch.decoding.sampler import choose_tokens
from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.engines.failures import may_be_fault_of_a_row
from layerfeed.batch.engines.interface import Reporter, Update
from layerfeed.batch.engines.oversize import Oversize
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.cache import Cache
from layerfeed.batch.engines.paged.drafting import Drafting
from layerfeed.batch.engines.paged.forward import Forward, Output
from layerfeed.batch.engines.paged.limits import Limits
from layerfeed.batch.engines.paged.planner import Call, Entry, plan_pass
from layerfeed.batch.engines.paged.recurrence import Recurrence
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.paged.spill import blocks_of
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.memory.footprint import Shape
from layerfeed.batch.rows import Result, Row
from layerfeed.common.errors import NonFiniteError, OptionError
from layerfeed.models import traits
from layerfeed.models.chunks.masks import Masks
from layerfeed.models.chunks.shared_pass import SkippedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.compat import free_activations, is_out_of_memory

if TYPE_CHECKING:
    from layerfeed.models.speculation.speculator import Speculator

# A row is admitted with room for up to this many new tokens. Most end long before their limit, and
# one that finds no room later only has its cache computed again.
_EXPECTED_TOKENS = 256
_FEWEST_EXPECTED = 8


class PagedEngine(Generic[Result]):
    """An `Engine` in which a step is one pass for all rows. `start` makes a row's sequence.

    With a `retention`, later rows find the tokens of ended ones. With a `speculator`, a row that
    runs alone has its guesses checked.
    """

    def __init__(
        self,
        memory: MemoryEstimate,
        start: Callable[[Row], Sequence[Result]],
        oversize: Oversize,
        retention: Retention | None = None,
        speculator: "Speculator | None" = None,
    ) -> None:
        self._model = memory.model
        self._runtime = runtime_of(memory.model)
        self._memory = memory
        self._start = start
        self._oversize = oversize
        self._retention = retention
        self._budget = Budget.of(memory)
        self._limits = Limits(memory.room.tokens_at_once)
        self._cache = Cache(self._budget, self._runtime.pipeline.device, self._retention)
        self._masks = Masks(memory.model, self._budget.tile_entries)
        is_recurrent = traits.has_recurrence(self._model)
        self._recurrence = Recurrence(self._budget, retention) if is_recurrent else None
        self._drafting = Drafting(speculator, self._budget) if speculator else None
        self._can_spill = bool(self._budget.waiting_on_host and blocks_of(memory.model))

        self._added: deque[Row] = deque()
        self._paused: deque[Entry] = deque()  # They have begun, and wait for room in the cache.
        self._running: dict[Row, Entry] = {}
        self._results: dict[Row, Result | Exception] = {}
        self._reporter = Reporter()
        self._stopped = threading.Event()
        self._steps = 0
        self._tokens_in_last_pass = 0
        self._longest_reply = 0
        self._has_a_row_ended = False

    @property
    def is_idle(self) -> bool:
        return not (self._added or self._paused or self._running)

    @property
    def bytes_taken(self) -> int:
        activations = self._tokens_in_last_pass * self._memory.footprint.per_token.total
        return self._cache.table.size * self._budget.slot + activations

    def add(self, row: Row) -> None:
        self._added.append(row)
        self._reporter.add(row)

    def cancel(self, row: Row) -> None:
        if row in self._running:
            self._keep_state(self._running[row])
            self._cache.release(self._running.pop(row))
        elif row in self._added:
            self._added.remove(row)
        self._paused = deque(entry for entry in self._paused if entry.sequence.row is not row)
        self._reporter.remove(row)

    def step(self) -> list[Update[Result]]:
        self._steps += 1
        with self._runtime.turn() as request, torch.no_grad():
            request.cancelled = self._stopped
            request.is_micro_batch = True
            self._make_room_for_new_tokens()
            self._admit()
            if self._running:
                self._advance()
            self._retire()
        results, self._results = self._results, {}
        return self._reporter.updates(results)

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self._cache.close()

    def _make_room_for_new_tokens(self) -> None:
        """Give the latest tokens their slots. The youngest rows pause if there are too few."""
        running = self._running
        lacking = sum(entry.sequence.length - len(entry.slots) for entry in running.values())
        while len(running) > 1 and self._cache.table.held + lacking > self._budget.slots:
            _, youngest = running.popitem()
            lacking -= youngest.sequence.length - len(youngest.slots)
            self._pause(youngest)
        for entry in list(running.values()):
            if entry.sequence.length > self._budget.slots_for_one_row and len(running) == 1:
                self._finish(entry, self._oversize.too_large(_shape_of(entry)))
            else:
                self._cache.hold(entry)

    def _admit(self) -> None:
        """Start waiting rows in their order, while the cache and this pass have room for them."""
        running = self._running
        most_rows = min(self._budget.rows, self._limits.rows)
        reserved = sum(map(self._expected_tokens, running.values()))
        while len(running) < most_rows and (entry := self._next_waiting()):
            reserved += self._expected_tokens(entry)
            slots = self._cache.table.held + self._cache.cost_of(entry)
            size = self._cache.size_for(slots, reserved)
            is_pass_full = self._cache.table.unfilled >= self._most_tokens(size, len(running) + 1)
            if running and (is_pass_full or slots + reserved > self._budget.slots):
                self._paused.appendleft(entry)
                return
            self._oversize.warn_if_risky(entry.sequence.row, (slots + reserved) * self._budget.slot)
            entry.admitted_at = self._steps
            running[entry.sequence.row] = entry
            self._cache.hold(entry)

    def _expected_tokens(self, entry: Entry) -> int:
        """Where all replies turn out to be short, as labels are, many more rows fit."""
        expected = _EXPECTED_TOKENS
        if self._has_a_row_ended:
            expected = min(expected, max(_FEWEST_EXPECTED, 2 * self._longest_reply))
        return min(entry.sequence.row.tokens_left, expected)

    def _next_waiting(self) -> Entry | None:
        """The next row that needs a pass. Those before it that need none get their results."""
        while self._added and not self._paused:
            row = self._added.popleft()
            try:
                entry = Entry(self._start(row))
            except OptionError as error:
                self._results[row] = error
                continue
            self._count_tokens(entry, len(row.ids) + self._reporter.reported(row))
            fits = entry.sequence.length <= self._budget.slots_for_one_row
            if entry.sequence.is_done:
                self._results[row] = entry.sequence.result()
            elif refusal := self._oversize.refusal(_shape_of(entry), fits=fits):
                self._results[row] = refusal
            else:
                return entry
        return self._paused.popleft() if self._paused else None

    def _advance(self) -> None:
        """Run one pass. If memory runs out, the rows start again from their tokens."""
        calls: list[Call] = []
        drafting = None if len(self._running) > 1 or self._added or self._paused else self._drafting
        try:
            expected = sum(map(self._expected_tokens, self._running.values()))
            self._cache.grow(expected)
            calls, spills = self._plan()
            if drafting and drafting.add_guesses(calls, self._cache, self._limits.tokens_in_a_call):
                self._cache.grow(expected)
            else:
                drafting = None
            forward = Forward(calls, self._budget, self._masks, self._cache.store, self._recurrence)
            with drafting.timing(calls) if drafting else contextlib.nullcontext():
                outcomes = forward.run(self._cache.table.size, spills=spills)
                self._raise_for_the_machine(calls, outcomes)
            self._take_in_all(calls, outcomes, drafting)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            outcomes = []
            free_activations(error)
            if drafting and self._running:
                drafting.give_up(next(iter(self._running)))
            self._start_again_with_less(calls, error)

    def _plan(self) -> tuple[list[Call], bool]:
        """The calls of the pass, and whether their hidden states must wait on the host."""
        entries = list(self._running.values())
        size = self._cache.size_for(0, 0)
        tokens = self._most_tokens(size, len(entries))
        table, in_a_call = self._cache.table, self._limits.tokens_in_a_call
        if self._recurrence:
            calls = self._recurrence.plan_pass(entries, table, tokens, in_a_call)
        else:
            calls = plan_pass(entries, table, self._budget, tokens, in_a_call)
        planned = self._tokens_in_last_pass = sum(call.tokens for call in calls)
        last = calls[-1].segments[-1]
        is_cut = last.stop < len(last.entry.slots) and not calls[-1].is_prefix
        if is_cut and len(last.entry.slots) > planned:
            self._oversize.warn_of_chunks(len(last.entry.slots), planned)
        return calls, len(calls) > 1 and planned > self._budget.tokens_on_device(size, len(entries))

    def _most_tokens(self, slots: int, rows: int) -> int:
        """In a pass, beside a cache of this size."""
        budget = self._budget
        measure = budget.tokens_with_host if self._can_spill else budget.tokens_on_device
        return min(measure(slots, rows), self._limits.tokens_in_a_pass)

    def _raise_for_the_machine(
        self, calls: list[Call], outcomes: list[Output | BaseException]
    ) -> None:
        for call, outcome in zip(calls, outcomes, strict=True):
            if isinstance(outcome, Exception) and is_out_of_memory(outcome):
                raise outcome
            if isinstance(outcome, BaseException) and not may_be_fault_of_a_row(outcome):
                rows = [segment.entry.sequence.row for segment in call.segments]
                self._oversize.name_suspect(rows, outcome)
                raise outcome

    def _take_in_all(
        self, calls: list[Call], outcomes: list[Output | BaseException], drafting: Drafting | None
    ) -> None:
        with_gaps: set[Entry] = set()  # Their later tokens must be computed again too.
        for call, outcome in zip(calls, outcomes, strict=True):
            entries = {segment.entry for segment in call.segments}
            if isinstance(outcome, Output) and not entries & with_gaps:
                self._take_in(call, outcome)
                if outcome.logits is not None and outcome.choosing and drafting:
                    self._follow_guesses(call, outcome.logits, outcome.layers, drafting)
                elif outcome.logits is not None:
                    self._choose(outcome.choosing, outcome.logits)
                continue
            with_gaps |= entries
            if isinstance(outcome, Exception) and not isinstance(outcome, SkippedError):
                self._blame(call, outcome)

    def _take_in(self, call: Call, output: Output) -> None:
        """Note what a call has cached and scored."""
        for segment in call.segments:
            entry = segment.entry
            row = entry.sequence.row
            if not row.computed_tokens:
                row.reused_tokens = min(segment.start, len(row.ids))
            row.computed_tokens += segment.stop - segment.start
            self._cache.table.mark_filled(segment.new_slots)
            entry.has_cache = bool(len(entry.slots))
            entry.runs_apart = entry.shares_nothing
        if self._recurrence:
            self._recurrence.take_in(call, output.layers)
        for entry, scores in output.scores.items():
            if any(math.isnan(score.logprob) for score in scores):
                self._on_non_finite(entry)
            elif self._is_running(entry):
                entry.sequence.add_scores(scores)

    def _follow_guesses(
        self, call: Call, logits: Tensor, layers: list[Any], drafting: Drafting
    ) -> None:
        entry = call.segments[-1].entry
        entry.sequence.row.computed_tokens += len(call.guesses.ids)
        right = drafting.follow(
            logits, self._cache.table, lambda one: self._choose([entry], one[None])
        )
        if self._recurrence and call.guesses.ids and self._is_running(entry):
            self._recurrence.take_in_guesses(call, layers, right)

    def _choose(self, entries: list[Entry], logits: Tensor) -> None:
        """Add a token to each row, and any that its grammar forces after that."""
        replies = [cast(Reply, entry.sequence) for entry in entries]
        at_once = self._memory.room.rows_at_once
        choices = choose_tokens(logits[: len(replies)], replies, self._model.dtype, at_once)
        for entry, reply, choice in zip(entries, replies, choices, strict=True):
            if isinstance(choice, NonFiniteError):
                self._on_non_finite(entry)
            elif isinstance(choice, Exception):
                self._finish(entry, choice)
            elif self._is_running(entry):
                before = len(reply.tokens)
                try:
                    reply.append(*choice)
                    reply.append_forced()
                except OptionError as error:
                    self._finish(entry, error)
                self._count_tokens(entry, before)
                self._longest_reply = max(self._longest_reply, len(reply.new))

    def _retire(self) -> None:
        done = [entry for entry in self._running.values() if entry.sequence.is_done]
        for entry in done:
            self._keep_state(entry)
            self._finish(entry, entry.sequence.result())
        if done:
            self._has_a_row_ended = True
            self._limits.note_finished(len(done))
            self._oversize.note_success()

    def _keep_state(self, entry: Entry) -> None:
        if self._recurrence and self._retention and self._retention.states:
            self._recurrence.keep(entry)

    def _blame(self, call: Call, error: Exception) -> None:
        """Fail the row of a call that had only one. Otherwise each gets a call of its own."""
        for segment in call.segments:
            segment.entry.runs_apart = True
        if len(call.segments) == 1:
            self._finish(call.segments[0].entry, error)

    def _on_non_finite(self, entry: Entry) -> None:
        """NaN passes through a mask, so the row is at fault only if it has the same by itself."""
        if not self._is_running(entry):
            return
        self._cache.table.forget(entry.slots)
        if self._recurrence:
            self._recurrence.forget_prefixes()
        if entry.shares_nothing:
            self._finish(entry, NonFiniteError.of(self._model.dtype))
        else:
            entry.shares_nothing = entry.runs_apart = True
            self._pause(self._running.pop(entry.sequence.row))

    def _start_again_with_less(self, calls: list[Call], error: Exception) -> None:
        self._retire()
        entries = list(self._running.values())
        if entries and not self._limits.shrink(len(entries), [call.tokens for call in calls]):
            too_large = self._oversize.ran_out(_shape_of(entries[0]))
            too_large.__cause__ = error
            self._finish(entries[0], too_large)
        elif len(entries) > 1:
            self._oversize.warn_of_shrinking()
        while self._running:
            self._pause(self._running.popitem()[1])
        if self._recurrence:
            self._recurrence.forget_prefixes()
        self._cache.close()
        self._cache = Cache(self._budget, self._runtime.pipeline.device, self._retention)

    def _is_running(self, entry: Entry) -> bool:
        return entry.sequence.row in self._running

    def _pause(self, entry: Entry) -> None:
        self._cache.release(entry)
        self._paused.appendleft(entry)

    def _finish(self, entry: Entry, result: Result | Exception) -> None:
        if self._running.pop(entry.sequence.row, None):
            self._cache.release(entry)
            self._results[entry.sequence.row] = result

    def _count_tokens(self, entry: Entry, before: int) -> None:
        self._runtime.pipeline.metrics.count_tokens(len(entry.sequence.tokens) - before)


def _shape_of(entry: Entry) -> Shape:
    row = entry.sequence.row
    return Shape(rows=1, prompt=len(row.ids), new=len(row.progress.token_ids))
