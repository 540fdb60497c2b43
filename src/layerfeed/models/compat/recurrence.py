"""The states of recurrent layers: joining those of several rows, and rolling them back."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel

from layerfeed.models.compat.caches import FULL_LAYER
from layerfeed.models.compat.lookup import hf_hook, release, source_mentions

_MERGING_STATES = "Decoding the rows of a model with recurrent layers together"
RECURRENT_LAYERS = tuple(
    hf_hook(f"cache_utils.{name}", _MERGING_STATES)
    for name in ("LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer")
)
_ROLLING_BACK = "Using a draft with recurrent layers"
STATE_LAYER = hf_hook("cache_utils.LinearAttentionLayer", _ROLLING_BACK)
RECORDING = tuple(
    hf_hook(name, _ROLLING_BACK)
    for name in (
        *("activate_past_recording", "crop", "record_past"),
        *("conv_states", "conv_kernel_size", "recurrent_states"),
    )
)


def continues_recurrence() -> bool:
    """Whether recurrent layers take several tokens on top of a state. Earlier, some dropped it."""
    return release() >= (5, 27)


def empty_layers(model: PreTrainedModel) -> list[Any]:
    """The layers of a new cache for this model."""
    return list(DynamicCache(config=model.config).layers)


def has_mergeable_states(model: PreTrainedModel) -> bool:
    """Whether its cache has full attention and recurrent states that `join_rows` knows, only."""
    full = FULL_LAYER.find_or_warn(transformers)
    linear, both, neither = (hook.find_or_warn(transformers) for hook in RECURRENT_LAYERS)
    kinds = {type(layer) for layer in empty_layers(model)}
    has_each = bool(kinds & {full, both} and kinds & {linear, both})
    return has_each and kinds <= {full, linear, both, neither}


def join_rows(parts: list[tuple[list[Any], list[int]]], device: torch.device) -> list[Any]:
    """New layers with the recurrent states of some rows from each of several caches' layers.

    A layer has its states in dicts, and any other tensor of it only counts tokens.
    """
    rows = [torch.tensor(numbers, device=device) for _, numbers in parts]
    joined = []
    for number, first in enumerate(parts[0][0]):
        layer = copy.copy(first)
        for name, value in vars(first).items():
            if isinstance(value, Tensor):
                setattr(layer, name, value.clone())
            elif isinstance(value, dict):
                tables = [getattr(layers[number], name) for layers, _ in parts]
                setattr(layer, name, {key: _join([t[key] for t in tables], rows) for key in value})
        joined.append(layer)
    return joined


def _join(values: list[Any], rows: list[Tensor]) -> Any:
    if not isinstance(values[0], Tensor):
        return values[0]
    chosen = [value.index_select(0, some) for value, some in zip(values, rows, strict=True)]
    return chosen[0] if len(chosen) == 1 else torch.cat(chosen)


def can_record_states() -> bool:
    """Whether `record_states` has all that it needs. If not, a notice says what is missing."""
    kind = STATE_LAYER.find_or_warn(transformers)
    if kind is None:
        return False
    layer = kind()
    return all(hook.find_or_warn(layer) is not None for hook in RECORDING)


def reports_past_states(model: PreTrainedModel) -> bool:
    """Whether its layers keep their states in the cache, and hand it the one after each token."""
    if not source_mentions(model, "update_conv_state"):
        return False
    has_only_convolutions = not source_mentions(model, "update_recurrent_state")
    return has_only_convolutions or source_mentions(model, "get_recurrent_states_to_keep")


def restarts_its_scan(model: PreTrainedModel) -> bool:
    """Whether a call of several tokens drops the recurrent state, as the first Mamba's does."""
    return source_mentions(model, "mamba_selective_scan")


def limits_time_steps(model: PreTrainedModel) -> bool:
    """Whether its Mamba layers clamp their time step, which a call of one token does not do."""
    limits = (getattr(module, "time_step_limit", None) for module in model.modules())
    return any(limit and tuple(limit) != (0, math.inf) for limit in limits)


def state_layers(layers: Sequence[Any]) -> list[Any]:
    """Those of a cache's layers that have recurrent or convolution states."""
    kind = STATE_LAYER.require(transformers)
    return [layer for layer in layers if isinstance(layer, kind)]


def record_states(layers: Sequence[Any], tokens: int) -> None:
    """Prepare for a call, of whose last tokens `roll_back_states` may take back so many.

    The call must have more tokens than that, or else be one of several with a token each.
    """
    if tokens:
        for layer in state_layers(layers):
            STATE_LAYER.require(transformers).activate_past_recording(layer, tokens)


def roll_back_states(layers: Sequence[Any], tokens: int) -> None:
    """Take the last tokens out of the recurrent and convolution states, and stop recording."""
    for layer in state_layers(layers):
        if tokens or layer.record_past:
            STATE_LAYER.require(transformers).crop(layer, -tokens)
            _stop_recording(layer)


def record_past(cache: Cache, tokens: int) -> None:
    """As `record_states`, for all that a cache holds."""
    cache.activate_past_recording(recurrent_states_to_keep=tokens)


def roll_back(cache: Cache, tokens: int) -> None:
    """As `roll_back_states`, for all that a cache holds. It must follow `record_past`."""
    cache.crop(-tokens)
    for layer in state_layers(cache.layers):
        _stop_recording(layer)
    for layer in cache.layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def _stop_recording(layer: Any) -> None:
    """Leave a layer that has been cropped as if it had never recorded.

    Its states are views that keep the whole call alive. After a prompt that is shorter than the
    kernel, transformers also leaves the convolution's state too short for the next call.
    """
    layer.record_past = False
    for name in ("recurrent_states_to_keep", "recurrent_states_history"):
        vars(layer).pop(name, None)
    for key, state in layer.conv_states.items():
        if state is not None:
            missing = layer.conv_kernel_size[key] - state.shape[-1]
            layer.conv_states[key] = torch.nn.functional.pad(state, (missing, 0)).contiguous()
    for key, state in layer.recurrent_states.items():
        if state is not None:
            layer.recurrent_states[key] = state.clone()
