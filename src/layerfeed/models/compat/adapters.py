"""PEFT's wrappers, and the names under which it saves an adapter's tensors."""

import re
from typing import Any

import torch

from layerfeed.common.hooks import Hook
from layerfeed.models.compat.lookup import find_callable

_FOLDING = "Reading by routing the experts that an adapter changes"
ADAPTED_PARAMETER = Hook("peft", "get_param", _FOLDING)
DELTA_FACTORS = Hook("peft", "get_delta_factors", _FOLDING)
_SAVED_PREFIX = "base_model.model."
# PEFT saves a resized embedding under up to three names.
_SAVED_COPY = re.compile(r"\.(modules_to_save|original_module)\.")
_WRAPPED = re.compile(r"\.(?:token_adapter\.)?base_layer\.")
_PEFTS_OWN = re.compile(
    r"\.(?:lora_|ia3_|hada_|lokr_|base_layer|token_adapter|trainable_tokens_|modules_to_save"
    r"|original_module)"
)
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default(?=\.|$)")


def adapted_parameters(model: torch.nn.Module) -> list[tuple[str, Any, torch.Tensor]]:
    """The name, PEFT's wrapper and the base's weight for each of an adapter's `target_parameters`.

    A wrapper comes after those inside it.
    """
    found = []
    for name, module in reversed(list(model.named_modules())):
        get_parameter = ADAPTED_PARAMETER.find(module)
        if get_parameter:
            found.append((name, module, get_parameter()))
    return found


def delta_factors(wrapper: Any) -> tuple[torch.Tensor, torch.Tensor, float] | None:
    """The wrapper's change to a stack of experts, as `left @ right * scaling`."""
    get_factors = find_callable(DELTA_FACTORS, wrapper, wrapper.active_adapters[0])
    return get_factors() if get_factors else None


def usual_tensor_name(name: str) -> str:
    """An adapter's tensor as PEFT saves it. Training scripts often save a raw state dict."""
    name = name.replace("_orig_mod.", "").replace(".modules_to_save.default.", ".")
    name = _ADAPTER_NAME.sub(r"\1", name)
    return _SAVED_PREFIX + name.removeprefix(_SAVED_PREFIX)


def module_of_saved(tensor_name: str) -> str:
    """The path in the base model of the module that an adapter's tensor belongs to."""
    name = tensor_name.removeprefix(_SAVED_PREFIX)
    path, *inside = _PEFTS_OWN.split(name)
    return path if inside else path.rpartition(".")[0]


def saved_under(module_name: str, tensor_name: str) -> str:
    """The name of an adapter's tensor, were it saved from the model around this module."""
    return f"{_SAVED_PREFIX}{module_name}.{tensor_name.removeprefix(_SAVED_PREFIX)}"


def whole_tensors(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of an adapter's tensors that replace one of the base model's, by their names there."""
    whole = {}
    for name, tensor in tensors.items():
        plain = _WRAPPED.sub(".", name.removeprefix(_SAVED_PREFIX))
        if not _PEFTS_OWN.search(plain):
            whole[plain] = tensor
    return whole


def is_saved_copy(tensor_name: str) -> bool:
    """Whether an adapter's tensor is a further copy of one that has a place in the model."""
    return bool(_SAVED_COPY.search(tensor_name))
