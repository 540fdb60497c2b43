"""What a model's config and layers tell about how its tokens reach one another."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from layerfeed.models import compat

HEAD_AT_OPEN = "_layerfeed_head"  # A model's attribute for the head that can pick tokens.
# With these, attention depends on the number of keys that it is given, masked or not.
_COUNTS_KEYS = ("attn_temperature_tuning", "keep_window_size")
_LENGTH = "max_position_embeddings"
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def setting(config: PreTrainedConfig, name: str) -> Any:
    """A field of the config, or None. For one that may vary between layers, the general value."""
    try:
        return getattr(config, name, None)
    except Exception:  # transformers has an error of its own for those.
        return vars(config).get(name)


def takes(model: PreTrainedModel, argument: str) -> bool:
    """Whether the model's `forward` names this argument."""
    return argument in inspect.signature(model.forward).parameters


def takes_cache(model: PreTrainedModel) -> bool:
    """Whether the model can go on from the usual cache of keys and values."""
    return compat.knows_cache_argument() and takes(model, compat.cache_argument())


def ignores_padding(model: PreTrainedModel) -> bool:
    """Whether a row's numbers are the same beside longer rows. If unsure, it says no."""
    if model.config.is_encoder_decoder:
        return True
    counts_keys = any(setting(model.config.get_text_config(), name) for name in _COUNTS_KEYS)
    return obeys_mask(model) and not (counts_keys or stretches_from(model))


def takes_chunks(model: PreTrainedModel) -> bool:
    """Whether a prompt gives the same numbers in several passes. If unsure, it says no."""
    if model.config.is_encoder_decoder or not takes_cache(model):
        return False
    # transformers 5.17 cuts positions that have several axes along the wrong one.
    has_axes = hasattr(model.base_model, "get_rope_index")
    return obeys_mask(model) and not (_looks_ahead(model) or has_axes or stretches_from(model))


def takes_trees(model: PreTrainedModel) -> bool:
    """Whether a token's numbers follow from the mask and the positions that it is given."""
    config = model.config.get_text_config(decoder=True)
    return (
        compat.attention_implementation(config) in ("sdpa", "eager")
        and takes_cache(model)
        and compat.has_plain_layers(DynamicCache(config=model.config), may_slide=True)
        and obeys_mask(model)
        and not setting(config, "attention_chunk_size")
    )


def obstacle_to_rollback(model: PreTrainedModel) -> str | None:
    """Why the last tokens of a call cannot be taken out of this model's cache. None if they can."""
    name = type(model).__name__
    if not compat.continues_recurrence():
        return f"{name} cannot take back a token before transformers 5.27, so upgrade that"
    if not (takes_cache(model) and compat.can_record_states()):
        return f"{name} cannot take back a token"
    if not compat.is_native(type(model)):
        return f"{name} has code of its own, which may not take back a token"
    if has_recurrence(model):
        if not compat.reports_past_states(model):
            return f"transformers cannot roll back the recurrent layers of {name}"
        if compat.restarts_its_scan(model):
            return f"{name} forgets its recurrent state in a pass of several tokens"
        if compat.limits_time_steps(model):
            return f"{name} has a time_step_limit, which only a pass of several tokens obeys"
    elif not compat.uses_attention_interface(model):
        return f"{name} cannot take back a token"
    if not compat.can_crop(DynamicCache(config=model.config)):
        return f"the cache of {name} cannot take back a token"
    return None


def obstacle_to_own_masks(model: PreTrainedModel) -> str | None:
    """Why layerfeed cannot arrange this model's tokens as it likes. None if it can."""
    if not model.config.is_encoder_decoder and has_recurrence(model):
        return "the model has recurrent layers"
    return obstacle_to_own_cache(model)


