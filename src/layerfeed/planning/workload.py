"""Timing the device on a stand-in for the model, which needs none of its weights."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch.nn import functional

from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.devices.interface import synchronize
from layerfeed.pipeline.units import Unit
from layerfeed.storage.extents import Extent
from layerfeed.weights.kernels.matrix import StoredMatrix
from layerfeed.weights.kernels.multiplier import Multiplier, Placed
from layerfeed.weights.kernels.upcast import is_faster_here
from layerfeed.weights.partition import Partition
from layerfeed.weights.recipes.evaluation import evaluator_for, scratch_needed, skip_checks
from layerfeed.weights.recipes.graph import (
    Quantized,
    Recipe,
    allocations_of,
    extents_of,
)
from layerfeed.weights.recipes.rows import rows_of

ENOUGH_SECONDS = 0.6  # A measurement of this length is steady.
_BEYOND_CACHES = 256 << 20
_TRANSFER_BYTES = 64 << 20
_LARGEST_CONVERSION = 32 << 20
_TOKENS_AT_ONCE = 64
_MOST_TOKENS_TIMED = 1024  # From here on, the time of a product grows in step with its tokens.
_SECONDS_FOR_A_PART = 0.2  # A job's price is the sum of many measurements.
# What a decoder does beside each product costs about as much as normalising this many times, and
# lending it a streamed weight as much again.
_NORMS_PER_MATRIX = 2


class Workload:
    """Stands in for decoding: one token times matrices of a typical shape.

    `weights` are meta tensors for those that a token uses, and `size` is their bytes once they are
    expanded. The kernels are those of a real run, with a tile of `tile_size` bytes.
    """

    def __init__(
        self, device: torch.device, weights: list[torch.Tensor], tile_size: int, *, exact: bool
    ) -> None:
        self.size = sum(weight.nbytes for weight in weights)
        typical = _typical_matrix(weights)
        columns = typical.shape[-1]
        row_size = columns * typical.itemsize
        rows = max(1, min(typical.nbytes, _BEYOND_CACHES // 4) // row_size)
        count = max(1, min(self.size, _BEYOND_CACHES) // (rows * row_size))
        self._device = device
        self._exact = exact
        tile = torch.empty(tile_size, dtype=torch.uint8, device=device)
        self._multiplier = Multiplier(device, tile, is_faster_here)
        self._all = torch.full((count, rows, columns), 0.01, dtype=typical.dtype, device=device)
        self._token = torch.ones_like(self._all[0, :1])
        self._matrices = itertools.cycle(self._all)
        self._seconds_per_byte: dict[int, float] = {}
        self._owed = 0.0  # Matrices are used whole, so the excess counts towards the next call.

    def run(self, size: float, *, streamed: bool = False) -> None:
        """Compute on that many bytes of weights."""
        norms = 2 * _NORMS_PER_MATRIX if streamed else _NORMS_PER_MATRIX
        self._owed += size
        while self._owed > 0:
            matrix = next(self._matrices)
            self._linear(self._token, matrix)
            for _ in range(norms):
                _normalize(self._token)
            self._owed -= matrix.nbytes

    @cached_property
    def bytes_per_second(self) -> float:
        """How fast one token goes through weights that are in memory. It is measured once."""
        size = self._all.nbytes
        return size / self._median_seconds(lambda: self.run(size))

    def seconds_per_further_token(self, size: int) -> float:
        """Measure what one more token adds to a pass over that many bytes."""
        matrix = self._all[0]
        tokens = self._token.repeat(_TOKENS_AT_ONCE, 1)
        seconds = self._median_seconds(lambda: self._linear(tokens, matrix))
        return seconds / _TOKENS_AT_ONCE * size / matrix.nbytes

    def seconds_per_byte(self, tokens: int) -> float:
        """How long this many tokens take for each byte of plain weights. It is measured once."""
        timed = min(tokens, _MOST_TOKENS_TIMED)
        if timed not in self._seconds_per_byte:
            x = self._token.repeat(timed, 1)
            seconds = usual_seconds(lambda: self._linear(x, next(self._matrices)), self._device)
            self._seconds_per_byte[timed] = seconds / self._all[0].nbytes
        return self._seconds_per_byte[timed] * tokens / timed

    def seconds_for_packed(self, recipes: list[Quantized], tokens: int = 1) -> float:
        """Measure how long some tokens take to go through these matrices, as they are stored.

        One of the larger ones is made of zeros, and the others are taken to go as fast for their
        size.
        """
        if not recipes:
            return 0
        sample = sorted(recipes, key=lambda recipe: recipe.meta.nbytes)[len(recipes) * 2 // 3]
        size = sum(extent.size for extent in extents_of(sample))
        evaluator = evaluator_for([sample], self._device)
        timed = min(tokens, _MOST_TOKENS_TIMED)
        matrices = []
        # The more tokens, the less it matters whether a matrix is in the CPU's caches.
        for _ in range(max(1, min(len(recipes), _BEYOND_CACHES // size // timed))):
            evaluate = evaluator(_zeros_for(sample, self._device), self._device)
            matrices.append(Placed(StoredMatrix.quantized(sample, evaluate.parts_of(sample))))
        transposed = not (sample.codec.encoding and sample.codec.encoding.rows_are_inputs)
        outputs, inputs = sample.meta.shape if transposed else sample.meta.shape[::-1]
        x = torch.ones((timed, inputs), dtype=sample.meta.dtype, device=self._device)

        def multiply() -> None:
            for matrix in matrices:
                self._multiplier.multiply(x, [matrix], outputs, None, transposed=transposed)
                for _ in range(_NORMS_PER_MATRIX):
                    _normalize(self._token)

        share = len(matrices) * sample.meta.nbytes / sum(each.meta.nbytes for each in recipes)
        return self._median_seconds(multiply) / share * tokens / timed

    def transfer_bytes_per_second(self) -> float:
        """Measure copying from the host to the device."""
        pinned = self._device.type == "cuda"
        host = torch.empty(_TRANSFER_BYTES, dtype=torch.uint8, pin_memory=pinned)
        return host.nbytes / self._median_seconds(lambda: host.to(self._device))

    def _linear(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        multiplier = self._multiplier
        if self._exact or not multiplier.takes_half(x, matrix, transposed=True):
            return functional.linear(x, matrix)
        return multiplier.multiply(x, [Placed.half(matrix)], len(matrix), None, transposed=True)

    def _median_seconds(self, work: Callable[[], object]) -> float:
        work()  # A kernel is compiled when it is first used.
        times: list[float] = []
        while len(times) < 3 or (sum(times) < ENOUGH_SECONDS and len(times) < 40):
            times.append(_seconds(work, self._device))
        return statistics.median(times)


def usual_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The mean time of some work that a job repeats, so that its slow runs count too."""
    work()  # A kernel is compiled when it is first used.
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _SECONDS_FOR_A_PART and len(times) < 100):
        times.append(_seconds(work, device))
    return statistics.mean(times)


