"""The tensor that stands for a weight in the running model.

A weight is lent to one torch operation at a time, and its views stay symbolic. So no code, in a
module or outside it, can keep a pointer into the ring or see a stale value.
"""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.checkpoint.tensors import elements_spanned
from layerfeed.common.errors import LayerfeedError
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.weights import compat, gradients, short_way
from layerfeed.weights.autograd import untracked
from layerfeed.weights.kernels import dispatch
from layerfeed.weights.lookup import look_up
from layerfeed.weights.recipes.graph import Constant, Recipe, Step, aten
from layerfeed.weights.specs import Piece
from layerfeed.weights.state import WeightState
from layerfeed.weights.view import WeightView

# torch refuses these for a tensor without storage.
_NEED_STORAGE = frozenset((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__))
_COMMON = frozenset((functional.linear, Tensor.mul, Tensor.__mul__, torch.addmm))
_INDEX_DTYPES = (torch.int32, torch.int64)


class Streamed(WeightView):
    """Catches each operation on a weight, and runs it on the weight's real value."""

    _stack: "Streamed | None" = None  # An expert's base, which torch does not know of.

    def __init__(self, *_: object) -> None:
        compat.guard_address(self)

    @classmethod
    def of(cls, state: WeightState) -> Self:
        return cls(state, (), state.recipe.meta, state.provider.device)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _COMMON and not kwargs:
            result = short_way.run(func, args)
            if result is not None:
                return result
        kwargs = kwargs or {}
        with compat.subclasses_off():
            if func in compat.DESCRIPTIONS:
                return func(*args, **kwargs)
            if func in _NEED_STORAGE:
                return _on_a_copy(func, *args, **kwargs)
            if func is torch.autograd.grad and (inputs := leaves(args[1:], cls)):
                raise gradients.frozen_error(inputs[0].state.name)
            if func in compat.SET_REQUIRES_GRAD and all((*args[1:], *kwargs.values())):
                args[0].state.provider.has_thawed = True
            elif torch.is_grad_enabled() and _requires_grad(leaves((args, kwargs), Tensor)):
                return cls._with_gradients(func, args, kwargs)
            if func is Tensor.__getitem__ and (number := _expert_number(*args)) is not None:
                return args[0]._expert(number)
            try:
                return cls._without_gradients(func, args, kwargs)
            except RuntimeError:
                gradients.refuse_transforms()  # torch's own message names no cure.
                raise

    @classmethod
    def _without_gradients(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is Tensor.__getitem__ and _is_row_lookup(*args):
            embedding, ids = args
            ids = ids.where(ids >= 0, ids + len(embedding)).to(embedding.device)
            return cls._compute(functional.embedding, (ids, embedding), {})
        if _makes_a_new_tensor(func, args, kwargs):
            # Here, and not below the dispatcher, torch picks the kernels that it always would.
            return cls._compute(func, args, kwargs)
        with untracked():  # Views and in-place changes go on to `__torch_dispatch__`.
            return func(*args, **kwargs)

    @classmethod
    def _with_gradients(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An operation in which some tensor requires a gradient.

        A weight that does is refused only in the backward pass, since inference may go on with it.
        """
        tensors = leaves((args, kwargs), Tensor)
        thawed = [each for each in tensors if isinstance(each, cls) and each.requires_grad]
        others = [each for each in tensors if not isinstance(each, cls)]
        if _requires_grad(others) and _makes_a_new_tensor(func, args, kwargs):
            result = gradients.run_tracked(func, args, kwargs, cls._compute)
        else:
            result = cls._without_gradients(func, args, kwargs)
        in_place = compat.changes_first_argument(func)
        if in_place and isinstance(tensors[0], cls) and _requires_grad(tensors[1:]):
            tensors[0]._thaw()
        if not compat.uses_values_of_all(func):
            thawed = [each for each in thawed if each is tensors[0]]
        if not thawed or compat.makes_a_like(func):
            return result
        if func is Tensor.__setitem__:  # It returns nothing.
            gradients.refusing_gradients(args[0], thawed, in_place=True)
        return gradients.refusing_gradients(result, thawed, in_place=in_place)

    def _thaw(self) -> None:
        """Make it require a gradient, as torch would after a change by a tensor that does."""
        self.state.provider.has_thawed = True
        for base in (compat.base_of(self), self._stack):
            if isinstance(base, Streamed):
                base._thaw()
        self.requires_grad_()

    @classmethod
    def _compute(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weights: list[Streamed] = leaves((args, kwargs), cls)
        largest = max(weights, key=lambda weight: weight.meta.numel())
        state = largest.state
        with state.provider.pipeline.lifecycle.turn(), torch.no_grad():
            if op is functional.embedding:
                rows = largest._embed(*args, **kwargs)
                if rows is not None:
                    return rows
            if len(state.pieces) == 1:
                state.provider.move_on_to(state.pieces[0])
            product = dispatch.multiply(largest, op, args, kwargs)
            if product is not None:
                return product
            return _run_on_values(op, args, kwargs, _values_of(weights, largest))

    def _embed(
        self,
        input: Tensor,  # noqa: A002 (torch's name)
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensor | None:
        """`functional.embedding` from the rows alone. None if torch is to get the whole weight."""
        state = self.state
        if max_norm is not None:
            raise LayerfeedError(
                f"{state.name} is renormalised in place (max_norm), which cannot be streamed. "
                "Load this model with transformers."
            )
        if weight is not self or self.views or not state.is_embedding:
            return None
        ids = input.clone() if isinstance(input, Streamed) else input
        if ids.dtype not in _INDEX_DTYPES:
            raise RuntimeError(f"Expected indices of type Long or Int, but got {ids.dtype}")
        with untracked():
            if len(state.pieces) == 1 and state.will_be_resident:
                # As a one-off, since a tied embedding is forecast where it serves as the head.
                state.provider.borrow(state.pieces[0], one_off=())
                return None
            return look_up(state, ids)

    def _expert(self, number: int) -> Self:
        """`self[number]`, without the way through torch's dispatcher that other views take."""
        step = Step(aten.select.int, (0, number), {})
        expert = type(self)(self.state, (step,), self.meta[number], self.state.provider.device)
        expert._stack = self
        return expert

    def _edit(self, *arguments: Any) -> Self:
        pipeline = self.state.provider.pipeline
        values = [each for each in leaves(arguments, Tensor) if not isinstance(each, Streamed)]
        self.state.provider.note_held(self.state.name, sum(each.nbytes for each in values))
        # Another request must not find the model half way through changing its weights.
        with pipeline.lifecycle.turn(), pipeline.scheduler.without_parking(), untracked():
            return super()._edit(*arguments)

    def _holding(self, value: Tensor) -> Self:
        self.state.provider.note_held(self.state.name, value.nbytes)
        return self.of(self.state.with_piece(Piece(Constant(value))))

    def _as_argument(self) -> Recipe:
        return Constant(self.clone())

    def in_pieces(self) -> Iterator[tuple[slice, "Streamed"]]:
        """Each slice of a sliced weight, as a weight of its own."""
        for piece in self.state.pieces:
            yield piece.row_slice, self.of(self.state.with_piece(piece))

    def data_ptr(self) -> int:
        """The address of a copy that outlasts the launch of a kernel from outside torch."""
        # The kernel will go by this tensor's strides, so the copy has its gaps and its repeats.
        span = elements_spanned(tuple(self.shape), self.stride())
        copy = self.as_strided((span,), (1,)).clone()
        self.state.provider.pipeline.buffers.hold(copy)
        return copy.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Streamed({self.state.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.ndim == 0 else repr(self), spec)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self.clone(), requires_grad=False)
        return self.clone()

    def _refuse_saving(self, *_: Any) -> Any:
        raise LayerfeedError(
            f"{self.state.name} is streamed, so it cannot be pickled or saved. "
            "Its `.clone()` is an ordinary tensor."
        )

    __reduce_ex__ = storage = untyped_storage = _refuse_saving


def _values_of(weights: list[Streamed], largest: Streamed) -> dict[int, Tensor]:
    """The value of each weight, by its id.

    Only one unit is in memory for sure, so weights from any but the largest's are copied first.
    """
    location = largest.locate()
    unit = location.piece.unit if location else None

    def can_be_borrowed(weight: Streamed) -> bool:
        own = weight.locate()
        if own is None:
            return False
        return own.piece.unit is unit or weight.state.provider.is_resident(own.piece)

    values = {id(each): each.materialize() for each in weights if not can_be_borrowed(each)}
    for weight in weights:
        if id(weight) not in values:
            values[id(weight)] = weight.borrow()
    return values


def _run_on_values(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], values: dict[int, Tensor]
) -> Any:
    """Run an operation, and copy any result that is a view of what was only lent."""

    def detached(output: Tensor) -> Tensor:
        is_view = any(compat.shares_memory(output, value) for value in values.values())
        return output.clone() if is_view else output

    args, kwargs = map_leaves((args, kwargs), Streamed, lambda weight: values[id(weight)])
    return map_leaves(op(*args, **kwargs), Tensor, detached)


def _requires_grad(tensors: list[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def _on_a_copy(func: Any, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = func(weight.detach().clone(), *args, **kwargs)
    if hasattr(result, "setflags"):
        result.setflags(write=False)  # A write to this array would be lost.
    return result


def _expert_number(weight: Any, index: Any) -> int | None:
    """The expert that an index picks from a routed weight."""
    if not (isinstance(weight, Streamed) and weight.state.is_routed) or weight.views:
        return None
    if type(index) is Tensor and index.ndim == 0 and index.dtype in _INDEX_DTYPES:
        index = int(index)
    return index if type(index) is int and 0 <= index < len(weight.state.pieces) else None


def _is_row_lookup(weight: Any, ids: Any) -> bool:
    is_embedding = isinstance(weight, Streamed) and weight.state.is_embedding and not weight.views
    return is_embedding and type(ids) is Tensor and ids.dtype in _INDEX_DTYPES


def _makes_a_new_tensor(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it combines weights with other tensors into a new one."""
    if func is functional.linear or func is functional.embedding:
        return True
    if isinstance(kwargs.get("out"), Streamed) or isinstance(kwargs.get("tensor"), Streamed):
        return False
    if args and isinstance(args[0], Streamed):
        takes_only_its_dtype = getattr(func, "__name__", "").startswith("new_")
        if takes_only_its_dtype or compat.may_alias_first_argument(func):
            return False
    tensors = leaves((args, kwargs), Tensor)
    streamed = sum(isinstance(tensor, Streamed) for tensor in tensors)
    return 0 < streamed < len(tensors)
