"""Finding the layers of experts that can be read by routing."""

import torch

from layerfeed.models.settings import Settings
from layerfeed.weights.experts import ExpertLayer, recipes_by_expert
from layerfeed.weights.specs import WeightSpec, tensor_slots

_PICK_COUNTS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def find_expert_layers(
    model: torch.nn.Module, weights: dict[int, WeightSpec], settings: Settings
) -> list[ExpertLayer]:
    """None for users who chose a kernel that takes all experts at once."""
    if settings.load_options.get("experts_implementation") not in (None, "eager"):
        return []
    layers = []
    for name, module in model.named_modules():
        if not (hasattr(module, "is_concatenated") and hasattr(module.forward, "__wrapped__")):
            continue
        own = [weights[id(t)] for _, _, t in tensor_slots(module) if id(t) in weights]
        count = max((len(w.recipe.meta) for w in own if w.recipe.meta.ndim == 3), default=0)
        stacked = [w for w in own if w.recipe.meta.shape[:1] == (count,) and w.stored_size]
        recipes = {weight: recipes_by_expert(weight, exact=settings.exact) for weight in stacked}
        if count < 2 or not all(recipes.values()):
            recipes = {}
        picks = _count_picks(model.get_submodule(name.rpartition(".")[0]), module)
        layers.append(ExpertLayer(name, module, recipes, count, min(picks, count)))
    return layers


def _count_picks(parent: torch.nn.Module, experts: torch.nn.Module) -> int:
    """It only sizes the ring and the estimates, so a guess does no harm."""
    for owner in (parent, *parent.children(), experts.config):
        for name in _PICK_COUNTS:
            if type(count := getattr(owner, name, None)) is int and count > 0:
                return count
    return 2
