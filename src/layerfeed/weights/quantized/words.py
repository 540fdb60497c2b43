"""The layouts of GPTQ and AWQ: integers in words of 32 bits, stored as the transposed matrix.

They are unpacked here, since their libraries work on their own modules alone and pin torch.
"""

from fractions import Fraction
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import torch

from layerfeed.common.errors import CheckpointError
from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized import unpacking
from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, transposed
from layerfeed.weights.recipes.encoding import Codes, Encoding, Zeros, scales_in, side_of_block
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe

Layout = Literal["gptq", "gptq_v2", "awq"]  # "gptq" stores each zero point less one.
_CODES: dict[int, Codes] = {4: "int4", 8: "uint8"}
_ONES = {4: 0x11111111, 8: 0x01010101}
_ROLES = {"codes": "weight", "scales": "scales", "zeros": "zeros"}


class Settings(NamedTuple):
    """How one module is quantized. A `desc_act` of None leaves it to the module's `g_idx`."""

    layout: Layout
    bits: int
    group_size: int
    desc_act: bool | None = False

    def shape_of(self, words: Recipe) -> tuple[int, int]:
        """The inputs and the outputs."""
        rows, columns = words.meta.shape
        if self.layout == "awq":
            return rows, columns * 32 // self.bits
        return rows * 32 // self.bits, columns

    def grids_of(self, words: Recipe) -> tuple[tuple[int, int], tuple[int, int]]:
        """The shapes of the scales and of the zero points."""
        inputs, outputs = self.shape_of(words)
        count = 1 if self.group_size == -1 else ceil_div(inputs, self.group_size)
        return (count, outputs), (count, outputs * self.bits // 32)


def fits(builder: QuantizedBuilder, stem: str, settings: Settings) -> bool:
    words = builder.recipes[f"{stem}.qweight"]
    parts = [builder.recipes.get(f"{stem}.{part}") for part in ("scales", "qzeros")]
    shapes = tuple(part and part.meta.shape for part in parts)
    return words.meta.ndim == 2 and shapes == settings.grids_of(words)


def read_module(builder: QuantizedBuilder, stem: str, settings: Settings) -> None:
    if settings.bits not in ((4,) if settings.layout == "awq" else _CODES):
        raise builder.refuse(f"{settings.bits!r} bits in {stem}")
    words = builder.take(f"{stem}.qweight")
    if words.meta.dtype != torch.int32 or words.meta.ndim != 2:
        raise builder.refuse(f"{stem}.qweight in {words.meta.ndim}-dimensional {words.meta.dtype}")
    shape = settings.shape_of(words)
    of_scales, of_zeros = settings.grids_of(words)
    parts = {
        "scales": builder.take(f"{stem}.scales", of_scales),
        "zeros": builder.take(f"{stem}.qzeros", of_zeros),
        "weight": words,
    }
    if settings.layout != "awq" and (settings.desc_act or builder.has(f"{stem}.g_idx")):
        parts["groups"] = builder.take(f"{stem}.g_idx", shape[:1])
    codec, shares = _codec(settings, shape[0], parts["scales"].meta.dtype, "groups" in parts)
    builder.put(f"{stem}.weight", transposed(builder.matrix(codec, shape, parts, shares)))


@lru_cache(maxsize=256)
def _codec(
    settings: Settings, inputs: int, scale_dtype: torch.dtype, has_groups: bool
) -> tuple[Codec, dict[str, Fraction]]:
    """With the share of each part in a row."""
    layout, bits, group, desc_act = settings
    group = inputs if group == -1 else group
    shuffled = has_groups and desc_act is not False
    # With act-order any input may belong to any group, so each slice needs all the scales.
    shares = {} if shuffled else dict.fromkeys(("scales", "zeros"), Fraction(1, group))
    shares["weight"] = ONE if layout == "awq" else Fraction(bits, 32)
    if has_groups:
        shares["groups"] = ONE

    scales, height = scales_in(scale_dtype), side_of_block(group, inputs)
    if layout == "awq":
        encoding = scales and Encoding("int4", "awq", scales, height, 1, "across")
        return Codec(partial(_dequantize_awq, group), encoding=encoding, roles=_ROLES), shares
    zeros: Zeros = "across_less_one" if layout == "gptq" else "across"
    codec = Codec(
        partial(_dequantize_gptq, bits, group, shuffled, layout == "gptq"),
        check=partial(_check_groups, group, shuffled) if has_groups else None,
        encoding=scales and Encoding(_CODES[bits], "gptq", scales, height, 1, zeros, shuffled),
        roles=_ROLES | {"groups": "groups"} if shuffled else _ROLES,
    )
    return codec, shares


def _unpack_awq(words: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """One half of a word has its four even columns, and the other the odd ones."""
    if not out.is_cpu:
        by_pair = unpacking.bytes_of(words).unflatten(2, (2, 2)).transpose(2, 3)
        return out.copy_(unpacking.nibbles(by_pair, 3).flatten(1))
    # A CPU is slow at that, since the innermost loop is two long. So it takes more steps.
    halves = words.unsqueeze(-1).view(torch.int16).permute(2, 0, 1)
    apart = halves.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    for first, columns in enumerate(unpacking.nibbles(apart, 3)):
        out[:, first::2] = columns.flatten(1)
    return out


def _dequantize_awq(group: int, parts: Parts, out: torch.Tensor) -> None:
    with unpacking.at_most_float32(out) as weights:
        _unpack_awq(parts["weight"], weights)
        zeros = _unpack_awq(parts["zeros"], weights.new_empty(parts["scales"].shape))
        _scale_groups(weights, zeros, parts["scales"], group)


def _dequantize_gptq(
    bits: int, group: int, shuffled: bool, zeros_less_one: bool, parts: Parts, out: torch.Tensor
) -> None:
    zeros = parts["zeros"] + _ONES[bits] if zeros_less_one else parts["zeros"]
    zeros = unpacking.across(zeros, bits)
    with unpacking.at_most_float32(out) as weights:
        weights.copy_(unpacking.down(parts["weight"], bits))
        if shuffled:
            groups = parts["groups"].long()
            weights.sub_(zeros.index_select(0, groups))
            weights.mul_(parts["scales"].index_select(0, groups))
        else:
            _scale_groups(weights, zeros, parts["scales"], group)


def _scale_groups(
    codes: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor, group: int
) -> None:
    """Codes and their differences are exact in any dtype, so only the product is rounded."""
    unpacking.for_each_block(torch.Tensor.sub_, codes, zeros.to(codes.dtype), (group, 1))
    unpacking.for_each_block(torch.Tensor.mul_, codes, scales, (group, 1))


def _check_groups(group: int, shuffled: bool, parts: Parts) -> None:
    groups = parts["groups"]
    if shuffled:
        is_valid = bool(((groups >= 0) & (groups < len(parts["zeros"]))).all())
    else:
        in_order = torch.arange(len(groups), device=groups.device) // group
        is_valid = bool((groups - groups[0] == in_order).all())
    if not is_valid:
        raise CheckpointError(
            "A g_idx tensor does not fit the group_size and desc_act of the quantization_config. "
            "Check that config.json belongs to these weights."
        )
