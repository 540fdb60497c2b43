"""Reading recipes at once, outside the queues and their budgets."""

from collections.abc import Sequence

import torch

from layerfeed.pipeline.reader import Reader, fetch
from layerfeed.weights.recipes.evaluation import Evaluator
from layerfeed.weights.recipes.graph import Recipe, extents_of

_CPU = torch.device("cpu")


def read_now(reader: Reader, recipes: Sequence[Recipe]) -> list[torch.Tensor]:
    """Values on the CPU, in memory of their own."""
    loaded = fetch(reader, [extent for recipe in recipes for extent in extents_of(recipe)])
    return list(map(Evaluator(loaded.bytes_of, _CPU), recipes))
