"""4-bit floats. MXFP4 scales 32 of them by a power of two, and NVFP4 scales 16 by an FP8 number."""

from functools import cache, partial

import torch

from layerfeed.weights.quantized import unpacking
from layerfeed.weights.quantized.builder import (
    E8M0,
    ONE,
    QuantizedBuilder,
    as_bytes,
    cast,
    each_matrix,
    reshaped,
    transposed_experts,
)
from layerfeed.weights.recipes.encoding import E2M1_VALUES, Encoding
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe

MX_BLOCK = 32
NV_BLOCK = 16
_ROLES = {"codes": "blocks", "scales": "scales"}
_SHARES = {"blocks": ONE, "scales": ONE}
_EXPONENT_BIAS = 127
_TWICE_AS_WIDE = {2: torch.int32, 4: torch.int64, 8: torch.complex128}


def read_mxfp4(builder: QuantizedBuilder) -> None:
    """The fused experts of gpt-oss."""
    for stem in builder.stems("_blocks"):
        blocks = builder.take(f"{stem}_blocks")
        if blocks.meta.ndim != 4:
            raise builder.refuse(f"the shape {list(blocks.meta.shape)} for {stem}_blocks")
        scales = builder.take(f"{stem}_scales", blocks.meta.shape[:-1])
        experts = each_matrix(partial(mxfp4_matrix, builder, stem), blocks, scales)
        builder.put(stem, transposed_experts(experts))


def mxfp4_matrix(builder: QuantizedBuilder, name: str, blocks: Recipe, scales: Recipe) -> Recipe:
    if scales.meta.dtype not in (torch.uint8, torch.int8, E8M0):
        raise builder.refuse(f"MXFP4 values and {scales.meta.dtype} scales in {name}")
    shape = _shape_of(name, blocks, scales, MX_BLOCK)
    parts = {"blocks": as_bytes(blocks), "scales": as_bytes(scales)}
    return builder.matrix(_MXFP4, shape, parts, _SHARES)


def nvfp4_matrix(
    builder: QuantizedBuilder,
    name: str,
    blocks: Recipe,
    scales: Recipe,
    global_scale: Recipe,
    *,
    width: int = NV_BLOCK,
    divides: bool,
) -> Recipe:
    """`scales` has the bytes of FP8 numbers.

    ModelOpt multiplies them by the global scale, and compressed-tensors `divides` them by it.
    """
    if global_scale.meta.numel() != 1:
        raise builder.refuse(f"{global_scale.meta.numel()} global scales for {name}")
    shape = _shape_of(name, blocks, scales, width)
    parts = {
        "blocks": as_bytes(blocks),
        "scales": as_bytes(scales),
        "global_scale": cast(reshaped(global_scale, 1), torch.float32),
    }
    return builder.matrix(_nvfp4_codec(width, divides), shape, parts, _SHARES)


def _shape_of(name: str, blocks: Recipe, scales: Recipe, width: int) -> tuple[int, int]:
    rows, groups = scales.meta.shape
    if (blocks.meta.shape[0], 2 * blocks.meta.nbytes) != (rows, rows * groups * width):
        raise ValueError(f"{name} does not have one scale for each {width} values")
    return rows, groups * width


def _unpack(blocks: torch.Tensor, out: torch.Tensor) -> None:
    pairs = _pairs_by_byte(out.dtype, out.device)
    torch.index_select(pairs, 0, blocks.flatten().int(), out=out.view(-1).view(pairs.dtype))


def _dequantize_mxfp4(parts: Parts, out: torch.Tensor) -> None:
    _unpack(parts["blocks"], out)
    blocks = out.view(len(out), -1, MX_BLOCK)
    exponents = parts["scales"].int() - _EXPONENT_BIAS
    torch.ldexp(blocks, exponents[..., None], out=blocks)


_MXFP4 = Codec(
    _dequantize_mxfp4, encoding=Encoding("e2m1", "rows", "e8m0", 1, MX_BLOCK), roles=_ROLES
)


def _dequantize_nvfp4(width: int, divides: bool, parts: Parts, out: torch.Tensor) -> None:
    scales = _e4m3_by_byte(out.device).index_select(0, parts["scales"].flatten().int())
    scales = scales.div_(parts["global_scale"]) if divides else scales.mul_(parts["global_scale"])
    with unpacking.at_most_float32(out) as weights:
        _unpack(parts["blocks"], weights)  # Exact in any dtype, so only the product is rounded.
        weights.view(-1, width).mul_(scales[:, None])


@cache
def _nvfp4_codec(width: int, divides: bool) -> Codec:
    return Codec(
        partial(_dequantize_nvfp4, width, divides),
        encoding=Encoding("e2m1", "rows", "e4m3_divided" if divides else "e4m3", 1, width),
        roles=_ROLES | {"global_scale": "global_scale"},
    )


@cache
def _pairs_by_byte(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The two values in each byte, as one element. It is kept, since an upload makes a GPU wait."""
    values = [*E2M1_VALUES, *(-value for value in E2M1_VALUES)]
    pairs = [value for high in values for low in values for value in (low, high)]
    return torch.tensor(pairs, dtype=dtype, device=device).view(_TWICE_AS_WIDE[dtype.itemsize])


@cache
def _e4m3_by_byte(device: torch.device) -> torch.Tensor:
    """A table serves devices that have no FP8, too."""
    every_byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    return every_byte.view(torch.float8_e4m3fn).float().to(device)
