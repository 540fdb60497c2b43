"""torch's choice of attention kernel, by the rules that it has for NVIDIA cards.

The math kernel takes device memory for every pair of tokens, and a fused one takes none.
"""

import torch
from torch.nn import functional

_HALF = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256


def install(simulator):
    def can_use_flash_attention(params, debug=False):
        query, key, value = params.query, params.key, params.value
        return (
            _is_candidate(params, torch.backends.cuda.flash_sdp_enabled())
            and simulator.capability >= (8, 0)
            and query.dtype in _HALF
            and params.attn_mask is None
            and (params.enable_gqa or query.shape[1] == key.shape[1])
            and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
        )

    def can_use_efficient_attention(params, debug=False):
        query, key, value = params.query, params.key, params.value
        dtypes = _HALF if simulator.capability >= (8, 0) else _HALF[:1]
        return (
            _is_candidate(params, torch.backends.cuda.mem_efficient_sdp_enabled())
            and query.dtype in (torch.float32, *dtypes)
            and query.shape[:2] == key.shape[:2]
            and all(each.shape[-1] * each.itemsize % 16 == 0 for each in (query, value))
        )

    by_math = functional.scaled_dot_product_attention

    def scaled_dot_product_attention(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options
    ):
        tensors, others = (query, key, value, attn_mask), (dropout_p, is_causal)
        if torch.overrides.has_torch_function(tensors):
            return torch.overrides.handle_torch_function(
                scaled_dot_product_attention, tensors, *tensors, *others, **options
            )
        params = torch.backends.cuda.SDPAParams(*tensors, *others, options.get("enable_gqa", False))
        if can_use_flash_attention(params) or can_use_efficient_attention(params):
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = query.new_zeros(()).where(attn_mask, -torch.inf)  # As torch does.
            return fused(query, key, value, attn_mask, is_causal, options.get("scale"))
        simulator.math_attention += query.is_cuda
        return by_math(*tensors, *others, **options)

    _library.impl(
        "attention",
        lambda query, key, value, mask, is_causal, scale: by_math(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        ),
        "CPU",
    )
    fused = torch.ops.simulated.attention
    functional.scaled_dot_product_attention = scaled_dot_product_attention
    torch.backends.cuda.can_use_flash_attention = can_use_flash_attention
    torch.backends.cuda.can_use_efficient_attention = can_use_efficient_attention


def _is_candidate(params, is_enabled):
    tensors = (params.query, params.key, params.value)
    return is_enabled and all(t.is_cuda and t.ndim == 4 and t.stride(-1) == 1 for t in tensors)


# As one operator with a CPU kernel, it becomes one kernel of the device.
_library = torch.library.Library("simulated", "DEF")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale)"
    " -> Tensor"
)
