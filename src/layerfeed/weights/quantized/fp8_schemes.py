"""The methods `fp8`, `mxfp8` and `fbgemm_fp8`. The first two may have FP4 experts as well."""

from functools import partial

import torch

from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized import microscaled, modelopt
from layerfeed.weights.quantized.builder import QuantizedBuilder, each_matrix, transposed_experts
from layerfeed.weights.quantized.fp4 import MX_BLOCK, mxfp4_matrix
from layerfeed.weights.quantized.fp8 import (
    fp8_from_columns,
    fp8_matrix,
    is_fp8,
    share_scales_among_shards,
)
from layerfeed.weights.recipes.graph import Recipe

Sides = tuple[int, ...]
_USUAL_BLOCK = (128, 128)


def read_fp8(builder: QuantizedBuilder) -> None:
    modelopt.read_nvfp4_beside_fp8(builder)
    if layout := builder.scheme.get("moe_quant_format"):
        for stem in builder.stems(".weight_packed"):
            microscaled.read_module(builder, stem, layout)
    share_scales_among_shards(builder)
    pairs = _take_pairs(builder)
    block = _declared_block(builder) or _common_block(pairs)
    for name, (weight, scale) in pairs.items():
        convert = partial(_scaled_matrix, builder, name, block)
        is_fused = weight.meta.ndim == 3
        builder.put(
            name, each_matrix(convert, weight, scale) if is_fused else convert(weight, scale)
        )
    # As in transformers without FP8 kernels, the activations are not quantized.
    builder.drop_activation_scales()


def read_fbgemm(builder: QuantizedBuilder) -> None:
    """A scale for each output. Llama 4's fused experts have their outputs as columns."""
    for name in builder.stems("_scale"):
        if not name.endswith((".weight", "_proj")):
            continue
        weight = builder.take(name)
        if not is_fp8(weight):
            raise builder.refuse(f"scales for the {weight.meta.dtype} tensor {name}")
        if weight.meta.ndim == 2:
            rows, columns = weight.meta.shape
            scale = builder.take(f"{name}_scale", (rows, 1), (rows,))
            builder.put(name, fp8_matrix(builder, weight, scale, (1, columns)))
            continue
        count, rows, columns = weight.meta.shape
        scale = builder.take(f"{name}_scale", (count, 1, columns), (count, columns, 1))
        experts = each_matrix(partial(fp8_from_columns, builder, block=(rows, 1)), weight, scale)
        builder.put(name, transposed_experts(experts))
    builder.drop_activation_scales()


def _take_pairs(builder: QuantizedBuilder) -> dict[str, tuple[Recipe, Recipe]]:
    """Each 1-byte weight that has a scale, and that scale."""
    pairs = {}
    for name, weight in list(builder.recipes.items()):
        if weight.meta.ndim not in (2, 3) or name in builder.expanded:
            continue
        stem = name.removesuffix("weight")
        scales = [f"{name}_scale_inv", f"{name}_scale", f"{stem}scale", f"{stem}qscale_weight"]
        key = next(filter(builder.has, scales), None)
        if key and weight.meta.itemsize == 1:
            pairs[name] = weight, builder.take(key)
        elif key == scales[0]:
            raise builder.refuse(f"scales for the {weight.meta.dtype} tensor {name}")
    return pairs


def _scaled_matrix(
    builder: QuantizedBuilder, name: str, block: Sides, weight: Recipe, scale: Recipe
) -> Recipe:
    if weight.meta.dtype == torch.int8 or "float4" in str(weight.meta.dtype):
        return mxfp4_matrix(builder, name, weight, scale)
    if not is_fp8(weight):
        raise builder.refuse(f"{weight.meta.dtype} values in {name}")
    shape, grid = weight.meta.shape, scale.meta.shape
    found = _block_of(shape, grid, block)
    if found:
        return fp8_matrix(builder, weight, scale, found)
    declared = _declared_block(builder)
    if not declared:
        raise builder.refuse(
            f"scales of the shape {list(grid)} for {name}, whose shape is {list(shape)}. The "
            "config has no weight_block_size, and no one size fits every matrix. That is a layout "
            "of its own, such as blocks for each attention head"
        )
    raise builder.refuse(
        f"scales of the shape {list(grid)} for {name}, whose shape {list(shape)} and "
        f"weight_block_size {list(block)} call for {list(map(ceil_div, shape, block))}. That is a "
        "layout of its own, such as blocks for each attention head"
    )


def _declared_block(builder: QuantizedBuilder) -> Sides:
    implied = (1, MX_BLOCK) if builder.scheme["quant_method"] == "mxfp8" else ()
    return tuple(builder.scheme.get("weight_block_size") or implied)


def _block_of(shape: Sides, grid: Sides, block: Sides) -> Sides | None:
    """The rows and columns that share a scale, if the `grid` of scales leaves no doubt."""
    if all(side == 1 for side in grid):
        return shape
    if grid == shape[:1]:
        return 1, shape[1]
    candidates = block, (1, shape[1]), (1, MX_BLOCK)
    return next((each for each in candidates if grid == tuple(map(ceil_div, shape, each))), None)


def _common_block(pairs: dict[str, tuple[Recipe, Recipe]]) -> Sides:
    """Where the config declares no block, the one size that fits the scales of every matrix.

    A matrix alone cannot tell. Some checkpoints start their blocks anew at each attention head,
    and even blocks would take the wrong scales.
    """
    layouts = {
        (weight.meta.shape[-2:], scale.meta.shape[weight.meta.ndim - 2 :])
        for weight, scale in pairs.values()
        if is_fp8(weight)
    }
    even = {
        (shape[0] // grid[0], shape[1] // grid[1])
        for shape, grid in layouts
        if len(grid) == 2 and not (shape[0] % grid[0] or shape[1] % grid[1])
    }
    for block in (_USUAL_BLOCK, *sorted(even)):
        if all(_block_of(shape, grid, block) for shape, grid in layouts):
            return block
    return _USUAL_BLOCK
