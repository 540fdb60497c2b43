"""Products that do not take a streamed weight whole: packed, in slices, or upcast in tiles."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.weights.kernels import sliced
from layerfeed.weights.recipes.graph import Quantized
from layerfeed.weights.recipes.symbolic import Symbolic
from layerfeed.weights.specs import Piece

if TYPE_CHECKING:
    from layerfeed.weights.streamed import Streamed


def multiply(weight: "Streamed", op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None if the operation is no such product."""
    recipe = weight.state.recipe
    is_linear = op is functional.linear and not weight.views and args[1] is weight
    if is_linear and isinstance(recipe, Quantized) and recipe.codec.linear:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        return _packed(weight, recipe.codec.linear, _real(args[0]), _real(bias))
    if weight.state.provider.exact or weight.meta.ndim != 2:
        return None
    is_whole = weight._place() is not None
    upcaster = weight.state.provider.upcaster
    if (is_whole and not upcaster) or (transposed := _is_transposed(weight, is_whole)) is None:
        return None
    product = sliced.find_product(op, args, kwargs, weight, transposed=transposed)
    if product is None or isinstance(x := product.other, Symbolic):
        return None
    matrix = weight.meta.T if transposed else weight.meta
    if upcaster and upcaster.pays(x, matrix):
        bias = None if product.bias is None else _real(product.bias).float()
        slices = _one_slice(weight, transposed) if is_whole else _slices(weight)
        return product.multiply(x.float(), upcaster.tiles(slices), len(matrix), bias, x.dtype)
    if is_whole:
        return None
    return product.multiply(x, _slices(weight), len(matrix), _real(product.bias), None)


def _real(value: Any) -> Any:
    """Operands are copied first, since their units may leave while the weight's pass."""
    return value.materialize() if isinstance(value, Symbolic) else value  # type: ignore[attr-defined]


def _is_transposed(weight: "Streamed", is_whole: bool) -> bool | None:
    """Whether its rows lie in memory as columns. None for any other view of a sliced weight."""
    view, stored = weight.meta, weight.state.recipe.meta
    if is_whole:
        return view.stride(0) < view.stride(1)
    if not weight.views:
        return False
    return (view.shape, view.stride()) == (stored.shape[::-1], stored.stride()[::-1]) or None


def _packed(weight: "Streamed", linear: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    def products() -> Iterator[tuple[slice, Tensor]]:
        for piece in (pieces := weight.state.pieces):
            some = rows_in(piece) if len(pieces) > 1 else slice(0, len(weight))
            parts, shape = weight.state.provider.borrow_quantized(piece), piece.recipe.meta.shape
            where = next(iter(parts.values())).device  # The CPU, if the device lacks their dtype.
            some_bias = None if bias is None else bias[some].to(where)
            yield some, linear(x.to(where), parts, shape, some_bias).to(x.device)

    return sliced.join(products(), len(weight), None, dim=-1)


def _one_slice(weight: "Streamed", transposed: bool) -> Iterator[tuple[slice, Tensor]]:
    value = weight._borrow().T if transposed else weight._borrow()
    yield slice(0, len(value)), value


def _slices(weight: "Streamed") -> Iterator[tuple[slice, Tensor]]:
    for piece in weight.state.pieces:
        with torch.inference_mode(False), torch.no_grad():
            value = weight._as_parameter(weight.state.provider.borrow(piece))
        yield rows_in(piece), value


def rows_in(piece: Piece) -> slice:
    assert piece.rows is not None
    return slice(piece.rows.start, piece.rows.stop)
