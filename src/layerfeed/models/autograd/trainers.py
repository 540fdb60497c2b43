"""What PEFT and transformers' Trainer need from a streamed model."""

import contextlib
import functools
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from layerfeed.common.errors import LayerfeedError
from layerfeed.common.hooks import warn_once
from layerfeed.models import compat
from layerfeed.weights.streamed import Streamed


def training_members(base: Any) -> dict[str, Any]:
    """The members that a streaming subclass of `base` has for these tools."""

    @functools.wraps(base.zero_grad)
    def zero_grad(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        if compat.is_prepared_by_accelerate(self):
            refuse_empty_training(self)
            _warn_if_it_cannot_be_saved(self)
        base.zero_grad(self, *args, **kwargs)

    @functools.wraps(base.save_pretrained)
    def save_pretrained(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not compat.saves_its_adapter(self):
            raise LayerfeedError(
                "A streamed model cannot be saved. Its checkpoint is unchanged: copy that instead. "
                "To keep an adapter, call save_pretrained on the model that PEFT returned, before "
                "any merge, and open the base with adapter=. To write a merged model, load the "
                "base with transformers, and merge the saved adapter into that."
            )
        return base.save_pretrained(self, *args, **kwargs)

    return {"zero_grad": zero_grad, "save_pretrained": save_pretrained, **compat.NOT_TO_BE_UPCAST}


def refuse_empty_training(model: Module) -> None:
    """Raise if a trainer has nothing to train. It clears the gradients before its first step.

    With checkpointing the inputs require a gradient, so it would run to its end and change nothing.
    """
    if not any(each.requires_grad for each in model.parameters()):
        raise LayerfeedError(
            "This model has nothing to train, because streamed weights are frozen. Add an adapter "
            "with peft.get_peft_model, or give TRL's trainers a peft_config. To go on training a "
            "saved adapter, use PeftModel.from_pretrained(model, folder, is_trainable=True)."
        )


def _warn_if_it_cannot_be_saved(model: PreTrainedModel) -> None:
    if not compat.saves_its_adapter(model):
        warn_once(
            "A streamed model cannot be saved, so a Trainer will fail at its first checkpoint. "
            "Train the model that peft.get_peft_model or PeftModel.from_pretrained returns, or "
            'pass save_strategy="no" and save the trained tensors yourself.'
        )


def let_peft_save_embeddings(model: PreTrainedModel) -> None:
    """PEFT saves the whole of an embedding or a head that LoRA targets, so it needs the values."""
    layers = [model.get_output_embeddings()]
    with contextlib.suppress(NotImplementedError):  # It takes no tokens.
        layers.append(model.get_input_embeddings())
    for layer in layers:
        if isinstance(layer, Module):
            layer.register_state_dict_post_hook(_read_if_targeted)


def _read_if_targeted(_: Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
    if not compat.is_targeted_layer(prefix):
        return
    for name, tensor in state.items():
        if name.startswith(prefix) and isinstance(tensor, Streamed):
            state[name] = tensor.clone().cpu()
