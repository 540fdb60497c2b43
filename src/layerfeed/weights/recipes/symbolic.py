"""Tensors that hold a recipe instead of data. Views and in-place changes keep their meaning."""

from typing import Any, Self

import torch

from layerfeed.common.errors import LayerfeedError
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.weights import compat
from layerfeed.weights.recipes.graph import (
    Constant,
    Edit,
    Recipe,
    Step,
    Unset,
    aten,
    view_of,
)

_SAME = (aten.detach.default, aten.alias.default)
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
_SHAPE_ONLY = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like, aten.randint_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
)


class SharedRecipe:
    """The recipe that a tensor and all its views share, so that a change to one reaches all."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def change(self, recipe: Recipe) -> None:
        self.recipe = recipe


class Symbolic(torch.Tensor):
    """A tensor that is some `views` of the recipe in its `state`, with the layout of `meta`.

    Views and in-place changes only make new recipes. Subclasses say what happens to the operations
    that make new values.
    """

    state: Any
    views: tuple[Step, ...]
    meta: torch.Tensor

    @staticmethod
    def __new__(
        cls: Any,
        state: SharedRecipe,
        views: tuple[Step, ...],
        meta: torch.Tensor,
        device: torch.device,
    ) -> Any:
        # A view of a normal tensor must itself be one.
        with torch.inference_mode(False):
            tensor = compat.tensor_without_data(cls, meta, device)
        tensor.__dict__.update(state=state, views=views, meta=meta)
        return tensor

    def __init__(self, *_: object) -> None:
        pass

    @property
    def recipe(self) -> Recipe:
        recipe: Recipe = self.state.recipe
        for view in self.views:
            recipe = view_of(recipe, view)
        return recipe

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        other = value if isinstance(value, type(self)) else self._holding(value.detach())
        compat.set_data(self, other)
        self.state, self.views, self.meta = other.state, other.views, other.meta

    def _holding(self, value: torch.Tensor) -> Self:
        """A tensor of this kind whose recipe is that constant."""
        raise NotImplementedError

    def _as_argument(self) -> Recipe:
        """This tensor's present value, for use in another's recipe."""
        raise NotImplementedError

    @classmethod
    def _compute(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run, or record, an operation that needs values."""
        raise NotImplementedError

    @classmethod
    def _freeze(cls, arguments: Any) -> Any:
        """The arguments with a recipe for the present value of each tensor."""

        def freeze(tensor: torch.Tensor) -> Recipe:
            if isinstance(tensor, Symbolic):
                return tensor._as_argument()
            return Constant(tensor.detach().clone())

        return map_leaves(arguments, torch.Tensor, freeze)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], cls) else None
        if op is aten.set_.source_Tensor and first is not None and first._is_same_as(args[1]):
            return first  # As torch's parametrizations do.
        if compat.writes_in_place(op):
            written = leaves(compat.written_arguments(op, args, kwargs), cls)
            if written:
                return written[0]._edit(op, args, kwargs, written)
        elif first is not None:
            if op in _SAME:
                return cls(first.state, first.views, first.meta, first.device)
            if op.overloadpacket in _SHAPE_ONLY:
                device = kwargs.get("device") or first.device
                return op(first.meta, *args[1:], **kwargs | {"device": device})
            views = first._views(op, args[1:], kwargs) if op.is_view else None
            if views is not None:
                return views
        return cls._compute(op, args, kwargs)

    def _is_same_as(self, other: Any) -> bool:
        return getattr(other, "state", None) is self.state and other.views == self.views

    def _views(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a view operation. None if it is a copy, as that of `to` may be."""
        if leaves((args, kwargs), (torch.Tensor, torch.device)):
            return None
        result = op(self.meta, *args, **kwargs)
        parts = [result] if isinstance(result, torch.Tensor) else result
        if not all(compat.shares_memory(part, self.meta) for part in parts):
            return None
        if op is aten.as_strided.default:
            args, kwargs = (*args[:2], result.storage_offset() - self.meta.storage_offset()), {}
        views = [
            type(self)(
                self.state,
                (*self.views, Step(op, args, kwargs, None if part is result else number)),
                part,
                self.device,
            )
            for number, part in enumerate(parts)
        ]
        return views[0] if isinstance(result, torch.Tensor) else views

    def _edit(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Any]
    ) -> Self:
        """Record an in-place operation on this tensor."""
        if len(written) > 1 or self is not args[0] or torch.Tag.inplace_view in op.tags:
            raise LayerfeedError(
                f"The model applies {op} to a weight in place, which cannot be streamed. "
                "Load this model with transformers."
            )
        before: Recipe = self.state.recipe
        whole = self.meta.numel() == before.meta.numel()
        if whole and op.overloadpacket in _OVERWRITES:
            # The old value no longer matters, and one element can stand for all of it.
            before = Constant(torch.zeros((), dtype=self.dtype).expand(before.meta.shape))
        step = Step(op, self._freeze(args[1:]), self._freeze(kwargs))
        self.state.change(before if isinstance(before, Unset) else Edit(before, self.views, step))
        return self
