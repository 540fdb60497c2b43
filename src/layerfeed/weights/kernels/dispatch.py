"""Recognising a product with a streamed weight, and giving it to our kernels where they serve."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.weights.autograd import refuse_tangent, untracked
from layerfeed.weights.kernels import sliced
from layerfeed.weights.kernels.multiplier import Placed
from layerfeed.weights.provider import WeightProvider
from layerfeed.weights.recipes.blocks import Block, matrices_of, transposes
from layerfeed.weights.recipes.graph import Quantized, QuantizedLinear, Stored
from layerfeed.weights.recipes.symbolic import Symbolic
from layerfeed.weights.specs import Piece
from layerfeed.weights.view import WeightView


def multiply(weight: WeightView, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Run a matrix product by one of our kernels. None if torch is to get the whole weight."""
    state = weight.state
    is_linear = op is functional.linear and not weight.views and args[1] is weight
    is_quantized_layer = is_linear and isinstance(state.recipe, Quantized)
    if not state.provider.exact and weight.meta.ndim == 2:
        product = _on_packed(weight, op, args, kwargs, rounds_inputs=is_quantized_layer)
        if product is not None:
            return product
    if is_linear and isinstance(state.recipe, Quantized) and state.recipe.codec.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return _by_its_library(weight, state.recipe.codec.linear, _real(args[0]), _real(bias))
    if state.provider.exact or weight.meta.ndim != 2:
        return None
    return _on_values(weight, op, args, kwargs)


def multiply_expert(
    weight: WeightView, number: int, x: Tensor, *, transposed: bool, as_layers: bool = False
) -> Tensor | None:
    """`x @ weight[number].T` if `transposed`, and else without the `.T`. It needs the turn.

    A token uses hundreds of small experts, so this spares each the way through torch's operations.
    None if it must take that way. With `as_layers`, each quantized matrix does to `x` all that a
    linear layer of its format would, such as rounding it. autograd must be off.
    """
    state, meta = weight.state, weight.meta
    provider = state.provider
    multiplier = provider.multiplier
    if not state.is_routed or weight.views:
        return None
    outputs, inputs = meta.shape[1:] if transposed else meta.shape[:0:-1]
    cast = multiplier.autocast_dtype()
    if not multiplier.accepts(x, None, inputs, None if cast else meta.dtype):
        return None
    if len(state.pieces) != len(meta):  # It was changed in place, and is now held whole.
        return None
    piece = state.pieces[number]
    if piece.blocks:
        takes_turns = piece.blocks[0].interleaved
        are_inputs_mixed = takes_turns and not _share_their_inputs(
            piece.blocks, transposed=transposed
        )
        if are_inputs_mixed:
            x = x.unflatten(-1, (-1, len(piece.blocks))).mT.flatten(-2)
        blocks = provider.borrow_blocks(piece, piece.blocks)
        product = multiplier.multiply(
            x.to(cast) if cast else x,
            blocks,
            outputs,
            None,
            transposed=transposed,
            rounds_inputs=as_layers,
        )
        return product if are_inputs_mixed else _in_order(product, piece.blocks)
    if as_layers and (layers := matrices_of(piece.recipe, Quantized)):
        return _by_layers(provider, piece, layers, x, transposed=transposed)
    if provider.exact or cast:
        return None
    if piece.halves:
        return _by_halves(provider, piece, piece.halves, x, transposed=transposed)
    if not multiplier.takes_half(x, piece.recipe.meta, transposed=transposed):
        return None
    with untracked():
        blocks = [Placed.half(provider.borrow(piece)[0])]
    return multiplier.multiply(x, blocks, outputs, None, transposed=transposed)


def _by_halves(
    provider: WeightProvider,
    piece: Piece,
    halves: list[Block[Stored]],
    x: Tensor,
    *,
    transposed: bool,
) -> Tensor | None:
    """Multiply by each stored matrix where it lies, and join the results instead."""
    if not _share_their_inputs(halves, transposed=transposed):
        return None
    multiplier = provider.multiplier
    products = []
    for half in halves:
        value = provider.borrow_part(piece, half.recipe).flatten(end_dim=-2)
        matrix = value if half.is_transposed != transposed else value.T
        if multiplier.takes_half(x, matrix, transposed=True):
            blocks = [Placed.half(matrix)]
            products.append(multiplier.multiply(x, blocks, len(matrix), None, transposed=True))
        else:
            products.append(functional.linear(x, matrix))
    return _in_order(torch.cat(products, dim=-1), halves)


def _by_layers(
    provider: WeightProvider,
    piece: Piece,
    layers: list[Block[Quantized]],
    x: Tensor,
    *,
    transposed: bool,
) -> Tensor | None:
    """Multiply by each quantized matrix with its format's own product, or else expanded."""
    if not _share_their_inputs(layers, transposed=transposed):
        return None
    products = []
    for number, layer in enumerate(layers):
        linear = layer.recipe.codec.linear
        has_rows_for_outputs = layer.is_transposed != transposed
        if linear and has_rows_for_outputs:
            parts = provider.borrow_blocks(piece, layers)[number].matrix.parts
            where = next(iter(parts.values())).device  # The CPU, if the device lacks their dtype.
            products.append(linear(x.to(where), parts, layer.recipe.meta.shape, None).to(x.device))
        else:
            value = provider.borrow_part(piece, layer.recipe)
            products.append(functional.linear(x, value if has_rows_for_outputs else value.T))
    return _in_order(torch.cat(products, dim=-1), layers)


