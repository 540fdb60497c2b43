"""FP8 weights, with a scale for each block, each row or the whole matrix."""

from fractions import Fraction
from functools import partial

import torch

from layerfeed.weights.quantized import unpacking
from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, ceil_div, each_matrix
from layerfeed.weights.quantized.mxfp4 import mxfp4_matrix
from layerfeed.weights.recipes.encoding import BYTE_CODES, Encoding, scales_in, side_of_block
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe, Step, aten, view_of

_USUAL_BLOCK = [128, 128]
_MX_BLOCK = [1, 32]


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


def _scaled_matrix(builder: QuantizedBuilder, name: str, weight: Recipe, scale: Recipe) -> Recipe:
    if weight.meta.dtype == torch.int8 or "float4" in str(weight.meta.dtype):
        if scale.meta.itemsize != 1:
            raise builder.refuse(f"FP4 values and {scale.meta.dtype} scales in {name}")
        return mxfp4_matrix(builder, name, weight, scale)
    if not weight.meta.is_floating_point():
        raise builder.refuse(f"{weight.meta.dtype} values in {name}")
    if scale.meta.shape == weight.meta.shape[:1]:
        scale = view_of(scale, Step(aten.unsqueeze.default, (1,), {}))
    shape, grid = weight.meta.shape, scale.meta.shape
    if scale.meta.numel() == 1:
        scale = view_of(scale, Step(aten.view.default, ([1, 1],), {}))
        block = list(shape)
        shares = {"weight": ONE}
    else:
        block = _block_of(builder, name, list(shape), list(grid))
        shares = {"weight": ONE, "scale": Fraction(1, block[0])}
    if scale.meta.dtype == getattr(torch, "float8_e8m0fnu", None):
        scale = view_of(scale, Step(aten.view.dtype, (torch.uint8,), {}))
    codes = BYTE_CODES.get(weight.meta.dtype)
    scales = "e8m0" if scale.meta.dtype == torch.uint8 else scales_in(scale.meta.dtype)
    height, width = map(side_of_block, block, shape)
    codec = Codec(
        partial(_dequantize_fp8, block[0], block[1]),
        encoding=Encoding(codes, "rows", scales, height, width) if codes and scales else None,
        roles={"codes": "weight", "scales": "scale"},
    )
    return builder.matrix(codec, shape, {"weight": weight, "scale": scale}, shares)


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
