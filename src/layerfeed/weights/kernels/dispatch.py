"""Choosing a kernel for a product with a streamed weight: quantized, sliced, or upcast in tiles."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import functional

from layerfeed.weights.kernels import sliced
from layerfeed.weights.recipes.graph import Quantized, QuantizedLinear
from layerfeed.weights.recipes.symbolic import Symbolic
from layerfeed.weights.view import WeightView


def multiply(weight: WeightView, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Run a matrix product by one of our kernels. None if torch is to get the whole weight."""
    recipe, provider = weight.state.recipe, weight.state.provider
    is_linear = op is functional.linear and not weight.views and args[1] is weight
    if is_linear and isinstance(recipe, Quantized) and recipe.codec.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return _quantized_linear(weight, recipe.codec.linear, _real(args[0]), _real(bias))

    if provider.exact or weight.meta.ndim != 2:
        return None
    is_whole = weight.locate() is not None
    upcaster = provider.upcaster
    if is_whole and not upcaster:
        return None
    transposed = _is_transposed(weight, is_whole=is_whole)
    if transposed is None:
        return None
    product = sliced.find_product(op, args, kwargs, weight, transposed=transposed)
    if product is None or isinstance(product.other, Symbolic):
        return None

    x = product.other
    matrix = weight.meta.T if transposed else weight.meta
    if upcaster and upcaster.pays(x, matrix):
        bias = None if product.bias is None else _real(product.bias).float()
        slices = _one_slice(weight, transposed=transposed) if is_whole else _slices(weight)
        return product.multiply(x.float(), upcaster.tiles(slices), len(matrix), bias, x.dtype)
    if is_whole:
        return None
    return product.multiply(x, _slices(weight), len(matrix), _real(product.bias), None)


def _real(operand: Any) -> Any:
    """Copy an operand that is a weight too, since its unit may leave while the matrix passes."""
    return operand.materialize() if isinstance(operand, WeightView) else operand


def _is_transposed(weight: WeightView, *, is_whole: bool) -> bool | None:
    """Whether its rows lie in memory as columns. None for any other view of a sliced weight."""
    view, stored = weight.meta, weight.state.recipe.meta
    if is_whole:
        return view.stride(0) < view.stride(1)
    if not weight.views:
        return False
    if view.shape == stored.shape[::-1] and view.stride() == stored.stride()[::-1]:
        return True
    return None


def _quantized_linear(
    weight: WeightView, linear: QuantizedLinear, x: Tensor, bias: Tensor | None
) -> Tensor:
    """Give the format's own kernel the stored parts, a piece at a time."""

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
