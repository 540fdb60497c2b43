"""MXFP4: 4-bit floats, with a power of two as the scale of each block of 32."""

from functools import partial

import torch

from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, each_matrix
from layerfeed.weights.recipes.encoding import E2M1_VALUES, Encoding
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe, Step, aten, view_of
from layerfeed.weights.recipes.rows import op_on

_AS_BYTES = Step(aten.view.dtype, (torch.uint8,), {})
_MX_BLOCK_BYTES = 16
_ENCODING = Encoding("e2m1", "rows", "e8m0", 1, 2 * _MX_BLOCK_BYTES)
_ROLES = {"codes": "blocks", "scales": "scales"}
_EXPONENT_BIAS = 127


def read_mxfp4(builder: QuantizedBuilder) -> None:
    for stem in builder.stems("_blocks"):
        blocks = builder.take(f"{stem}_blocks")
        if blocks.meta.ndim != 4:
            raise builder.refuse(f"the shape {list(blocks.meta.shape)} for {stem}_blocks")
        scales = builder.take(f"{stem}_scales", blocks.meta.shape[:-1])
        experts = each_matrix(partial(mxfp4_matrix, builder, stem), blocks, scales)
        experts = view_of(experts, Step(aten.transpose.int, (1, 2), {}))
        contiguous = Step(aten.clone.default, (), {"memory_format": torch.contiguous_format})
        builder.put(stem, op_on(experts, contiguous))


def mxfp4_matrix(builder: QuantizedBuilder, name: str, blocks: Recipe, scales: Recipe) -> Recipe:
    rows, groups = scales.meta.shape
    if (len(blocks.meta), blocks.meta.nbytes) != (rows, rows * groups * _MX_BLOCK_BYTES):
        raise ValueError(f"{name} does not have one scale for each 32 values")
    parts = {"blocks": view_of(blocks, _AS_BYTES), "scales": view_of(scales, _AS_BYTES)}
    codec = Codec(partial(_dequantize_mxfp4, builder.dtype), encoding=_ENCODING, roles=_ROLES)
    shape = rows, groups * 2 * _MX_BLOCK_BYTES
    return builder.matrix(codec, shape, parts, dict.fromkeys(parts, ONE))


def _dequantize_mxfp4(dtype: torch.dtype, parts: Parts, shape: torch.Size) -> torch.Tensor:
    magnitudes = torch.tensor(E2M1_VALUES, dtype=dtype, device=parts["blocks"].device)
    by_code = torch.cat([magnitudes, -magnitudes])
    blocks = parts["blocks"].view(shape[0], -1, _MX_BLOCK_BYTES)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(2)  # The low half comes first.
    values = by_code[codes.int()]
    exponents = parts["scales"].int() - _EXPONENT_BIAS
    return torch.ldexp(values, exponents[..., None], out=values).view(shape)
