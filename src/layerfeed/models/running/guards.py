"""Checks before and after a forward call, for faults that would otherwise be hard to read."""

import math
from typing import Any

import torch

from layerfeed.common.errors import LayerfeedError, NonFiniteError
from layerfeed.common.nested import leaves
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.devices.free_memory import free_bytes

_SURELY_FITS = 64 << 20


def refuse_huge_logits(model: Any, inputs: dict[str, Any]) -> None:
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
            raise NonFiniteError.of(value.dtype)
