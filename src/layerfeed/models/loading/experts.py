"""Finding the layers of experts that can be read by routing."""

import torch

from layerfeed.models import compat
from layerfeed.models.settings import Settings
from layerfeed.weights.experts import ExpertLayer, recipes_by_expert
from layerfeed.weights.specs import WeightSpec, tensor_slots

_PICK_COUNTS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def find_expert_layers(
    model: torch.nn.Module, weights: dict[int, WeightSpec], settings: Settings
) -> list[ExpertLayer]:
    """The model's layers of experts. It is empty if the user chose a kernel that takes them all."""
    if settings.load_options.get("experts_implementation") not in (None, "eager"):
        return []
    layers = []
    for name, module in compat.expert_modules(model).items():
        own = [weights[id(t)] for _, _, t in tensor_slots(module) if id(t) in weights]
        count = max((len(w.recipe.meta) for w in own if w.recipe.meta.ndim == 3), default=0)
        stacked = [w for w in own if w.recipe.meta.shape[:1] == (count,) and w.stored_size]
        recipes = {weight: recipes_by_expert(weight, exact=settings.exact) for weight in stacked}
        if count < 2 or not all(recipes.values()):
            recipes = {}
        parent = model.get_submodule(name.rpartition(".")[0])
        picks = min(_count_picks(parent, module), count)
        layers.append(ExpertLayer(name, module, recipes, count, picks))
    return layers


def _count_picks(parent: torch.nn.Module, experts: torch.nn.Module) -> int:
    """How many experts a token picks. It only sizes the ring and estimates, so a guess will do."""
    for owner in (parent, *parent.children(), experts.config):
        for name in _PICK_COUNTS:
            count = getattr(owner, name, None)
            if type(count) is int and count > 0:
                return count
    return 2
