"""Turning pieces of weights into real tensors, as the model asks for them."""

import logging
from collections.abc import Sequence
from functools import partial

import torch

from layerfeed.pipeline.pipeline import Pipeline
from layerfeed.pipeline.units import Loaded, Unit, Use
from layerfeed.weights.kernels.upcast import Upcaster
from layerfeed.weights.recipes.evaluation import (
    Evaluator,
    HostEvaluator,
    evaluator_for,
    private_copy,
)
from layerfeed.weights.recipes.graph import (
    Constant,
    Edit,
    Parts,
    Quantized,
    Recipe,
    allocations_of,
    extents_of,
    is_random,
    shares_memory,
    walk,
)
from layerfeed.weights.recipes.reading import read_now
from layerfeed.weights.recipes.rows import rows_of
from layerfeed.weights.recipes.symbolic import SharedRecipe
from layerfeed.weights.specs import Piece, WeightSpec

log = logging.getLogger("layerfeed")
_MOST_EDITS = 16
# A request costs about as much as this many bytes, so past some count it is cheaper to read all.
_BYTES_PER_REQUEST, _FEW_ROWS = 1 << 18, 256


class WeightState(SharedRecipe):
    """A weight of the running model."""

    def __init__(self, provider: "WeightProvider", found: WeightSpec, pieces: list[Piece]) -> None:
        super().__init__(found.recipe)
        self.provider, self.pieces = provider, pieces
        self.name = found.name
        # A small table inside a block arrives with that block.
        with_block = found.only_looked_up and all(
            p.unit and p.unit.use is not Use.LOOKUP for p in pieces
        )
        self.is_embedding = found.is_embedding and not with_block
        self.is_routed = any(piece.unit and piece.unit.use is Use.ROUTED for piece in pieces)
        self.needs_grad = found.is_parameter and found.recipe.meta.is_floating_point()

    def change(self, recipe: Recipe) -> None:
        self.provider.change(self, recipe)