def obstacle_to_own_cache(model: PreTrainedModel) -> str | None:
    """Why layerfeed cannot keep this model's cache, and merge those of rows. None if it can."""
    config = model.config.get_text_config(decoder=True)
    kernel = compat.attention_implementation(config)
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if kernel not in ("sdpa", "eager", None):
        return f"{kernel} takes no masks"
    if not compat.is_native(type(model)):
        return "the model has code of its own"
    if has_recurrence(model):
        if not compat.continues_recurrence():
            return "the model's recurrent layers need transformers 5.27 for that"
        if compat.restarts_its_scan(model):
            return "the model forgets its recurrent state in a pass of several tokens"
        takes_positions = takes(model, "position_ids") and takes_cache(model)
        if not (takes_positions and compat.has_mergeable_states(model)) or sliding_window(model):
            return "the model's recurrent layers are not of the usual kind"
    elif not takes_trees(model) or any(setting(config, name) for name in _COUNTS_KEYS):
        return "the model's attention is not of the usual kind"
    if _looks_ahead(model) or not has_linear_head(model):
        return "the model is not a plain decoder"
    head = model.get_output_embeddings()
    if vars(model).get(HEAD_AT_OPEN, head) is not head:
        return "the model's head has been wrapped or replaced"
    if _numbers_positions_its_own_way(model):
        return "the model's positions do not start at 0"
    if stretches_from(model):
        return "the model's rotary table changes with the length of each pass"
    if sliding_window(model) and not compat.builds_sliding_masks(model):
        return "the config has a sliding_window that only the cache obeys"
    return None


def has_linear_head(model: PreTrainedModel) -> bool:
    """Whether its logits come from a layer that treats each token by itself."""
    head = model.get_output_embeddings()
    return isinstance(head, torch.nn.Module) and type(getattr(head, "out_features", None)) is int


def without_router_loss(model: PreTrainedModel) -> dict[str, bool]:
    """The argument that turns it off, if a fine-tune left it on. It fails on our own masks."""
    name = "output_router_logits"
    return {name: False} if setting(model.config.get_text_config(decoder=True), name) else {}


def is_blank(name: str, value: Any) -> bool:
    """Whether a model would do the same without this input."""
    if isinstance(value, torch.Tensor):
        return name.endswith("token_type_ids") and not value.any()
    return value is None or (isinstance(value, dict) and not value)


def _numbers_positions_its_own_way(model: PreTrainedModel) -> bool:
    """As RoBERTa does, whose table of positions has a row for padding."""
    tables = (module for name, module in model.named_modules() if "position" in name)
    return any(getattr(table, "padding_idx", None) is not None for table in tables)


def _looks_ahead(model: PreTrainedModel) -> bool:
    modules = model.get_decoder().modules()
    is_causal = setting(model.config.get_text_config(decoder=True), "is_causal")
    return is_causal is False or any(vars(each).get("is_causal") is False for each in modules)


def obeys_mask(model: PreTrainedModel) -> bool:
    """Whether tokens reach each other through masked attention alone, at the given positions."""
    kinds = set(setting(model.config.get_text_config(), "layer_types") or ())
    return (
        takes(model, "position_ids")
        and compat.uses_attention_interface(model)
        and kinds <= {"full_attention", "sliding_attention"}
        and not has_recurrence(model)
    )


def has_recurrence(model: PreTrainedModel) -> bool:
    """Whether it has state-space or linear-attention layers. All have a short convolution."""
    return bool(convolutions(model))


def convolutions(model: PreTrainedModel) -> list[torch.nn.Conv1d]:
    """Those of the decoder, which run along the tokens."""
    return [each for each in model.get_decoder().modules() if isinstance(each, torch.nn.Conv1d)]


def stretches_from(model: PreTrainedModel) -> int | None:
    """The length beyond which the rotary frequencies follow the longest position in a pass."""
    config = model.config.get_text_config()
    rope = setting(config, "rope_parameters")
    if not any(kind in str(rope) for kind in ("dynamic", "longrope")):
        return None
    is_dynamic = rope.get("rope_type") == "dynamic"
    length = setting(config, _LENGTH) if is_dynamic else rope.get(_ORIGINAL_LENGTH)
    return int(length or 1)


def context_length(model: PreTrainedModel) -> int | None:
    """The most tokens that the decoder is meant for, if its config tells."""
    config = model.config.get_text_config(decoder=True)
    length = setting(config, _LENGTH)
    if type(length) is not int or length <= 0:
        return None
    rope = setting(config, "rope_parameters")
    if isinstance(rope, dict) and rope.get("factor"):
        original = rope.get(_ORIGINAL_LENGTH) or length
        return max(length, int(original * rope["factor"]))
    return length


def sliding_window(model: PreTrainedModel) -> int | None:
    """How many tokens the decoder's sliding layers see. None if it has no such layer."""
    config = model.config.get_text_config(decoder=True)
    kinds = setting(config, "layer_types")
    if kinds and "sliding_attention" not in kinds:
        return None
    return setting(config, "sliding_window") or None
