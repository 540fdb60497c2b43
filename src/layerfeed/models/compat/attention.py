"""Which attention a model computes, and which masks it obeys."""

import sys

from transformers import PreTrainedConfig, PreTrainedModel

from layerfeed.models.compat.lookup import hf_hook, release

ATTENTION_BACKEND = hf_hook(
    "is_backend_compatible", "Padding prompts, splitting long ones and using a draft"
)
ATTENTION_KERNEL = hf_hook(
    "_attn_implementation", "Fitting batches and drafts to the attention kernel"
)
EAGER_ATTENTION = hf_hook("eager_attention_forward", "Computing eager attention a tile at a time")


def uses_attention_interface(model: PreTrainedModel) -> bool:
    """Whether its attention is transformers' shared code, which obeys any mask it is given."""
    is_compatible = ATTENTION_BACKEND.find_or_warn(model)
    return bool(is_compatible and is_compatible())


def attention_implementation(config: PreTrainedConfig) -> str | None:
    """The kernel that was chosen, such as "sdpa" or "eager". None if it is not known."""
    name: str | None = ATTENTION_KERNEL.find_or_warn(config)
    return name


def compresses_sparse_latents() -> bool:
    """Whether sparse latent attention caches its latents. Earlier releases cache whole keys."""
    return release() >= (5, 27)


def builds_sliding_masks(model: PreTrainedModel) -> bool:
    """Whether the decoder's masks obey `sliding_window`. Otherwise only its cache does."""
    code = sys.modules[type(model.get_decoder()).__module__]
    return hasattr(code, "create_sliding_window_causal_mask")
