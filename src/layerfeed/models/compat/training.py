"""Gradient checkpointing, and what trainers look for on a model."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

from layerfeed.common.hooks import Hook
from layerfeed.models.compat.lookup import Method, hf_hook

CHECKPOINT_FUNCTION = hf_hook(
    "_gradient_checkpointing_func", "Reading ahead of checkpointed blocks"
)
ADAPTER_MARK = hf_hook("_hf_peft_config_loaded", "Saving the adapter that is inside a model")
NOT_BROADCAST = Hook("torch", "parameters_to_ignore", "DistributedDataParallel on streamed weights")
# `prepare_model_for_kbit_training` casts each 16-bit weight to float32, which would load the whole
# model. With this mark, which nothing else reads, it only freezes them and turns checkpointing on.
NOT_TO_BE_UPCAST = {"hqq_quantized": True}


def checkpoint_functions(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, Method]]:
    """Each module that has gradient checkpointing turned on, and the function that it calls."""
    for module in model.modules():
        if vars(module).get("gradient_checkpointing") is True and module.training:
            function = CHECKPOINT_FUNCTION.find_or_warn(module)
            if function:
                yield module, function


def set_checkpoint_function(module: torch.nn.Module, function: Method) -> None:
    vars(module)[CHECKPOINT_FUNCTION.name] = function


def saves_its_adapter(model: PreTrainedModel) -> bool:
    """Whether transformers' `save_pretrained` would write an adapter, and none of the weights."""
    return bool(ADAPTER_MARK.find_or_warn(model))


def save_only_the_adapter(model: PreTrainedModel) -> None:
    """Have transformers treat an adapter that PEFT put into the model as one that it added."""
    setattr(model, ADAPTER_MARK.name, True)


def is_targeted_layer(prefix: str) -> bool:
    """Whether the layer with this prefix in a state dict is one that an adapter has wrapped."""
    return prefix.endswith(".base_layer.") and not prefix.endswith(".token_adapter.base_layer.")


def is_prepared_by_accelerate(model: torch.nn.Module) -> bool:
    """Whether this very module was given to a trainer, and not one around it."""
    return bool(vars(model).get("_is_accelerate_prepared"))


def keep_from_broadcast(wrapper: torch.nn.Module, names: set[str]) -> None:
    """Tell a `DistributedDataParallel` that is being built to leave these tensors alone."""
    NOT_BROADCAST.require(wrapper).update(names)
