"""One tensor of the source, what it becomes, and the slices in which it is read."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch

from layerfeed.common.sizes import round_up
from layerfeed.quantizing.formats.interface import ROW_GRANULE, Format, Part, Shape
from layerfeed.weights.recipes.graph import Recipe, extents_of, source_size
from layerfeed.weights.recipes.rows import row_granule, rows_of

SLICE_BYTES = 8 << 20


@dataclass(frozen=True)
class Task:
    """Without `modules`, the tensor is copied under its name. With them, it is quantized.

    It is then one matrix, perhaps with a first dimension of 1, and the modules share its rows
    equally. If it `is_transposed`, they share its columns.
    """

    name: str
    recipe: Recipe
    modules: tuple[str, ...] = ()
    is_transposed: bool = False

    @classmethod
    def of_matrix(cls, name: str, recipe: Recipe, *, is_transposed: bool = False) -> Self:
        return cls(name, recipe, (name.removesuffix(".weight"),), is_transposed)

    @property
    def position(self) -> tuple[str, int]:
        """Where its first bytes lie in the source."""
        extents = extents_of(self.recipe)
        return (extents[0].file.name, extents[0].offset) if extents else ("", 0)

    @property
    def source_size(self) -> int:
        return source_size(self.recipe)

    @property
    def is_read_whole(self) -> bool:
        """Whether the first rows of its result need more than its own first rows."""
        is_matrix = self.recipe.meta.ndim == 2 and len(self.modules) == 1
        return bool(self.modules) and (self.is_transposed or not is_matrix)

    def matrices(self) -> Iterator[tuple[str, Shape]]:
        """The module and the shape of each matrix that it makes."""
        for module in self.modules:
            rows, columns = self.recipe.meta.shape[-2:]
            if self.is_transposed:
                rows, columns = columns, rows
            yield module, (rows // len(self.modules), columns)

    def parts(self, chosen: Format, dtype: torch.dtype) -> dict[str, Part]:
        """The tensors that it writes, by name."""
        if not self.modules:
            return {self.name: Part(self.recipe.meta.dtype, tuple(self.recipe.meta.shape))}
        return {
            f"{module}.{ending}": part
            for module, shape in self.matrices()
            for ending, part in chosen.parts(shape, dtype).items()
        }

    @functools.cached_property
    def slices(self) -> list[Recipe]:
        """Runs of its rows, which share no bytes. There is one if it cannot be cut."""
        recipe = self.recipe
        if self.is_read_whole or recipe.meta.nbytes <= SLICE_BYTES:
            return [recipe]
        count = len(recipe.meta)
        step = max(1, SLICE_BYTES * count // recipe.meta.nbytes)
        step = round_up(step, math.lcm(row_granule(recipe), ROW_GRANULE if self.modules else 1))
        found = [rows_of(recipe, at, min(at + step, count)) for at in range(0, count, step)]
        return [each for each in found if each] if all(found) else [recipe]
