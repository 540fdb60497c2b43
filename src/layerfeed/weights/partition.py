"""Cutting a model into units no larger than a cap, from its module tree alone."""

import math
from collections.abc import Iterable
from typing import Any

from layerfeed.pipeline.units import Unit, Use
from layerfeed.weights.experts import ExpertLayer
from layerfeed.weights.module_tree import ModuleTree, Node
from layerfeed.weights.recipes.blocks import blocks_of
from layerfeed.weights.recipes.graph import Recipe
from layerfeed.weights.recipes.rows import row_granule, rows_of
from layerfeed.weights.specs import Piece, WeightSpec, unit_of

# Kernels work on tiles of rows, and whole tiles round as they do in the whole matrix.
_ROW_TILES = (64, 16, 4, 1)


class Partition:
    """A model's units, in the order of its modules, and the pieces of weights in each.

    A block is one unit if it fits under the cap. Otherwise its modules are, or else slices of their
    rows. The small tensors of a block that is cut up form its companion unit, since they are used
    between the large ones. With `whole_matrices`, only embeddings that are merely looked up are
    sliced. With `routing`, each expert is a unit.
    """

    def __init__(
        self, tree: ModuleTree, cap: int, *, whole_matrices: bool, routing: bool = True
    ) -> None:
        self.units: list[Unit] = []
        self.pieces: dict[WeightSpec, list[Piece]] = {}
        self.pieces_of_unit: dict[Unit, list[Piece]] = {}
        self.entries: dict[str, Piece] = {}  # For a block, a piece of the unit that it uses first.
        self.experts: dict[ExpertLayer, list[Unit]] = {}
        self._cap = cap
        self._whole_matrices = whole_matrices
        self._run_once = tree.run_once
        self._companion: Unit | None = None
        self._divide_outside_blocks(tree.dense_root if routing else tree.root, is_root=True)
        for layer in tree.expert_layers:
            if routing and layer.recipes:
                self._add_experts(layer)

    def pieces_in(self, units: Iterable[Unit]) -> list[Piece]:
        return [piece for unit in units for piece in self.pieces_of_unit[unit]]

    def _divide_outside_blocks(self, node: Node, *, is_root: bool = False) -> None:
        """Go down the tree to the blocks: members of a list, or modules that hold no list."""
        has_list = any(member.is_list for member in (node, *node.descendants()))
        has_embedding = any(weight.is_embedding for weight in node.weights())
        if not (is_root or has_embedding or has_list):
            self._divide_block(node)
            return
        for weight in node.shared + [weight for weight in node.own if weight.is_embedding]:
            self._add_alone(weight)
        self._add_group(node.name, [weight for weight in node.own if not weight.is_embedding])
        for child in node.children:
            if node.is_list and not self._has_embedding_to_look_up(child):
                self._divide_block(child)
            else:
                self._divide_outside_blocks(child)

    def _has_embedding_to_look_up(self, node: Node) -> bool:
        """Whether it is an embedding, or holds one that is too large to come with its block."""
        if any(weight.is_embedding for weight in node.own):
            return True
        return any(weight.is_embedding and weight.size > self._cap for weight in node.weights())

    def _divide_block(self, node: Node) -> None:
        weights = list(node.weights())
        first_unit = len(self.units)
        small = [weight for weight in weights if weight.recipe.meta.ndim < 2]
        if small and self._fits(small) and not self._fits(weights):
            self._add_whole(f"{node.name} (small tensors)", small, is_companion=True)
            self._companion = self.units[-1]
        self._divide_module(node)
        if weights and (self._companion or self._fits(weights)):
            self.entries[node.name] = self.pieces_of_unit[self.units[first_unit]][0]
        self._companion = None

    def _divide_module(self, node: Node) -> None:
        weights = [weight for weight in node.weights() if weight not in self.pieces]
        if self._fits(weights):
            self._add_whole(node.name, weights)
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
        """Add them as one unit if they fit, and else one by one."""
        if len(weights) > 1 and self._fits(weights):
            self._add_whole(name, weights)
            return
        for weight in weights:
            self._add_alone(weight)

    def _add_alone(self, weight: WeightSpec) -> None:
        """Add a weight as one unit, or as a unit for each slice of its rows."""
        use = Use.LOOKUP if weight.only_looked_up else self._use_of(weight)
        must_stay_whole = self._whole_matrices and use is not Use.LOOKUP
        if self._fits([weight]) or not weight.has_rows or must_stay_whole:
            self._add_whole(weight.name, [weight], use, is_embedding=weight.is_embedding)
            return
        self.pieces[weight] = []
        for rows in self._row_ranges(weight):
            recipe = rows_of(weight.recipe, rows.start, rows.stop)
            assert recipe, f"the rows of {weight.name} are not all alike"
            piece = _piece_of(weight, recipe, rows)
            self.pieces[weight].append(piece)
            name = f"{weight.name}[{rows.start}:{rows.stop}]"
            self._add_unit(name, [piece], use, is_embedding=weight.is_embedding)

    def _row_ranges(self, weight: WeightSpec) -> list[range]:
        """As few slices as fit under the cap, of about equal size, each made of whole tiles."""
        count = len(weight.recipe.meta)
        granule = row_granule(weight.recipe)
        most_rows = max(granule, count * self._cap // weight.size)
        tiles = (math.lcm(rows, granule) for rows in _ROW_TILES)
        tile = next(tile for tile in tiles if tile <= most_rows)
        slices = math.ceil(count / (most_rows // tile * tile))
        step = math.ceil(count / (slices * tile)) * tile
        return [range(start, min(count, start + step)) for start in range(0, count, step)]

    def _add_experts(self, layer: ExpertLayer) -> None:
        self.pieces |= layer.pieces
        self.pieces_of_unit |= layer.units
        self.experts[layer] = list(layer.units)
        self.units += layer.units

    def _use_of(self, weight: WeightSpec) -> Use:
        runs_once = all(module in self._run_once for module, _ in weight.holders)
        return Use.ONCE if runs_once else Use.EVERY_PASS

    def _add_whole(
        self, name: str, weights: list[WeightSpec], use: Use | None = None, **traits: bool
    ) -> None:
        """Add one unit in which each weight is one piece."""
        if not weights:
            return
        for weight in weights:
            self.pieces[weight] = [_piece_of(weight, weight.recipe)]
        pieces = [self.pieces[weight][0] for weight in weights]
        self._add_unit(name, pieces, use or self._use_of(weights[0]), **traits)

    def _add_unit(self, name: str, pieces: list[Piece], use: Use, **traits: Any) -> None:
        unit = unit_of(name, pieces, use=use, companion=self._companion, **traits)
        self.units.append(unit)
        self.pieces_of_unit[unit] = pieces


def _piece_of(weight: WeightSpec, recipe: Recipe, rows: range | None = None) -> Piece:
    return Piece(recipe, rows=rows, blocks=blocks_of(recipe) if weight.stays_packed else None)
