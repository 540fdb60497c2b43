"""The wrappers that make `forward` a pass through the weights, and `generate` one request."""

import functools
import inspect
from typing import Any

import torch
from transformers import Cache

from layerfeed.common.nested import leaves
from layerfeed.models.autograd.recompute import read_ahead_for_checkpoints
from layerfeed.models.compat import Method
from layerfeed.models.running.callbacks import with_streamer_as_callback
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.guards import refuse_huge_logits, refuse_overflow
from layerfeed.models.running.streamed_model import StreamedModel


def as_one_pass(forward: Method) -> Method:
    """Wrap `forward`. When a model calls its inner model, that stays within the same pass."""
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def in_a_pass(self: StreamedModel, *args: Any, **kwargs: Any) -> Any:
        runtime = runtime_of(self)
        scheduler = runtime.pipeline.scheduler
        if scheduler.in_pass():
            return forward(self, *args, **kwargs)
        inputs = dict(zip(names, args, strict=False)) | kwargs
        refuse_huge_logits(self, inputs)
        is_outermost = scheduler.mine() is None
        gradients = torch.is_grad_enabled()
        with runtime.turn(), runtime.one_pass(self, inputs, gradients=gradients):
            if gradients and self.training:
                read_ahead_for_checkpoints(self, runtime.pipeline)
            if is_outermost:
                runtime.module_state.continue_from(_cache_in(inputs))
            output = forward(self, *args, **kwargs)
            runtime.module_state.remember_with(_cache_in(output, inputs))
        refuse_overflow(output)
        return output

    return in_a_pass


def as_one_request(generate: Method) -> Method:
    """Wrap `generate`, so that its passes keep in step with those of other requests."""

    @functools.wraps(generate)
    def in_one_request(self: StreamedModel, *args: Any, **kwargs: Any) -> Any:
        runtime = runtime_of(self)
        kwargs = with_streamer_as_callback(kwargs, runtime.pipeline.scheduler)
        with runtime.generation():
            if runtime.speculator:
                return runtime.speculator.generate(self, generate, *args, **kwargs)
            return generate(self, *args, **kwargs)

    return in_one_request


def in_turn(method: Method) -> Method:
    """Wrap what `generate` calls between passes and may look at the modules' state."""

    @functools.wraps(method)
    def with_the_turn(self: StreamedModel, *args: Any, **kwargs: Any) -> Any:
        with runtime_of(self).turn():
            return method(self, *args, **kwargs)

    return with_the_turn


def _cache_in(*groups: Any) -> Cache | None:
    """The first cache among these inputs or outputs."""
    values = [list(group.values()) if isinstance(group, dict) else group for group in groups]
    caches: list[Cache] = leaves(values, Cache)
    return caches[0] if caches else None