def _share_their_inputs(blocks: list[Block[Any]], *, transposed: bool) -> bool:
    """Whether each block takes all of the inputs, and gives some of the outputs."""
    return not any(block.column if transposed else block.row for block in blocks)


def _in_order(product: Tensor, blocks: list[Block[Any]]) -> Tensor:
    """The outputs of blocks that lay one after the other, in the order of the weight."""
    if not blocks[0].interleaved:
        return product
    return torch.stack(product.chunk(len(blocks), dim=-1), dim=-1).flatten(-2)


def _on_packed(
    weight: WeightView, op: Any, args: Any, kwargs: dict[str, Any], *, rounds_inputs: bool
) -> Tensor | None:
    """A product with a quantized weight that is never expanded as a whole."""
    state = weight.state
    pieces: Sequence[Piece] = state.pieces
    views = weight.views
    if state.is_routed:
        location = weight.locate()
        if location is None:
            return None
        pieces, views = [location.piece], views[1:]
    # Noted now, since another request may change the weight while this one waits for a piece.
    packed = [(piece, piece.blocks) for piece in pieces if piece.blocks]
    if len(packed) < len(pieces) or packed[0][1][0].interleaved:
        return None
    transposed = transposes(views, 2)
    if transposed is None:
        return None
    product = sliced.find_product(op, args, kwargs, weight, transposed=transposed)
    if product is None:
        return None
    product = product._replace(other=_real(product.other))

    def blocks() -> Iterator[Placed]:
        for piece, its_blocks in packed:
            first_row = piece.row_slice.start if len(pieces) > 1 else 0
            for block in state.provider.borrow_blocks(piece, its_blocks):
                yield block._replace(row=first_row + block.row) if first_row else block

    matrix = weight.meta.T if transposed else weight.meta
    return _by_kernels(weight, product, matrix, blocks(), rounds_inputs=rounds_inputs)


def _on_values(weight: WeightView, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """A product with a weight that is sliced, or has 16 bits."""
    multiplier = weight.state.provider.multiplier
    is_whole = weight.locate() is not None
    if is_whole and not multiplier.may_take_half(weight.meta):
        return None
    transposed = _is_transposed(weight, is_whole=is_whole)
    if transposed is None:
        return None
    product = sliced.find_product(op, args, kwargs, weight, transposed=transposed)
    if product is None or isinstance(product.other, Symbolic):
        return None
    matrix = weight.meta.T if transposed else weight.meta
    slices = _one_slice(weight, transposed=transposed) if is_whole else _slices(weight)
    if multiplier.takes_half(product.x, matrix, transposed=product.transposed):
        blocks = (Placed.half(value, some.start) for some, value in slices)
        result = _by_kernels(weight, product, matrix, blocks)
        if result is not None:
            return result
    if is_whole:
        return None
    return product.multiply(product.other, slices, len(matrix), _real(product.bias), None)


def _by_kernels(
    weight: WeightView,
    product: sliced.Product,
    matrix: Tensor,
    blocks: Iterator[Placed],
    *,
    rounds_inputs: bool = False,
) -> Tensor | None:
    """None for operands that do not go together, so that torch raises its own error."""
    x, bias = product.x, _real(product.bias)
    outputs, inputs = matrix.shape if product.transposed else matrix.shape[::-1]
    multiplier = weight.state.provider.multiplier
    cast = multiplier.autocast_dtype()
    if not multiplier.accepts(x, bias, inputs, None if cast else matrix.dtype):
        return None
    result = multiplier.multiply(
        x.to(cast or x.dtype),
        blocks,
        outputs,
        bias,
        transposed=product.transposed,
        rounds_inputs=rounds_inputs,
        dtype=product.out_dtype,
    )
    return result.mT.contiguous() if product.is_on_left and result.ndim > 1 else result


def _real(operand: Any) -> Any:
    """Copy an operand that is a weight too, since its unit may leave while the matrix passes."""
    return operand.materialize() if isinstance(operand, WeightView) else operand


def _is_transposed(weight: WeightView, *, is_whole: bool) -> bool | None:
    """Whether its rows lie in memory as columns. None for any other view of a sliced weight."""
    view, stored = weight.meta, weight.state.recipe.meta
    if is_whole:
        return view.stride(0) < view.stride(1)
    if view.shape == stored.shape and view.stride() == stored.stride():
        return False
    if view.shape == stored.shape[::-1] and view.stride() == stored.stride()[::-1]:
        return True
    return None


def _by_its_library(
    weight: WeightView, linear: QuantizedLinear, x: Tensor, bias: Tensor | None
) -> Tensor:
    """Give the format's own kernel the stored parts, a piece at a time."""
    refuse_tangent(x)

    def products() -> Iterator[tuple[slice, Tensor]]:
        pieces = weight.state.pieces
        for piece in pieces:
            rows = piece.row_slice if len(pieces) > 1 else slice(0, len(weight))
            parts = weight.state.provider.borrow_quantized(piece)
            where = next(iter(parts.values())).device  # The CPU, if the device lacks their dtype.
            its_bias = None if bias is None else bias[rows].to(where)
            product = linear(x.to(where), parts, piece.recipe.meta.shape, its_bias)
            yield rows, product.to(x.device)

    return sliced.join(products(), len(weight), None, dim=-1)


def _one_slice(weight: WeightView, *, transposed: bool) -> Iterator[tuple[slice, Tensor]]:
    value = weight.borrow().T if transposed else weight.borrow()
    yield slice(0, len(value)), value


def _slices(weight: WeightView) -> Iterator[tuple[slice, Tensor]]:
    for piece in weight.state.pieces:
        yield piece.row_slice, weight.borrow_piece(piece)
