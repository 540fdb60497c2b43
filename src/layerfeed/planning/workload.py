"""Timing the device on a stand-in for the model, which needs none of its weights."""

import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.devices.interface import synchronize
from layerfeed.pipeline.units import Unit, split_experts
from layerfeed.weights.partition import Partition
from layerfeed.weights.recipes.evaluation import evaluator_for, scratch_needed
from layerfeed.weights.recipes.graph import Recipe, allocations_of, extents_of
from layerfeed.weights.recipes.rows import rows_of

ENOUGH_SECONDS = 0.6  # A measurement of this length is steady.
_BEYOND_CACHES = 256 << 20
_TRANSFER_BYTES = 64 << 20
_LARGEST_CONVERSION = 32 << 20
_TOKENS_AT_ONCE = 64
# What a decoder does beside each product costs about as much as normalising this many times, and
# lending it a streamed weight as much again.
_NORMS_PER_MATRIX = 2


class Workload:
    """Stands in for decoding: one token times matrices of a typical shape.

    `weights` are meta tensors for those that a token uses, and `size` is their bytes.
    """

    def __init__(self, device: torch.device, weights: list[torch.Tensor]) -> None:
        self.size = sum(weight.nbytes for weight in weights)
        typical = _typical_matrix(weights)
        columns = typical.shape[-1]
        row_size = columns * typical.itemsize
        rows = max(1, min(typical.nbytes, _BEYOND_CACHES // 4) // row_size)
        count = max(1, min(self.size, _BEYOND_CACHES) // (rows * row_size))
        self._device = device
        self._all = torch.full((count, rows, columns), 0.01, dtype=typical.dtype, device=device)
        self._token = torch.ones_like(self._all[0, :1])
        self._matrices = itertools.cycle(self._all)
        self._owed = 0.0  # Matrices are used whole, so the excess counts towards the next call.

    def run(self, size: float, *, streamed: bool = False) -> None:
        """Compute on that many bytes of weights."""
        norms = 2 * _NORMS_PER_MATRIX if streamed else _NORMS_PER_MATRIX
        self._owed += size
        while self._owed > 0:
            matrix = next(self._matrices)
            functional.linear(self._token, matrix)
            for _ in range(norms):
                _normalize(self._token)
            self._owed -= matrix.nbytes

    def bytes_per_second(self) -> float:
        """Measure how fast one token goes through weights that are in memory."""
        size = self._all.nbytes
        return size / self._median_seconds(lambda: self.run(size))

    def seconds_per_further_token(self, size: int) -> float:
        """Measure what one more token adds to a pass over that many bytes."""
        matrix = self._all[0]
        tokens = self._token.repeat(_TOKENS_AT_ONCE, 1)
        seconds = self._median_seconds(lambda: functional.linear(tokens, matrix))
        if matrix.is_cpu:  # A run upcasts where that is faster.
            upcast = self._median_seconds(lambda: functional.linear(tokens.float(), matrix.float()))
            seconds = min(seconds, upcast)
        return seconds / _TOKENS_AT_ONCE * size / matrix.nbytes

    def transfer_bytes_per_second(self) -> float:
        """Measure copying from the host to the device."""
        pinned = self._device.type == "cuda"
        host = torch.empty(_TRANSFER_BYTES, dtype=torch.uint8, pin_memory=pinned)
        return host.nbytes / self._median_seconds(lambda: host.to(self._device))

    def _median_seconds(self, work: Callable[[], object]) -> float:
        times: list[float] = []
        while len(times) < 3 or (sum(times) < ENOUGH_SECONDS and len(times) < 40):
            times.append(_seconds(work, self._device))
        return statistics.median(times)


def weights_in(partition: Partition, units: list[Unit]) -> list[torch.Tensor]:
    """Meta tensors for the weights that these units hold, with each expert as a matrix."""
    dense, experts = split_experts(units)
    dense_units = set(dense)
    weights = [
        weight.recipe.meta
        for weight, pieces in partition.pieces.items()
        if pieces[0].unit in dense_units
    ]
    for expert in set(experts):
        weights += [piece.recipe.meta[0] for piece in partition.pieces_of_unit[expert]]
    return weights


def conversion_seconds(
    partition: Partition, units: list[Unit], allocation: Allocation, device: torch.device
) -> float:
    """Measure the casting, stacking and dequantizing that these units need in each pass.

    One weight is converted from zeros, and the others are taken to go as fast for their size.
    """
    unconverted = set(units) - set(allocation.converted)
    pieces = [piece for unit in unconverted for piece in partition.pieces_of_unit[unit]]
    recipes = [piece.recipe for piece in pieces if allocations_of(piece.recipe)]
    if not recipes:
        return 0
    sample = _sample_of(recipes)
    zeros = {
        extent: torch.zeros(extent.size, dtype=torch.uint8, device=device)
        for extent in extents_of(sample)
    }
    sample_size = sum(scratch_needed(size) for size in allocations_of(sample))
    scratch = torch.empty(sample_size, dtype=torch.uint8, device=device)
    evaluator = evaluator_for([sample], device)

    def convert() -> None:
        evaluate = evaluator(zeros.__getitem__, device, scratch)
        evaluate(sample)

    fastest = min(_seconds(convert, device) for _ in range(5))
    total_size = sum(sum(allocations_of(recipe)) for recipe in recipes)
    return fastest * total_size / sample_size


def _sample_of(recipes: list[Recipe]) -> Recipe:
    """One of the larger recipes, cut to its first rows if it would take long."""
    by_size = sorted(recipes, key=lambda recipe: recipe.meta.nbytes)
    sample = by_size[len(by_size) * 3 // 4]
    if sample.meta.nbytes <= _LARGEST_CONVERSION:
        return sample
    rows = max(1, len(sample.meta) * _LARGEST_CONVERSION // sample.meta.nbytes)
    return rows_of(sample, 0, rows) or sample


def _typical_matrix(weights: list[torch.Tensor]) -> torch.Tensor:
    """One of the larger matrices, since those take most of the time."""
    matrices = [weight for weight in weights if weight.ndim > 1 and weight.is_floating_point()]
    if not matrices:
        return torch.empty(64, 64)
    matrices.sort(key=torch.Tensor.numel)
    return matrices[len(matrices) * 2 // 3]


def _normalize(token: torch.Tensor) -> torch.Tensor:
    """Do small operations like those of a rotary embedding and an RMS norm."""
    wide = torch.cat(token.float().chunk(2, -1), -1)
    scale = (wide.pow(2).mean(-1, keepdim=True) + 1).rsqrt()
    return (wide * scale).to(token.dtype)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - began
