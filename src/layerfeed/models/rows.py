"""From the recipe of a tensor to the recipe of some of its rows, which reads only their bytes."""

from dataclasses import replace

import torch

from layerfeed.models.recipes import (
    COPIES,
    Call,
    Constant,
    Edit,
    Recipe,
    Step,
    Stored,
    aten,
    leaves,
    map_leaves,
)


def rows_of(recipe: Recipe, start: int, stop: int) -> Recipe | None:
    """None if those rows cannot be made without the others."""
    if recipe.meta.ndim == 0:
        return None
    if (start, stop) == (0, len(recipe.meta)):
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
    if not isinstance(recipe, Call):
        return None
    if _is_elementwise(recipe):
        first = rows_of(recipe.first, start, stop)
        return first and _call(first, recipe.step)
    if recipe.step.op in (aten.cat.default, aten.stack.default):
        return _rows_of_joined(recipe, start, stop)
    if recipe.step.op.is_view:
        return _rows_of_view(recipe, start, stop)
    return None


def _call(first: Recipe | list[Recipe], step: Step) -> Call:
    return Call(first, step, step(map_leaves(first, Recipe, lambda recipe: recipe.meta)))


def _is_elementwise(recipe: Call | Edit) -> bool:
    op, args, kwargs, _ = recipe.step
    alone = isinstance(recipe.first, Recipe) and not leaves((args, kwargs), Recipe)
    return alone and (op in COPIES or torch.Tag.pointwise in op.tags)


def _rows_of_joined(recipe: Call, start: int, stop: int) -> Recipe | None:
    op, args, kwargs, _ = recipe.step
    parts: list[Recipe | None] = []
    if (args[0] if args else kwargs.get("dim", 0)) % recipe.meta.ndim:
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
    return _call(found, recipe.step) if len(found) == len(parts) else None


def _rows_of_view(recipe: Call, start: int, stop: int) -> Recipe | None:
    """A view that is itself a run of whole rows, as splitting a fused matrix gives."""
    whole = recipe.first.meta
    part = recipe.step(whole)
    if whole.ndim == 0 or whole.dtype != part.dtype or not whole.stride(0):
        return None
    skipped, rest = divmod(part.storage_offset() - whole.storage_offset(), whole.stride(0))
    if rest or part.shape[1:] != whole.shape[1:] or part.stride() != whole.stride():
        return None
    return rows_of(recipe.first, skipped + start, skipped + stop)
