"""Seeing a recipe as stored matrices side by side, so that a product need not assemble it."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from layerfeed.weights.recipes.graph import (
    JOINS,
    Op,
    Quantized,
    Recipe,
    Step,
    Stored,
    aten,
    joined_dim,
)

Leaf = TypeVar("Leaf", Quantized, Stored)
_KEEP_THE_MATRIX = (aten.clone.default, aten.unsqueeze.default, aten.select.int)


class Block(NamedTuple, Generic[Leaf]):
    """A stored matrix, or its transpose, that begins at this row and column of a weight.

    If the two blocks of a weight are `interleaved`, it has a row of each in turn, or a column.
    They are then placed as if they lay one after the other.
    """

    recipe: Leaf
    is_transposed: bool = False
    row: int = 0
    column: int = 0
    interleaved: bool = False


def blocks_of(recipe: Recipe) -> list[Block[Quantized]] | None:
    """The quantized matrices that make up a weight, if all of them stay packed."""
    blocks = matrices_of(recipe, Quantized)
    return blocks if blocks and all(block.recipe.stays_packed for block in blocks) else None


def matrices_of(recipe: Recipe, kind: type[Leaf]) -> list[Block[Leaf]] | None:
    """The blocks of a matrix, or of a stack of one matrix. None if it is made in another way.

    This follows what is done to experts as they load: they are stacked, joined and transposed.
    """
    shape = recipe.meta.shape
    if len(shape) != 2 and (len(shape) < 2 or set(shape[:-2]) != {1}):
        return None
    if isinstance(recipe, kind):
        return [Block(recipe)] if len(shape) == 2 or kind is Stored else None
    if not isinstance(recipe, Op):
        return None
    op = recipe.step.op
    if op in JOINS:
        return _joined(recipe, kind)
    if not isinstance(recipe.first, Recipe):
        return None
    if op is aten.view.default:
        return _interleaved(recipe, kind)
    blocks = matrices_of(recipe.first, kind)
    if blocks is None:
        return None
    if op in _KEEP_THE_MATRIX:
        return blocks if shape[-2:] == recipe.first.meta.shape[-2:] else None
    flips = transposes([recipe.step], len(shape))
    if flips is None:
        return None
    if not flips:
        return blocks
    return [
        Block(each.recipe, not each.is_transposed, each.column, each.row, each.interleaved)
        for each in blocks
    ]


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


def _interleaved(view: Op, kind: type[Leaf]) -> list[Block[Leaf]] | None:
    """Two matrices whose rows take turns: a stack along the second dimension, seen as a matrix."""
    stack = view.first
    if not isinstance(stack, Op) or stack.step != Step(aten.stack.default, (1,), {}):
        return None
    if stack.meta.ndim != 3 or len(stack.first) != 2:
        return None
    rows, _, columns = stack.meta.shape
    if view.meta.shape != (2 * rows, columns):
        return None
    blocks: list[Block[Leaf]] = []
    for number, part in enumerate(stack.first):
        found = matrices_of(part, kind)
        if found is None or len(found) > 1 or part.meta.dtype != view.meta.dtype:
            return None
        blocks.append(found[0]._replace(row=number * rows, interleaved=True))
    return blocks


def _joined(recipe: Op, kind: type[Leaf]) -> list[Block[Leaf]] | None:
    dim = joined_dim(recipe) - recipe.meta.ndim
    if recipe.step.op is aten.stack.default and dim >= -2:
        return None
    joined: list[Block[Leaf]] = []
    row = column = 0
    for part in recipe.first:
        blocks = matrices_of(part, kind)
        if blocks is None or part.meta.dtype != recipe.meta.dtype:
            return None
        if len(recipe.first) == 1:
            return blocks
        for matrix, is_transposed, its_row, its_column, interleaved in blocks:
            if interleaved:
                return None
            joined.append(Block(matrix, is_transposed, row + its_row, column + its_column))
        if dim == -2:
            row += part.meta.shape[-2]
        elif dim == -1:
            column += part.meta.shape[-1]
    return joined
