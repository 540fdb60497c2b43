"""A recipe is a graph that says how a tensor is made from the checkpoint's bytes.

Each node has a `meta` tensor with the shape, strides and dtype of its value. Nodes of one layout
may share theirs, so it must never be changed in place.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import torch

from layerfeed.checkpoint.tensors import TensorEntry, elements_spanned
from layerfeed.common.errors import CheckpointError
from layerfeed.common.nested import leaves
from layerfeed.storage.extents import Extent
from layerfeed.weights import compat
from layerfeed.weights.recipes.encoding import Encoding, Operands

aten = torch.ops.aten
COPIES = (compat.CAST, aten.clone.default)
JOINS = (aten.cat.default, aten.stack.default)
Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_LAYOUTS_KEPT = 1024


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def shared_meta(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype
) -> torch.Tensor:
    """One meta tensor for all of a layout. Without `strides` it is row-major."""
    with torch.inference_mode(False):  # It outlives the mode in which it was first asked for.
        if strides is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


class Step(NamedTuple):
    """An aten operation on a first argument. `output` picks one of several results."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int | None = None

    def __call__(self, first: Any) -> torch.Tensor:
        if self.op is aten.as_strided.default:
            # Its offset is kept relative to `first`, whose storage may be the whole ring.
            size, stride, offset = self.args
            return first.as_strided(size, stride, first.storage_offset() + offset)  # type: ignore[no-any-return]
        result = self.op(first, *self.args, **self.kwargs)
        return result if self.output is None else result[self.output]  # type: ignore[no-any-return]

    def meta_after(self, meta: torch.Tensor) -> torch.Tensor:
        """The step on a meta tensor. Views and casts are remembered, as experts repeat them."""
        is_common = self.op in COPIES or (self.op.is_view and self.op != aten.as_strided.default)
        if meta.storage_offset() or not is_common:
            return self(meta)
        args = tuple([tuple(each) if isinstance(each, list) else each for each in self.args])
        return _meta_after(layout_of(meta), self.op, args, tuple(self.kwargs.items()), self.output)


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _meta_after(
    layout: Layout,
    op: Any,
    args: tuple[Any, ...],
    kwargs: tuple[tuple[str, Any], ...],
    output: int | None,
) -> torch.Tensor:
    with torch.inference_mode(False):
        return Step(op, args, dict(kwargs), output)(shared_meta(*layout))


@dataclass(frozen=True, eq=False, slots=True)
class Stored:
    """Bytes of the checkpoint, as they are."""

    extent: Extent
    meta: torch.Tensor

    @classmethod
    def of(cls, name: str, entry: TensorEntry) -> "Stored":
        dtype = getattr(torch, entry.dtype, None)
        if not isinstance(dtype, torch.dtype):
            raise CheckpointError(
                f"{name} in {entry.extent.file.name} has the dtype {entry.dtype}, which torch "
                f"{torch.__version__} lacks. Upgrade torch, or use another checkpoint."
            )
        return cls(entry.extent, shared_meta(entry.shape, entry.strides, dtype))

    def narrowed(self, view: torch.Tensor) -> "Stored":
        """The bytes under a view of `meta`."""
        file, offset, _ = self.extent
        meta, size = _meta_and_span(layout_of(view))
        offset += int(view.storage_offset()) * view.itemsize if size else 0
        return Stored(Extent(file, offset, size), meta)


@functools.lru_cache(maxsize=_LAYOUTS_KEPT)
def _meta_and_span(layout: Layout) -> tuple[torch.Tensor, int]:
    shape, strides, dtype = layout
    return shared_meta(*layout), elements_spanned(shape, strides) * dtype.itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    """A tensor that is held in memory, and is not in the checkpoint."""

    value: torch.Tensor

    @property
    def meta(self) -> torch.Tensor:
        return meta_like(self.value)


@dataclass(frozen=True, eq=False, slots=True)
class Unset:
    """What transformers would fill with random numbers. It has no value here."""

    meta: torch.Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """A step on `first`, which is a recipe or a list of them. Its arguments may hold more."""

    first: Any
    step: Step
    meta: torch.Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Edit:
    """`first` after an in-place step on the part of it that `views` select."""

    first: "Recipe"
    views: tuple[Step, ...]
    step: Step

    @property
    def meta(self) -> torch.Tensor:
        return self.first.meta


