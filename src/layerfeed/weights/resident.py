"""The short way for the commonest operations, when their weights are already in memory for good.

It runs several times in each layer, so it does as little in Python as it can. Whatever it declines
takes the general way in `streamed.py`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.weights.autograd import untracked
from layerfeed.weights.kernels.multiplier import Placed
from layerfeed.weights.provider import Ready
from layerfeed.weights.recipes.graph import Quantized, Step, aten
from layerfeed.weights.view import WeightView

_TRANSPOSED = (Step(aten.t.default, (), {}),)


def run(op: Any, args: tuple[Any, ...]) -> Tensor | None:
    """The result of an operation. None if it must take the general way."""
    if torch.is_grad_enabled():
        return None
    real = list(args)
    matrix = None
    is_linear = op is functional.linear
    for position, weight in enumerate(args):
        if not isinstance(weight, WeightView):
            continue
        state = weight.state
        pipeline = state.provider.pipeline
        if len(state.pieces) > 1 or not pipeline.scheduler.in_pass():
            return None
        # GPTQ and AWQ store the transpose of a layer's weight.
        is_transposed = is_linear and weight.views == _TRANSPOSED
        if weight.views and not (is_transposed and state.pieces[0].blocks):
            return None
        piece = state.pieces[0]
        ready = state.provider.ready.get(piece) or _make_ready(weight)
        if ready is None:
            return None
        if piece.unit:
            pipeline.lender.move_on_to(piece.unit)
        real[position] = ready.value
        if ready.blocks:
            if not is_linear or position != 1:
                return None
            matrix = weight, ready.blocks
    if matrix is None:
        result: Tensor = op(*real)
        return result
    return _linear(*matrix, *real)


def _linear(
    weight: WeightView, blocks: list[Placed], x: Any, value: Tensor | None, bias: Any = None
) -> Tensor | None:
    """A product for which one of our kernels may be the best. A packed weight has no `value`."""
    state, meta = weight.state, weight.meta
    multiplier = state.provider.multiplier
    if value is not None and not multiplier.takes_half(x, meta, transposed=True):
        return functional.linear(x, value, bias)
    outputs, inputs = meta.shape
    if not multiplier.accepts(x, bias, inputs, meta.dtype) or multiplier.autocast_dtype():
        return None
    transposed = not weight.views
    rounds_inputs = transposed and isinstance(state.recipe, Quantized)
    return multiplier.multiply(
        x, blocks, outputs, bias, transposed=transposed, rounds_inputs=rounds_inputs
    )


def _make_ready(weight: WeightView) -> Ready | None:
    provider, piece = weight.state.provider, weight.state.pieces[0]
    if piece.blocks:
        blocks = provider.resident_blocks(piece)
        if blocks is None or weight.meta.ndim != 2:
            return None
        ready = Ready(None, blocks)
    else:
        value = provider.pipeline.residency.tensor_of(piece)
        if value is None:
            return None
        with untracked():
            is_matrix = value.ndim == 2 and not provider.exact
            for_kernels = is_matrix and provider.multiplier.may_take_half(value)
            is_dense = for_kernels and (value.is_contiguous() or value.T.is_contiguous())
            ready = Ready(weight.as_parameter(value), [Placed.half(value)] if is_dense else None)
    if piece.unit:  # A constant is not kept, since a model may replace it any number of times.
        provider.ready[piece] = ready
    return ready
