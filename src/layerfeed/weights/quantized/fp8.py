"""FP8 matrices, with a scale for each block, each row or the whole matrix."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache, partial

import torch

from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized import unpacking
from layerfeed.weights.quantized.builder import (
    E8M0,
    ONE,
    QuantizedBuilder,
    as_bytes,
    reshaped,
    transposed_copy,
)
from layerfeed.weights.recipes.encoding import BYTE_CODES, Encoding, scales_in, side_of_block
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe


def is_fp8(part: Recipe) -> bool:
    return str(part.meta.dtype).startswith("torch.float8_")


def share_scales_among_shards(builder: QuantizedBuilder) -> None:
    """Qwen's n-gram table is stored in shards of rows, which have one scale between them."""
    shared = set()
    for stem in builder.stems(".weight"):
        table, _, leaf = stem.rpartition(".")
        if not (leaf.startswith("shard_") and is_fp8(builder.recipes[f"{stem}.weight"])):
            continue
        scale = builder.recipes.get(f"{table}.weight_scale")
        if scale and scale.meta.numel() == 1 and not builder.has(f"{stem}.weight_scale"):
            builder.recipes[f"{stem}.weight_scale"] = scale
            shared.add(f"{table}.weight_scale")
    for name in shared:
        builder.take(name)


def fp8_matrix(
    builder: QuantizedBuilder, weight: Recipe, scale: Recipe, block: Sequence[int]
) -> Recipe:
    """FP8 with a scale for each `block` of rows and columns. Scales in bytes are exponents."""
    shape = weight.meta.shape
    scale = reshaped(scale, *map(ceil_div, shape, block))
    shares = {"weight": ONE}
    if block[0] < shape[0]:
        shares["scale"] = Fraction(1, block[0])
    if scale.meta.dtype == E8M0:
        scale = as_bytes(scale)
    codec = _codec(weight.meta.dtype, scale.meta.dtype, shape, tuple(block))
    return builder.matrix(codec, shape, {"weight": weight, "scale": scale}, shares)


def fp8_from_columns(
    builder: QuantizedBuilder, weight: Recipe, scale: Recipe, block: Sequence[int]
) -> Recipe:
    """The transpose of a matrix that has a scale for each column, each row or the whole.

    Transposing its bytes as it is used costs far less than expanding them, and lets kernels run.
    """
    return fp8_matrix(builder, transposed_copy(weight), scale, block[::-1])


@lru_cache(maxsize=256)
def _codec(
    dtype: torch.dtype, scale_dtype: torch.dtype, shape: tuple[int, ...], block: tuple[int, ...]
) -> Codec:
    codes = BYTE_CODES.get(dtype)
    scales = "e8m0" if scale_dtype == torch.uint8 else scales_in(scale_dtype)
    height, width = map(side_of_block, block, shape)
    return Codec(
        partial(_dequantize_fp8, block[0], block[1]),
        encoding=Encoding(codes, "rows", scales, height, width) if codes and scales else None,
        roles={"codes": "weight", "scales": "scale"},
    )


def _dequantize_fp8(height: int, width: int, parts: Parts, out: torch.Tensor) -> None:
    """Scale each block. transformers' converter misplaces or refuses those that the edge cuts."""
    scale = parts["scale"]
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    with unpacking.at_most_float32(out) as weights:
        weights.copy_(parts["weight"])  # Exact in any dtype, so only the product is rounded.
        unpacking.for_each_block(torch.Tensor.mul_, weights, scale, (height, width))
