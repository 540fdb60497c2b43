"""Operations on streamed weights that autograd records.

The graph must not keep a weight's value, since its memory is only lent. So a product borrows the
weight again in the backward pass, and so does any other operation on a large weight. A small weight
is copied, which takes no more room than the activations that it meets.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerfeed.common.errors import LayerfeedError
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.pipeline.tape import Note
from layerfeed.weights import compat
from layerfeed.weights.autograd import as_autocast_is_now
from layerfeed.weights.kernels.sliced import Product, find_product
from layerfeed.weights.view import WeightView

Compute = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_SURELY_SMALL = 1 << 16


def run_tracked(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compute: Compute) -> Any:
    """Run an operation whose other operands need a gradient. `compute` runs one without a graph."""
    refuse_transforms()
    weights: list[WeightView] = leaves((args, kwargs), WeightView)
    largest = max(weights, key=lambda weight: weight.meta.numel())
    product = None
    # Gemma 3n clamps small matrices in each call, so they change before the backward pass.
    keeps_changing = largest.state.was_changed and largest.meta.numel() <= _SURELY_SMALL
    if largest.meta.ndim == 2 and not keeps_changing:
        product = find_product(op, args, kwargs, largest, transposed=False)
    if product and not isinstance(product.other, WeightView):
        return _tracked_product(op, args, kwargs, largest, product, compute)

    others = [each for each in leaves((args, kwargs), Tensor) if not isinstance(each, WeightView)]
    small = max(_SURELY_SMALL, *(each.numel() for each in others))

    def copy_or_keep(weight: WeightView) -> Tensor:
        if weight.meta.numel() <= small:
            return weight.materialize().detach()
        _note_use(weight)
        return weight.detach()  # autograd saves this, and its formulas borrow the value.

    with largest.state.provider.pipeline.lifecycle.turn():
        args, kwargs = map_leaves((args, kwargs), WeightView, copy_or_keep)
    return op(*args, **kwargs)


def through_weight(
    x: Tensor,
    weight: WeightView,
    forward: Callable[[Tensor, Tensor | None], Tensor],
    backward: Callable[[Tensor], Tensor],
    bias: Tensor | None = None,
) -> Tensor:
    """`forward(x, bias)`, a product with the weight. `backward` multiplies by its transpose."""
    result: Tensor = _Product.apply(x, bias, forward, _Transpose(weight, backward))  # type: ignore[no-untyped-call]
    return result


def watch_for_changes(weights: Sequence[WeightView]) -> Callable[[], None]:
    """A check for the backward pass, which raises if one of them has been changed in place."""
    recipes = [(weight.state, weight.state.recipe) for weight in weights]

    def check() -> None:
        for state, recipe in recipes:
            if state.recipe is not recipe:
                raise LayerfeedError(
                    f"{state.name} was changed in place after the forward pass, so the gradient "
                    "would be wrong. Call backward() before the change."
                )

    return check


def first_derivative(compute: Callable[..., Sequence[Any]], *inputs: Tensor) -> Sequence[Any]:
    """`compute(*inputs)` in a backward step, with a result that refuses to be differentiated."""
    if not torch.is_grad_enabled():
        return compute(*inputs)
    results: Sequence[Any] = _FirstDerivative.apply(compute, *inputs)  # type: ignore[no-untyped-call]
    return results


def refusing_gradients(result: Any, weights: Sequence[WeightView], *, in_place: bool) -> Any:
    """The result of an operation, which raises if these weights' gradients are asked for."""

    def tie(output: Tensor) -> Tensor:
        if isinstance(output, WeightView) or not output.is_floating_point():
            return output
        zeros = [_Frozen.apply(weight, weight.state.name) for weight in weights]  # type: ignore[no-untyped-call]
        zero = torch.stack(zeros).sum().to(output.dtype)
        return output.add_(zero) if in_place else output + zero

    return map_leaves(result, Tensor, tie)