class WeightProvider:
    """Every method but `close` needs the pipeline's turn, with autograd off."""

    def __init__(
        self,
        pipeline: Pipeline,
        pieces_of_unit: dict[Unit, list[Piece]],
        device: torch.device,
        *,
        exact: bool,
    ) -> None:
        self.pipeline, self.device, self.exact = pipeline, device, exact
        self.warned_of_whole = False
        recipes = [piece.recipe for pieces in pieces_of_unit.values() for piece in pieces]
        self._evaluator = evaluator_for(recipes, device)
        if self._evaluator is HostEvaluator:
            log.warning(
                "%s lacks a dtype in which these weights are stored, so the CPU converts them, "
                "which is slower. A bfloat16 or 4-bit checkpoint would not need that.",
                device,
            )
        dtypes = (recipe.meta.dtype for recipe in recipes)
        self.upcaster = Upcaster(pipeline.tile, dtypes) if len(pipeline.tile) else None
        self._pieces_of_unit = pieces_of_unit
        self._converted = frozenset(pipeline.allocation.converted)
        # What has been made from the unit in hand.
        self._made_from: Loaded | None = None
        self._made: dict[Recipe, torch.Tensor] = {}
        self._evaluate: Evaluator | None = None

    def borrow(self, piece: Piece, one_off: Sequence[Unit] | None = None) -> torch.Tensor:
        """Its value, which may be overwritten once another piece is borrowed."""
        if piece.value is None and piece.unit:
            self.pipeline.wait_for(piece.unit, is_one_off=one_off is not None)
        if piece.value is not None:
            return piece.value
        if (unit := piece.unit) is None:
            piece.value = Evaluator(self._no_bytes, self.device)(piece.recipe)
            return piece.value
        if (loaded := self._acquire_in_order(unit, one_off)) is None:
            return self.borrow(piece)
        if unit in self.pipeline.resident and not allocations_of(piece.recipe):
            piece.value = self._evaluator(loaded.bytes_of, self.device)(piece.recipe)
            return piece.value
        if unit.is_companion:  # The scratch memory may be in use by the unit that it accompanies.
            return self._evaluator(loaded.bytes_of, self.device)(piece.recipe)
        if loaded is not self._made_from or self._evaluate is None:
            self._made_from, self._made = None, {}
            self._evaluate = self._evaluator(loaded.bytes_of, self.device, self.pipeline.scratch)
            self._made_from = loaded
        if piece.recipe not in self._made:
            self._made[piece.recipe] = self._evaluate(piece.recipe)
        return self._made[piece.recipe]

    def borrow_quantized(self, piece: Piece) -> Parts:
        """The parts of a quantized piece, on the same terms."""
        assert piece.unit
        assert isinstance(piece.recipe, Quantized)
        self.pipeline.wait_for(piece.unit)
        loaded = self._acquire_in_order(piece.unit)
        assert loaded
        return self._evaluator(loaded.bytes_of, self.device).parts_of(piece.recipe)

    def wait_at(self, piece: Piece, *_: object) -> None:
        """A hook for a block: calls that wait at its start hold less than those inside it."""
        if self.pipeline.scheduler.is_shared and self.pipeline.is_my_pass():
            with torch.inference_mode(False), torch.no_grad():
                self.borrow(piece)

    def materialize(self, weight: WeightState) -> torch.Tensor:
        """The whole weight, in memory that nothing overwrites."""
        if len(weight.pieces) == 1:
            return private_copy(self.borrow(weight.pieces[0]))
        meta = weight.recipe.meta
        whole = torch.empty(meta.shape, dtype=meta.dtype, device=self.device)
        for piece in weight.pieces:
            whole[_rows(piece).start : _rows(piece).stop] = self.borrow(piece)
        return whole

    def is_resident(self, weight: WeightState) -> bool:
        return all(p.unit is None or p.unit in self.pipeline.resident for p in weight.pieces)

    def look_up(self, table: WeightState, ids: torch.Tensor) -> torch.Tensor:
        """Rows of a table, reading only those unless they are most of it."""
        meta = table.recipe.meta
        wanted, positions = ids.cpu().unique(return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < len(meta):
            raise IndexError(
                f"index out of range in self: {table.name} has {len(meta)} rows, and the input "
                f"asks for row {int(wanted[0] if wanted[0] < 0 else wanted[-1])}"
            )
        rows: torch.Tensor = self.pipeline.scheduler.rendezvous(
            table, wanted, partial(self._serve, table)
        )
        if rows.is_cuda:  # Another call may have made them, on a stream that could reuse them.
            rows.record_stream(torch.cuda.current_stream(self.device))
        return rows[positions.to(self.device)]

    def _serve(self, table: WeightState, requests: list[torch.Tensor]) -> list[torch.Tensor]:
        """The rows that each of several calls wants, from one read."""
        if len(requests) == 1:
            return [self._read_rows(table, requests[0])]
        wanted, positions = torch.cat(requests).unique(return_inverse=True)
        rows = self._read_rows(table, wanted)
        return [rows[some.to(self.device)] for some in positions.split([*map(len, requests)])]

    def _read_rows(self, table: WeightState, wanted: torch.Tensor) -> torch.Tensor:
        runs = _runs(wanted.tolist())
        scan = len(runs) > max(_FEW_ROWS, table.recipe.meta.nbytes // _BYTES_PER_REQUEST)
        if runs and not scan and not self.is_resident(table):
            recipes = [rows_of(table.recipe, run.start, run.stop) for run in runs]
            if len(found := [recipe for recipe in recipes if recipe]) == len(runs):
                return torch.cat(read_now(self.pipeline.reader, found)).to(self.device)
        return self._gather(table, wanted)

    def change(self, weight: WeightState, recipe: Recipe) -> None:
        """Make an in-place change part of the recipe, so that no later read undoes it."""
        self.pipeline.release()
        recipes = [
            recipe if piece.rows is None else rows_of(recipe, piece.rows.start, piece.rows.stop)
            for piece in weight.pieces
        ]
        edits = sum(isinstance(node, Edit) for node in walk(recipe))
        streamed = all(piece.unit and piece.unit not in self._converted for piece in weight.pieces)
        repeatable = edits <= _MOST_EDITS and not is_random(recipe)
        if streamed and repeatable and all(recipes) and extents_of(recipe):
            for piece, changed in zip(weight.pieces, recipes, strict=True):
                piece.recipe, piece.value = changed or piece.recipe, None
            weight.recipe = recipe
            return

        evaluate = Evaluator(self._no_bytes, self.device)
        if isinstance(recipe, Edit) and recipe.first is weight.recipe:
            value = evaluate.edit(self.materialize(weight), recipe)
        else:
            value = evaluate(recipe)
        for piece in weight.pieces:
            piece.value = None
        weight.recipe = Constant(value)
        weight.pieces = [Piece(weight.recipe)]

    def close(self) -> None:
        self.pipeline.close()
        self._made_from, self._made, self._evaluate, self.upcaster = None, {}, None, None
        for pieces in self._pieces_of_unit.values():
            for piece in pieces:
                piece.value = None

    def _gather(self, table: WeightState, wanted: torch.Tensor) -> torch.Tensor:
        meta = table.recipe.meta
        rows = torch.empty((len(wanted), meta.shape[1]), dtype=meta.dtype, device=self.device)
        edges = [_rows(piece).start for piece in table.pieces] + [len(meta)]
        bounds = torch.searchsorted(wanted, torch.tensor(edges, dtype=wanted.dtype)).tolist()
        touched = [
            (piece, start, stop)
            for piece, start, stop in zip(table.pieces, bounds, bounds[1:], strict=False)
            if start < stop
        ]
        units = [piece.unit for piece, _, _ in touched if piece.unit]
        for number, (piece, start, stop) in enumerate(touched, 1):
            within = (wanted[start:stop] - _rows(piece).start).to(self.device)
            rows[start:stop] = self.borrow(piece, units[number:])[within]
        return rows

    def _acquire_in_order(self, unit: Unit, one_off: Sequence[Unit] | None = None) -> Loaded | None:
        for earlier in self.pipeline.due_before(unit):
            self._acquire(earlier)
        return self._acquire(unit, one_off)

    def _acquire(self, unit: Unit, one_off: Sequence[Unit] | None = None) -> Loaded | None:
        """None for a converted unit, whose pieces have their values from now on."""
        if unit.companion in self._converted:  # The pipeline cannot keep that one by itself.
            with self.pipeline.scheduler.without_parking():
                self.borrow(self._pieces_of_unit[unit.companion][0])
        loaded = self.pipeline.acquire(unit, one_off)
        if unit not in self._converted:
            return loaded
        evaluate = self._evaluator(loaded.bytes_of, self.device)
        for piece in self._pieces_of_unit[unit]:
            value = evaluate(piece.recipe)
            borrowed = shares_memory(value, loaded.memory)
            piece.value = private_copy(value) if borrowed else value
        self.pipeline.retire(unit)
        return None

    @staticmethod
    def _no_bytes(extent: object) -> torch.Tensor:
        raise AssertionError(f"a recipe outside every unit reads {extent}")


def _rows(piece: Piece) -> range:
    return piece.rows or range(len(piece.recipe.meta))


def _runs(ascending: list[int]) -> list[range]:
    runs: list[range] = []
    for row in ascending:
        if runs and runs[-1].stop == row:
            runs[-1] = range(runs[-1].start, row + 1)
        else:
            runs.append(range(row, row + 1))
    return runs
