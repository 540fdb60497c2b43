"""About how large a model would be in int4, for `plan` to advise on."""

from transformers import PreTrainedModel

from layerfeed.models.loading.quantizable import expert_stacks, linear_layers
from layerfeed.quantizing.formats.compressed import Int4
from layerfeed.weights.recipes.graph import source_size

_BYTES_A_WEIGHT = 0.5 + 2 / 64  # With a 16-bit scale for each group.


def bytes_saved_by_int4(model: PreTrainedModel) -> int:
    """It is about zero, or less, for a model that has 4 bits already."""
    recipes = [layer.recipe for layer in linear_layers(model) if Int4().takes(layer)]
    recipes += [stack.recipe for stack in expert_stacks(model) if stack.form and not stack.is_bias]
    saved = 0.0
    for recipe in filter(None, recipes):
        saved += source_size(recipe) - recipe.meta.numel() * _BYTES_A_WEIGHT
    return round(saved)
