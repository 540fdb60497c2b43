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

from layerfeed.common.errors import LayerfeedError
from layerfeed.models.autograd.recompute import running_block
from layerfeed.models.compat import ExpertsLayout, Method
from layerfeed.models.experts.masked import MaskedStates
from layerfeed.models.experts.summing import Routing, group_picks, run_expert
from layerfeed.weights import compat
from layerfeed.weights.autograd import as_autocast_is_now, is_tracked
from layerfeed.weights.gradients import first_derivative, watch_for_changes
from layerfeed.weights.view import WeightView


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
        weights = [each for each in self.module.parameters() if isinstance(each, WeightView)]
        differentiate = partial(self._differentiate, watch_for_changes(weights), self._parts())
        return _Experts.apply(output.detach, differentiate, *inputs)  # type: ignore[no-untyped-call]

    def _can_be_recomputed(self) -> bool:
        """A hook may be gone by then, and PEFT parametrizes the weights only during a call."""
        _, *inner = self.module.modules()
        is_random = any(isinstance(m, torch.nn.Dropout) and m.training and m.p for m in inner)
        is_hooked = any(map(compat.has_hooks, inner))
        # Nothing tells of a change to a tensor that the user has put in place of a weight.
        is_streamed = all(isinstance(each, WeightView) for each in self.module.parameters())
        is_parametrized = parametrize.is_parametrized(self.module)
        return is_streamed and not (is_random or is_hooked or is_parametrized)

    def _parts(self) -> list[object]:
        """The objects that decide what the layer computes."""
        _, *inner = self.module.modules()
        methods = [vars(each).get("forward") for each in inner]
        states = [getattr(each, "state", None) for each in self.module.parameters()]
        return [*inner, *methods, *states]

    def _differentiate(
        self,
        check_unchanged: Callable[[], None],
        parts: list[object],
        gradient: Tensor,
        *inputs: Tensor,
    ) -> Sequence[Tensor | None]:
        check_unchanged()
        if list(map(id, parts)) != list(map(id, self._parts())):
            raise LayerfeedError(
                "A part of a layer of experts was replaced after the forward pass, so the gradient "
                "would be wrong. Call backward() before the change."
            )
        if not self._can_be_recomputed():
            raise LayerfeedError(
                "A layer of experts was given a hook after the forward pass, so the gradient would "
                "be wrong. Call backward() before you add the hook."
            )
        of_inputs: Method = self._of_routing if len(inputs) > 1 else self._of_masked_states
        gradients: Sequence[Tensor | None] = of_inputs(gradient, *inputs)
        return gradients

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
        of_states = gradient.new_zeros(
            states.shape, dtype=torch.promote_types(states.dtype, torch.float32)
        )
        of_weights = gradient.new_zeros(weights.numel(), dtype=weights.dtype)
        with self.reading(counts):
            for number, group in group_picks(Routing(states, picks, weights), counts).items():
                found = _gradients_of(
                    partial(self._weighted_output, number),
                    gradient.index_select(0, group.tokens),
                    states.index_select(0, group.tokens),
                    group.weights,
                )
                of_states.index_add_(0, group.tokens, found[0].to(of_states.dtype))
                of_weights.index_add_(0, group.places, found[1][:, 0])
        return of_states.to(states.dtype), None, of_weights.view(weights.shape[::-1]).T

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
        of_states = gradient.new_zeros(flat.shape, dtype=flat.dtype)
        with self.reading(rows_of):
            for number, rows in rows_of.items():
                expert = partial(run_expert, self.module, self.layout, number, as_layers=True)
                (of_states[rows],) = _gradients_of(expert, gradient[rows], flat[rows])
        return (of_states.view(states.shape),)


def _gradients_of(function: Method, gradient: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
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
