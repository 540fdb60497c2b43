"""When a draft would change the text, or cannot run. Each check returns its reason, or None."""

import sys
from typing import Any

import torch
from transformers import DynamicCache, EosTokenCriteria, MaxLengthCriteria
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from layerfeed.models import compat, traits
from layerfeed.models.speculation.decoding import Rules
from layerfeed.models.speculation.tree import window_of

_USUAL = {
    "cache",
    "past_key_values",
    "use_cache",
    "logits_to_keep",
    "attention_mask",
    "position_ids",
}
_USUAL |= {"synced_gpus", "tokenizer"}
_WITH_STATE = ("ClassifierFreeGuidance", "SynthID", "PrefixConstrained")


def to_any_draft(model: Any, ids: torch.Tensor, config: Any, inputs: dict[str, Any]) -> str | None:
    cache = inputs.get(compat.cache_argument())
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if not inputs.get("use_cache") or type(cache) is not DynamicCache or cache.offloading:
        return "it needs the usual cache"
    for name in ("output_attentions", "output_hidden_states", "prefill_chunk_size"):
        if getattr(config, name, None):
            return f"{name} is set"
    if extra := [
        name for name in inputs if name not in _USUAL and not _is_blank(name, inputs[name])
    ]:
        return f"the input has {extra[0]}"
    if not _is_plain(ids, inputs) or cache.get_seq_length() >= ids.shape[1]:
        return "the prompt is padded, or has positions of its own"
    if config.max_length > (traits.stretches_from(model) or sys.maxsize):
        return "the model's rotary table changes with the length of each pass"
    code = sys.modules[type(model.get_decoder()).__module__]
    if _outgrows_window(model, config) and not hasattr(code, "create_sliding_window_causal_mask"):
        return "the config has a sliding_window that only the cache obeys"
    return None


def takes_trees(model: Any) -> bool:
    """Whether a token's numbers follow from the mask and the positions that it is given."""
    config = model.config.get_text_config(decoder=True)
    if config._attn_implementation not in ("sdpa", "eager") or not traits.takes(
        model, compat.cache_argument()
    ):
        return False
    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
    return (
        traits.obeys_mask(model)
        and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        and not traits.setting(config, "attention_chunk_size")
    )


def to_chains(model: Any, draft: Any, ids: torch.Tensor, rules: Rules, cache: Any) -> str | None:
    """transformers' loop shows rejected tokens to processors, and stops only between passes."""
    for each in filter(None, (model, draft)):
        if not _can_go_back(each):
            return f"{type(each).__name__} cannot take back a token"
    if ids.device != model.device:
        return "the prompt is not on the model's device"
    if cache.get_seq_length():
        return "it cannot go on from this cache"
    for rule in rules.process:
        kind = type(rule)
        if not kind.__module__.startswith("transformers.") or any(
            w in kind.__name__ for w in _WITH_STATE
        ):
            return f"{kind.__name__} may keep state"
    for rule in rules.should_stop:
        if type(rule) not in (EosTokenCriteria, MaxLengthCriteria):
            return f"{type(rule).__name__} must see each token"
    if draft is None:
        return None
    if len({each.config.get_text_config().vocab_size for each in (model, draft)}) > 1:
        return "its vocabulary has another size"
    is_short = rules.config.max_length > (traits.context_length(draft) or sys.maxsize)
    return "its context is too short" if is_short or _outgrows_window(draft, rules.config) else None


def _can_go_back(model: Any) -> bool:
    if getattr(model, "_is_stateful", False) or getattr(model, "_supported_generation_modes", None):
        return False
    # Some older models have no cache, or cannot take several new tokens on top of one.
    if not (model._supports_attention_backend and traits.takes(model, compat.cache_argument())):
        return False
    is_croppable = getattr(DynamicCache(config=model.config), "is_croppable", True)
    return is_croppable and not traits.has_recurrence(model)


def _outgrows_window(model: Any, config: Any) -> bool:
    return bool(config.max_length > (window_of(model) or sys.maxsize))


def _is_blank(name: str, value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return name.endswith("token_type_ids") and not value.any()
    return value is None or (isinstance(value, dict) and not value)


def _is_plain(ids: torch.Tensor, inputs: dict[str, Any]) -> bool:
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is not None and not (mask.shape == ids.shape and mask.all()):
        return False
    in_order = torch.arange(ids.shape[1], device=ids.device)
    return positions is None or bool(
        positions.shape[-1] == len(in_order) and (positions == in_order).all()
    )
