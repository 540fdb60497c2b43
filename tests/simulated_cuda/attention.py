"""torch's choice of attention kernel, by the rules that it has for NVIDIA cards.

The math kernel takes device memory for every pair of tokens, and a fused one takes none.
"""

import torch
from torch.nn import functional

from tests.simulated_cuda import randomness

_HALF = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256
_by_math = functional.scaled_dot_product_attention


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

    def scaled_dot_product_attention(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options
    ):
        tensors, others = (query, key, value, attn_mask), (dropout_p, is_causal)
        if torch.overrides.has_torch_function(tensors):
            return torch.overrides.handle_torch_function(
                scaled_dot_product_attention, tensors, *tensors, *others, **options
            )
        if query.is_cuda and torch.is_autocast_enabled("cuda"):
            query, key, value, attn_mask = tensors = [_autocast(each) for each in tensors]
        params = torch.backends.cuda.SDPAParams(*tensors, *others, options.get("enable_gqa", False))
        if can_use_flash_attention(params) or can_use_efficient_attention(params):
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = query.new_zeros(()).where(attn_mask, -torch.inf)  # As torch does.
            seed = randomness.draw_seed(query.device) if dropout_p else 0
            settings = (is_causal, options.get("scale"), dropout_p, seed)
            return torch.ops.simulated.attention(query, key, value, attn_mask, *settings)
        simulator.math_attention += query.is_cuda
        return _by_math(*tensors, *others, **options)

    functional.scaled_dot_product_attention = scaled_dot_product_attention
    torch.backends.cuda.can_use_flash_attention = can_use_flash_attention
    torch.backends.cuda.can_use_efficient_attention = can_use_efficient_attention


def _is_candidate(params, is_enabled):
    tensors = (params.query, params.key, params.value)
    return is_enabled and all(t.is_cuda and t.ndim == 4 and t.stride(-1) == 1 for t in tensors)


def _autocast(tensor):
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype("cuda"))


def _attend(query, key, value, mask, is_causal, scale, dropout, seed):
    if not dropout:
        return _by_math(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    key, value = (_for_each_head(each, query) for each in (key, value))
    shares = _shares(query.float(), key, mask, is_causal, scale)
    kept = randomness.kept(shares.shape, dropout, seed) / (1 - dropout)
    return (shares * kept @ value).to(query.dtype)


def _attend_backward(gradient, query, key, value, mask, is_causal, scale, dropout, seed, for_mask):
    """The gradients of the query, the key and the value, and that of the mask if `for_mask`."""
    gradient, queries = gradient.float(), query.float()
    keys, values = (_for_each_head(each, query) for each in (key, value))
    shares = _shares(queries, keys, mask, is_causal, scale)
    kept = randomness.kept(shares.shape, dropout, seed) / (1 - dropout)
    of_shares = gradient @ values.mT * kept
    of_scores = shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True))
    of_products = of_scores * _scale(query, scale)
    gradients = [of_products @ keys]
    for of_heads in (of_products.mT @ queries, (shares * kept).mT @ gradient):
        gradients.append(of_heads.unflatten(1, (key.shape[1], -1)).sum(2))
    if for_mask:
        gradients.append(of_scores.sum_to_size(mask.shape))
    return [each.to(query.dtype) for each in gradients]


def _for_each_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _scale(query, scale):
    return query.shape[-1] ** -0.5 if scale is None else scale


def _shares(query, key, mask, is_causal, scale):
    scores = query @ key.mT * _scale(query, scale)
    if mask is not None:
        scores += mask
    if is_causal:
        scores += torch.full(scores.shape[-2:], -torch.inf).triu(1)
    sees_nothing = scores.isneginf().all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(sees_nothing, 0)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:4], output)  # The real kernels keep their output too.
    ctx.settings = inputs[4:]


@torch.autograd.function.once_differentiable
def _differentiate(ctx, gradient):
    *tensors, _ = ctx.saved_tensors
    for_mask = ctx.needs_input_grad[3]
    gradients = torch.ops.simulated.attention_backward(gradient, *tensors, *ctx.settings, for_mask)
    return *gradients, *[None] * (len(tensors) + len(ctx.settings) - len(gradients))


# As one operator with a CPU kernel, each becomes one kernel of the device.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask,"
    " bool is_causal, float? scale, float dropout, int seed"
)
_library = torch.library.Library("simulated", "DEF")
_library.define(f"attention({_ARGUMENTS}) -> Tensor")
_library.define(f"attention_backward(Tensor gradient, {_ARGUMENTS}, bool for_mask) -> Tensor[]")
_library.impl("attention", _attend, "CPU")
_library.impl("attention_backward", _attend_backward, "CPU")
torch.library.register_autograd(
    "simulated::attention", _differentiate, setup_context=_save, lib=_library
)
