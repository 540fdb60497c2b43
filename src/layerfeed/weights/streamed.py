"""The tensor that stands for a weight in the running model.

A weight is lent to one torch operation at a time, and its views stay symbolic. So no code, in a
module or outside it, can keep a pointer into the ring or see a stale value.
"""

import logging
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch.nn import functional

from layerfeed.checkpoint.tensors import elements_spanned
from layerfeed.common.errors import LayerfeedError
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.common.sizes import format_size
from layerfeed.weights.kernels import dispatch
from layerfeed.weights.provider import WeightState
from layerfeed.weights.recipes.evaluation import private_copy
from layerfeed.weights.recipes.graph import Constant, Recipe, Step, aten, shares_memory
from layerfeed.weights.recipes.symbolic import Symbolic
from layerfeed.weights.specs import Piece, WeightSpec

log = logging.getLogger("layerfeed")
Tensor = torch.Tensor

_DESCRIPTIONS = frozenset(
    [
        getattr(Tensor, name).__get__
        for name in ("shape", "dtype", "device", "ndim", "requires_grad")
    ]
    + [Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point]
)
# They take a second tensor, but may return a view of the weight or change it.
_MAY_ALIAS = frozenset(
    ("__getitem__", "__setitem__", "to", "type_as", "view_as", "expand_as", "reshape_as", "narrow")
) | {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")}
# torch refuses these for a tensor without storage.
_NEED_STORAGE = frozenset((Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__))
_COMMON = frozenset((functional.linear, Tensor.mul, Tensor.__mul__, torch.addmm))


class Streamed(Symbolic):
    state: WeightState

    def __init__(self, *_: object) -> None:
        # C++ code that asks for its address gets an error, and not a null pointer to read from.
        torch._C._set_throw_on_mutable_data_ptr(self)

    @classmethod
    def of(cls, weight: WeightState) -> Self:
        return cls(weight, (), weight.recipe.meta, weight.provider.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Streamed({self.state.name}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(repr(self), spec)

    def _refuse_saving(self, *_: Any) -> Any:
        raise LayerfeedError(
            f"{self.state.name} is streamed, so it cannot be pickled or saved. "
            "Its `.clone()` is an ordinary tensor."
        )

    __reduce_ex__ = storage = untyped_storage = _refuse_saving

    def __deepcopy__(self, memo: Any) -> Tensor:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(self.clone(), False) if is_parameter else self.clone()

    def data_ptr(self) -> int:
        """For kernels that bypass torch's dispatcher: a copy that outlasts their launch."""
        # They will go by this tensor's strides, so the copy has its gaps and its repeats.
        span = elements_spanned(tuple(self.shape), self.stride())
        copy = self.as_strided((span,), (1,)).clone()
        self.state.provider.pipeline.hold(copy)
        return copy.data_ptr()

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _COMMON and not kwargs and (kept := _with_kept_values(args)):
            return func(*kept)
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _DESCRIPTIONS:
                return func(*args, **kwargs)
            if func in _NEED_STORAGE:
                copy = func(args[0].clone(), *args[1:], **kwargs)
                if hasattr(copy, "setflags"):
                    copy.setflags(write=False)  # A write would be lost.
                return copy
            if func is Tensor.__getitem__ and _is_row_lookup(*args):
                table, ids = args
                ids = ids.where(ids >= 0, ids + len(table)).to(table.device)
                return cls._compute(functional.embedding, (ids, table), {})
            if _is_plain_use(func, args, kwargs):
                # Here, and not below the dispatcher, torch picks the kernels that it always would.
                return cls._compute(func, args, kwargs)
            with torch.inference_mode(False), torch.no_grad():
                return func(*args, **kwargs)

    def _holding(self, value: Tensor) -> Self:
        found = WeightSpec(self.state.name, Constant(value), self.state.needs_grad)
        return self.of(WeightState(self.state.provider, found, [Piece(found.recipe)]))

    def _as_argument(self) -> Recipe:
        return Constant(self.clone())

    def _edit(self, *arguments: Any) -> Self:
        pipeline = self.state.provider.pipeline
        # Another call must not find the model half way through changing its weights.
        with (
            pipeline.turn(),
            pipeline.scheduler.without_parking(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            return super()._edit(*arguments)

    @classmethod
    def _compute(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weights: list[Streamed] = leaves((args, kwargs), cls)
        main = max(weights, key=lambda tensor: tensor.meta.numel())
        with main.state.provider.pipeline.turn(), torch.no_grad():
            if op is functional.embedding and (rows := main._embed(*args, **kwargs)) is not None:
                return rows
            if main.state.pieces[0].value is not None and len(main.state.pieces) == 1:
                main.state.provider.pipeline.moved_on_to(main.state.pieces[0].unit)
            if (product := dispatch.multiply(main, op, args, kwargs)) is not None:
                return product

            # Only one unit is in memory for sure, so weights from the others are copied first.
            unit = place[0].unit if (place := main._place()) else None
            values = {
                id(tensor): tensor.materialize() for tensor in weights if not tensor._lies_in(unit)
            }
            lent = {id(tensor): tensor._borrow() for tensor in weights if id(tensor) not in values}
            values |= lent
            args, kwargs = map_leaves((args, kwargs), cls, lambda tensor: values[id(tensor)])
            result = op(*args, **kwargs)

            def detached(output: Tensor) -> Tensor:
                if any(shares_memory(output, value) for value in values.values()):
                    return output.clone()
                return output

            return map_leaves(result, Tensor, detached)

    def _lies_in(self, unit: object) -> bool:
        place = self._place()
        return place is not None and (place[0].unit is unit or place[0].value is not None)

    def _place(self) -> tuple[Piece, tuple[Step, ...]] | None:
        """The one piece that holds this tensor, if there is one, and the views of it."""
        pieces, views = self.state.pieces, self.views
        if len(pieces) == 1:
            return pieces[0], views
        if self.state.is_routed and views and views[0].op is aten.select.int:
            dim, expert = views[0].args
            if dim == 0:
                return pieces[expert], (Step(aten.select.int, (0, 0), {}), *views[1:])
        return None

    def _borrow(self) -> Tensor:
        place = self._place()
        assert place
        with torch.inference_mode(False), torch.no_grad():
            return self._as_loaded(self.state.provider.borrow(place[0]), place[1])

    def materialize(self) -> Tensor:
        weight, provider = self.state, self.state.provider
        with torch.inference_mode(False), torch.no_grad():
            if len(weight.pieces) > 1:
                if self._place():
                    return private_copy(self._borrow())
                if (part := self._from_some_rows()) is not None:
                    return part
                if not provider.warned_of_whole:
                    provider.warned_of_whole = True
                    size = format_size(weight.recipe.meta.nbytes)
                    log.warning(
                        "%s is needed whole, so it takes %s beyond the budget.", weight.name, size
                    )
            return self._as_loaded(provider.materialize(weight), self.views)

    def _from_some_rows(self) -> Tensor | None:
        """A view that lies within a few rows of a sliced matrix needs only those."""
        whole, view = self.state.recipe.meta, self.meta
        if (
            self.state.is_routed
            or not whole.is_contiguous()
            or view.dtype != whole.dtype
            or not view.numel()
        ):
            return None
        first, offset = divmod(int(view.storage_offset() - whole.storage_offset()), whole.shape[1])
        count = -(-(offset + elements_spanned(tuple(view.shape), view.stride())) // whole.shape[1])
        if count == len(whole):
            return None
        rows = self.state.provider.look_up(self.state, torch.arange(first, first + count))
        return rows.as_strided(view.shape, view.stride(), offset)

    def _as_loaded(self, value: Tensor, views: tuple[Step, ...]) -> Tensor:
        value = self._as_parameter(value)
        for view in views:
            value = view(value)
        return value

    def _as_parameter(self, value: Tensor) -> Tensor:
        """matmul picks its kernel by `requires_grad`. A view, since autocast would cache a leaf."""
        return value.detach().requires_grad_().view_as(value) if self.state.needs_grad else value

    def _embed(
        self,
        input: Tensor,  # noqa: A002 (torch's name)
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensor | None:
        table, provider = self.state, self.state.provider
        if max_norm is not None:
            raise LayerfeedError(
                f"{table.name} is renormalised in place (max_norm), which cannot be streamed. "
                "Load this model with transformers."
            )
        if weight is not self or self.views or not table.is_embedding:
            return None
        if isinstance(input, Streamed):
            input = input.clone()  # noqa: A001
        if input.dtype not in (torch.int32, torch.int64):
            raise RuntimeError(f"Expected indices of type Long or Int, but got {input.dtype}")
        with torch.inference_mode(False), torch.no_grad():
            if len(table.pieces) == 1 and provider.is_resident(table):
                provider.borrow(
                    table.pieces[0], one_off=()
                )  # A tied table is forecast as the head.
                return None
            return provider.look_up(table, input)

    def in_pieces(self) -> Iterator[tuple[slice, "Streamed"]]:
        """Each slice of a sliced weight, as a weight of its own."""
        for piece in self.state.pieces:
            found = WeightSpec(self.state.name, piece.recipe, self.state.needs_grad)
            part = self.of(WeightState(self.state.provider, found, [piece]))
            yield dispatch.rows_in(piece), part


def _with_kept_values(args: tuple[Any, ...]) -> list[Any] | None:
    """The short way, for weights that are in memory for good."""
    real = list(args)
    for position, tensor in enumerate(args):
        if type(tensor) is Streamed:
            pieces, pipeline = tensor.state.pieces, tensor.state.provider.pipeline
            value = pieces[0].value
            if value is None or len(pieces) > 1 or tensor.views or not pipeline.is_my_pass():
                return None
            upcaster = tensor.state.provider.upcaster
            if upcaster and position and upcaster.pays(args[position - 1], value):
                return None
            pipeline.moved_on_to(pieces[0].unit)
            real[position] = tensor._as_parameter(value)
    return None if torch.is_grad_enabled() else real


def _is_row_lookup(table: Any, ids: Any) -> bool:
    is_embedding = isinstance(table, Streamed) and table.state.is_embedding and not table.views
    return is_embedding and type(ids) is Tensor and ids.dtype in (torch.int32, torch.int64)


def _is_plain_use(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether it combines weights with other tensors into a new one."""
    if func is functional.linear or func is functional.embedding:
        return True
    name = getattr(func, "__name__", "")
    in_place = name in _MAY_ALIAS or (name.endswith("_") and not name.endswith("__"))
    if isinstance(kwargs.get("out"), Streamed) or isinstance(kwargs.get("tensor"), Streamed):
        return False
    if args and isinstance(args[0], Streamed) and (in_place or name.startswith("new_")):
        return False
    tensors = leaves((args, kwargs), Tensor)
    return 0 < sum(isinstance(tensor, Streamed) for tensor in tensors) < len(tensors)
