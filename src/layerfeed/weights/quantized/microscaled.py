"""NVFP4, MXFP4 and MXFP8 under the names that compressed-tensors gives their parts."""

import torch

from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized.builder import QuantizedBuilder, is_exponent
from layerfeed.weights.quantized.fp4 import MX_BLOCK, NV_BLOCK, mxfp4_matrix, nvfp4_matrix
from layerfeed.weights.quantized.fp8 import fp8_matrix, is_fp8

NVFP4 = "nvfp4-pack-quantized"
MXFP4 = "mxfp4-pack-quantized"
MXFP8 = "mxfp8-quantized"
BLOCK_OF = {NVFP4: NV_BLOCK, MXFP4: MX_BLOCK, MXFP8: MX_BLOCK}


def read_module(builder: QuantizedBuilder, stem: str, layout: str) -> None:
    """The activations are left as they are, so their scales are dropped."""
    if layout not in BLOCK_OF:
        raise builder.refuse(f"the format {layout}")
    name = f"{stem}.weight"
    codes = builder.take(name if layout == MXFP8 else f"{name}_packed")
    rows, length = codes.meta.shape
    columns = length if layout == MXFP8 else 2 * length
    scales = builder.take(f"{name}_scale", (rows, ceil_div(columns, BLOCK_OF[layout])))
    if layout == NVFP4 and scales.meta.dtype == torch.float8_e4m3fn:
        global_scale = builder.take(f"{name}_global_scale")
        matrix = nvfp4_matrix(builder, name, codes, scales, global_scale, divides=True)
    elif layout == MXFP4:
        matrix = mxfp4_matrix(builder, name, codes, scales)
    elif layout == MXFP8 and is_fp8(codes) and is_exponent(scales):
        matrix = fp8_matrix(builder, codes, scales, (1, MX_BLOCK))
    else:
        raise builder.refuse(f"{codes.meta.dtype} values and {scales.meta.dtype} scales in {name}")
    builder.put(name, matrix)
    for unused in ("input_global_scale", "input_scale"):
        builder.recipes.pop(f"{stem}.{unused}", None)