Parts: TypeAlias = dict[str, torch.Tensor]
Dequantize: TypeAlias = Callable[[Parts, torch.Tensor], None]
QuantizedLinear: TypeAlias = Callable[
    [torch.Tensor, Parts, torch.Size, torch.Tensor | None], torch.Tensor
]


@dataclass(frozen=True, slots=True)
class Codec:
    """The functions of a quantized format. `dequantize(parts, out)` fills a contiguous matrix.

    A format whose product is not that of that matrix also has `linear(x, parts, shape, bias)`. If
    only its activations differ, `round_inputs(x, parts)` gives those. `check(parts)` raises if the
    stored values make no sense.

    Our kernels can read one that has an `encoding`. `roles` names the part for each operand.
    `library_arguments(parts, shape)` gives what the GPU kernels of its own library take.
    """

    dequantize: Dequantize
    linear: QuantizedLinear | None = None
    round_inputs: Callable[[torch.Tensor, Parts], torch.Tensor] | None = None
    check: Callable[[Parts], None] | None = None
    encoding: Encoding | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    nested_offset: float = 0.0
    library_arguments: Callable[[Parts, torch.Size], tuple[torch.Tensor, Any]] | None = None

    def operands(self, parts: Parts) -> Operands:
        return Operands(**{role: parts[name] for role, name in self.roles.items()})


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Quantized:
    """A quantized matrix.

    `shares` says how many rows of a part belong to one row of the matrix. Every row needs the whole
    of the other parts. If it `stays_packed`, a product may use the parts and not the matrix.
    """

    codec: Codec
    parts: dict[str, "Recipe"]
    shares: Mapping[str, Fraction]
    meta: torch.Tensor
    stays_packed: bool = False

    @property
    def granule(self) -> int:
        """All parts can be cut at multiples of this many rows."""
        return math.lcm(*(share.denominator for share in self.shares.values()))

    def rows_of_part(self, name: str, start: int, stop: int) -> slice:
        share = self.shares[name]
        return slice(int(start * share), math.ceil(stop * share))


Recipe: TypeAlias = Stored | Constant | Unset | Op | Edit | Quantized


def view_of(recipe: Recipe, step: Step) -> Recipe:
    meta = step.meta_after(recipe.meta)
    return recipe.narrowed(meta) if isinstance(recipe, Stored) else Op(recipe, step, meta)


def walk(recipe: Recipe) -> Iterator[Recipe]:
    """The recipe, and all those that it is made from."""
    waiting = [recipe]
    while waiting:
        node = waiting.pop()
        yield node
        if type(node) is not Stored:
            waiting += reversed(_sources_of(node))


def _sources_of(recipe: Recipe) -> list[Recipe]:
    if isinstance(recipe, Quantized):
        return list(recipe.parts.values())
    if isinstance(recipe, (Op, Edit)):
        return leaves((recipe.first, recipe.step.args, recipe.step.kwargs), Recipe)
    return []


def is_quantized(recipe: Recipe) -> bool:
    return any(isinstance(node, Quantized) for node in walk(recipe))


def extents_of(recipe: Recipe) -> list[Extent]:
    return [node.extent for node in walk(recipe) if isinstance(node, Stored)]


def source_size(recipe: Recipe) -> int:
    """The bytes of the checkpoint that it is made from, each counted once."""
    return sum(extent.size for extent in set(extents_of(recipe)))


def joined_dim(recipe: Op) -> int:
    """The dimension of the result along which one of `JOINS` puts its parts."""
    _, args, kwargs, _ = recipe.step
    return int(args[0] if args else kwargs.get("dim", 0)) % recipe.meta.ndim


def is_random(recipe: Recipe) -> bool:
    return isinstance(recipe, Edit) and torch.Tag.nondeterministic_seeded in recipe.step.op.tags


def is_misaligned(stored: Stored) -> bool:
    """Whether its bytes must be copied before they can be viewed as its dtype."""
    return stored.extent.offset % stored.meta.itemsize != 0


def allocations_of(recipe: Recipe) -> list[int]:
    """The size of each new tensor that evaluating it makes. Empty if the bytes are the value."""
    sizes = []
    for node in walk(recipe):
        if isinstance(node, Stored):
            if is_misaligned(node):
                sizes.append(node.extent.size)
        elif isinstance(node, Op):
            if not node.step.op.is_view:
                sizes.append(node.meta.nbytes)
        elif isinstance(node, Edit | Quantized):
            sizes.append(node.meta.nbytes)
    return sizes
