"""A model's modules with the weights that each holds, from which its units are cut."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from layerfeed.weights import compat
from layerfeed.weights.experts import ExpertLayer
from layerfeed.weights.specs import WeightSpec, tensor_slots

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)


@dataclass
class Node:
    """A module, with the weights that it alone holds and those that it is first to share."""

    name: str
    is_list: bool
    own: list[WeightSpec] = field(default_factory=list)
    shared: list[WeightSpec] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)

    def weights(self) -> Iterator[WeightSpec]:
        """The unshared weights of this module and of those inside it."""
        yield from self.own
        for child in self.children:
            yield from child.weights()

    def descendants(self) -> Iterator["Node"]:
        for child in self.children:
            yield child
            yield from child.descendants()


class ModuleTree:
    """The weights that must be read, arranged as the model's modules hold them.

    `dense_root` and `dense` leave out the experts that can be read by routing. The modules in
    `run_once` run before a series of passes and not in each, as an encoder does.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        weights: dict[int, WeightSpec],
        expert_layers: Sequence[ExpertLayer] = (),
        run_once: Container[torch.nn.Module] = (),
    ) -> None:
        self.run_once = run_once
        self.expert_layers = expert_layers
        self.weights = [weight for weight in weights.values() if weight.stored_size]
        self.routed = {weight for layer in expert_layers for weight in layer.recipes}
        self.dense = [weight for weight in self.weights if weight not in self.routed]
        self.root = self.dense_root = _build_node("", model, weights, Counter())
        if self.routed:
            dense = {key: weight for key, weight in weights.items() if weight not in self.routed}
            self.dense_root = _build_node("", model, dense, Counter())


def _build_node(
    name: str, module: torch.nn.Module, weights: dict[int, WeightSpec], seen: Counter[WeightSpec]
) -> Node:
    node = Node(name, isinstance(module, _LISTS))
    for _, _, tensor in tensor_slots(module):
        weight = weights.get(id(tensor))
        if weight is None or not weight.stored_size:
            continue
        seen[weight] += 1
        # A tied embedding is looked up at the start of a pass, and read whole by its last holder.
        reading_holder = len(weight.holders) if weight.is_embedding else 1
        if len(weight.holders) == 1:
            node.own.append(weight)
        elif seen[weight] == reading_holder:
            node.shared.append(weight)
    for key, child in compat.children_of(module).items():
        if child is not None:
            node.children.append(_build_node(f"{name}.{key}".lstrip("."), child, weights, seen))
    return node
