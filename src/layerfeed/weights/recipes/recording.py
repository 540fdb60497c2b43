"""Placeholders that note what `from_pretrained` does to a checkpoint's tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from layerfeed.common.errors import CheckpointError
from layerfeed.common.nested import leaves, map_leaves
from layerfeed.common.sizes import format_size
from layerfeed.weights import compat
from layerfeed.weights.recipes.graph import (
    Constant,
    Op,
    Recipe,
    Step,
    Stored,
    Unset,
    aten,
    extents_of,
    is_random,
    meta_like,
)
from layerfeed.weights.recipes.symbolic import SharedRecipe, Symbolic

ReadNow = Callable[[Sequence[Recipe]], list[torch.Tensor]]
_MOST_READ_AT_OPEN = 16 << 20
_CPU = torch.device("cpu")


class _RecordedRecipe(SharedRecipe):
    def __init__(self, recipe: Recipe, read_now: ReadNow) -> None:
        super().__init__(recipe)
        self.read_now = read_now

    def change(self, recipe: Recipe) -> None:
        self.recipe = Unset(recipe.meta) if is_random(recipe) else recipe


class Placeholder(Symbolic):
    """Stands for a stored tensor while a model loads. Only small ones are ever read for that."""

    state: _RecordedRecipe

    @classmethod
    def of(cls, recipe: Recipe, read_now: ReadNow) -> Self:
        return cls(_RecordedRecipe(recipe, read_now), (), recipe.meta, _CPU)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({tuple(self.shape)}, {self.dtype})"

    def read(self) -> torch.Tensor:
        """Its value, read now."""
        return self.state.read_now([self.recipe])[0]

    def _holding(self, value: torch.Tensor) -> Self:
        return self.of(Constant(value), self.state.read_now)

    def _as_argument(self) -> Recipe:
        return self.recipe

    @classmethod
    def _compute(cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.equal.default and all(isinstance(tensor, cls) for tensor in args):
            # transformers compares a stored head with the embedding before it ties them. Left
            # untied, each is read from its own bytes, which is right whatever they hold.
            return _same_bytes(args[0].recipe, args[1].recipe)
        read_now: ReadNow = leaves((args, kwargs), cls)[0].state.read_now
        if not compat.writes_in_place(op) and (recorded := cls._record(op, args, kwargs, read_now)):
            return recorded[0]

        def read(placeholder: Placeholder) -> torch.Tensor:
            size = sum(extent.size for extent in extents_of(placeholder.recipe))
            if size > _MOST_READ_AT_OPEN:
                raise CheckpointError(
                    f"transformers needs the values of a {format_size(size)} tensor to load this "
                    f"model ({op}), so it cannot be streamed. Save it again with transformers."
                )
            return placeholder.read()

        return op(*map_leaves(args, cls, read), **map_leaves(kwargs, cls, read))

    @classmethod
    def _record(
        cls, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], read_now: ReadNow
    ) -> tuple[Any] | None:
        """The operation's result as placeholders, in a tuple of one. None if it needs values."""
        if torch.Tag.nondeterministic_seeded in op.tags or not args:
            return None
        # A recipe is replayed on whichever device computes.
        kwargs = {
            key: value for key, value in kwargs.items() if key not in ("device", "pin_memory")
        }
        frozen, named = cls._freeze((args, kwargs))
        try:
            metas, named_metas = map_leaves((frozen, named), Recipe, lambda recipe: recipe.meta)
            result = op(*metas, **named_metas)
        except (RuntimeError, NotImplementedError):
            return None

        def wrap(meta: torch.Tensor, output: int | None) -> Placeholder:
            return cls.of(Op(frozen[0], Step(op, frozen[1:], named, output), meta), read_now)

        if isinstance(result, torch.Tensor):
            return (wrap(result, None),)
        if isinstance(result, tuple | list) and all(map(torch.is_tensor, result)):
            return (type(result)(wrap(part, number) for number, part in enumerate(result)),)
        return None


def _same_bytes(one: Recipe, other: Recipe) -> bool:
    if isinstance(one, Op) and isinstance(other, Op):
        casts = one.step.op is other.step.op is compat.CAST
        return casts and one.meta.dtype == other.meta.dtype and _same_bytes(one.first, other.first)
    if isinstance(one, Stored) and isinstance(other, Stored):
        return one.extent == other.extent and one.meta.stride() == other.meta.stride()
    return False


class NoRandomWeights(TorchFunctionMode):
    """Makes placeholders of the weights that a loader would fill with random numbers.

    transformers allocates each missing or misshapen weight before it reports them. For a large
    model that would exhaust the memory.
    """

    def __init__(self, read_now: ReadNow) -> None:
        super().__init__()
        self._read_now = read_now

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.empty_like, torch.zeros_like) and args:
            like, device = args[0], torch.device(kwargs.get("device") or "meta")
            if isinstance(like, torch.nn.Parameter) and like.is_meta and device == _CPU:
                meta = meta_like(like).to(kwargs.get("dtype") or like.dtype)
                return Placeholder.of(Unset(meta), self._read_now)
        return func(*args, **kwargs)
