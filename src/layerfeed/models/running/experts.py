"""Mixtures of experts behind transformers' `ExpertsInterface`, read by routing.

Their own eager code runs, since it touches one picked expert at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from layerfeed.models import compat
from layerfeed.models.compat import Method
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.scheduler import Scheduler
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
    """Replace the `forward` of each layer. Those without `units` stream whole, or are resident."""
    routed = list(units)
    for layer in layers:
        module = layer.module
        if layer in units:
            following = routed[(routed.index(layer) + 1) % len(routed)]
            vars(module)["forward"] = _RoutedForward(
                compat.eager_experts(module),
                pipeline,
                units[layer],
                units[following],
                is_last=layer is routed[-1],
            )
        elif exact:
            vars(module)["forward"] = compat.eager_experts(module)
        elif pipeline.allocation.device:
            _avoid_copies_in_batches(module, pipeline.scheduler)


def _avoid_copies_in_batches(module: torch.nn.Module, scheduler: Scheduler) -> None:
    """Keep micro-batches to the kernel that copies no expert.

    On a GPU transformers may copy the experts of each token, for speed. For a wide micro-batch
    that takes gigabytes.
    """
    without_copies = compat.experts_without_copies(module)
    if without_copies is None:
        return
    usual = partial(type(module).forward, module)

    def forward(*args: Any, **kwargs: Any) -> Any:
        request = scheduler.running()
        kernel = without_copies if request and request.is_micro_batch else usual
        return kernel(*args, **kwargs)

    vars(module)["forward"] = forward


@dataclass(eq=False)
class _RoutedForward:
    """Reads the experts that all requests in the pass have picked, and then runs the layer."""

    eager: Method
    pipeline: Pipeline
    units: list[Unit]
    following: list[Unit]
    is_last: bool
    was_crowded: bool = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        picks = compat.picked_experts(args, kwargs)
        scheduler = self.pipeline.scheduler
        with self.pipeline.lifecycle.turn():
            queue = self.pipeline.lender.experts
            assert queue
            scheduler.rendezvous(self, picks, self._expect)
            output = self.eager(*args, **kwargs)
            if not scheduler.others_may_need(queue.lent):
                queue.release()
            return output

    def _expect(self, picks_of_requests: list[list[int]]) -> list[None]:
        numbers = sorted({number for picks in picks_of_requests for number in picks})
        picked = [self.units[number] for number in numbers if 0 <= number < len(self.units)]
        is_crowded = len(picked) >= _NEARLY_ALL * len(self.units)
        # A prompt's crowded pass is followed by sparse ones, and a large batch's is not.
        stays_crowded = is_crowded and (self.was_crowded or not self.is_last)
        self.was_crowded = is_crowded
        queue = self.pipeline.lender.experts
        assert queue
        queue.expect(picked, self.following if stays_crowded else ())
        return [None] * len(picks_of_requests)
