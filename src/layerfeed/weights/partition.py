"""Cutting a model into units no larger than a cap, from its module tree alone."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from layerfeed.models.loading.experts import find_expert_layers
from layerfeed.models.settings import Settings
from layerfeed.pipeline.units import Unit, Use
from layerfeed.weights.experts import ExpertLayer
from layerfeed.weights.recipes.evaluation import scratch_needed
from layerfeed.weights.recipes.graph import allocations_of, extents_of, is_quantized
from layerfeed.weights.recipes.rows import row_granule, rows_of
from layerfeed.weights.specs import Piece, WeightSpec, tensor_slots

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)
# Kernels work on tiles of rows, and whole tiles round as they do in the whole matrix.
_ROW_TILES = (64, 16, 4, 1)


@dataclass
class _Node:
    """A module, with the weights that it alone holds and those that it is first to share."""

    name: str
    is_list: bool
    own: list[WeightSpec] = field(default_factory=list)
    shared: list[WeightSpec] = field(default_factory=list)
    children: list["_Node"] = field(default_factory=list)

    def weights(self) -> Iterator[WeightSpec]:
        yield from self.own
        for child in self.children:
            yield from child.weights()

    def descendants(self) -> Iterator["_Node"]:
        for child in self.children:
            yield child
            yield from child.descendants()


def _grow(
    name: str, module: torch.nn.Module, weights: dict[int, WeightSpec], met: dict[WeightSpec, int]
) -> _Node:
    node = _Node(name, isinstance(module, _LISTS))
    for _, _, tensor in tensor_slots(module):
        if (weight := weights.get(id(tensor))) and weight.stored_size:
            met[weight] = met.get(weight, 0) + 1
            if len(weight.holders) == 1:
                node.own.append(weight)
            # A tied table is looked up at the start of a pass, and read whole as the head.
            elif met[weight] == (len(weight.holders) if weight.is_embedding else 1):
                node.shared.append(weight)
    for key, child in module._modules.items():
        if child is not None:
            node.children.append(_grow(f"{name}.{key}".lstrip("."), child, weights, met))
    return node


def _prelude_modules(model: Any) -> set[torch.nn.Module]:
    """The encoders and towers that `generate` runs once, before its first token."""
    if not model.can_generate():
        return set()
    modalities = ["image", "audio", *([None] if model.config.is_encoder_decoder else [])]
    stacks = []
    for modality in modalities:
        with contextlib.suppress(TypeError, AttributeError):  # Some models have their own lookup.
            stacks.append(model.get_encoder(modality) if modality else model.get_encoder())
    stacks = [
        s for s in stacks if isinstance(s, torch.nn.Module) and s not in (model, model.base_model)
    ]
    return {module for stack in stacks for module in stack.modules()}


class ModuleTree:
    """`dense_root` and `dense` leave out the experts that can be read by routing."""

    def __init__(
        self, model: torch.nn.Module, weights: dict[int, WeightSpec], settings: Settings
    ) -> None:
        self.prelude = _prelude_modules(model)
        self.weights = [weight for weight in weights.values() if weight.stored_size]
        self.expert_layers = find_expert_layers(model, weights, settings)
        self.routed = {weight for layer in self.expert_layers for weight in layer.recipes}
        self.dense = [weight for weight in self.weights if weight not in self.routed]
        self.root = _grow("", model, weights, {})
        others = {key: weight for key, weight in weights.items() if weight not in self.routed}
        self.dense_root = _grow("", model, others, {}) if self.routed else self.root


class Partition:
    """A block is one unit if it fits. Otherwise its modules are, or else slices of their rows.

    The small tensors of a block that is cut up form its companion unit, since they are used
    between the large ones. With `whole_matrices`, only tables for lookup are sliced. With
    `routing`, each expert is a unit.
    """

    def __init__(
        self, tree: ModuleTree, cap: int, *, whole_matrices: bool, routing: bool = True
    ) -> None:
        self.units: list[Unit] = []
        self.pieces: dict[WeightSpec, list[Piece]] = {}
        self.pieces_of_unit: dict[Unit, list[Piece]] = {}
        self._cap, self._whole_matrices = cap, whole_matrices
        self._prelude = tree.prelude
        self._companion: Unit | None = None
        self.entries: dict[str, Piece] = {}  # For a block, a piece of the unit that it uses first.
        self.experts: dict[ExpertLayer, list[Unit]] = {}
        self._divide_outside_blocks(tree.dense_root if routing else tree.root, is_root=True)
        for layer in tree.expert_layers:
            if routing and layer.recipes:
                self._add_experts(layer)

    def _add_experts(self, layer: ExpertLayer) -> None:
        for weight, recipes in layer.recipes.items():
            self.pieces[weight] = [
                Piece(recipe, rows=range(number, number + 1))
                for number, recipe in enumerate(recipes)
            ]
        for number in range(layer.count):
            pieces = [self.pieces[weight][number] for weight in layer.recipes]
            self._add_unit(
                f"{layer.name}[{number}]",
                pieces,
                Use.ROUTED,
                picks=layer.picks,
                choices=layer.count,
            )
        self.experts[layer] = self.units[-layer.count :]

    def _divide_outside_blocks(self, node: _Node, *, is_root: bool = False) -> None:
        family = [node, *node.descendants()]
        has_table = any(weight.is_embedding for weight in node.weights())
        if not (is_root or has_table or any(member.is_list for member in family)):
            self._divide_block(node)
            return
        for weight in node.shared + [weight for weight in node.own if weight.is_embedding]:
            self._add_alone(weight)
        self._add_group(node.name, [weight for weight in node.own if not weight.is_embedding])
        for child in node.children:
            large_table = any(w.is_embedding and w.size > self._cap for w in child.weights())
            if node.is_list and not large_table and not any(w.is_embedding for w in child.own):
                self._divide_block(child)
            else:
                self._divide_outside_blocks(child)

    def _divide_block(self, node: _Node) -> None:
        weights, first = list(node.weights()), len(self.units)
        small = [weight for weight in weights if weight.recipe.meta.ndim < 2]
        if not self._fits(weights) and self._fits(small):
            self._add(f"{node.name} (small tensors)", small, is_companion=True)
            self._companion = self.units[-1] if small else None
        self._divide_module(node)
        if weights and (self._companion or self._fits(weights)):
            self.entries[node.name] = self.pieces_of_unit[self.units[first]][0]
        self._companion = None

    def _divide_module(self, node: _Node) -> None:
        if self._fits(
            weights := [weight for weight in node.weights() if weight not in self.pieces]
        ):
            self._add(node.name, weights)
            for member in (node, *node.descendants()):
                self._add_group(member.name, member.shared)
            return
        self._add_group(node.name, [weight for weight in node.own if weight not in self.pieces])
        self._add_group(node.name, node.shared)
        for child in node.children:
            self._divide_module(child)

    def _fits(self, weights: list[WeightSpec]) -> bool:
        return sum(weight.size for weight in weights) <= self._cap

    def _add_group(self, name: str, weights: list[WeightSpec]) -> None:
        if len(weights) > 1 and self._fits(weights):
            self._add(name, weights)
            return
        for weight in weights:
            self._add_alone(weight)

    def _add_alone(self, weight: WeightSpec) -> None:
        use = Use.LOOKUP if weight.only_looked_up else self._use_of(weight)
        must_stay_whole = self._whole_matrices and use is not Use.LOOKUP
        if self._fits([weight]) or not weight.has_rows or must_stay_whole:
            self._add(weight.name, [weight], use, is_embedding=weight.is_embedding)
            return
        count = len(weight.recipe.meta)
        granule = row_granule(weight.recipe)
        most = max(granule, count * self._cap // weight.size)
        tile = next(tile for tile in (math.lcm(n, granule) for n in _ROW_TILES) if tile <= most)
        slices = -(-count // (most // tile * tile))
        step = -(-count // (slices * tile)) * tile
        self.pieces[weight] = []
        for start in range(0, count, step):
            rows = range(start, min(count, start + step))
            if (recipe := rows_of(weight.recipe, rows.start, rows.stop)) is None:
                raise AssertionError(f"the rows of {weight.name} are not all alike")
            self.pieces[weight].append(piece := Piece(recipe, rows=rows))
            self._add_unit(
                f"{weight.name}[{rows.start}:{rows.stop}]",
                [piece],
                use,
                is_embedding=weight.is_embedding,
            )

    def _use_of(self, weight: WeightSpec) -> Use:
        once = all(module in self._prelude for module, _ in weight.holders)
        return Use.ONCE if once else Use.EVERY_PASS

    def _add(
        self, name: str, weights: list[WeightSpec], use: Use | None = None, **traits: bool
    ) -> None:
        if weights:
            pieces = [Piece(weight.recipe) for weight in weights]
            self.pieces.update({w: [piece] for w, piece in zip(weights, pieces, strict=True)})
            self._add_unit(name, pieces, use or self._use_of(weights[0]), **traits)

    def _add_unit(self, name: str, pieces: list[Piece], use: Use, **traits: Any) -> None:
        scratch = sum(scratch_needed(n) for piece in pieces for n in allocations_of(piece.recipe))
        converts = scratch and not any(is_quantized(piece.recipe) for piece in pieces)
        unit = Unit(
            name,
            [extent for piece in pieces for extent in extents_of(piece.recipe)],
            scratch=scratch,
            converted_size=sum(piece.recipe.meta.nbytes for piece in pieces) if converts else 0,
            companion=self._companion,
            **traits,
            use=use,
        )
        for piece in pieces:
            piece.unit = unit
        self.units.append(unit)
        self.pieces_of_unit[unit] = pieces
