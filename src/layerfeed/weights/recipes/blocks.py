"""Seeing a recipe as quantized matrices side by side, so that a product need not expand it."""

from collections.abc import Sequence
from typing import NamedTuple

from layerfeed.weights.recipes.graph import Op, Quantized, Recipe, Step, aten


class Block(NamedTuple):
    """A quantized matrix, or its transpose, that begins at this row and column of a weight."""

    recipe: Quantized
    is_transposed: bool = False
    row: int = 0
    column: int = 0


def blocks_of(recipe: Recipe) -> list[Block] | None:
    """The blocks of a matrix, or of a stack of one matrix. None if it is made in another way.

    This follows what transformers does to experts as it loads them: it stacks, joins and
    transposes them.
    """
    meta = recipe.meta
    if meta.ndim < 2 or any(size != 1 for size in meta.shape[:-2]):
        return None
    if isinstance(recipe, Quantized):
        return [Block(recipe)] if recipe.stays_packed and meta.ndim == 2 else None
    if not isinstance(recipe, Op):
        return None
    if recipe.step.op in (aten.cat.default, aten.stack.default):
        return _joined(recipe)
    if not isinstance(recipe.first, Recipe):
        return None
    blocks = blocks_of(recipe.first)
    if blocks is None:
        return None
    if recipe.step.op in (aten.clone.default, aten.unsqueeze.default, aten.select.int):
        return blocks if meta.shape[-2:] == recipe.first.meta.shape[-2:] else None
    flips = transposes([recipe.step], meta.ndim)
    if flips is None:
        return None
    if not flips:
        return blocks
    return [Block(each.recipe, not each.is_transposed, each.column, each.row) for each in blocks]


def transposes(steps: Sequence[Step], ndim: int) -> bool | None:
    """Whether these views swap the last two dimensions. None if they do anything else."""
    order = same = list(range(ndim))
    for op, args, _, _ in steps:
        if op is aten.permute.default:
            order = [order[dim] for dim in args[0]]
        elif op in (aten.t.default, aten.transpose.int):
            one, other = args or (0, 1)
            order = order.copy()
            order[one], order[other] = order[other], order[one]
        else:
            return None
    return order != same if order[:-2] == same[:-2] else None


def _joined(recipe: Op) -> list[Block] | None:
    op, args, kwargs, _ = recipe.step
    ndim = recipe.meta.ndim
    dim = int(args[0] if args else kwargs.get("dim", 0)) % ndim - ndim
    if op is aten.stack.default and dim >= -2:
        return None
    joined = []
    row = column = 0
    for part in recipe.first:
        blocks = blocks_of(part)
        if blocks is None or part.meta.dtype != recipe.meta.dtype:
            return None
        joined += [
            each._replace(row=row + each.row, column=column + each.column) for each in blocks
        ]
        if dim == -2:
            row += part.meta.shape[-2]
        elif dim == -1:
            column += part.meta.shape[-1]
    return joined
