"""NF4 and FP4, by bitsandbytes' own CUDA kernels."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from layerfeed.weights.kernels import tiles
from layerfeed.weights.kernels.gpu.trial import Trial
from layerfeed.weights.kernels.matrix import Case, Task
from layerfeed.weights.recipes.evaluation import parts_of_rows

_ALIGNMENT = 16  # Its kernels load this many bytes of the input at a time.

TRIAL = Trial("bitsandbytes", "Run `python -m bitsandbytes` to see what it lacks, or upgrade it.")


@functools.cache
def _library() -> Any:
    """It is installed, or the checkpoint would not have opened."""
    return importlib.import_module("bitsandbytes")


def _most_fused_tokens() -> int:
    """For more, its product may expand the whole matrix, outside the budget."""
    major, minor = map(int, _library().__version__.split(".")[:2])
    return 4 if (major, minor) >= (0, 50) and not torch.version.hip else 1


def _can_expand(case: Case) -> bool:
    return case.encoding is not None and case.encoding.packing == "flat"


def _can_fuse(case: Case) -> bool:
    return _can_expand(case) and case.transposed and case.tokens <= _most_fused_tokens()


def _multiply_fused(task: Task) -> Tensor:
    matrix = task.matrix
    assert matrix.encoding
    if matrix.shape[1] % matrix.encoding.width:  # It fuses only rows of whole blocks.
        return _multiply_in_tiles(task)
    if matrix.arguments is None:
        assert matrix.recipe
        make_arguments = matrix.recipe.codec.library_arguments
        assert make_arguments
        matrix.arguments = make_arguments(matrix.parts, torch.Size(matrix.shape))
    assert isinstance(matrix.arguments, tuple)
    x = task.x.contiguous()
    if x.data_ptr() % _ALIGNMENT:
        x = x.clone()
    codes, state = matrix.arguments
    # Before 0.50, a column of codes means the transpose of the matrix.
    product: Tensor = _library().matmul_4bit(x, codes.t(), state)
    return product.float() if task.keeps_sums else product


def _multiply_in_tiles(task: Task) -> Tensor:
    recipe, parts = task.matrix.recipe, task.matrix.parts
    assert recipe
    make_arguments = recipe.codec.library_arguments
    assert make_arguments

    def expand(tile: Tensor, row: int, _: int) -> None:
        some = parts_of_rows(recipe, parts, row, row + len(tile))
        codes, state = make_arguments(some, tile.shape)
        state.dtype = tile.dtype
        _library().functional.dequantize_4bit(codes, state, out=tile)

    return tiles.in_tiles_of_rows(task, expand, recipe.granule)


KERNELS = (
    TRIAL.kernel("bitsandbytes, fused", _can_fuse, _multiply_fused, uses_tile=True),
    TRIAL.kernel("bitsandbytes, in tiles", _can_expand, _multiply_in_tiles, uses_tile=True),
)
