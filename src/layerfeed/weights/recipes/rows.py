"""From the recipe of a tensor to the recipe of some of its rows, which reads only their bytes."""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from layerfeed.common.nested import leaves, map_leaves
from layerfeed.common.sizes import round_up
from layerfeed.weights.recipes.graph import (
    COPIES,
    JOINS,
    Constant,
    Edit,
    Layout,
    Op,
    Quantized,
    Recipe,
    Step,
    Stored,
    aten,
    joined_dim,
    layout_of,
    shared_meta,
    view_of,
    walk,
)


def rows_of(recipe: Recipe, start: int, stop: int) -> Recipe | None:
    """The recipe of some rows. None if they cannot be made without the others."""
    shape = recipe.meta.shape
    if not shape:
        return None
    if (start, stop) == (0, shape[0]):
        return recipe
    if isinstance(recipe, Stored):
        strides = recipe.meta.stride()
        return recipe.narrowed(recipe.meta[start:stop]) if strides[0] == max(strides) else None
    if isinstance(recipe, Constant):
        return Constant(recipe.value[start:stop])
    if isinstance(recipe, Edit):
        if recipe.views or not _is_elementwise(recipe):
            return None
        first = rows_of(recipe.first, start, stop)
        return first and replace(recipe, first=first)
    if isinstance(recipe, Quantized):
        return _rows_of_quantized(recipe, start, stop)
    if not isinstance(recipe, Op):
        return None
    if recipe.step.op in JOINS:
        return _rows_of_joined(recipe, start, stop)
    if _is_elementwise(recipe) or _permutes_within_rows(recipe):
        first = rows_of(recipe.first, start, stop)
        return first and op_on(first, recipe.step)
    if recipe.step.op.is_view:
        return _rows_of_view(recipe, start, stop)
    return None


def each_row(recipe: Recipe, *, exact: bool) -> list[Recipe] | None:
    """`rows_of` for every single row, and unless `exact` also `without_needless_copies`.

    The rows of a stack all take the same steps, so their layouts are worked out once.
    """
    if isinstance(recipe, Op) and recipe.step.op in JOINS:
        if joined_dim(recipe):
            parts = [each_row(part, exact=exact) for part in recipe.first]
            found = [rows for rows in parts if rows]
            if len(found) < len(parts):
                return None
            if len(found) > 1:
                return _joined_alike(map(list, zip(*found, strict=True)), recipe.step)
        elif recipe.step.op is aten.stack.default:
            if exact:
                return _joined_alike(([member] for member in recipe.first), recipe.step)
            return _unsqueezed(map(without_needless_copies, recipe.first))
    rows = []
    for number in range(len(recipe.meta)):
        row = rows_of(recipe, number, number + 1)
        if row is None:
            return None
        rows.append(row if exact else without_needless_copies(row))
    return rows


def _joined_alike(groups: Iterable[list[Recipe]], step: Step) -> list[Recipe]:
    """Join each group. One that shares its meta tensors with the one before has the same layout."""
    joined: list[Recipe] = []
    previous: list[torch.Tensor] = []
    for parts in groups:
        metas = [part.meta for part in parts]
        is_alike = previous and all(map(operator.is_, metas, previous))
        joined.append(Op(parts, step, joined[-1].meta) if is_alike else op_on(parts, step))
        previous = metas
    return joined


def _unsqueezed(members: Iterable[Recipe]) -> list[Recipe]:
    step = Step(aten.unsqueeze.default, (0,), {})
    rows: list[Recipe] = []
    previous: Recipe | None = None
    for member in members:
        if previous is None or member.meta is not previous.meta:
            rows.append(view_of(member, step))
        elif isinstance(member, Stored):
            rows.append(Stored(member.extent, rows[-1].meta))
        else:
            rows.append(Op(member, step, rows[-1].meta))
        previous = member
    return rows


def row_granule(recipe: Recipe) -> int:
    """The rows that belong together. Slices that meet at multiples of it share no bytes."""
    return math.lcm(*(node.granule for node in walk(recipe) if isinstance(node, Quantized)))


