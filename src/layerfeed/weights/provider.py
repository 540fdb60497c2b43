"""Real tensors for the pieces of weights, as the model asks for them."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch

from layerfeed.common.hooks import warn_once
from layerfeed.common.sizes import format_size
from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Loaded, Unit
from layerfeed.weights.autograd import untracked
from layerfeed.weights.converter import Converter
from layerfeed.weights.kernels.matrix import StoredMatrix
from layerfeed.weights.kernels.multiplier import Multiplier, Placed
from layerfeed.weights.kernels.prepared import Prepared
from layerfeed.weights.kernels.upcast import IsFaster
from layerfeed.weights.recipes.blocks import Block
from layerfeed.weights.recipes.evaluation import Evaluator, evaluator_of_constants
from layerfeed.weights.recipes.graph import Parts, Quantized, Recipe, Step, allocations_of
from layerfeed.weights.recipes.reading import read_now
from layerfeed.weights.specs import Piece

log = logging.getLogger("layerfeed")
_MOST_HELD_IN_SILENCE = 256 << 20


class _InScratch(NamedTuple):
    """The tensors that have been made from the unit in hand."""

    loaded: Loaded
    evaluate: Evaluator
    tensors: dict[Recipe, torch.Tensor]
    blocks: dict[Piece, list[Placed]]


class Ready(NamedTuple):
    """A resident piece as operations take it. It has `blocks` if our kernels may take it too.

    `value` is marked as a parameter, and `detached` is for where autograd is on.
    """

    value: torch.Tensor
    detached: torch.Tensor
    blocks: list[Placed] | None


class WeightProvider:
    """Borrows a piece's unit from the pipeline, and replays the piece's recipe on its bytes.

    Every method but `close` needs the pipeline's turn, with autograd off. With `exact`, only
    torch's own kernels may be given the weights, and only whole ones. `ready` is where the short
    way to resident weights keeps them. In `prepared` it keeps a product for each, with the views of
    the piece that it is for.
    """

    def __init__(
        self, pipeline: Pipeline, converter: Converter, *, exact: bool, upcast_is_faster: IsFaster
    ) -> None:
        self.pipeline = pipeline
        self.device = converter.device
        self.exact = exact
        self.has_thawed = False  # Whether any weight has ever been made to require a gradient.
        self._has_warned_of_whole = False
        self._held: dict[str, int] = {}
        self.multiplier = Multiplier(self.device, pipeline.buffers.tile, upcast_is_faster)
        self._converter = converter
        self._residency = pipeline.residency
        self._lender = pipeline.lender
        self._in_scratch: _InScratch | None = None
        self._resident_blocks: dict[Piece, list[Placed]] = {}
        self.ready: dict[Piece, Ready] = {}
        self.prepared: dict[Piece, tuple[tuple[Step, ...], Prepared]] = {}

    def borrow(self, piece: Piece, one_off: Sequence[Unit] | None = None) -> torch.Tensor:
        """The piece's tensor, which may be overwritten once another piece is borrowed.

        With `one_off`, its unit and those are wanted just this once, out of the usual order.
        """
        tensor = self._residency.tensor_of(piece)
        if tensor is not None:
            return tensor
        unit = piece.unit
        if unit is None:  # It is made of constants.
            return self._keep(piece, evaluator_of_constants(self.device)(piece.recipe))
        if self._residency.converts(unit):
            self._lender.make_resident(unit, one_off)
            tensor = self._residency.tensor_of(piece)
            if tensor is None:  # Another request has changed the weight while this one waited.
                (value,) = read_now(self.pipeline.reader, [piece.recipe])
                return value.to(self.device)
            return tensor
        return self._evaluate(piece, unit, self._lender.lend(unit, one_off))

    def borrow_quantized(self, piece: Piece) -> Parts:
        """The stored parts of a quantized piece, which last as long as those of `borrow`."""
        assert piece.unit
        assert isinstance(piece.recipe, Quantized)
        loaded = self._lender.lend(piece.unit)
        return self._converter.evaluator(loaded).parts_of(piece.recipe)

    def borrow_blocks(self, piece: Piece, blocks: list[Block[Quantized]]) -> list[Placed]:
        """The stored matrices of a piece's `blocks`, which last as long as a borrowed tensor."""
        unit = piece.unit
        assert unit
        placed = self._resident_blocks.get(piece)
        if placed is not None:
            self._lender.move_on_to(unit)
            return placed
        with untracked():
            made = self._made_from(self._lender.lend(unit))
            placed = made.blocks.get(piece)
            if placed is None:
                placed = made.blocks[piece] = [_place(block, made.evaluate) for block in blocks]
        is_in_place = all(each.matrix.device_type == self.device.type for each in placed)
        if unit in self._residency and is_in_place and not piece.allocations:
            self._resident_blocks[piece] = placed
        return placed

    def borrow_part(self, piece: Piece, part: Recipe) -> torch.Tensor:
        """The value of a node in the piece's recipe, which lasts as long as a borrowed tensor."""
        assert piece.unit
        with untracked():
            made = self._made_from(self._lender.lend(piece.unit))
            if part not in made.tensors:
                made.tensors[part] = made.evaluate(part)
            return made.tensors[part]

    def is_resident(self, piece: Piece) -> bool:
        """Whether its tensor is in memory for good, so that borrowing it disturbs no other."""
        return self._residency.tensor_of(piece) is not None

    def keeps_blocks(self, piece: Piece) -> bool:
        """Whether the matrices that kernels are given for it stay where they are for good."""
        return piece in self._resident_blocks or piece in self.ready

    def move_on_to(self, piece: Piece) -> torch.Tensor | None:
        """The tensor of a resident piece, which ends the present loan. None for any other."""
        tensor = self._residency.tensor_of(piece)
        if tensor is not None and piece.unit:
            self._lender.move_on_to(piece.unit)
        return tensor

    def forget(self, piece: Piece) -> None:
        """Drop all that was made from a piece, whose recipe has changed."""
        self._residency.drop_tensor(piece)
        self._resident_blocks.pop(piece, None)
        self.ready.pop(piece, None)
        self.prepared.pop(piece, None)

    def warn_of_whole(self, what: str, size: int) -> None:
        if not self._has_warned_of_whole:
            self._has_warned_of_whole = True
            log.warning(
                "%s is needed whole, so it takes %s beyond the budget.", what, format_size(size)
            )

    def note_held(self, name: str, size: int) -> None:
        """A weight now depends on values in memory. Warn before all of a model comes to."""
        self._held[name] = max(size, self._held.get(name, 0))
        if sum(self._held.values()) > _MOST_HELD_IN_SILENCE:
            warn_once(
                "Streamed weights are being given new values, which stay in memory beyond the "
                "budget. Merging an adapter does this, as do PiSSA, OLoRA and LoftQ. Leave the "
                "adapter unmerged, and keep LoRA's default initialisation."
            )

    def close(self) -> None:
        self.pipeline.close()
        self._in_scratch = None
        self._resident_blocks.clear()
        self.ready.clear()
        self.prepared.clear()
        self.multiplier.close()

    def _evaluate(self, piece: Piece, unit: Unit, loaded: Loaded) -> torch.Tensor:
        recipe = piece.recipe
        if self._residency.keeps(unit) and not allocations_of(recipe):  # A view of resident bytes.
            return self._keep(piece, self._converter.evaluator(loaded)(recipe))
        # The scratch memory may be in use by the unit that a companion accompanies. And it has no
        # room for a packed piece, which is expanded only for an operation other than a product.
        if piece.was_packed:
            self.warn_of_whole(f"A quantized weight in {unit.name}", recipe.meta.nbytes)
        if unit.is_companion or piece.was_packed:
            return self._converter.evaluator(loaded)(recipe)
        made = self._made_from(loaded)
        if recipe not in made.tensors:
            made.tensors[recipe] = made.evaluate(recipe)
        return made.tensors[recipe]

    def _made_from(self, loaded: Loaded) -> _InScratch:
        made = self._in_scratch
        if made is None or made.loaded is not loaded:
            evaluate = self._converter.evaluator(loaded, self.pipeline.buffers.scratch)
            made = self._in_scratch = _InScratch(loaded, evaluate, {}, {})
        return made

    def _keep(self, piece: Piece, tensor: torch.Tensor) -> torch.Tensor:
        self._residency.keep_tensor(piece, tensor)
        return tensor


def _place(block: Block[Quantized], evaluate: Evaluator) -> Placed:
    matrix = StoredMatrix.quantized(block.recipe, evaluate.parts_of(block.recipe))
    return Placed(matrix, block.is_transposed, block.row, block.column)
