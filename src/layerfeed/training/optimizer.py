"""Updating the adapter from its gradients: clipping, AdamW, and the loss scale of float16."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MOST_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
# The scale multiplies each target's loss and not their mean, so it suits a step of any size.
_FIRST_SCALE = 16.0
_LEAST_SCALE = 2.0**-8
_MOST_SCALE = 2.0**14
_BACKOFF = 4  # Each try costs two reads of the model.
_GROWTH_STEPS = 200


@dataclass(frozen=True)
class LossScale:
    """What keeps small gradients from vanishing in float16.

    torch's `GradScaler` would skip a step that overflows, and has no floor to stop at.
    """

    value: float = _FIRST_SCALE
    good_steps: int = 0

    def lowered(self) -> "LossScale | None":
        """The scale to try after an overflow. None if a lower one cannot be the cure."""
        return LossScale(self.value / _BACKOFF) if self.value > _LEAST_SCALE else None

    def after_good_step(self) -> "LossScale":
        if self.good_steps + 1 < _GROWTH_STEPS:
            return LossScale(self.value, self.good_steps + 1)
        return LossScale(min(self.value * 2, _MOST_SCALE))


class Optimizer:
    """AdamW without weight decay, over parameters that have names."""

    def __init__(self, parameters: Mapping[str, torch.nn.Parameter]) -> None:
        self._parameters = parameters
        # `foreach` would take a copy of the moments.
        self._adamw = torch.optim.AdamW(parameters.values(), weight_decay=0.0, foreach=False)

    @property
    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._parameters.values())

    @property
    def is_finite(self) -> bool:
        """Whether all the parameters are."""
        return bool(
            torch.stack([each.isfinite().all() for each in self._parameters.values()]).all()
        )

    def clip(self, factor: float) -> bool:
        """Multiply the gradients by `factor`, and clip them. Return whether they are finite."""
        for parameter in self._parameters.values():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), _MOST_NORM)
        return bool(norm.isfinite())

    def update(self, learning_rate: float) -> None:
        self._adamw.param_groups[0]["lr"] = learning_rate
        self._adamw.step()

    def drop_gradients(self) -> None:
        self._adamw.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and AdamW's state. They are not copies."""
        found: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            found[f"{name}:value"] = parameter.detach()
            for part, tensor in self._adamw.state.get(parameter, {}).items():
                found[f"{name}:{part}"] = tensor
        return found

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of all that `tensors` can hold."""
        found: dict[str, tuple[int, ...]] = {}
        for name, parameter in self._parameters.items():
            found |= {f"{name}:{part}": tuple(parameter.shape) for part in ("value", *_MOMENTS)}
            found[f"{name}:step"] = ()
        return found

    @torch.no_grad()
    def restore(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Take what `tensors` gave, one at a time, so that there is never a second copy of all."""
        for key, tensor in tensors:
            name, _, part = key.rpartition(":")
            parameter = self._parameters[name]
            if part == "value":
                parameter.copy_(tensor)
            else:
                state: dict[str, Any] = self._adamw.state[parameter]
                state[part] = tensor.to(parameter.device) if part in _MOMENTS else tensor