def without_needless_copies(recipe: Recipe) -> Recipe:
    """A cheaper recipe for the same values, though perhaps with other strides and alignment."""
    if not isinstance(recipe, Op):
        return recipe
    first = map_leaves(recipe.first, Recipe, without_needless_copies)
    op = recipe.step.op
    if op is aten.clone.default:
        return first  # type: ignore[no-any-return]
    if op is aten.stack.default and len(first) == 1:
        return view_of(first[0], Step(aten.unsqueeze.default, (joined_dim(recipe),), {}))
    # Other views depend on the strides of what they view.
    keeps_meaning = not op.is_view or _permutes_within_rows(recipe)
    return op_on(first, recipe.step) if keeps_meaning else recipe


def op_on(first: Recipe | list[Recipe], step: Step) -> Op:
    """The recipe of a step on a recipe, or on a list of them."""
    if isinstance(first, list) and step.op in JOINS:
        layouts = tuple([layout_of(part.meta) for part in first])
        dim = step.args[0] if step.args else step.kwargs.get("dim", 0)
        return Op(first, step, _joined_meta(step.op, dim, layouts))
    if isinstance(first, list):
        return Op(first, step, step([part.meta for part in first]))
    return Op(first, step, step.meta_after(first.meta))


@functools.lru_cache(maxsize=64)
def _joined_meta(op: Any, dim: int, layouts: tuple[Layout, ...]) -> torch.Tensor:
    """The layout of joined tensors. It is slow to work out, and the same for every expert."""
    return shared_meta(*layout_of(op([shared_meta(*layout) for layout in layouts], dim)))


def _is_elementwise(recipe: Op | Edit) -> bool:
    op, args, kwargs, _ = recipe.step
    alone = isinstance(recipe.first, Recipe) and not leaves((args, kwargs), Recipe)
    return alone and (op in COPIES or torch.Tag.pointwise in op.tags)


def _permutes_within_rows(recipe: Op) -> bool:
    op, args, _, _ = recipe.step
    if op is aten.transpose.int:
        return all(dim % recipe.meta.ndim for dim in args)
    return op is aten.permute.default and args[0][0] % recipe.meta.ndim == 0


def _rows_of_quantized(recipe: Quantized, start: int, stop: int) -> Recipe | None:
    """Dequantize the whole granules that cover the rows, and cut those out."""
    parts = dict(recipe.parts)
    first = start - start % recipe.granule
    last = min(round_up(stop, recipe.granule), len(recipe.meta))
    for name in recipe.shares:
        some = recipe.rows_of_part(name, first, last)
        part = rows_of(parts[name], some.start, some.stop)
        if part is None:
            return None
        parts[name] = part
    covering = replace(recipe, parts=parts, meta=recipe.meta[: last - first])
    if (first, last) == (start, stop):
        return covering
    return view_of(covering, Step(aten.slice.Tensor, (0, start - first, stop - first), {}))


def _rows_of_joined(recipe: Op, start: int, stop: int) -> Recipe | None:
    op = recipe.step.op
    parts: list[Recipe | None] = []
    if joined_dim(recipe):
        parts = [rows_of(part, start, stop) for part in recipe.first]
    elif op is aten.stack.default:
        parts = list(recipe.first[start:stop])
    else:
        for part in recipe.first:
            length = len(part.meta)
            if max(start, 0) < min(stop, length):
                parts.append(rows_of(part, max(start, 0), min(stop, length)))
            start, stop = start - length, stop - length
    found = [part for part in parts if part]
    return op_on(found, recipe.step) if len(found) == len(parts) else None


def _rows_of_view(recipe: Op, start: int, stop: int) -> Recipe | None:
    """Rows of a view that is itself a run of whole rows, as splitting a fused matrix gives."""
    whole = recipe.first.meta
    part = recipe.step(whole)
    if whole.ndim == 0 or whole.dtype != part.dtype or not whole.stride(0):
        return None
    skipped, rest = divmod(part.storage_offset() - whole.storage_offset(), whole.stride(0))
    if rest or part.shape[1:] != whole.shape[1:] or part.stride() != whole.stride():
        return None
    return rows_of(recipe.first, skipped + start, skipped + stop)
