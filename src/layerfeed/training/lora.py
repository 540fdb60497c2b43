"""The adapter that is trained. PEFT's layers apply it, inside the model itself."""

import dataclasses
import json
import logging
import math
import re
import warnings
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import Conv1D, PreTrainedModel

from layerfeed.common.errors import UnsupportedError
from layerfeed.common.extras import import_extra
from layerfeed.models.loading.adapter import Adapter
from layerfeed.training.options import Hyperparameters
from layerfeed.training.targets import choose_targets, names_for_peft

log = logging.getLogger("layerfeed")
_NAME = "default"  # PEFT's name for a model's only adapter.
_FACTOR = re.compile(r"\.lora_[AB]\.weight$")


class BaseModel(NamedTuple):
    """The model that an adapter is for, as its config names it."""

    name: str
    revision: str | None


def import_peft() -> Any:
    return import_extra("peft", "peft", "Fine-tuning")


def check_can_continue(adapter: Adapter) -> None:
    """Raise unless it is LoRA on linear layers, and nothing more."""
    feature = next((name for name in adapter.tensors if not _FACTOR.search(name)), None)
    if getattr(adapter.config, "target_parameters", None):
        feature = "target_parameters"
    if adapter.method != "LORA":
        feature = f"the method {adapter.method}"
    if feature:
        raise _not_plain(adapter.label, feature)


class Lora:
    """LoRA's two factors for each adapted layer, in float32.

    `parameters` has them by the names under which PEFT saves them.
    """

    def __init__(self, model: PreTrainedModel, dropout: float) -> None:
        """Make the adapter that is in the model trainable."""
        self._model = model
        self._config = dataclasses.replace(vars(model)["peft_config"][_NAME], lora_dropout=dropout)
        layer_class = import_peft().tuners.lora.LoraLayer
        modules = model.named_modules()
        self._layers = {path: each for path, each in modules if isinstance(each, layer_class)}
        self.parameters: dict[str, torch.nn.Parameter] = {}
        for path, layer in self._layers.items():
            if dropout:
                layer.lora_dropout[_NAME] = torch.nn.Dropout(dropout)
            for name, factor in _factors(path, layer).items():
                factor.weight = torch.nn.Parameter(factor.weight.detach().float())
                self.parameters[name] = factor.weight
            if model.dtype == torch.bfloat16 and not layer.lora_variant:
                vars(layer)["forward"] = partial(_forward_in_bfloat16, layer)

    @classmethod
    def add_to(cls, model: PreTrainedModel, options: Hyperparameters) -> Self:
        """Put a new adapter into the model. It changes nothing until it is trained."""
        peft = import_peft()
        paths = choose_targets(model, options.target_modules)
        assert options.alpha is not None
        config = peft.LoraConfig(
            r=options.rank,
            lora_alpha=int(options.alpha) if options.alpha.is_integer() else options.alpha,
            target_modules=names_for_peft(model, paths),
            fan_in_fan_out=all(isinstance(model.get_submodule(path), Conv1D) for path in paths),
        )
        # PEFT fills its new layers with random numbers, which must not disturb a user's seed.
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fan_in_fan_out")
            peft.inject_adapter_in_model(config, model)
        lora = cls(model, options.dropout)
        lora._initialise(options.seed)
        return lora

    @classmethod
    def continue_in(cls, model: PreTrainedModel, adapter: Adapter, dropout: float) -> Self:
        """Take up the adapter with which the model was opened."""
        lora = cls(model, dropout)
        if len(lora.parameters) < len(adapter.tensors):  # Those on fused experts are folded in.
            raise _not_plain(adapter.label, "layers on a mixture's experts")
        return lora

    @property
    def size(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def export(self, base: BaseModel) -> tuple[bytes, dict[str, Tensor]]:
        """The content of PEFT's two files: its config as JSON, and its tensors.

        A layer that is as it began is left out. Its parent reads its weight and never calls it,
        or text does not reach it.
        """
        layers = self._layers.items()
        trained = {path: layer for path, layer in layers if layer.lora_B[_NAME].weight.any()}
        trained = trained or self._layers
        if idle := [path for path in self._layers if path not in trained]:
            log.warning(
                "The loss does not depend on an adapter for %s (%d in all), so there is none.",
                idle[0],
                len(idle),
            )
        tensors = {
            name: factor.weight.detach()
            for path, layer in trained.items()
            for name, factor in _factors(path, layer).items()
        }
        fields = self._config.to_dict() | {
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "task_type": "CAUSAL_LM",
            "inference_mode": True,
            "target_modules": names_for_peft(self._model, trained),
            # The names above say it all.
            **dict.fromkeys(["exclude_modules", "layers_to_transform", "layers_pattern"]),
            "target_parameters": None,
        }
        return json.dumps(fields, indent=2, sort_keys=True, default=sorted).encode(), tensors

    @torch.no_grad()
    def _initialise(self, seed: int) -> None:
        """Draw the first factors as PEFT does, but on the CPU, so that every device agrees."""
        generator = torch.Generator().manual_seed(seed)
        for layer in self._layers.values():
            weight = layer.lora_A[_NAME].weight
            drawn = torch.empty(weight.shape, dtype=torch.float32, device="cpu")
            weight.copy_(torch.nn.init.kaiming_uniform_(drawn, math.sqrt(5), generator=generator))


def _forward_in_bfloat16(layer: Any, x: Tensor) -> Tensor:
    """As PEFT's layer computes under autocast. Otherwise it keeps a float32 copy of each input."""
    rows = x.reshape(-1, x.shape[-1])
    output: Tensor = layer.base_layer(rows)
    down, up = (each[_NAME].weight.to(x.dtype) for each in (layer.lora_A, layer.lora_B))
    low_rank = functional.linear(layer.lora_dropout[_NAME](rows), down)
    output.addmm_(low_rank, up.T, alpha=layer.scaling[_NAME])
    return output.view(*x.shape[:-1], len(up))


def _factors(path: str, layer: Any) -> dict[str, Any]:
    return {
        f"base_model.model.{path}.lora_A.weight": layer.lora_A[_NAME],
        f"base_model.model.{path}.lora_B.weight": layer.lora_B[_NAME],
    }


def _not_plain(label: str, feature: str) -> UnsupportedError:
    return UnsupportedError(
        f"finetune goes on only from plain LoRA on linear layers, and {label} has {feature}. "
        "Merge it into its base model with PEFT, and train a new adapter on the result."
    )
