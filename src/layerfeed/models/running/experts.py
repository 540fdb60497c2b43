"""Mixtures of experts behind transformers' `ExpertsInterface`, read by routing.

Their own eager code runs, since it touches one picked expert at a time.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Unit
from layerfeed.weights.experts import ExpertLayer

# When one layer's tokens pick this share of its experts, the next layer is read ahead whole.
_NEARLY_ALL = 0.85


def route_experts(
    layers: Sequence[ExpertLayer],
    units: dict[ExpertLayer, list[Unit]],
    pipeline: Pipeline,
    *,
    exact: bool,
) -> None:
    """Layers without `units` stream whole, or are kept whole."""
    routed = list(units)
    for layer in layers:
        eager = partial(inspect.unwrap(type(layer.module).forward), layer.module)
        if layer in units:
            after = routed.index(layer) + 1
            following = units[routed[after % len(routed)]]
            vars(layer.module)["forward"] = _RoutedForward(
                eager, pipeline, units[layer], following, is_last=after == len(routed)
            )
        elif exact:
            vars(layer.module)["forward"] = eager
        elif layer.module.config._experts_implementation in ("auto", "grouped_mm"):
            vars(layer.module)["forward"] = partial(_kept_forward, layer.module, pipeline)


def _kept_forward(module: Any, pipeline: Pipeline, *args: Any, **kwargs: Any) -> Any:
    """On a GPU transformers may copy the experts of each token, for speed.

    For a wide micro-batch that takes gigabytes, so a batch keeps to the kernel that copies none.
    """
    call = pipeline.scheduler.running()
    if call and call.is_micro_batch and pipeline.allocation.device:
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


@dataclass(eq=False)
class _RoutedForward:
    eager: Any
    pipeline: Pipeline
    units: list[Unit]
    following: list[Unit]
    is_last: bool
    was_crowded: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
        choices = [value for value in tensors if not value.is_floating_point()]
        numbers = choices[0].unique().tolist() if choices else []
        with self.pipeline.lifecycle.turn():
            turns, queue = self.pipeline.scheduler, self.pipeline.lender.experts
            assert queue
            turns.rendezvous(self, numbers, self._expect)
            output = self.eager(*args, **kwargs)
            if not turns.others_may_need(queue.lent):
                queue.release()
            return output

    def _expect(self, choices_of_calls: list[list[int]]) -> list[None]:
        numbers = sorted({number for choices in choices_of_calls for number in choices})
        picked = [self.units[number] for number in numbers if 0 <= number < len(self.units)]
        crowded = len(picked) >= _NEARLY_ALL * len(self.units)
        # A prompt's crowded pass is followed by sparse ones, and a large batch's is not.
        goes_on = crowded and (self.was_crowded or not self.is_last)
        self.was_crowded = crowded
        assert self.pipeline.lender.experts
        self.pipeline.lender.experts.expect(picked, self.following if goes_on else ())
        return [None] * len(choices_of_calls)
