"""Cutting a model into units no larger than a cap, from its module tree alone."""

import math
from typing import Any

from layerfeed.pipeline.units import Unit, Use
from layerfeed.weights.experts import ExpertLayer
from layerfeed.weights.module_tree import ModuleTree, Node
from layerfeed.weights.recipes.evaluation import scratch_needed
from layerfeed.weights.recipes.graph import allocations_of, extents_of, is_quantized
from layerfeed.weights.recipes.rows import row_granule, rows_of
from layerfeed.weights.specs import Piece, WeightSpec

# Kernels work on tiles of rows, and whole tiles round as they do in the whole matrix.
_ROW_TILES = (64, 16, 4, 1)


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
        self._run_once = tree.run_once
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

    def _divide_outside_blocks(self, node: Node, *, is_root: bool = False) -> None:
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

    def _divide_block(self, node: Node) -> None:
        weights, first = list(node.weights()), len(self.units)
        small = [weight for weight in weights if weight.recipe.meta.ndim < 2]
        if not self._fits(weights) and self._fits(small):
            self._add(f"{node.name} (small tensors)", small, is_companion=True)
            self._companion = self.units[-1] if small else None
        self._divide_module(node)
        if weights and (self._companion or self._fits(weights)):
            self.entries[node.name] = self.pieces_of_unit[self.units[first]][0]
        self._companion = None

    def _divide_module(self, node: Node) -> None:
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
        once = all(module in self._run_once for module, _ in weight.holders)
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
