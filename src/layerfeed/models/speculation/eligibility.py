"""Whether a draft can run, and would leave the text unchanged."""

import sys

import torch
from transformers import (
    DynamicCache,
    EosTokenCriteria,
    GenerationConfig,
    MaxLengthCriteria,
    PreTrainedModel,
)

from layerfeed.models import compat, traits
from layerfeed.models.compat import Decoding

# With the cache, these are all that a text model gets from `generate`.
_USUAL_INPUTS = {
    *("use_cache", "logits_to_keep", "attention_mask", "position_ids"),
    *("synced_gpus", "tokenizer"),
}


def why_no_draft(model: PreTrainedModel, decoding: Decoding) -> str | None:
    """The reason why this call cannot check guesses in any way, or None."""
    config, inputs = decoding.config, decoding.inputs
    cache = decoding.cache
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if not inputs.get("use_cache") or type(cache) is not DynamicCache or cache.offloading:
        return "it needs the usual cache"
    for name in ("output_attentions", "output_hidden_states", "prefill_chunk_size"):
        if getattr(config, name, None):
            return f"{name} is set"
    for name, value in inputs.items():
        if not (name in _USUAL_INPUTS or value is cache or traits.is_blank(name, value)):
            return f"the input has {name}"
    if not _is_plain(decoding) or cache.get_seq_length() >= decoding.ids.shape[1]:
        return "the prompt is padded, or has positions of its own"
    if _outgrows(config, traits.stretches_from(model)):
        return "the model's rotary table changes with the length of each pass"
    if _outgrows(config, traits.sliding_window(model)) and not compat.builds_sliding_masks(model):
        return "the config has a sliding_window that only the cache obeys"
    return None


def why_no_chains(
    model: PreTrainedModel, draft: PreTrainedModel | None, decoding: Decoding
) -> str | None:
    """The reason why transformers' assisted decoding cannot serve this call, or None.

    That loop shows rejected tokens to the logits processors, and stops only between passes.
    """
    for each in (model, draft):
        if each is not None and not _can_take_back(each):
            return f"{type(each).__name__} cannot take back a token"
    if decoding.ids.device != model.device:
        return "the prompt is not on the model's device"
    if decoding.cache.get_seq_length():
        return "it cannot go on from this cache"
    for processor in decoding.processors:
        if compat.may_keep_state(processor):
            return f"{type(processor).__name__} may keep state"
    for criterion in decoding.stopping_criteria:
        if type(criterion) not in (EosTokenCriteria, MaxLengthCriteria):
            return f"{type(criterion).__name__} must see each token"
    if draft is None:
        return None
    if draft.config.get_text_config().vocab_size != model.config.get_text_config().vocab_size:
        return "its vocabulary has another size"
    for length in (traits.context_length(draft), traits.sliding_window(draft)):
        if _outgrows(decoding.config, length):
            return "its context is too short"
    return None


def _can_take_back(model: PreTrainedModel) -> bool:
    return (
        not compat.refuses_assistants(model)
        # Some older models have no cache, or cannot take several new tokens on top of one.
        and compat.uses_attention_interface(model)
        and traits.takes_cache(model)
        and compat.can_crop(DynamicCache(config=model.config))
        and not traits.has_recurrence(model)
    )


def _outgrows(config: GenerationConfig, length: int | None) -> bool:
    return bool(config.max_length > (length or sys.maxsize))


def _is_plain(decoding: Decoding) -> bool:
    """Whether the prompt has no padding, and its positions count up from 0."""
    ids = decoding.ids
    mask = decoding.inputs.get("attention_mask")
    if mask is not None and not (mask.shape == ids.shape and mask.all()):
        return False
    positions = decoding.inputs.get("position_ids")
    if positions is None:
        return True
    in_order = torch.arange(ids.shape[1], device=ids.device)
    return positions.shape[-1] == len(in_order) and bool((positions == in_order).all())
