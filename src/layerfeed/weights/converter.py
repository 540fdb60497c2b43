"""Turning the bytes of a unit into the tensors of its pieces."""

import logging

import torch

from layerfeed.pipeline.units import Loaded, Unit
from layerfeed.weights import compat
from layerfeed.weights.recipes.evaluation import (
    Evaluator,
    HostEvaluator,
    evaluator_for,
    private_copy,
)
from layerfeed.weights.specs import Piece

log = logging.getLogger("layerfeed")


class Converter:
    """Evaluates the recipes of one model's pieces on one device."""

    def __init__(self, pieces_of_unit: dict[Unit, list[Piece]], device: torch.device) -> None:
        self.device = device
        self._pieces_of_unit = pieces_of_unit
        recipes = [piece.recipe for pieces in pieces_of_unit.values() for piece in pieces]
        self._evaluator = evaluator_for(recipes, device)
        if self._evaluator is HostEvaluator:
            log.warning(
                "%s lacks a dtype in which these weights are stored, so the CPU converts them, "
                "which is slower. A bfloat16 or 4-bit checkpoint would not need that.",
                device,
            )

    def evaluator(self, loaded: Loaded, scratch: torch.Tensor | None = None) -> Evaluator:
        """Make an evaluator over a unit's bytes. Its results may lie in those, or in `scratch`."""
        return self._evaluator(loaded.bytes_of, self.device, scratch)

    def convert(self, unit: Unit, loaded: Loaded) -> dict[object, torch.Tensor]:
        """The tensor of each of a unit's pieces, in memory of its own."""
        evaluate = self.evaluator(loaded)
        tensors: dict[object, torch.Tensor] = {}
        for piece in self._pieces_of_unit[unit]:
            tensor = evaluate(piece.recipe)
            if compat.shares_memory(tensor, loaded.memory):
                tensor = private_copy(tensor)
            tensors[piece] = tensor
        return tensors
