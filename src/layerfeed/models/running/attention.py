"""Keeping long prompts out of torch's math attention kernel on a GPU.

That kernel holds a float32 score for every head and pair of tokens: 10 GB for 64 heads and 4,096
tokens. torch falls back to it when no fused kernel takes grouped heads, or the dtype. On a T4 that
is so for every bfloat16 or grouped-query model, and on any card for grouped heads in float32.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from layerfeed.common.context import set_to

# Below this the scores are small, and watching every operation would cost more than it saves.
_FEWEST_TOKENS = 128
_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")
_is_watched = contextvars.ContextVar("is_watched", default=False)


def fused_attention(device: torch.device, inputs: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """A context in which a forward call with these inputs gets a fused attention kernel."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    given = [inputs[name] for name in _INPUTS if isinstance(inputs.get(name), Tensor)]
    is_short = given and all(each.ndim > 1 and each.shape[1] < _FEWEST_TOKENS for each in given)
    return contextlib.nullcontext() if is_short else _watching()


def as_attention_is_now() -> Callable[[], AbstractContextManager[Any]]:
    """A context in which a block that is recomputed gets the kernel that it would get now."""
    return _watching if _is_watched.get() else contextlib.nullcontext


@contextlib.contextmanager
def _watching() -> Iterator[None]:
    with set_to(_is_watched, True), _FusedAttention():
        yield


def keep_attention_fused(model: PreTrainedModel) -> None:
    """Do the same in each call of a model that is loaded whole, such as a draft."""
    forward, device = model.forward, model.device

    @functools.wraps(forward)
    def with_fused_attention(*args: Any, **kwargs: Any) -> Any:
        with fused_attention(device, kwargs):
            return forward(*args, **kwargs)

    vars(model)["forward"] = with_fused_attention


def has_fused_kernel(
    device: torch.device, dtype: torch.dtype, head_size: int, *, grouped: bool, exact: bool
) -> bool:
    """Whether long prompts will avoid the math kernel on this GPU, with a mask and without."""
    query = torch.empty((1, 2, _FEWEST_TOKENS, head_size), dtype=dtype, device=device)
    key = query[:, :1] if grouped else query
    mask = torch.empty((1, 1, _FEWEST_TOKENS, _FEWEST_TOKENS), dtype=torch.bool, device=device)
    # With a mask, transformers expands the heads itself.
    cases = [(query, key, key, None), (query, query, query, mask)]
    check = _is_fused if exact else _fusable
    with torch.cuda.device(device):  # torch goes by the current card.
        return all(check(*case, is_causal=False) for case in cases)


class _FusedAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    tensors, dtype = (query, key, value, attn_mask), query.dtype
    is_usual = all(type(each) is Tensor and each.ndim == 4 for each in tensors[:3])
    if is_usual and (query.shape[1] == key.shape[1] or options.get("enable_gqa")):
        tensors = _fusable(*tensors, is_causal=is_causal) or tensors
    result = functional.scaled_dot_product_attention(*tensors, dropout_p, is_causal, **options)
    return result if tensors[0].dtype == dtype else result.to(dtype)


def _fusable(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, is_causal: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """The same attention in a form that a fused kernel takes, if there is one."""
    if _is_fused(query, key, value, mask, is_causal=is_causal):
        return query, key, value, mask
    heads = query.shape[1]
    if any(heads % each.shape[1] for each in (key, value)):
        return None
    key, value = (_with_heads(each, heads) for each in (key, value))
    if _is_fused(query, key, value, mask, is_causal=is_causal):
        return query, key, value, mask
    # Under autocast, torch would cast them back.
    if query.dtype != torch.bfloat16 or torch.is_autocast_enabled("cuda"):
        return None
    # The math kernel computes in float32 too, so this rounds no worse.
    query, key, value = query.float(), key.float(), value.float()
    if mask is not None and mask.is_floating_point():
        mask = mask.float()
    if _is_fused(query, key, value, mask, is_causal=is_causal):
        return query, key, value, mask
    return None


def _with_heads(states: Tensor, heads: int) -> Tensor:
    repeats = heads // states.shape[1]
    return states if repeats == 1 else states.repeat_interleave(repeats, dim=1)


def _is_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, is_causal: bool
) -> bool:
    """Ask torch whether a fused kernel takes these. Its rules change with card and release."""
    grouped = query.shape[1] != key.shape[1]
    params = cuda.SDPAParams(query, key, value, mask, 0.0, is_causal, grouped)
    return cuda.can_use_flash_attention(params) or cuda.can_use_efficient_attention(params)
