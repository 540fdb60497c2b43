"""MXFP4: 4-bit floats, with a power of two as the scale of each block of 32."""

from functools import cache, partial

import torch

from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, as_bytes, each_matrix
from layerfeed.weights.recipes.encoding import E2M1_VALUES, Encoding
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe, Step, aten, view_of
from layerfeed.weights.recipes.rows import op_on

_MX_BLOCK_BYTES = 16
_ENCODING = Encoding("e2m1", "rows", "e8m0", 1, 2 * _MX_BLOCK_BYTES)
_ROLES = {"codes": "blocks", "scales": "scales"}
_EXPONENT_BIAS = 127
_TWICE_AS_WIDE = {2: torch.int32, 4: torch.int64, 8: torch.complex128}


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
    parts = {"blocks": as_bytes(blocks), "scales": as_bytes(scales)}
    codec = Codec(_dequantize_mxfp4, encoding=_ENCODING, roles=_ROLES)
    shape = rows, groups * 2 * _MX_BLOCK_BYTES
    return builder.matrix(codec, shape, parts, dict.fromkeys(parts, ONE))


def _dequantize_mxfp4(parts: Parts, out: torch.Tensor) -> None:
    pairs = _pairs_by_byte(out.dtype, out.device)
    indices = parts["blocks"].flatten().int()
    torch.index_select(pairs, 0, indices, out=out.view(-1).view(pairs.dtype))
    blocks = out.view(len(out), -1, 2 * _MX_BLOCK_BYTES)
    exponents = parts["scales"].int() - _EXPONENT_BIAS
    torch.ldexp(blocks, exponents[..., None], out=blocks)


@cache
def _pairs_by_byte(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The two values in each byte, as one element. It is kept, since an upload makes a GPU wait."""
    values = [*E2M1_VALUES, *(-value for value in E2M1_VALUES)]
    pairs = [value for high in values for low in values for value in (low, high)]
    return torch.tensor(pairs, dtype=dtype, device=device).view(_TWICE_AS_WIDE[dtype.itemsize])
