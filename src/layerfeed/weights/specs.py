"""The weights of a skeleton, and the pieces in which they are streamed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from transformers.pytorch_utils import Conv1D

from layerfeed.pipeline.units import Unit
from layerfeed.weights.recipes.graph import (
    Op,
    Quantized,
    Recipe,
    allocations_of,
    aten,
    extents_of,
    is_quantized,
)
from layerfeed.weights.recipes.recording import Placeholder
from layerfeed.weights.recipes.rows import rows_of

TensorDict = dict[str, torch.Tensor | None]


@dataclass(eq=False)
class WeightSpec:
    """One tensor of the skeleton, and each module that holds it.

    With `is_transposed`, the recipe gives its transpose, since that is what has rows in the file.
    """

    name: str
    recipe: Recipe
    is_parameter: bool
    holders: list[tuple[torch.nn.Module, str]] = field(default_factory=list)
    is_transposed: bool = False

    @cached_property
    def stored_size(self) -> int:
        return sum(extent.size for extent in set(extents_of(self.recipe)))

    @cached_property
    def is_quantized(self) -> bool:
        return is_quantized(self.recipe)

    @cached_property
    def size(self) -> int:
        """What counts against the cap on a unit."""
        return sum(allocations_of(self.recipe)) if self.is_quantized else self.stored_size

    @cached_property
    def has_rows(self) -> bool:
        """Whether it is a matrix that is used in a way that works on some rows at a time."""
        kinds = (torch.nn.Linear, Conv1D, *([] if self.is_transposed else [torch.nn.Embedding]))
        return (
            all(isinstance(module, kinds) and name == "weight" for module, name in self.holders)
            and self.recipe.meta.ndim == 2
            and len(self.recipe.meta) > 1
            and rows_of(self.recipe, 0, 1) is not None
        )

    @cached_property
    def is_embedding(self) -> bool:
        return self.has_rows and any(isinstance(m, torch.nn.Embedding) for m, _ in self.holders)

    @cached_property
    def only_looked_up(self) -> bool:
        return self.has_rows and all(isinstance(m, torch.nn.Embedding) for m, _ in self.holders)


@dataclass(eq=False)
class Piece:
    """A whole weight, or some of its rows. `value` is set once it is in memory for good."""

    recipe: Recipe
    unit: Unit | None = None
    rows: range | None = None
    value: torch.Tensor | None = None


def tensor_slots(module: torch.nn.Module) -> Iterator[tuple[TensorDict, str, torch.Tensor]]:
    """A module's own parameters and buffers, with the table that holds each."""
    tables: tuple[TensorDict, TensorDict] = (module._parameters, module._buffers)  # type: ignore[assignment]
    for table in tables:
        for name, tensor in list(table.items()):
            if tensor is not None:
                yield table, name, tensor


def _untransposed(recipe: Recipe) -> Recipe | None:
    if isinstance(recipe, Op) and recipe.step.op is aten.t.default:
        return recipe.first if isinstance(recipe.first, Quantized) else None
    return None


def find_weights(model: torch.nn.Module) -> dict[int, WeightSpec]:
    """By the id of their placeholder, in the order of the module tree."""
    found: dict[int, WeightSpec] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for table, name, tensor in tensor_slots(module):
            if isinstance(tensor, Placeholder):
                if id(tensor) not in found:
                    is_parameter = table is module._parameters
                    full_name = f"{path}.{name}" if path else name
                    recipe, stored = tensor.recipe, _untransposed(tensor.recipe)
                    found[id(tensor)] = WeightSpec(
                        full_name, stored or recipe, is_parameter, is_transposed=bool(stored)
                    )
                found[id(tensor)].holders.append((module, name))
    return found


def replace_placeholders(
    model: torch.nn.Module,
    weights: dict[int, WeightSpec],
    make: Callable[[WeightSpec], torch.Tensor],
    device: torch.device,
) -> None:
    """The model's other tensors move to the device."""
    installed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module in model.modules():
        for table, name, old in tensor_slots(module):
            if id(old) not in installed:
                new = old.detach()
                if found := weights.get(id(old)):
                    new = make(found).t() if found.is_transposed else make(found)
                elif not new.is_meta:
                    new = new.to(device)
                if isinstance(old, torch.nn.Parameter):
                    new = torch.nn.Parameter(new, requires_grad=False)
                installed[id(old)] = old, new  # Holding `old` keeps its id from being reused.
            table[name] = installed[id(old)][1]
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Placeholder):  # Derived from a weight while loading.
                known = installed.get(id(value))
                real = known[1] if known else value.state.read_now([value.recipe])[0].to(device)
                vars(module)[name] = real
