"""Products with a matrix W that arrives in slices of rows."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Slices = Iterable[tuple[slice, Tensor]]
Bias = Tensor | None
Dtype = torch.dtype | None  # Of the result, if it is not that of the operands.
_MATMULS = (torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__)
_MMS = (torch.mm, Tensor.mm)
_ADDMMS = (torch.addmm, Tensor.addmm)


class Product(NamedTuple):
    """A product of W and `other`. Call `multiply(other, slices, rows of W, bias, dtype)`.

    It is `x @ W.T` if `transposed`, and else `x @ W`. If W `is_on_left`, the result is transposed.
    """

    multiply: Callable[[Tensor, Slices, int, Bias, Dtype], Tensor]
    transposed: bool
    other: Tensor
    bias: Tensor | None = None
    out_dtype: Dtype = None
    is_on_left: bool = False

    @property
    def x(self) -> Tensor:
        return self.other.mT if self.is_on_left and self.other.ndim > 1 else self.other


def find_product(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], matrix: Tensor, *, transposed: bool
) -> Product | None:
    """Recognise an operation as a product with `matrix`, which is W or its transpose."""
    position = next((number for number, arg in enumerate(args) if arg is matrix), None)
    if op is functional.linear and position == 1:
        bias = args[2] if len(args) > 2 else kwargs.get("bias")
        multiply = times_w if transposed else _times_w_transposed
        return Product(multiply, not transposed, args[0], bias)
    on_right = _times_w_transposed if transposed else times_w
    if op in _ADDMMS and position == 2 and len(args) == 3 and not kwargs and args[0].ndim == 1:
        return Product(on_right, transposed, args[1], args[0])
    if len(args) != 2:
        return None
    is_mm = op in _MMS and all(arg.ndim == 2 for arg in args)
    if is_mm and kwargs.keys() == {"out_dtype"} and position == 1 and transposed:
        dtype = kwargs["out_dtype"]
        return Product(partial(_mm_with_w_transposed, dtype), True, args[0], out_dtype=dtype)
    if (is_mm or op in _MATMULS) and not kwargs:
        if position == 1:
            return Product(on_right, transposed, args[0])
        on_left = _w_transposed_times if transposed else _w_times
        return Product(on_left, not transposed, args[1], is_on_left=True)
    return None


def _mm_with_w_transposed(
    out_dtype: torch.dtype, x: Tensor, slices: Slices, rows: int, *_: object
) -> Tensor:
    """A product of 16-bit operands that keeps its float32 sums, which only GPUs have."""
    parts = ((some, torch.mm(x, value.T, out_dtype=out_dtype)) for some, value in slices)
    return join(parts, rows, None, dim=-1)


def _times_w_transposed(x: Tensor, slices: Slices, rows: int, bias: Bias, dtype: Dtype) -> Tensor:
    bias = None if bias is None else bias.expand(*bias.shape[:-1], rows)
    parts = (
        (some, functional.linear(x, value, None if bias is None else bias[..., some]))
        for some, value in slices
    )
    return join(parts, rows, dtype, dim=-1)


def _w_times(x: Tensor, slices: Slices, rows: int, _: Bias, dtype: Dtype) -> Tensor:
    return join(((some, value @ x) for some, value in slices), rows, dtype, dim=-min(2, x.ndim))


def _w_transposed_times(x: Tensor, slices: Slices, rows: int, _: Bias, dtype: Dtype) -> Tensor:
    if x.ndim == 1:
        return times_w(x, slices, rows, None, dtype)
    return times_w(x.mT, slices, rows, None, dtype).mT.contiguous()


def times_w(x: Tensor, slices: Slices, rows: int, bias: Bias, dtype: Dtype) -> Tensor:
    """x @ W. Each slice adds to all of the result, so the sum is kept in float32 or better."""
    if x.shape[-1] != rows:
        raise RuntimeError(f"a tensor of shape {tuple(x.shape)} cannot multiply {rows} rows")
    total: Any = None
    for some, value in slices:
        part = x[..., some] @ value
        if total is None:
            total = part.to(torch.promote_types(part.dtype, torch.float32))
            total = total if bias is None else total.add_(bias)
        else:
            total.add_(part)
    result: Tensor = total.to(dtype or part.dtype)
    return result


def join(parts: Slices, rows: int, dtype: Dtype, *, dim: int) -> Tensor:
    """Put the results for the slices side by side along `dim`, holding one at a time."""
    result = None
    for some, part in parts:
        if result is None:
            shape = list(part.shape)
            shape[dim] = rows
            result = part.new_empty(shape, dtype=dtype)
        result.narrow(dim, some.start, some.stop - some.start).copy_(part)
    assert result is not None
    return result
