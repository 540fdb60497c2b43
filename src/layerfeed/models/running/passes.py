"""A forward call as a pass through the weights, and the checks before and after it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Cache

from layerfeed.common.nested import leaves
from layerfeed.models.running.attention import fused_attention
from layerfeed.models.running.extensions import explain_missing_address
from layerfeed.models.running.feed import Feed
from layerfeed.models.running.guards import refuse_huge_logits, refuse_overflow

IS_WHOLE = "_layerfeed_is_whole"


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
        pipeline, state = feed._pipeline, feed._module_state
        if pipeline.is_my_pass():
            return forward(self, *args, **kwargs)
        inputs = dict(zip(names, args, strict=False)) | kwargs
        refuse_huge_logits(self, inputs)
        is_outermost = pipeline.scheduler.mine() is None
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
