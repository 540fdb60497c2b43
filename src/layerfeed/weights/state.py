"""One weight of the running model: its recipe, its pieces, and changes to it."""

from collections.abc import Sequence

import torch

from layerfeed.pipeline.units import Use
from layerfeed.weights.provider import WeightProvider
from layerfeed.weights.recipes.evaluation import evaluator_of_constants, private_copy
from layerfeed.weights.recipes.graph import Constant, Edit, Recipe, extents_of, is_random, walk
from layerfeed.weights.recipes.rows import rows_of
from layerfeed.weights.recipes.symbolic import SharedRecipe
from layerfeed.weights.specs import Piece, WeightSpec

_MOST_EDITS = 16  # Each is replayed whenever the weight is read.


class WeightState(SharedRecipe):
    """What a streamed tensor and all its views share. Its methods need the pipeline's turn."""

    def __init__(self, provider: WeightProvider, spec: WeightSpec, pieces: Sequence[Piece]) -> None:
        super().__init__(spec.recipe)
        self.provider = provider
        self.pieces = pieces
        self.name = spec.name
        uses = {piece.unit.use if piece.unit else None for piece in pieces}
        # A small embedding inside a block arrives with that block.
        comes_with_block = spec.only_looked_up and not uses & {Use.LOOKUP, None}
        self.is_embedding = spec.is_embedding and not comes_with_block
        self.is_routed = Use.ROUTED in uses
        self.was_changed = False
        self.needs_grad = spec.is_parameter and spec.recipe.meta.is_floating_point()

    def with_piece(self, piece: Piece) -> "WeightState":
        """Another weight under this name, which consists of that piece alone."""
        spec = WeightSpec(self.name, piece.recipe, is_parameter=self.needs_grad)
        return WeightState(self.provider, spec, [piece])

    @property
    def will_be_resident(self) -> bool:
        """Whether none of it is read more than once."""
        residency = self.provider.pipeline.residency
        return all(piece.unit is None or residency.keeps(piece.unit) for piece in self.pieces)

    def materialize(self) -> torch.Tensor:
        """The whole weight, in memory that nothing overwrites."""
        if len(self.pieces) == 1:
            return private_copy(self.provider.borrow(self.pieces[0]))
        meta = self.recipe.meta
        whole = torch.empty(meta.shape, dtype=meta.dtype, device=self.provider.device)
        for piece in self.pieces:
            whole[piece.row_slice] = self.provider.borrow(piece)
        return whole

    def change(self, recipe: Recipe) -> None:
        """Make an in-place change last, so that no later read undoes it."""
        self.was_changed = True
        old_pieces = self.pieces
        if any(piece.unit for piece in old_pieces):
            self.provider.pipeline.lender.release()
        if recipes := self._recipes_to_replay(recipe):
            for piece, changed in zip(self.pieces, recipes, strict=True):
                piece.change(changed)
            self.recipe = recipe
        else:
            self.recipe = Constant(self._value_after(recipe))
            self.pieces = [Piece(self.recipe)]
        for piece in old_pieces:
            self.provider.forget(piece)

    def _recipes_to_replay(self, recipe: Recipe) -> list[Recipe] | None:
        """A new recipe for each piece. None if the weight must be held in memory from now on."""
        residency = self.provider.pipeline.residency
        if any(piece.unit is None or residency.converts(piece.unit) for piece in self.pieces):
            return None
        edits = sum(isinstance(node, Edit) for node in walk(recipe))
        if edits > _MOST_EDITS or is_random(recipe) or not extents_of(recipe):
            return None
        recipes = []
        for piece in self.pieces:
            rows = piece.rows
            changed = recipe if rows is None else rows_of(recipe, rows.start, rows.stop)
            if changed is None:
                return None
            recipes.append(changed)
        return recipes

    def _value_after(self, recipe: Recipe) -> torch.Tensor:
        evaluate = evaluator_of_constants(self.provider.device)
        if isinstance(recipe, Edit) and recipe.first is self.recipe:
            return evaluate.edit(self.materialize(), recipe)
        return evaluate(recipe)
