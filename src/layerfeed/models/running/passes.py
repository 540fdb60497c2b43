"""A forward call as a pass through the weights, and the checks before and after it."""

import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Cache

from layerfeed.common.errors import LayerfeedError, NotNumbersError
from layerfeed.common.sizes import format_size
from layerfeed.models.running.attention import fused_attention
from layerfeed.models.running.extensions import explain_missing_address
from layerfeed.models.running.feed import Feed
from layerfeed.pipeline.devices.free_memory import free_bytes
from layerfeed.weights.recipes.graph import leaves

IS_WHOLE = "_layerfeed_is_whole"
_SURELY_FITS = 64 << 20


@contextlib.contextmanager
def one_pass(model: Any, inputs: Mapping[str, Any]) -> Iterator[None]:
    """`inputs` are the arguments of the forward call that runs in it."""
    feed: Feed = model.feed
    pipeline = feed._pipeline
    try:
        with (
            pipeline.one_pass(id(model), whole=vars(model)[IS_WHOLE]),
            torch.no_grad(),
            # Below the dispatcher a linear layer is not known as one, and loses its own kernel.
            torch._C._EnableTorchFunction(),
            contextlib.nullcontext() if feed._exact else fused_attention(feed._device, inputs),
        ):
            yield
    except RuntimeError as error:
        explain_missing_address(error)
        raise
    finally:
        if not feed._generating:
            pipeline.progress.close()
    if feed._profile:
        print(f"layerfeed: {feed.stats()}", file=sys.stderr)


def as_one_pass(forward: Callable[..., Any]) -> Callable[..., Any]:
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def in_a_pass(self: Any, *args: Any, **kwargs: Any) -> Any:
        feed: Feed = self.feed
        pipeline, state = feed._pipeline, feed._call_state
        if pipeline.is_my_pass():
            return forward(self, *args, **kwargs)
        inputs = dict(zip(names, args, strict=False)) | kwargs
        _refuse_huge_logits(self, inputs)
        is_outermost = pipeline.turns.mine() is None
        with pipeline.turn(), one_pass(self, inputs):
            if is_outermost:
                state.continue_from(_cache_in(inputs))
            output = forward(self, *args, **kwargs)
            state.remember_with(_cache_in(output, inputs))
        refuse_overflow(output)
        return output

    return in_a_pass


def as_one_call(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Its passes share a progress bar, and keep in step with those of other calls."""

    @functools.wraps(generate)
    def in_one_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        feed: Feed = self.feed
        with feed._pipeline.turn():
            feed._generating += 1
            try:
                if feed._speculation:
                    return feed._speculation.generate(self, generate, *args, **kwargs)
                return generate(self, *args, **kwargs)
            finally:
                feed._generating -= 1
                if not feed._generating:
                    feed._pipeline.progress.close()

    return in_one_call


def in_turn(method: Callable[..., Any]) -> Callable[..., Any]:
    """For what `generate` calls between passes and may look at the modules' state."""

    @functools.wraps(method)
    def with_the_turn(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.feed._pipeline.turn():
            return method(self, *args, **kwargs)

    return with_the_turn


def _cache_in(*groups: Any) -> Cache | None:
    found = leaves([list(g.values()) if isinstance(g, dict) else g for g in groups], Cache)
    return found[0] if found else None


def _refuse_huge_logits(model: Any, inputs: dict[str, Any]) -> None:
    given = inputs.get("input_ids")
    given = inputs.get("inputs_embeds") if given is None else given
    if not isinstance(given, torch.Tensor) or given.ndim < 2 or model.config.is_encoder_decoder:
        return
    kept = inputs.get("logits_to_keep", 0)
    kept = kept if isinstance(kept, int) else 0 if kept is None else len(kept)
    tokens = len(given) * min(kept or given.shape[1], given.shape[1])
    if tokens < 64 or not isinstance(head := model.get_output_embeddings(), torch.nn.Module):
        return
    size = tokens * getattr(head, "out_features", 0) * model.dtype.itemsize
    if size > _SURELY_FITS and size > (free := free_bytes(model.device)):
        raise LayerfeedError(
            f"The logits of {tokens:,} tokens would take {format_size(size)}, and "
            f"{format_size(free)} is free. Use layerfeed.score for log-probabilities, or pass "
            "logits_to_keep=1 for the last token's logits alone."
        )


def refuse_overflow(output: Any) -> None:
    """float16 ends at 65,504, and models that were trained in bfloat16 often go beyond."""
    values = output.values() if isinstance(output, dict) else leaves(output, torch.Tensor)
    for value in values:
        is_half = isinstance(value, torch.Tensor) and value.dtype == torch.float16
        if is_half and value.numel() and not value.max() < math.inf:  # NaN fails it too.
            raise NotNumbersError.of(value.dtype)
