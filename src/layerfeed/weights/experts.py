"""A layer of experts, with a recipe for each expert's share of its weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from layerfeed.pipeline.units import Unit, Use
from layerfeed.weights.recipes.blocks import blocks_of, matrices_of
from layerfeed.weights.recipes.graph import Recipe, Stored
from layerfeed.weights.recipes.rows import each_row
from layerfeed.weights.specs import Piece, WeightSpec, unit_of


@dataclass(eq=False)
class ExpertLayer:
    """A module with `count` experts, of which each token `picks` a few.

    `recipes` has, for each weight, a recipe for each expert. It is empty if the experts cannot be
    read apart. `router_size` is the memory for a copy of its router, or 0 if none is wanted. If it
    `uses_halves`, its products go through `multiply_expert`, and need no joined weights.
    """

    name: str
    module: Any
    recipes: dict[WeightSpec, list[Recipe]]
    count: int
    picks: int
    router_size: int = 0
    uses_halves: bool = False

    @cached_property
    def pieces(self) -> dict[WeightSpec, list[Piece]]:
        """Each expert's share of each weight. No budget changes them, so they are made once."""
        return {
            weight: [self._piece(weight, *each) for each in enumerate(recipes)]
            for weight, recipes in self.recipes.items()
        }

    @cached_property
    def units(self) -> dict[Unit, list[Piece]]:
        """A unit for each expert, with its pieces."""
        traits = {"picks": self.picks, "choices": self.count, "router_size": self.router_size}
        units = {}
        for number, pieces in enumerate(map(list, zip(*self.pieces.values(), strict=True))):
            units[unit_of(f"{self.name}[{number}]", pieces, use=Use.ROUTED, **traits)] = pieces
        return units

    def _piece(self, weight: WeightSpec, number: int, recipe: Recipe) -> Piece:
        rows = range(number, number + 1)
        if weight.is_quantized:
            return Piece(recipe, rows=rows, blocks=blocks_of(recipe))
        matrices = matrices_of(recipe, Stored) if self.uses_halves else None
        return Piece(recipe, rows=rows, halves=matrices if matrices and len(matrices) > 1 else None)


def recipes_by_expert(weight: WeightSpec, *, exact: bool) -> list[Recipe]:
    """A recipe for each expert in a stacked weight, or none if they cannot be read apart."""
    if len(weight.holders) > 1:
        return []
    return each_row(weight.recipe, exact=exact) or []
