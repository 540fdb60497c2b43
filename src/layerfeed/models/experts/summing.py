"""The sum of a layer's picked experts, which may be computed in any order.

Each expert gets the products that transformers' eager code gives it, and their outputs are added
in the order of their numbers. So the result does not depend on which was read first. The picks are
on the host already, so nothing here waits for a GPU.
"""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.models.compat import ExpertsLayout
from layerfeed.weights.autograd import is_tracked
from layerfeed.weights.gradients import through_weight
from layerfeed.weights.kernels.dispatch import multiply_expert
from layerfeed.weights.streamed import Streamed


class Routing(NamedTuple):
    """The arguments of a layer of experts, each with a row for every token."""

    states: Tensor
    picks: Tensor
    weights: Tensor

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self | None:
        """None if the layer is called in some other way."""
        are_matrices = all(isinstance(each, Tensor) and each.ndim == 2 for each in args)
        if kwargs or len(args) != len(cls._fields) or not are_matrices:
            return None
        routing = cls(*args)
        picks = routing.picks
        if picks.is_floating_point() or picks.shape != routing.weights.shape:
            return None
        return routing


class Group(NamedTuple):
    """The picks of one expert. `places` count through the transposed picks of all tokens."""

    places: Tensor
    tokens: Tensor
    weights: Tensor


def group_picks(routing: Routing, counts: Mapping[int, int]) -> dict[int, Group]:
    """The picks by expert, in ascending order. `counts` says how many each has."""
    numbers = sorted(counts)
    sizes = [counts[number] for number in numbers]
    places = routing.picks.T.flatten().argsort(stable=True)[: sum(sizes)]
    columns = places, places % len(routing.states), routing.weights.T.flatten()[places, None]
    groups = map(Group, *(column.split(sizes) for column in columns))
    return dict(zip(numbers, groups, strict=False))


def sum_experts(
    module: torch.nn.Module,
    layout: ExpertsLayout,
    routing: Routing,
    counts: Mapping[int, int],
    choose: Callable[[Collection[int]], int],
) -> Tensor:
    """The layer's output. `counts` has each expert's picks, and `choose` says which is next."""
    states = routing.states
    groups = group_picks(routing, counts)
    is_one_token = len(states) == 1 and max(counts.values(), default=1) == 1
    total = torch.zeros_like(states)
    to_compute = dict.fromkeys(groups)
    to_add = deque(groups)
    outputs: dict[int, Tensor] = {}
    while to_compute:
        number = choose(to_compute)
        del to_compute[number]
        inputs = states if is_one_token else states.index_select(0, groups[number].tokens)
        output = run_expert(module, layout, number, inputs)
        outputs[number] = (output * groups[number].weights).to(total.dtype)
        while to_add and to_add[0] in outputs:
            due = to_add.popleft()
            if is_one_token:
                total.add_(outputs.pop(due))
            else:
                total.index_add_(0, groups[due].tokens, outputs.pop(due))
    return total


def run_expert(
    module: torch.nn.Module,
    layout: ExpertsLayout,
    number: int,
    x: Tensor,
    *,
    as_layers: bool = False,
) -> Tensor:
    """One expert's output. `as_layers` is as for `multiply_expert`."""

    def product(x: Tensor, weight_name: str, bias_name: str | None) -> Tensor:
        stack = getattr(module, weight_name)
        result = _multiply(stack, number, x, not layout.is_transposed, as_layers=as_layers)
        if bias_name:
            result = result + getattr(module, bias_name)[number]
        return result

    up, down = layout.products
    return product(layout.between(product(x, *up)), *down)


def _multiply(
    stack: Tensor, number: int, x: Tensor, transposed: bool, *, as_layers: bool = False
) -> Tensor:
    """`x @ stack[number].T` if `transposed`, and else without the `.T`."""
    result = None
    if isinstance(stack, Streamed) and not is_tracked(stack):
        if is_tracked(x):
            return through_weight(
                x,
                stack,
                lambda x, _: _multiply(stack, number, x, transposed, as_layers=as_layers),
                lambda gradient: _multiply(stack, number, gradient, not transposed),
            )
        with torch.set_grad_enabled(False):
            result = multiply_expert(stack, number, x, transposed=transposed, as_layers=as_layers)
    if result is None:
        result = functional.linear(x, stack[number]) if transposed else x @ stack[number]
    return result
