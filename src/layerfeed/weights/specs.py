"""The weights of a model that has no data yet, and the pieces in which they are streamed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from layerfeed.pipeline.units import Unit
from layerfeed.weights import compat
from layerfeed.weights.recipes.blocks import Block, blocks_of
from layerfeed.weights.recipes.evaluation import scratch_needed
from layerfeed.weights.recipes.graph import (
    Op,
    Quantized,
    Recipe,
    Stored,
    allocations_of,
    aten,
    is_quantized,
    source_size,
    walk,
)
from layerfeed.weights.recipes.recording import Placeholder
from layerfeed.weights.recipes.rows import rows_of

Layers = tuple[type[torch.nn.Module], ...]


@dataclass(eq=False)
class WeightSpec:
    """One tensor of the model, and each module that holds it.

    With `is_transposed`, the recipe gives its transpose, since that is what has rows in the file.
    `linear_layers` are the kinds of module that do nothing with their weight but multiply by it.
    """

    name: str
    recipe: Recipe
    is_parameter: bool
    holders: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    is_transposed: bool = False
    linear_layers: Layers = (torch.nn.Linear,)

    @cached_property
    def stored_size(self) -> int:
        return source_size(self.recipe)

    @cached_property
    def is_quantized(self) -> bool:
        return is_quantized(self.recipe)

    @cached_property
    def stays_packed(self) -> bool:
        """Whether it is quantized, and is only multiplied by, so that it is never expanded."""
        is_linear = all(isinstance(module, self.linear_layers) for module, _ in self.holders)
        return is_linear and blocks_of(self.recipe) is not None

    @cached_property
    def size(self) -> int:
        """The bytes that count against the cap on a unit."""
        is_expanded = self.is_quantized and not self.stays_packed
        return sum(allocations_of(self.recipe)) if is_expanded else self.stored_size

    @cached_property
    def has_rows(self) -> bool:
        """Whether it is a matrix that can be read, and used, some rows at a time."""
        layers = self.linear_layers
        if not self.is_transposed:
            layers = (*layers, torch.nn.Embedding)
        return (
            all(isinstance(module, layers) and name == "weight" for module, name in self.holders)
            and self.recipe.meta.ndim == 2
            and len(self.recipe.meta) > 1
            and rows_of(self.recipe, 0, 1) is not None
        )

    @cached_property
    def is_embedding(self) -> bool:
        """Whether rows of it are looked up. It may be tied to an output head as well."""
        return self.has_rows and any(isinstance(m, torch.nn.Embedding) for m, _ in self.holders)

    @cached_property
    def only_looked_up(self) -> bool:
        return self.has_rows and all(isinstance(m, torch.nn.Embedding) for m, _ in self.holders)


@dataclass(eq=False)
class Piece:
    """A whole weight, or some of its `rows`. One that is made of constants has no `unit`.

    If it has `blocks`, products use those. No room is kept to expand one that `was_packed` so when
    the model opened. An expert that is joined from plain matrices has those as its `halves`, and
    products use them where they lie.
    """

    recipe: Recipe
    unit: Unit | None = None
    rows: range | None = None
    blocks: list[Block[Quantized]] | None = None
    halves: list[Block[Stored]] | None = None
    was_packed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.was_packed = self.blocks is not None

    def change(self, recipe: Recipe) -> None:
        """Make it from another recipe. Its stored matrices are then no longer its value."""
        self.recipe, self.blocks, self.halves = recipe, None, None

    @property
    def allocations(self) -> list[int]:
        """The size of each new tensor that it takes to use it."""
        if self.halves:
            return [size for half in self.halves for size in allocations_of(half.recipe)]
        if self.blocks is None:
            return allocations_of(self.recipe)
        parts = [part for block in self.blocks for part in block.recipe.parts.values()]
        return [size for part in parts for size in allocations_of(part)]

    @property
    def scratch(self) -> int:
        """The room to keep for it. Any operation but a product still joins its halves."""
        sizes = allocations_of(self.recipe) if self.halves else self.allocations
        return sum(map(scratch_needed, sizes))

    @property
    def row_slice(self) -> slice:
        rows = self.rows or range(len(self.recipe.meta))
        return slice(rows.start, rows.stop)


def unit_of(name: str, pieces: list[Piece], **traits: Any) -> Unit:
    """Make the unit that holds these pieces, and tell them so."""
    nodes = [node for piece in pieces for node in walk(piece.recipe)]
    scratch = sum(piece.scratch for piece in pieces)
    converted_size = 0
    if scratch and not any(isinstance(node, Quantized) for node in nodes):
        converted_size = sum(piece.recipe.meta.nbytes for piece in pieces)
    extents = [node.extent for node in nodes if isinstance(node, Stored)]
    unit = Unit(name, extents, scratch=scratch, converted_size=converted_size, **traits)
    for piece in pieces:
        piece.unit = unit
    return unit


def tensor_slots(module: torch.nn.Module) -> Iterator[tuple[compat.TensorDict, str, torch.Tensor]]:
    """A module's own parameters and buffers, with the table that holds each."""
    for table in (compat.parameters_of(module), compat.buffers_of(module)):
        for name, tensor in list(table.items()):
            if tensor is not None:
                yield table, name, tensor


def find_weights(model: torch.nn.Module, linear_layers: Layers) -> dict[int, WeightSpec]:
    """The model's placeholders by their id, in the order of the module tree."""
    specs: dict[int, WeightSpec] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for table, name, tensor in tensor_slots(module):
            if not isinstance(tensor, Placeholder):
                continue
            if id(tensor) not in specs:
                recipe = tensor.recipe
                untransposed = _untransposed(recipe)
                specs[id(tensor)] = WeightSpec(
                    name=f"{path}.{name}" if path else name,
                    recipe=untransposed or recipe,
                    is_parameter=table is compat.parameters_of(module),
                    is_transposed=untransposed is not None,
                    linear_layers=linear_layers,
                )
            specs[id(tensor)].holders.append((module, name))
    return specs


def _untransposed(recipe: Recipe) -> Quantized | None:
    """The quantized matrix of which this is the transpose, as in GPTQ and AWQ."""
    is_transpose = isinstance(recipe, Op) and recipe.step.op is aten.t.default
    first = recipe.first if isinstance(recipe, Op) else None
    return first if is_transpose and isinstance(first, Quantized) else None
