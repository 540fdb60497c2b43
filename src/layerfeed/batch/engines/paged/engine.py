"""The engine's loop: run one pass for the scheduled rows, and take in what it has computed."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, cast

import torch
from torch import Tensor

from layerfeed.batch.decoding.reply import Reply
from layerfeed.batch.decoding.sampler import choose_tokens
from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.engines.failures import may_be_fault_of_a_row
from layerfeed.batch.engines.interface import Update
from layerfeed.batch.engines.oversize import Oversize
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.cache import Cache
from layerfeed.batch.engines.paged.drafting import Drafting
from layerfeed.batch.engines.paged.forward import Forward, Output
from layerfeed.batch.engines.paged.planner import Call, Entry, plan_pass
from layerfeed.batch.engines.paged.recurrence import Recurrence
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.paged.scheduler import RowScheduler
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Result, Row
from layerfeed.common.errors import NonFiniteError, OptionError
from layerfeed.models import traits
from layerfeed.models.chunks.masks import Masks
from layerfeed.models.chunks.shared_pass import SkippedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.compat import free_activations, is_out_of_memory

if TYPE_CHECKING:
    from layerfeed.models.speculation.speculator import Speculator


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
        self._oversize = oversize
        self._retention = retention
        self._budget = Budget.of(memory)
        self._scheduler = RowScheduler(self._budget, start, oversize, retention)
        self._masks = Masks(memory.model, self._budget.tile_entries)
        is_recurrent = traits.has_recurrence(self._model)
        self._recurrence = Recurrence(self._budget, retention) if is_recurrent else None
        self._drafting = Drafting(speculator, self._budget) if speculator else None
        self._stopped = threading.Event()
        self._tokens_in_last_pass = 0

    @property
    def is_idle(self) -> bool:
        return not (self._scheduler.running or self._scheduler.has_waiting)

    @property
    def bytes_taken(self) -> int:
        activations = self._tokens_in_last_pass * self._memory.footprint.per_token.total
        return self._cache.table.size * self._budget.slot + activations

    @property
    def _cache(self) -> Cache:
        return self._scheduler.cache

    def add(self, row: Row) -> None:
        self._scheduler.add(row)

    def cancel(self, row: Row) -> None:
        if entry := self._scheduler.running.get(row):
            self._keep_state(entry)
        self._scheduler.cancel(row)

    def step(self) -> list[Update[Result]]:
        with self._runtime.turn() as request, torch.no_grad():
            request.cancelled = self._stopped
            request.is_micro_batch = True
            self._scheduler.schedule()
            if self._scheduler.running:
                self._advance()
            self._retire()
        return self._scheduler.take_updates()

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self._cache.close()

    def _advance(self) -> None:
        """Run one pass. If memory runs out, the rows start again from their tokens."""
        calls: list[Call] = []
        scheduler = self._scheduler
        drafting = None if len(scheduler.running) > 1 or scheduler.has_waiting else self._drafting
        try:
            expected = scheduler.expected_tokens()
            self._cache.grow(expected)
            calls, spills = self._plan()
            in_a_call = scheduler.limits.tokens_in_a_call
            if drafting and drafting.add_guesses(calls, self._cache, in_a_call):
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
            if drafting and scheduler.running:
                drafting.give_up(next(iter(scheduler.running)))
            self._retire()
            if self._recurrence:
                self._recurrence.forget_prefixes()
            scheduler.start_again_with_less([call.tokens for call in calls], error)

    def _plan(self) -> tuple[list[Call], bool]:
        """The calls of the pass, and whether their hidden states must wait on the host."""
        entries = list(self._scheduler.running.values())
        size = self._cache.size_for(0, 0)
        tokens = self._scheduler.most_tokens(size, len(entries))
        table, in_a_call = self._cache.table, self._scheduler.limits.tokens_in_a_call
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
            elif self._scheduler.is_running(entry):
                entry.sequence.add_scores(scores)

    def _follow_guesses(
        self, call: Call, logits: Tensor, layers: list[Any], drafting: Drafting
    ) -> None:
        entry = call.segments[-1].entry
        entry.sequence.row.computed_tokens += len(call.guesses.ids)
        right = drafting.follow(
            logits, self._cache.table, lambda one: self._choose([entry], one[None])
        )
        if self._recurrence and call.guesses.ids and self._scheduler.is_running(entry):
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
                self._scheduler.finish(entry, choice)
            elif self._scheduler.is_running(entry):
                before = len(reply.tokens)
                try:
                    reply.append(*choice)
                    reply.append_forced()
                except OptionError as error:
                    self._scheduler.finish(entry, error)
                self._runtime.pipeline.metrics.count_tokens(len(reply.tokens) - before)
                self._scheduler.note_reply(len(reply.new))

    def _retire(self) -> None:
        done = [entry for entry in self._scheduler.running.values() if entry.sequence.is_done]
        for entry in done:
            self._keep_state(entry)
            self._scheduler.finish(entry, entry.sequence.result())
        if done:
            self._scheduler.note_done(len(done))

    def _keep_state(self, entry: Entry) -> None:
        if self._recurrence and self._retention and self._retention.states:
            self._recurrence.keep(entry)

    def _blame(self, call: Call, error: Exception) -> None:
        """Fail the row of a call that had only one. Otherwise each gets a call of its own."""
        for segment in call.segments:
            segment.entry.runs_apart = True
        if len(call.segments) == 1:
            self._scheduler.finish(call.segments[0].entry, error)

    def _on_non_finite(self, entry: Entry) -> None:
        """NaN passes through a mask, so the row is at fault only if it has the same by itself."""
        if not self._scheduler.is_running(entry):
            return
        self._cache.table.forget(entry.slots)
        if self._recurrence:
            self._recurrence.forget_prefixes()
        if entry.shares_nothing:
            self._scheduler.finish(entry, NonFiniteError.of(self._model.dtype))
        else:
            entry.shares_nothing = entry.runs_apart = True
            self._scheduler.pause(entry)
