"""Checks before and after a forward call, for faults that would otherwise be hard to read."""

import math
from typing import Any

import torch
from transformers import PreTrainedModel

from layerfeed.common.errors import LayerfeedError, NonFiniteError
from layerfeed.common.nested import leaves
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.devices.free_memory import free_bytes

_FEW_TOKENS = 64
_SURELY_FITS = 64 << 20


def refuse_huge_logits(model: PreTrainedModel, inputs: dict[str, Any]) -> None:
    """Raise if the logits of this call could not fit, before a whole pass is spent on it."""
    tokens = _tokens_with_logits(inputs)
    if tokens < _FEW_TOKENS or model.config.is_encoder_decoder:
        return
    vocabulary = getattr(model.get_output_embeddings(), "out_features", 0)
    size = tokens * vocabulary * model.dtype.itemsize
    if size <= _SURELY_FITS:
        return
    free = free_bytes(model.device)
    if size > free:
        raise LayerfeedError(
            f"The logits of {tokens:,} tokens would take {format_size(size)}, and "
            f"{format_size(free)} is free. Use layerfeed.score for log-probabilities, or pass "
            "logits_to_keep=1 for the last token's logits alone."
        )


def _tokens_with_logits(inputs: dict[str, Any]) -> int:
    given = inputs.get("input_ids")
    if given is None:
        given = inputs.get("inputs_embeds")
    if not isinstance(given, torch.Tensor) or given.ndim < 2:
        return 0
    rows, length = given.shape[:2]
    kept = inputs.get("logits_to_keep")  # A count, or the positions. None or 0 means all.
    if kept is not None and not isinstance(kept, int):
        kept = len(kept)
    return rows * min(kept or length, length)


def refuse_overflow(output: Any) -> None:
    """Raise if a float16 output has overflowed, as those of models trained in bfloat16 often do."""
    values = output.values() if isinstance(output, dict) else leaves(output, torch.Tensor)
    for value in values:
        is_half = isinstance(value, torch.Tensor) and value.dtype == torch.float16
        if is_half and value.numel() and not value.max() < math.inf:  # NaN fails it too.
            raise NonFiniteError.of(value.dtype)
