"""Finding the layers of experts that can be read by routing, and their routers."""

from typing import NamedTuple

import torch

from layerfeed.models import compat
from layerfeed.models.settings import Settings
from layerfeed.weights.experts import ExpertLayer, recipes_by_expert
from layerfeed.weights.specs import WeightSpec, tensor_slots

_PICK_COUNTS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class Router(NamedTuple):
    """The module that picks a layer's experts, and the `block` that holds both.

    One that `gives_scores` returns no picks, but first a score for every expert.
    """

    module: torch.nn.Module
    block: torch.nn.Module
    gives_scores: bool = False

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its own by their path, and the block's vectors, which it may be given as arguments."""
        found = {name: each for _, name, each in tensor_slots(self.block) if each.ndim == 1}
        for path, module in self.module.named_modules(prefix="router"):
            found |= {f"{path}.{name}": each for _, name, each in tensor_slots(module)}
        return found

    @property
    def size(self) -> int:
        return sum(each.numel() * each.element_size() for each in self.tensors().values())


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
        # Llama 4's own code has one product for all experts, which may round in its own way.
        is_masked = compat.takes_masked_states(module)
        needs_all = is_masked and settings.exact and not any(w.is_quantized for w in stacked)
        if count < 2 or needs_all or not all(recipes.values()):
            recipes = {}
        parent = model.get_submodule(name.rpartition(".")[0])
        picks = min(_count_picks(parent, module), count)
        layer = ExpertLayer(name, module, recipes, count, picks)
        if recipes and not settings.exact:
            layer.uses_halves = compat.experts_layout(module) is not None
        if settings.read_ahead and (router := find_router(model, layer)):
            layer.router_size = router.size
        layers.append(layer)
    return layers


def find_router(model: torch.nn.Module, layer: ExpertLayer) -> Router | None:
    """The smallest module beside the experts that has a matrix with a row for each of them.

    A wrong find costs no reads, since its guesses are measured before any is trusted.
    """
    block = model.get_submodule(layer.name.rpartition(".")[0])

    def scores_experts(module: torch.nn.Module) -> bool:
        shapes = [each.shape for each in module.parameters() if each.ndim == 2]
        return any(rows >= layer.count or columns == layer.count for rows, columns in shapes)

    others = [child for child in block.children() if child is not layer.module]
    gives_scores = compat.takes_masked_states(layer.module)
    candidates = [Router(each, block, gives_scores) for each in others if scores_experts(each)]
    return min(candidates, key=lambda router: router.size, default=None)


def _count_picks(parent: torch.nn.Module, experts: torch.nn.Module) -> int:
    """How many experts a token picks. It only sizes the ring and estimates, so a guess will do."""
    for owner in (parent, *parent.children(), getattr(experts, "config", None)):
        for name in _PICK_COUNTS:
            count = getattr(owner, name, None)
            if type(count) is int and count > 0:
                return count
    return 2
