"""The backward step of a layer of experts, which reads each picked expert once.

The graph keeps only the layer's inputs. Each expert is then recomputed and differentiated while it
is on loan.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from layerfeed.models.compat import ExpertsLayout, Method
from layerfeed.models.running.expert_sum import Routing, group_picks, run_expert
from layerfeed.models.running.masked_experts import MaskedStates
from layerfeed.models.running.recompute import running_block
from layerfeed.weights.autograd import is_tracked
from layerfeed.weights.gradients import as_autocast_is_now, first_derivative


@dataclass
class ExpertGradients:
    """Differentiates one layer of `count` experts.

    `forward` runs the layer. `reading` is entered around the use of the experts with some numbers.
    Without a `layout`, the layer's `eager` code is given one expert's rows at a time.
    """

    module: torch.nn.Module
    count: int
    layout: ExpertsLayout | None
    eager: Method
    forward: Method
    reading: Callable[[Collection[int]], AbstractContextManager[None]]

    def run(self, *inputs: Tensor) -> Any:
        """The layer's output for a `Routing`, or for masked states."""
        if not self._can_be_recomputed():
            return self.forward(*inputs)
        block = running_block()
        compute = partial(self._without_a_graph, inputs)
        output = block.remember(compute) if block else compute()
        if output is None:
            return self.forward(*inputs)
        if not is_tracked(*inputs):
            return output
        differentiate = self._of_routing if len(inputs) > 1 else self._of_masked_states
        return _Experts.apply(output.detach, differentiate, *inputs)

    def _can_be_recomputed(self) -> bool:
        """PEFT parametrizes the weights only during the forward call."""
        dropouts = (each for each in self.module.modules() if isinstance(each, torch.nn.Dropout))
        is_random = any(each.training and each.p for each in dropouts)
        return not (is_random or parametrize.is_parametrized(self.module))

    def _without_a_graph(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """None if something inside the layer needs a gradient too, so that a graph must stay."""
        with torch.enable_grad():
            output: Tensor = self.forward(*(each.detach() for each in inputs))
        return None if output.requires_grad else output

    def _of_routing(
        self, gradient: Tensor, states: Tensor, picks: Tensor, weights: Tensor
    ) -> tuple[Tensor, None, Tensor]:
        counts = Counter(picks.flatten().tolist())
        if self.layout:  # A number past the last expert's stands for none.
            counts = Counter({key: size for key, size in counts.items() if key < self.count})
        of_states = torch.zeros_like(states, dtype=torch.promote_types(states.dtype, torch.float32))
        of_weights = weights.new_zeros(weights.shape[::-1])
        with self.reading(counts):
            for number, group in group_picks(Routing(states, picks, weights), counts).items():
                found = _differentiate(
                    partial(self._weighted_output, number),
                    gradient.index_select(0, group.tokens),
                    states.index_select(0, group.tokens),
                    group.weights,
                )
                of_states.index_add_(0, group.tokens, found[0].to(of_states.dtype))
                of_weights.view(-1)[group.places] = found[1][:, 0]
        return of_states.to(states.dtype), None, of_weights.T

    def _weighted_output(self, number: int, rows: Tensor, weights: Tensor) -> Any:
        if self.layout and number >= 0:
            return run_expert(self.module, self.layout, number, rows) * weights
        return self.eager(rows, torch.full_like(weights, number, dtype=torch.int64), weights)

    def _of_masked_states(self, gradient: Tensor, states: Tensor) -> tuple[Tensor]:
        """A gated expert's derivative is zero where its input is."""
        assert self.layout
        rows_of = MaskedStates(states, self.count).picked_rows()
        flat = states.reshape(-1, states.shape[-1])
        gradient = gradient.reshape(flat.shape)
        of_states = torch.zeros_like(flat)
        with self.reading(rows_of):
            for number, rows in rows_of.items():
                expert = partial(run_expert, self.module, self.layout, number, as_layers=True)
                (of_states[rows],) = _differentiate(expert, gradient[rows], flat[rows])
        return (of_states.view(states.shape),)


def _differentiate(function: Method, gradient: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        output = function(*leaves)
    if not output.requires_grad:  # The number stands for no expert.
        return [torch.zeros_like(each) for each in inputs]
    return torch.autograd.grad(output, leaves, gradient.to(output.dtype), materialize_grads=True)


class _Experts(torch.autograd.Function):
    """Joins an output that has no graph to the layer's inputs."""

    @staticmethod
    def forward(
        ctx: Any, output: Callable[[], Tensor], differentiate: Method, *inputs: Tensor
    ) -> Tensor:
        ctx.differentiate = differentiate
        ctx.autocast = as_autocast_is_now(inputs[0].device)
        ctx.save_for_backward(*inputs)
        return output()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        with ctx.autocast():
            return None, None, *first_derivative(ctx.differentiate, *gradients, *inputs)