def refuse_transforms() -> None:
    """torch.func would wrap the tensors that lie in the ring, and forbid filling them."""
    if compat.is_in_a_transform():
        raise LayerfeedError(
            "torch.func's transforms do not work on streamed weights. Use torch.autograd.grad, or "
            "torch.autograd.functional.jacobian."
        )


def frozen_error(name: str) -> LayerfeedError:
    return LayerfeedError(
        f"{name} is streamed, so it is frozen and has no gradient. Leave its requires_grad False, "
        "and train an adapter instead. To train this one tensor, first replace it with a copy in "
        "memory: torch.nn.Parameter(weight.detach().clone())."
    )


def _tracked_product(
    op: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    weight: WeightView,
    product: Product,
    compute: Compute,
) -> Tensor:
    frozen: Any = weight.detach()  # It stays the same weight if the other's `data` is assigned.
    is_on_left, transposed = product.is_on_left, product.transposed
    bias = None if isinstance(product.bias, WeightView) else product.bias
    result_dtype = product.out_dtype and weight.meta.dtype

    def forward(x: Tensor, its_bias: Tensor | None) -> Tensor:
        def swap(tensor: Tensor) -> Tensor | None:
            return x if tensor is product.other else its_bias if tensor is bias else tensor

        with compat.subclasses_off():
            result: Tensor = compute(op, *map_leaves((args, kwargs), Tensor, swap))
        return result

    def backward(gradient: Tensor) -> Tensor:
        gradient = gradient.to(result_dtype or gradient.dtype)
        if is_on_left:
            return torch.matmul(frozen.t(), gradient)
        return torch.matmul(gradient, frozen if transposed else frozen.t())

    return through_weight(product.other, frozen, forward, backward, bias)


def _note_use(weight: WeightView) -> Note | None:
    """Tell the tape that the backward pass will need this weight. Experts are read otherwise."""
    state = weight.state
    if state.is_routed:
        return None
    return state.provider.pipeline.tapes.note([piece.unit for piece in state.pieces if piece.unit])


class _Transpose(NamedTuple):
    weight: WeightView
    multiply: Callable[[Tensor], Tensor]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        forward: Callable[[Tensor, Tensor | None], Tensor],
        transpose: _Transpose,
    ) -> Tensor:
        weight = transpose.weight
        with weight.state.provider.pipeline.lifecycle.turn():
            ctx.note = _note_use(weight)
            result = forward(x, bias)
        ctx.transpose = transpose
        ctx.check_unchanged = watch_for_changes([weight])
        ctx.autocast = as_autocast_is_now(x.device)
        ctx.shapes = x.shape, None if bias is None else bias.shape
        ctx.save_for_backward(x.new_empty(0))
        return result.detach()  # autograd would not let a view be changed in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        # This makes a checkpoint recompute its block now, which is when the tape expects it to.
        _ = ctx.saved_tensors
        transpose: _Transpose = ctx.transpose
        state = transpose.weight.state
        ctx.check_unchanged()

        def multiply(gradient: Tensor) -> tuple[Tensor]:
            pipeline = state.provider.pipeline
            with (
                pipeline.lifecycle.turn(),
                pipeline.tapes.rewinding(ctx.note),
                ctx.autocast(),
                compat.subclasses_on(),
            ):
                return (transpose.multiply(gradient.contiguous()),)

        x_shape, bias_shape = ctx.shapes
        of_x = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = first_derivative(multiply, gradient)[0].sum_to_size(x_shape)
        if ctx.needs_input_grad[1]:
            of_bias = gradient.sum_to_size(bias_shape)
        return of_x, of_bias, None, None


class _FirstDerivative(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[..., Sequence[Any]], *inputs: Tensor
    ) -> tuple[Any, ...]:
        return tuple(compute(*inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise LayerfeedError(
            "A second derivative does not pass through streamed weights. Detach the first "
            "gradient, or load the model with transformers for this."
        )


class _Frozen(torch.autograd.Function):
    """A zero that depends on a weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, name: str) -> Tensor:
        ctx.weight_name = name
        return torch.zeros((), device=weight.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise frozen_error(ctx.weight_name)
