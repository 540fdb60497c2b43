"""A layer of experts, with a recipe for each expert's share of its weights."""

from dataclasses import dataclass
from typing import Any

from layerfeed.weights.recipes.graph import Recipe
from layerfeed.weights.recipes.rows import rows_of, without_needless_copies
from layerfeed.weights.specs import WeightSpec


@dataclass(eq=False)
class ExpertLayer:
    """A module with `count` experts, of which each token `picks` a few.

    `recipes` has, for each weight, a recipe for each expert. It is empty if the experts cannot be
    read apart. `router_size` is the memory for a copy of its router, or 0 if none is wanted.
    """

    name: str
    module: Any
    recipes: dict[WeightSpec, list[Recipe]]
    count: int
    picks: int
    router_size: int = 0


def recipes_by_expert(weight: WeightSpec, *, exact: bool) -> list[Recipe]:
    """A recipe for each expert in a stacked weight, or none if they cannot be read apart."""
    if len(weight.holders) > 1:
        return []
    recipes = []
    for number in range(len(weight.recipe.meta)):
        recipe = rows_of(weight.recipe, number, number + 1)
        if recipe is None:
            return []
        recipes.append(recipe if exact else without_needless_copies(recipe))
    return recipes
