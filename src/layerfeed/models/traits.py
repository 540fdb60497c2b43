"""What a model's config and layers tell about how its tokens reach one another."""

import inspect
from dataclasses import fields
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput

# The name of the cache's argument, which differs between versions of transformers.
(CACHE,) = {each.name for each in fields(GenerateDecoderOnlyOutput)} & {"cache", "past_key_values"}
_ORIGINAL = "original_max_position_embeddings"


def setting(config: Any, name: str) -> Any:
    """None if there is none. For one that may vary between layers, the general value."""
    try:
        return getattr(config, name, None)
    except Exception:  # transformers has an error of its own for those.
        return vars(config).get(name)


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def ignores_padding(model: Any) -> bool:
    """Whether a row's numbers are the same beside longer rows. If unsure, it says no."""
    return model.config.is_encoder_decoder or (obeys_mask(model) and not stretches_from(model))


def takes_chunks(model: Any) -> bool:
    """Whether a prompt gives the same numbers in several passes. If unsure, it says no."""
    if model.config.is_encoder_decoder or not takes(model, CACHE):
        return False
    looks_ahead = any(vars(m).get("is_causal") is False for m in model.get_decoder().modules())
    # transformers 5.17 cuts positions that have several axes along the wrong one.
    has_axes = hasattr(model.base_model, "get_rope_index")
    return obeys_mask(model) and not (looks_ahead or has_axes or stretches_from(model))


def obeys_mask(model: Any) -> bool:
    """Whether tokens reach each other through masked attention alone, at the given positions."""
    kinds = set(setting(model.config.get_text_config(), "layer_types") or ())
    return (
        takes(model, "position_ids")
        and model._supports_attention_backend
        and kinds <= {"full_attention", "sliding_attention"}
        and not has_recurrence(model)
    )


def has_recurrence(model: Any) -> bool:
    """State-space and linear-attention layers all have a short convolution."""
    return any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())


def stretches_from(model: Any) -> int | None:
    """The length beyond which the rotary table follows the longest position in a pass."""
    config = model.config.get_text_config()
    rope = setting(config, "rope_parameters")
    if not any(kind in str(rope) for kind in ("dynamic", "longrope")):
        return None
    is_dynamic = rope.get("rope_type") == "dynamic"
    length = setting(config, "max_position_embeddings") if is_dynamic else rope.get(_ORIGINAL)
    return int(length or 1)


def context_length(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    length, rope = (setting(config, key) for key in ("max_position_embeddings", "rope_parameters"))
    if type(length) is not int or length <= 0:
        return None
    if isinstance(rope, dict) and rope.get("factor"):
        original = rope.get(_ORIGINAL) or length
        return max(length, int(original * rope["factor"]))
    return length
