"""The short way for the commonest operations, on weights that are resident or stay packed.

It runs several times in each layer, so it does as little in Python as it can. Whatever it declines
takes the general way in `streamed.py`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function_unary

from layerfeed.weights import compat
from layerfeed.weights.autograd import untracked
from layerfeed.weights.kernels.multiplier import Placed
from layerfeed.weights.provider import Ready
from layerfeed.weights.recipes.graph import Quantized, Step, aten
from layerfeed.weights.view import WeightView

_TRANSPOSED = (Step(aten.t.default, (), {}),)
_NOT_PREPARED = (), None
_LINEAR_FORWARD = torch.nn.Linear.forward
# False if a user replaced it before this module was imported.
_IS_TORCHS = getattr(_LINEAR_FORWARD, "__globals__", None) is vars(torch.nn.modules.linear)


def install(layer: torch.nn.Linear) -> None:
    """Let a layer come here by itself, which saves torch's search for the weight's subclass."""
    parameters = compat.parameters_of(layer)
    weight = parameters.get("weight")
    if _IS_TORCHS and isinstance(weight, WeightView) and len(weight.state.pieces) == 1:
        state = weight.state
        if state.will_be_resident or state.pieces[0].blocks:
            vars(layer).setdefault("forward", partial(_forward, layer, parameters))


def run(op: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The result of an operation. None if it must take the general way."""
    if op is functional.linear:
        return _linear(*args)
    is_on = torch.is_grad_enabled()
    real = list(args)
    for position, operand in enumerate(args):
        if isinstance(operand, WeightView):
            ready = _ready(operand)
            if ready is None or ready.blocks or (is_on and operand.state.provider.has_thawed):
                return None
            real[position] = ready.detached if is_on else ready.value
        elif is_on and getattr(operand, "requires_grad", False):
            return None
    result: Tensor = op(*real)
    return result


def _forward(layer: torch.nn.Linear, parameters: compat.TensorDict, input: Tensor) -> Tensor:  # noqa: A002
    result, forward = None, type(layer).forward
    # A user may have given the layer another class, and a parametrization takes its tensor away.
    # A function mode, or an input of a subclass, must see the call of `functional.linear`.
    if forward is _LINEAR_FORWARD and "bias" in parameters and not has_torch_function_unary(input):
        result = _linear(input, parameters.get("weight"), parameters["bias"])
    return forward(layer, input) if result is None else result


def _linear(x: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not isinstance(weight, WeightView) or isinstance(x, WeightView):
        return None
    state = weight.state
    is_on = torch.is_grad_enabled()
    if is_on and (state.provider.has_thawed or getattr(x, "requires_grad", True)):
        return None
    if isinstance(bias, WeightView):
        ready = _ready(bias)
        if ready is None:
            return None
        bias = ready.detached if is_on else ready.value
    elif is_on and bias is not None and bias.requires_grad:
        return None
    provider, piece = state.provider, state.pieces[0]
    views, prepared = provider.prepared.get(piece, _NOT_PREPARED)
    if prepared and views == weight.views and provider.pipeline.scheduler.in_pass():
        assert piece.unit
        provider.pipeline.lender.move_on_to(piece.unit)
        if (product := prepared.multiply(x, bias)) is not None:
            return product
    if piece.blocks:
        return _on_packed(x, weight, bias)
    ready = _ready(weight)
    if ready is None:
        return None
    multiplier, meta = provider.multiplier, weight.meta
    if not (ready.blocks and multiplier.takes_half(x, meta, transposed=True)):
        if not is_on:
            return functional.linear(x, ready.value, bias)
        # The mark decides torch's kernel only for an input with gaps.
        return functional.linear(x, ready.detached, bias) if x.is_contiguous() else None
    if not multiplier.accepts(x, bias, meta.shape[1], meta.dtype):
        return None
    return _multiply(x, weight, ready.blocks, bias, transposed=True)


def _on_packed(x: Any, weight: WeightView, bias: Any) -> Tensor | None:
    state, meta = weight.state, weight.meta
    provider, piece = state.provider, state.pieces[0]
    multiplier = provider.multiplier
    # GPTQ and AWQ store the transpose of a layer's weight.
    is_stored = not weight.views
    if len(state.pieces) > 1 or meta.ndim != 2 or not (is_stored or weight.views == _TRANSPOSED):
        return None
    if not (piece.blocks and provider.pipeline.scheduler.in_pass()) or multiplier.autocast_dtype():
        return None
    if not multiplier.accepts(x, bias, meta.shape[1], meta.dtype):
        return None
    blocks = provider.borrow_blocks(piece, piece.blocks)
    rounds_inputs = is_stored and isinstance(state.recipe, Quantized)
    return _multiply(x, weight, blocks, bias, transposed=is_stored, rounds_inputs=rounds_inputs)


def _multiply(
    x: Tensor,
    weight: WeightView,
    blocks: list[Placed],
    bias: Tensor | None,
    *,
    transposed: bool,
    rounds_inputs: bool = False,
) -> Tensor:
    """Multiply by a kernel, and prepare that for the next token if the weight is resident."""
    provider, piece = weight.state.provider, weight.state.pieces[0]
    multiplier = provider.multiplier
    product = multiplier.multiply(
        x, blocks, len(weight.meta), bias, transposed=transposed, rounds_inputs=rounds_inputs
    )
    if provider.keeps_blocks(piece) and (
        prepared := multiplier.prepare(x, blocks, bias, transposed=transposed)
    ):
        provider.prepared[piece] = weight.views, prepared
    return product


def _ready(weight: WeightView) -> Ready | None:
    """A weight that is resident as a whole, which ends the present loan. None for any other."""
    state = weight.state
    provider, pieces = state.provider, state.pieces
    pipeline = provider.pipeline
    if len(pieces) > 1 or weight.views or not pipeline.scheduler.in_pass():
        return None
    piece = pieces[0]
    ready = provider.ready.get(piece) or _make_ready(weight)
    if ready and piece.unit:
        pipeline.lender.move_on_to(piece.unit)
    return ready


def _make_ready(weight: WeightView) -> Ready | None:
    provider, piece = weight.state.provider, weight.state.pieces[0]
    value = provider.pipeline.residency.tensor_of(piece)
    if value is None:
        return None
    with untracked():
        is_matrix = value.ndim == 2 and not provider.exact
        for_kernels = is_matrix and provider.multiplier.may_take_half(value)
        is_dense = for_kernels and (value.is_contiguous() or value.T.is_contiguous())
        ready = Ready(weight.as_parameter(value), value, [Placed.half(value)] if is_dense else None)
    if piece.unit:  # A constant is not kept, since a model may replace it any number of times.
        provider.ready[piece] = ready
    return ready
