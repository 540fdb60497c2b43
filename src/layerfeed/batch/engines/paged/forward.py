"""Running the calls of one pass on the engine's cache."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerfeed.batch.decoding.token_scores import score_tokens
from layerfeed.batch.engines.paged.budget import Budget
from layerfeed.batch.engines.paged.bundles import Bundles, Numbers
from layerfeed.batch.engines.paged.planner import Call, Entry
from layerfeed.batch.engines.paged.recurrence import Recurrence
from layerfeed.batch.engines.paged.spill import Spiller
from layerfeed.batch.engines.paged.store import Store
from layerfeed.batch.rows import TokenScore
from layerfeed.common.errors import UnsupportedError
from layerfeed.models import compat, traits
from layerfeed.models.chunks.masks import Masks
from layerfeed.models.chunks.shared_pass import CallCache, SharedPass
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.logits import deferred_head, whole_logits


class Output(NamedTuple):
    """The further scores of a call's rows, and the logits of those that choose a token next.

    The logits after each guess follow those.
    """

    scores: dict[Entry, list[TokenScore]]
    choosing: list[Entry]
    logits: Tensor | None
    layers: list[Any]  # With the rows' recurrent states, if the model has any.


class _Wanted(NamedTuple):
    """The tokens of a call whose logits are needed, by their places in it."""

    for_scores: list[int]
    targets: list[int]
    scored: list[tuple[Entry, int]]  # With the number of each row's targets.
    for_choosing: list[int]
    choosing: list[Entry]


class Forward:
    """One pass."""

    def __init__(
        self,
        calls: list[Call],
        budget: Budget,
        masks: Masks,
        store: Store,
        recurrence: Recurrence | None,
    ) -> None:
        self._model = budget.memory.model
        self._recurrence = recurrence
        self._masks = masks
        self._store = store
        self._padded_size = budget.padded_size
        self._most_logits = budget.memory.room.most_logits
        self._calls = calls
        self._pass: SharedPass[Output] = SharedPass(self._model, len(calls))
        self._spiller: Spiller | None = None

    def run(self, used_slots: int, *, spills: bool) -> list[Output | BaseException]:
        """What each call gave or raised. With `spills`, hidden states wait on the host."""
        device = runtime_of(self._model).pipeline.device
        shapes = [{"input_ids": torch.empty(0, call.width)} for call in self._calls]
        with contextlib.ExitStack() as cleanup:
            if spills and device:
                self._spiller = Spiller(self._model, device, self._pass, len(self._calls))
                cleanup.callback(self._spiller.close)
            self._store.begin_pass(used_slots)
            outcomes = self._pass.run(self._call, shapes)
            self._store.end_pass()
        return outcomes

    def _call(self, number: int) -> Output:
        call = self._calls[number]
        wanted = _wanted_by(call)
        layers = self._recurrence.layers_for(call) if self._recurrence else []
        # A model may not take an empty row of logits, and they are computed only when read.
        picks = wanted.for_scores + wanted.for_choosing or [0]
        picks += picks[-1:] * (self._padded_size(len(picks)) - len(picks))
        with self._spiller.call(number) if self._spiller else contextlib.nullcontext():
            logits = self._through_the_model(number, picks, layers)
        if not wanted.for_scores:
            next_logits = whole_logits(logits)[0] if wanted.choosing else None
            return Output({}, wanted.choosing, next_logits, layers)

        top_k = max(entry.sequence.top_k for entry, _ in wanted.scored)
        scores, next_logits = score_tokens(logits, wanted.targets, top_k, self._most_logits)
        ends = np.cumsum([count for _, count in wanted.scored]).tolist()
        by_row = {
            entry: scores[end - count : end]
            for (entry, count), end in zip(wanted.scored, ends, strict=True)
        }
        return Output(by_row, wanted.choosing, next_logits, layers)

    def _through_the_model(self, number: int, picks: list[int], layers: list[Any]) -> Tensor:
        """A stand-in for the logits of the tokens at these places."""
        call = self._calls[number]
        device = self._model.device
        bundles = Bundles(call.spans, call.bundles, call.width, device)
        keys = {window: bundles.keys(window) for window in self._masks.windows}
        ids, new_places = _tokens_of(call)
        new_slots = torch.from_numpy(call.new_slots)
        places = torch.from_numpy(new_places).to(device)

        gather, used = self._store.gatherer.gather, self._pass.used_keys[number]

        def update(new_keys: Tensor, new_values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            if self._store.offloads:
                self._pass.keep_in_step(number)
            with self._pass.layer(number, call.after):
                new = [each.transpose(1, 2).flatten(0, 1) for each in (new_keys, new_values)]
                if len(places) < len(new[0]):
                    new = [each.index_select(0, places) for each in new]
                all_keys, all_values = self._store.write(layer, new_slots, slots_on_device, new)
                slots = keys[self._masks.window_of(layer)].slots
                return used.note_given(gather(all_keys, slots), gather(all_values, slots))

        slots_on_device = new_slots.to(device)
        past = max(segment.start for segment in call.segments)
        inputs: dict[str, Any] = {
            "input_ids": bundles.arrange(ids),
            "position_ids": bundles.positions,
            "attention_mask": self._masks.argument(
                {w: k.visibility for w, k in keys.items()}, used
            ),
            compat.cache_argument(): CallCache(update, past, layers),
            **traits.without_router_loss(self._model),
        }
        with deferred_head(torch.tensor(picks, device=device)):
            logits: Tensor = self._model(**inputs, use_cache=True, return_dict=True).logits
        if logits.shape[:-1] != (1, len(picks)):
            raise UnsupportedError(
                "A hook on the model's head gives logits for other tokens than the head was given. "
                "Remove the hook, or call model.generate."
            )
        return logits


def _tokens_of(call: Call) -> tuple[Numbers, Numbers]:
    """The ids of the call's tokens, and the places of those that it caches."""
    ids: list[int] = []
    new_places: list[int] = []
    for segment in call.segments:
        ids += segment.entry.sequence.tokens[segment.start : segment.stop]
        new_places += range(len(ids) - len(segment.new_slots), len(ids))
    new_places += range(len(ids), len(ids) + len(call.guesses.ids))
    ids += call.guesses.ids
    return np.array(ids, dtype=np.int64), np.array(new_places, dtype=np.int64)


def _wanted_by(call: Call) -> _Wanted:
    wanted = _Wanted([], [], [], [], [])
    place = 0
    for entry, start, stop, _ in call.segments:
        sequence = entry.sequence
        unscored = sequence.unscored
        positions = range(max(start, unscored.start), min(stop, unscored.stop))
        if positions:
            wanted.for_scores.extend(place + position - start for position in positions)
            wanted.targets.extend(sequence.tokens[positions.start + 1 : positions.stop + 1])
            wanted.scored.append((entry, len(positions)))
        place += stop - start
        if sequence.wants_token and stop == len(sequence.tokens):
            wanted.for_choosing.append(place - 1)
            wanted.choosing.append(entry)
    wanted.for_choosing.extend(range(place, call.tokens))
    return wanted
