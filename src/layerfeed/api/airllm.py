"""What AirLLM's class names stand for here."""

import os
from typing import Any

import torch

from layerfeed.api.options import parse_options
from layerfeed.common.errors import OptionError
from layerfeed.models.open import open_model
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.quantizing.compression import with_compression

# The parameters of AirLLM's constructors that follow `dtype`, in their order.
_POSITIONAL = (
    *("max_seq_len", "layer_shards_saving_path", "profiling_mode", "compression", "hf_token"),
    *("prefetching", "delete_original"),
)


def open_like_airllm(
    model_local_path_or_repo_id: str | os.PathLike[str],
    device: str | int | torch.device = "auto",
    dtype: str | torch.dtype | None = "auto",
    *more: Any,
    **options: Any,
) -> StreamedModel:
    """`AutoModel.from_pretrained`, with the arguments in the order that AirLLM's classes have."""
    if len(more) > len(_POSITIONAL):
        raise OptionError(f"Pass the arguments that follow {_POSITIONAL[-1]} by name.")
    options.update(zip(_POSITIONAL, more, strict=False), device=device, dtype=dtype)
    location, settings = parse_options(model_local_path_or_repo_id, options)
    return open_model(*with_compression(location, settings))
