"""`generate(prefill_chunk_size=...)` in one pass, where transformers takes one for each chunk."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig

from layerfeed.common.heap import HeapTrimmer
from layerfeed.common.hooks import warn_once
from layerfeed.models import compat, traits
from layerfeed.models.chunks.masks import Masks, Visibility
from layerfeed.models.chunks.shared_pass import MOST_CALLS, CallCache, SharedPass, SkippedError
from layerfeed.models.compat import Method
from layerfeed.models.dimensions import Dimensions
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.guards import refuse_overflow
from layerfeed.models.running.logits import deferred_head, whole_logits
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.pipeline.devices.free_memory import free_bytes

_USUAL_INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep")
_ENTRIES_IN_A_TILE = 1 << 21
_SHARE_OF_FREE = 1 / 4  # The cache grows too.


def with_chunks_in_one_pass(prefill: Method) -> Method:
    """Wrap the method with which `generate` takes in a prompt."""

    def in_chunks(model: StreamedModel, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        config = next((each for each in given if isinstance(each, GenerationConfig)), None)
        chunk = config and config.prefill_chunk_size
        if not (config and chunk):
            return prefill(model, *args, **kwargs)
        inputs = next((each for each in given if isinstance(each, dict)), {})
        obstacle = _obstacle(model, inputs)
        if obstacle:
            warn_once(f"Each chunk of prefill_chunk_size takes a pass, because {obstacle}.")
            return prefill(model, *args, **kwargs)
        # transformers then prepares the inputs of one call, and the stand-in cuts that up.
        config.prefill_chunk_size = None
        try:
            return prefill(_InChunks(model, chunk), *args, **kwargs)
        finally:
            config.prefill_chunk_size = chunk

    return in_chunks


def _obstacle(model: StreamedModel, inputs: dict[str, Any]) -> str | None:
    obstacle = traits.obstacle_to_own_masks(model)
    if obstacle:
        return obstacle
    cache = inputs.get(compat.cache_argument())
    is_usual = type(cache) is DynamicCache and compat.has_plain_layers(cache, may_slide=True)
    if not is_usual or getattr(cache, "offloading", False):
        return "the cache is not the usual one"
    for name, value in inputs.items():
        if not (name in _USUAL_INPUTS or value is cache or traits.is_blank(name, value)):
            return f"the input has {name}"
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim != 2:
        return "its positions have several axes"
    return None


class _InChunks:
    """Stands for the model, and turns one call of it into one for each chunk."""

    def __init__(self, model: StreamedModel, chunk: int) -> None:
        self._model = model
        self._chunk = chunk

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        rows, width = inputs["input_ids"].shape
        # Phi-3 drops its cache for a prompt that is longer than its original context.
        if width <= self._chunk or inputs.get(compat.cache_argument()) is None:
            return self._model(**inputs)
        # Each call takes a thread, so there is a limit to their number.
        chunk = max(self._chunk, math.ceil(width / MOST_CALLS))
        in_a_pass = chunk * max(1, _tokens_that_can_wait(self._model) // (rows * chunk))
        if in_a_pass < width:
            warn_once(
                "The activations of a prompt do not all fit in memory, so its chunks take several "
                "passes. A smaller budget for the weights would leave them more room."
            )
        for start in range(0, width, in_a_pass):
            columns = slice(start, start + in_a_pass)
            output = _ChunkedCall(self._model, inputs, columns, chunk).run()
        refuse_overflow(output)
        return output


def _tokens_that_can_wait(model: StreamedModel) -> int:
    """How many tokens' activations fit while their chunks wait for the next weights."""
    per_token = Dimensions(model).bytes_while_waiting(runtime_of(model).pipeline)
    return int(free_bytes(model.device) * _SHARE_OF_FREE) // per_token


class _ChunkedCall:
    """One pass, for a `part` of the tokens. The cache has those before it."""

    def __init__(
        self, model: StreamedModel, inputs: dict[str, Any], part: slice, chunk: int
    ) -> None:
        self._model = model
        self._ids: Tensor = inputs["input_ids"][:, part].to(model.device)
        self._cache = inputs[compat.cache_argument()]
        self._past = int(self._cache.get_seq_length())
        self._heap = HeapTrimmer(room=sys.maxsize)
        self._masks = Masks(model, _ENTRIES_IN_A_TILE)
        rows, width = self._ids.shape
        self._chunks = [slice(start, min(start + chunk, width)) for start in range(0, width, chunk)]
        self._pass: SharedPass[Any] = SharedPass(model, len(self._chunks))

        columns = torch.arange(self._past + width, dtype=torch.int32, device=model.device)
        self._columns = columns.expand(rows, -1)
        self._first_query = torch.zeros_like(columns).expand(rows, -1)
        is_token = inputs.get("attention_mask")
        if is_token is None:
            is_token = torch.ones_like(self._columns)
        self._end_query = is_token.to(model.device, torch.int32) * chunk  # No query sees padding.
        positions = inputs.get("position_ids")
        if positions is None:
            self._positions = columns[None, self._past :].long()
        else:
            self._positions = positions[:, part].to(model.device)

    def run(self) -> Any:
        """The output of the last chunk, with the logits of its last token."""
        inputs = [{"input_ids": self._ids[:, chunk]} for chunk in self._chunks]
        outcomes = self._pass.run(self._call, inputs)
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and not isinstance(outcome, SkippedError):
                raise outcome
        output: Any = outcomes[-1]
        output[compat.cache_argument()] = self._cache
        return output

    def _call(self, number: int) -> Any:
        chunk, used = self._chunks[number], self._pass.used_keys[number]
        visibility = {window: self._visibility(chunk, window) for window in self._masks.windows}

        def update(keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
            with self._pass.layer(number, after=range(number)[-1:]):
                keys, values = self._cache.update(keys, values, layer)
            self._heap.trim_if_grown(in_use=8 * keys.nbytes)  # Each chunk copies the layer's cache.
            count = visibility[self._masks.window_of(layer)].shape[-1]
            return used.note_given(keys[:, :, -count:], values[:, :, -count:])

        ids = self._ids[:, chunk]
        rows, width = ids.shape
        last_tokens = torch.arange(1, rows + 1, device=ids.device) * width - 1
        with deferred_head(last_tokens):
            output = self._model(
                input_ids=ids,
                position_ids=self._positions[:, chunk],
                attention_mask=self._masks.argument(visibility, used),
                use_cache=True,
                return_dict=True,
                **traits.without_router_loss(self._model),
                **{compat.cache_argument(): CallCache(update, self._past + chunk.start)},
            )
        if number < len(self._chunks) - 1:
            return None
        output.logits = whole_logits(output.logits).transpose(0, 1)
        return output

    def _visibility(self, chunk: slice, window: int | None) -> Visibility:
        queries = slice(self._past + chunk.start, self._past + chunk.stop)
        keys = slice(max(0, queries.start - window + 1) if window else 0, queries.stop)
        return Visibility(
            query_positions=self._columns[:, queries],
            key_positions=self._columns[:, keys],
            first_query=self._first_query[:, keys],
            end_query=self._end_query[:, keys],
            key_counts=[keys.stop - keys.start] * len(self._ids),
            window=window,
        )
