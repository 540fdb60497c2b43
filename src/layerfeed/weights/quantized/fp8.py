"""FP8 weights, with a scale for each block, each row or the whole matrix."""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache, partial

import torch

from layerfeed.weights.quantized import unpacking
from layerfeed.weights.quantized.builder import (
    ONE,
    QuantizedBuilder,
    as_bytes,
    ceil_div,
    each_matrix,
    reshaped,
)
from layerfeed.weights.quantized.mxfp4 import mxfp4_matrix
from layerfeed.weights.recipes.encoding import BYTE_CODES, Encoding, scales_in, side_of_block
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe

_USUAL_BLOCK = [128, 128]
_MX_BLOCK = [1, 32]
_E8M0 = getattr(torch, "float8_e8m0fnu", None)


def read_fp8(builder: QuantizedBuilder) -> None:
    for name, weight in list(builder.recipes.items()):
        stem = name.removesuffix("weight")
        scales = [f"{name}_scale_inv", f"{name}_scale", f"{stem}scale", f"{stem}qscale_weight"]
        key = next(filter(builder.has, scales), None)
        if key is None or weight.meta.ndim not in (2, 3):
            continue
        if weight.meta.itemsize > 1:
            if key == scales[0]:
                raise builder.refuse(f"scales for the {weight.meta.dtype} tensor {name}")
            continue
        convert, scale = partial(_scaled_matrix, builder, name), builder.take(key)
        is_fused = weight.meta.ndim == 3
        builder.put(
            name, each_matrix(convert, weight, scale) if is_fused else convert(weight, scale)
        )
    # As in transformers without FP8 kernels, the activations are not quantized.
    builder.drop("activation_scale", ".input_scale", ".kv_scale", ".k_scale", ".v_scale")


def read_fbgemm(builder: QuantizedBuilder) -> None:
    """A scale for each output. Llama 4's fused experts have their outputs as columns."""
    for name in builder.stems("_scale"):
        if not name.endswith((".weight", "_proj")):
            continue
        weight = builder.take(name)
        if weight.meta.itemsize > 1 or not weight.meta.is_floating_point():
            raise builder.refuse(f"scales for the {weight.meta.dtype} tensor {name}")
        if weight.meta.ndim == 2:
            rows, columns = weight.meta.shape
            scale = builder.take(f"{name}_scale", (rows, 1), (rows,))
            builder.put(name, fp8_matrix(builder, weight, scale, (1, columns)))
            continue
        count, rows, columns = weight.meta.shape
        scale = builder.take(f"{name}_scale", (count, 1, columns), (count, columns, 1))
        builder.put(name, each_matrix(partial(fp8_matrix, builder, block=(rows, 1)), weight, scale))
    builder.drop(".input_scale_ub")


def _scaled_matrix(builder: QuantizedBuilder, name: str, weight: Recipe, scale: Recipe) -> Recipe:
    if weight.meta.dtype == torch.int8 or "float4" in str(weight.meta.dtype):
        if scale.meta.itemsize != 1:
            raise builder.refuse(f"FP4 values and {scale.meta.dtype} scales in {name}")
        return mxfp4_matrix(builder, name, weight, scale)
    if not weight.meta.is_floating_point():
        raise builder.refuse(f"{weight.meta.dtype} values in {name}")
    shape = list(weight.meta.shape)
    if scale.meta.numel() == 1:
        return fp8_matrix(builder, weight, scale, shape)
    grid = [shape[0], 1] if list(scale.meta.shape) == shape[:1] else list(scale.meta.shape)
    return fp8_matrix(builder, weight, scale, _block_of(builder, name, shape, grid))


def fp8_matrix(
    builder: QuantizedBuilder, weight: Recipe, scale: Recipe, block: Sequence[int]
) -> Recipe:
    """FP8 with a scale for each `block` of rows and columns. Scales in bytes are exponents."""
    shape = weight.meta.shape
    scale = reshaped(scale, *map(ceil_div, shape, block))
    shares = {"weight": ONE}
    if block[0] < shape[0]:
        shares["scale"] = Fraction(1, block[0])
    if scale.meta.dtype == _E8M0:
        scale = as_bytes(scale)
    codec = _codec(weight.meta.dtype, scale.meta.dtype, shape, tuple(block))
    return builder.matrix(codec, shape, {"weight": weight, "scale": scale}, shares)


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


def _block_of(builder: QuantizedBuilder, name: str, shape: list[int], grid: list[int]) -> list[int]:
    """The rows and columns that share a scale, in a matrix that has this `grid` of scales.

    Where the config declares a size, no other is guessed from the grid. Some checkpoints start
    their blocks anew at each attention head, and even blocks would take the wrong scales.
    """
    declared = builder.scheme.get("weight_block_size")
    one_row = [1, shape[1]]
    for block in (declared or _USUAL_BLOCK, one_row, _MX_BLOCK):
        if grid == list(map(ceil_div, shape, block)):
            return list(block)
    if declared:
        raise builder.refuse(
            f"scales of the shape {grid} for {name}, whose shape {shape} and weight_block_size "
            f"{list(declared)} call for {list(map(ceil_div, shape, declared))}. That is a layout "
            "of its own, such as blocks for each attention head"
        )
    if len(grid) != 2 or shape[0] % grid[0] or shape[1] % grid[1]:
        raise ValueError(f"{name} is {shape}, and its scales are {grid}")
    return [shape[0] // grid[0], shape[1] // grid[1]]


def _dequantize_fp8(height: int, width: int, parts: Parts, out: torch.Tensor) -> None:
    """Scale each block. transformers' converter misplaces or refuses those that the edge cuts."""
    scale = parts["scale"]
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    with unpacking.at_most_float32(out) as weights:
        weights.copy_(parts["weight"])  # Exact in any dtype, so only the product is rounded.
        unpacking.for_each_block(torch.Tensor.mul_, weights, scale, (height, width))
