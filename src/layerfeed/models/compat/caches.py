"""The cache of keys and values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import Cache

from layerfeed.models.compat.lookup import hf_hook

CACHE_ARGUMENT = hf_hook(
    "generation.GenerateDecoderOnlyOutput", "Splitting long prompts and using a draft"
)
FULL_LAYER = hf_hook("cache_utils.DynamicLayer", "Checking a tree of guesses")
SLIDING_LAYER = hf_hook("cache_utils.DynamicSlidingWindowLayer", FULL_LAYER.feature)
CACHED_STATES = tuple(hf_hook(name, FULL_LAYER.feature) for name in ("keys", "values"))
CROPPABLE = hf_hook("is_croppable", "Checking a chain of guesses")


def cache_argument() -> str:
    """The name under which models take and return their cache. It differs between releases."""
    name = _find_cache_argument()
    if name is None:
        raise CACHE_ARGUMENT.error()
    return name


def knows_cache_argument() -> bool:
    """Whether `cache_argument` has an answer, for a feature that a model can run without."""
    if _find_cache_argument() is None:
        CACHE_ARGUMENT.warn()
        return False
    return True


def detailed_output(
    sequences: torch.Tensor,
    scores: tuple[torch.Tensor, ...],
    logits: tuple[torch.Tensor, ...],
    cache: Cache,
) -> Any:
    """What `generate` returns with `return_dict_in_generate`."""
    kind = CACHE_ARGUMENT.require(transformers)
    with_cache = {cache_argument(): cache}
    return kind(sequences=sequences, scores=scores or None, logits=logits or None, **with_cache)


def _find_cache_argument() -> str | None:
    output = CACHE_ARGUMENT.find(transformers)
    names = {field.name for field in dataclasses.fields(output)} if output else set()
    return next((name for name in ("cache", "past_key_values") if name in names), None)


def has_plain_layers(cache: Cache, *, may_slide: bool) -> bool:
    """Whether each layer holds only keys and values, in the form that `edit_states` needs."""
    hooks = (FULL_LAYER, SLIDING_LAYER) if may_slide else (FULL_LAYER,)
    kinds = [hook.find_or_warn(transformers) for hook in hooks]
    if any(type(layer) not in kinds for layer in cache.layers):
        return False
    for hook in CACHED_STATES:
        if not all(hasattr(layer, hook.name) for layer in cache.layers):
            hook.warn()
            return False
    return True


def edit_states(cache: Cache, edit: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each layer's keys and values, whose last axis but one is that of the tokens."""
    for layer in cache.layers:
        for hook in CACHED_STATES:
            states = hook.require(layer)
            if states is not None and states.ndim > 2:  # Or else the layer is still empty.
                setattr(layer, hook.name, edit(states))


def can_crop(cache: Cache) -> bool:
    """Whether transformers can take the latest tokens out of this cache again."""
    return bool(CROPPABLE.find_or_warn(cache))