def conversion_seconds(
    partition: Partition, units: list[Unit], allocation: Allocation, device: torch.device
) -> float:
    """Measure the casting, stacking and dequantizing that these units need in each pass.

    One weight is converted from zeros, and the others are taken to go as fast for their size.
    """
    pieces = partition.pieces_in(set(units) - set(allocation.converted))
    recipes = [piece.recipe for piece in pieces if piece.allocations and not piece.blocks]
    if not recipes:
        return 0
    sample = _sample_of(recipes)
    zeros = _zeros_for(sample, device)
    sample_size = sum(scratch_needed(size) for size in allocations_of(sample))
    scratch = torch.empty(sample_size, dtype=torch.uint8, device=device)
    evaluator = evaluator_for([sample], device)

    def convert() -> None:
        evaluate = evaluator(zeros, device, scratch)
        evaluate(sample)

    fastest = min(_seconds(convert, device) for _ in range(5))
    total_size = sum(sum(allocations_of(recipe)) for recipe in recipes)
    return fastest * total_size / sample_size


def _zeros_for(recipe: Recipe, device: torch.device) -> Callable[[Extent], torch.Tensor]:
    """Stands in for the stored bytes of a recipe."""
    skip_checks(recipe)
    zeros = {
        extent: torch.zeros(extent.size, dtype=torch.uint8, device=device)
        for extent in extents_of(recipe)
    }
    return zeros.__getitem__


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
