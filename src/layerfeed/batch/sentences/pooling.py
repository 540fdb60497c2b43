"""From the states of a text's tokens to one vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from layerfeed.batch.sentences.files import Fields, not_reproduced


def _weighted_mean(states: Tensor, first_position: int) -> Tensor:
    weights = torch.arange(len(states), device=states.device) + first_position + 1
    return (states * weights[:, None]).sum(0) / weights.sum()


# Each takes the states that are pooled, and the position of the first of them in its row.
_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
# The older format has a flag for each mode, and joins their vectors in this order.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    """It joins a vector for each of its `modes`. The default prompt may be left out of them."""

    modes: tuple[str, ...]
    includes_prompt: bool = True

    @classmethod
    def parse(cls, fields: Fields) -> Self:
        """Read a Pooling module's config.json, in the old format or the new."""
        modes = fields.values.get("pooling_mode")
        if not modes:
            modes = [mode for flag, mode in _MODE_OF_FLAG.items() if fields.get(flag, False)]
        if not isinstance(modes, list):
            modes = [modes]
        for mode in modes:
            if str(mode) not in _MODES:
                raise not_reproduced(f"the pooling mode {mode!r:.60} in {fields.name}")
        return cls(tuple(modes or ["mean"]), fields.get("include_prompt", True))

    def __call__(self, states: Tensor, skipped: int) -> Tensor:
        """Pool one row's states, which have no padding, apart from the first `skipped`."""
        pooled = states[skipped:].float()
        return torch.cat([_MODES[mode](pooled, skipped) for mode in self.modes])
