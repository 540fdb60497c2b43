"""AWQ and GPTQ: 4-bit integers, eight to a word, stored as the transposed matrix.

They are unpacked here, since their libraries work on their own modules alone and pin torch.
"""

from fractions import Fraction
from functools import partial

import torch

from layerfeed.common.errors import CheckpointError
from layerfeed.weights.quantized import unpacking
from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, ceil_div
from layerfeed.weights.recipes.encoding import Encoding, Packing, Zeros, scales_in, side_of_block
from layerfeed.weights.recipes.graph import Codec, Parts, Recipe, Step, aten, view_of

_PER_WORD = 8
_OTHER_WIDTHS = (2, 3, 5, 6, 8)
_TRANSPOSE = Step(aten.t.default, (), {})
_ROLES = {"codes": "weight", "scales": "scales", "zeros": "zeros"}


def read_awq(builder: QuantizedBuilder) -> None:
    _check_scheme(builder, ("version", "format"), ("gemm",))
    if builder.scheme.get("zero_point") is False or builder.scheme.get("backend") == "llm-awq":
        raise builder.refuse("no zero points, or the llm-awq layout")
    for stem in builder.stems(".qweight"):
        weight = _take_words(builder, stem)
        shape = len(weight.meta), weight.meta.shape[1] * _PER_WORD
        group, parts = _take_groups(builder, stem, shape)
        shares = dict.fromkeys(parts, Fraction(1, group)) | {"weight": ONE}
        encoding = _encoding("awq", "across", parts["scales"], side_of_block(group, shape[0]))
        codec = Codec(partial(_dequantize_awq, group), encoding=encoding, roles=_ROLES)
        matrix = builder.matrix(codec, shape, parts | {"weight": weight}, shares)
        builder.put(f"{stem}.weight", view_of(matrix, _TRANSPOSE))
    if scaled := builder.stems(".scales"):
        raise builder.refuse(f"a scaled activation ({scaled[0]})")


def read_gptq(builder: QuantizedBuilder) -> None:
    layout = _check_scheme(builder, ("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    for stem in builder.stems(".qweight"):
        weight = _take_words(builder, stem)
        shape = len(weight.meta) * _PER_WORD, weight.meta.shape[1]
        group, parts = _take_groups(builder, stem, shape)
        # With act-order any input may belong to any group, so each slice needs all the scales.
        shuffled = bool(builder.scheme.get("desc_act", True))
        shares = {} if shuffled else dict.fromkeys(parts, Fraction(1, group))
        if builder.scheme.get("desc_act") or builder.has(f"{stem}.g_idx"):
            parts["groups"], shares["groups"] = builder.take(f"{stem}.g_idx", shape[:1]), ONE
        else:
            shuffled, shares = False, dict.fromkeys(parts, Fraction(1, group))
        parts["weight"], shares["weight"] = weight, Fraction(1, _PER_WORD)
        zeros: Zeros = "across_less_one" if layout == "gptq" else "across"
        height = side_of_block(group, shape[0])
        codec = Codec(
            partial(_dequantize_gptq, group, shuffled, layout == "gptq"),
            check=partial(_check_groups, group, shuffled) if "groups" in parts else None,
            encoding=_encoding("gptq", zeros, parts["scales"], height, is_shuffled=shuffled),
            roles=_ROLES | {"groups": "groups"} if shuffled else _ROLES,
        )
        builder.put(
            f"{stem}.weight", view_of(builder.matrix(codec, shape, parts, shares), _TRANSPOSE)
        )


def _encoding(
    packing: Packing, zeros: Zeros, scales: Recipe, height: int, *, is_shuffled: bool = False
) -> Encoding | None:
    kind = scales_in(scales.meta.dtype)
    return kind and Encoding("int4", packing, kind, height, 1, zeros, is_shuffled)


def _check_scheme(
    builder: QuantizedBuilder, keys: tuple[str, ...], layouts: tuple[str, ...]
) -> str:
    scheme = builder.scheme
    if (bits := scheme.get("bits", scheme.get("w_bit", 4))) != 4:
        raise builder.refuse(f"{bits} bits")
    layout = str(next((scheme[key] for key in keys if scheme.get(key)), layouts[0])).lower()
    if layout not in layouts or scheme.get("is_marlin_format"):
        raise builder.refuse(f"the {'marlin' if layout in layouts else layout} layout")
    if feature := next((key for key in ("rotation", "adapter") if scheme.get(key)), None):
        raise builder.refuse(f"the setting {feature!r}")
    return layout


def _take_words(builder: QuantizedBuilder, stem: str) -> Recipe:
    weight = builder.take(f"{stem}.qweight")
    if weight.meta.dtype != torch.int32 or weight.meta.ndim != 2:
        raise builder.refuse(
            f"{stem}.qweight in {weight.meta.ndim}-dimensional {weight.meta.dtype}"
        )
    # GPTQ's `dynamic` setting gives some modules a width of their own, which the zero points show.
    scales, zeros = (builder.recipes.get(f"{stem}.{part}") for part in ("scales", "qzeros"))
    if scales and zeros:
        bits = 32 * zeros.meta.shape[-1] / scales.meta.shape[-1]
        if bits in _OTHER_WIDTHS:
            raise builder.refuse(f"{bits:.0f} bits in {stem}")
    return weight


def _take_groups(
    builder: QuantizedBuilder, stem: str, shape: tuple[int, int]
) -> tuple[int, dict[str, Recipe]]:
    group = builder.scheme.get("group_size", builder.scheme.get("q_group_size", 128))
    group = shape[0] if group == -1 else group
    scales = builder.recipes.get(f"{stem}.scales")
    differs = scales and len(scales.meta) != ceil_div(shape[0], group)
    if (
        scales and differs and builder.scheme.get("dynamic")
    ):  # Modules may have a size of their own.
        group = shape[0] // len(scales.meta)
    count = ceil_div(shape[0], group)
    return group, {
        "scales": builder.take(f"{stem}.scales", (count, shape[1])),
        "zeros": builder.take(f"{stem}.qzeros", (count, shape[1] // _PER_WORD)),
    }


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
    group: int, shuffled: bool, zeros_less_one: bool, parts: Parts, out: torch.Tensor
) -> None:
    zeros = parts["zeros"] + 0x11111111 if zeros_less_one else parts["zeros"]
    zeros = unpacking.nibbles_across(zeros)
    with unpacking.at_most_float32(out) as weights:
        weights.copy_(unpacking.nibbles_down(parts["weight"]))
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
