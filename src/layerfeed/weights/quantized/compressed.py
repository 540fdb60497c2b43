"""compressed-tensors, whose groups may differ in format. Its library expands the rarest ones."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from layerfeed.common.errors import CheckpointError
from layerfeed.common.extras import import_extra
from layerfeed.common.hooks import Hook
from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized import microscaled, unpacking
from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, cast, is_exponent, role_of
from layerfeed.weights.quantized.targets import Targets
from layerfeed.weights.recipes.encoding import (
    ALL,
    BYTE_CODES,
    Codes,
    Encoding,
    Zeros,
    scales_in,
    side_of_block,
)
from layerfeed.weights.recipes.graph import Codec, Dequantize, Parts, Recipe

_PACKED = "pack-quantized"
_MIXED = "mixed-precision"
_FORMATS = (_PACKED, "int-quantized", "float-quantized", "naive-quantized")
_MX_FORMATS = {4: microscaled.MXFP4, 8: microscaled.MXFP8}
_PACKED_CODES: dict[int, Codes] = {4: "int4", 8: "uint8"}
_ROLES = {
    "weight": "codes",
    "weight_packed": "codes",
    "weight_scale": "scales",
    "weight_zero_point": "zeros",
    "weight_g_idx": "groups",
}

# Older tools wrote "frozen" beside packed tensors, so the tensors decide.
_STATUSES = ("compressed", "frozen")
FORWARD_QUANTIZE = Hook(
    "compressed-tensors", "lifecycle.forward.forward_quantize", "Quantizing the activations"
)


def _module(name: str) -> Any:
    return import_extra(f"compressed_tensors.{name}", "compressed-tensors", "This checkpoint")


@dataclass(frozen=True)
class _Kernels:
    scheme: Any
    compressor: Any
    quantize_activations: Any
    status: Any

    def dequantize(self, parts: Parts, out: torch.Tensor) -> None:
        scheme, state = self.scheme, parts | {"weight_shape": torch.tensor(out.shape)}
        if (groups := state.pop("weight_g_idx", None)) is not None:
            # Newer versions of the library ignore act-order, so each column becomes a group.
            weights = scheme.weights.model_copy(update={"group_size": 1})
            scheme = scheme.model_copy(update={"weights": weights})
            for name in state.keys() & {"weight_scale", "weight_zero_point"}:
                state[name] = state[name][:, groups.long()]
        out.copy_(self.compressor.decompress(state, scheme)["weight"])

    def round_inputs(self, x: torch.Tensor, parts: Parts) -> Any:
        """The activations rounded as the scheme says, as in transformers."""
        holder = SimpleNamespace(**parts, quantization_status=self.status)
        beside_parts = x.to(parts["weight_scale"].device)  # The CPU, if the device lacks FP8.
        about = self.scheme.input_activations
        return self.quantize_activations(holder, beside_parts, "input", about).to(x.device)

    def linear(
        self, dequantize: Dequantize, x: torch.Tensor, parts: Parts, shape: torch.Size, bias: Any
    ) -> torch.Tensor:
        x = self.round_inputs(x, parts)
        weight = parts["weight_scale"].new_empty(shape)
        dequantize(parts, weight)
        return functional.linear(x, weight.to(x.dtype), bias)


def _dequantize(encoding: Encoding, parts: Parts, out: torch.Tensor) -> None:
    """The library's numbers, but in place, so that a large tile makes no large temporaries."""
    rows, columns = out.shape
    if encoding.codes == "int4":
        out.copy_(unpacking.across(parts["weight_packed"], 4)[:, :columns])
    elif encoding.codes == "uint8":
        out.copy_(parts["weight_packed"].view(torch.uint8)[:, :columns])
    else:
        out.copy_(parts["weight"])

    block = encoding.height or rows, encoding.width or columns
    grid = ceil_div(rows, block[0]), ceil_div(columns, block[1])

    def apply(change: Callable[[torch.Tensor, torch.Tensor], object], values: torch.Tensor) -> None:
        values = values.reshape(grid).to(out.dtype)
        if encoding.is_shuffled:
            by_column = values.index_select(1, parts["weight_g_idx"])
            unpacking.for_each_block(change, out, by_column, (block[0], 1))
        else:
            unpacking.for_each_block(change, out, values, block)

    if encoding.zeros == "down":  # They are stored plus as much as the codes are.
        zeros = unpacking.down(parts["weight_zero_point"], encoding.bits)
        apply(torch.Tensor.sub_, zeros[: grid[0]])
    else:
        if encoding.codes in _PACKED_CODES.values():
            out.sub_(1 << encoding.bits - 1)
        if encoding.zeros == "int8":
            apply(torch.Tensor.sub_, parts["weight_zero_point"])
    apply(torch.Tensor.mul_, parts["weight_scale"])


def read(builder: QuantizedBuilder) -> None:
    config = _parse(builder)
    groups = list(config.config_groups.values())
    targets = Targets([group for group in groups if group.weights])
    schemes, layouts, kernels_of = {}, {}, {}
    for stem in builder.stems(".weight_scale"):
        scheme = targets.scheme_of(stem)
        if scheme is None:
            raise builder.refuse(f"no config group that names {stem}")
        if id(scheme) not in layouts:
            layouts[id(scheme)] = layout = _layout_of(builder, stem, scheme, config)
            if layout not in microscaled.BLOCK_OF:
                kernels_of[id(scheme)] = _find_kernels(scheme, layout)
        if id(scheme) in kernels_of:
            schemes[stem] = scheme
        else:
            microscaled.read_module(builder, stem, layouts[id(scheme)])
            builder.recipes.pop(f"{stem}.weight_zero_point", None)
    shapes = _take_shapes(builder, schemes)
    for stem, scheme in schemes.items():
        matrix = _matrix(builder, stem, kernels_of[id(scheme)], shapes.get(stem))
        builder.put(f"{stem}.weight", matrix)
    quantizes_attention = any(not group.weights for group in groups)
    if builder.scheme.get("kv_cache_scheme") or quantizes_attention:
        builder.drop_activation_scales()
        builder.drop(".q_zero_point", ".k_zero_point", ".v_zero_point", ".input_zero_point")


def _take_shapes(builder: QuantizedBuilder, schemes: dict[str, Any]) -> dict[str, list[int]]:
    """The shape of each packed matrix, without a request for each `weight_shape`.

    The library writes only whole groups, so their number gives the width. Without groups the last
    word may be part empty, and one `weight_shape` is read for all the matrices that are alike. The
    model's config then checks every shape.
    """
    shapes, kinds = {}, {}
    for stem in builder.stems(".weight_shape"):
        packed = builder.recipes.get(f"{stem}.weight_packed")
        if stem not in schemes or packed is None:
            continue
        about = schemes[stem].weights
        rows, words = packed.meta.shape
        groups = builder.recipes[f"{stem}.weight_scale"].meta.numel() // rows
        columns = groups * (about.group_size or 0)
        if groups > 1 and ceil_div(columns * about.num_bits, 32) == words:
            shapes[stem] = [rows, columns]
            builder.take(f"{stem}.weight_shape")
        else:
            kinds[f"{stem}.weight_shape"] = role_of(stem), rows, words, about.num_bits
    for name, shape in builder.take_values(kinds).items():
        shapes[name.removesuffix(".weight_shape")] = shape.tolist()
    return shapes


def leave_activations_alone(builder: QuantizedBuilder) -> None:
    """Have `read` take the weights alone, as transformers 5.27 does with `dequantize=True`."""
    for group in (builder.scheme.get("config_groups") or {}).values():
        if isinstance(group, dict):
            group["input_activations"] = None
    builder.drop(".input_scale", ".input_zero_point")


def _parse(builder: QuantizedBuilder) -> Any:
    fields = copy.deepcopy(builder.scheme)
    if (fields.pop("sparsity_config", None) or {}).get("format", "dense") != "dense":
        raise builder.refuse("compressed sparsity")
    if fields.get("transform_config"):
        raise builder.refuse("a transform_config")
    if (status := fields.get("quantization_status", "compressed")) not in _STATUSES:
        raise builder.refuse(f"weights that are {status} and not compressed")
    fields["config_groups"] = fields.get("config_groups") or {}  # It may be the KV cache alone.
    for group in fields["config_groups"].values():
        if not isinstance(group, dict):
            continue
        for about in filter(None, (group.get("weights"), group.get("input_activations"))):
            about.pop("actorder", None)  # The tensors tell.
            about.pop("is_mx", None)  # So they do of this mark, which AutoRound adds.
    names = ("config_groups", "format", "quantization_status")
    known = {name: fields[name] for name in names if name in fields}
    return _module("quantization").QuantizationConfig.model_validate(known)


def _layout_of(builder: QuantizedBuilder, stem: str, scheme: Any, config: Any) -> str:
    """The format of a config group, of which `stem` is the first module."""
    layout = scheme.format or config.format
    layout = str(getattr(layout, "value", layout))
    if layout == _MIXED:
        raise builder.refuse(f"mixed formats, and none for the targets {scheme.targets[:3]}")
    if layout not in (*_FORMATS, *microscaled.BLOCK_OF):
        raise builder.refuse(f"the format {layout}")
    if scheme.output_activations:
        raise builder.refuse("quantized outputs")
    about = scheme.weights
    has_exponents = is_exponent(builder.recipes[f"{stem}.weight_scale"])
    if layout == "float-quantized" and about.type == "float" and has_exponents:
        layout = _MX_FORMATS.get(about.num_bits, layout)  # Older writers had no name for these.
    block = microscaled.BLOCK_OF.get(layout)
    if block and (about.group_size != block or not about.symmetric):
        raise builder.refuse(f"{layout} that is not symmetric in groups of {block}")
    return layout


def _find_kernels(scheme: Any, layout: str) -> _Kernels:
    quantize_activations = None
    if scheme.input_activations:
        quantize_activations = FORWARD_QUANTIZE.require(_module("quantization"))
    return _Kernels(
        scheme,
        _module("compressors").BaseCompressor.get_value_from_registry(layout),
        quantize_activations,
        _module("quantization").QuantizationStatus.COMPRESSED,
    )


def _matrix(
    builder: QuantizedBuilder, stem: str, kernels: _Kernels, logical: list[int] | None
) -> Recipe:
    about, inputs = kernels.scheme.weights, kernels.scheme.input_activations
    parts: dict[str, Recipe] = {}

    def take(name: str, *shapes: Any) -> None:
        parts[name] = builder.take(f"{stem}.{name}", *shapes)
        # transformers casts the scales to the model's dtype.
        if name.endswith("_scale"):
            if not parts[name].meta.is_floating_point():  # Its bytes may be exponents, or FP8.
                raise builder.refuse(f"{parts[name].meta.dtype} scales in {stem}")
            parts[name] = cast(parts[name], builder.dtype)

    per_word = Fraction(about.num_bits, 32) if logical is not None else ONE
    if logical is None and builder.has(f"{stem}.weight_packed"):
        take("weight_packed")
        take("weight_shape")  # One of the two is missing.
    if logical is None:
        take("weight")
        rows, columns = parts["weight"].meta.shape
        if parts["weight"].meta.itemsize > 1:
            raise builder.refuse(f"scales for the uncompressed {stem}.weight")
    else:
        rows, columns = logical
        take("weight_packed", (rows, ceil_div(columns * about.num_bits, 32)))
    shares = dict.fromkeys(parts, ONE)

    strategy = getattr(about.strategy, "value", about.strategy)
    row_blocks = {"channel": (1, columns), "group": (1, about.group_size)}
    block = about.block_structure if strategy == "block" else row_blocks.get(strategy)
    if strategy == "tensor":
        grids: list[tuple[int, ...]] = [(1,), ()]
    elif block:
        grids = [(ceil_div(rows, block[0]), ceil_div(columns, block[1]))]
        shares["weight_scale"] = Fraction(1, block[0])
    else:
        raise builder.refuse(f"the strategy {strategy}")
    take("weight_scale", *grids)
    if about.symmetric:
        builder.recipes.pop(f"{stem}.weight_zero_point", None)
    elif strategy in row_blocks:
        height = ceil_div(rows * per_word.numerator, per_word.denominator)
        take("weight_zero_point", (height, grids[0][1]))
        shares["weight_zero_point"] = per_word
    else:
        take("weight_zero_point", *grids)
        if strategy == "block":
            shares["weight_zero_point"] = shares["weight_scale"]
    if builder.has(f"{stem}.weight_g_idx"):
        take("weight_g_idx", (columns,))
    if inputs and inputs.dynamic is not True:
        take("input_scale")
        if not inputs.symmetric or builder.has(f"{stem}.input_zero_point"):
            take("input_zero_point")
    sides = (ALL, ALL) if block is None else tuple(map(side_of_block, block, (rows, columns)))
    roles = {role: name for name, role in _ROLES.items() if name in parts}
    encoding = _encoding(parts, about.num_bits, sides[0], sides[1])
    dequantize: Dequantize = kernels.dequantize
    if encoding and builder.describes(encoding, (rows, columns), roles, parts):
        dequantize = partial(_dequantize, encoding)
    codec = Codec(
        dequantize,
        partial(kernels.linear, dequantize) if inputs else None,
        kernels.round_inputs if inputs else None,
        check=_check_groups if "weight_g_idx" in parts else None,
        encoding=encoding,
        roles=roles,
    )
    return builder.matrix(codec, (rows, columns), parts, shares)


def _encoding(parts: dict[str, Recipe], bits: int, height: int, width: int) -> Encoding | None:
    if "weight" in parts:
        codes = BYTE_CODES.get(parts["weight"].meta.dtype)
    else:
        codes = _PACKED_CODES.get(bits)
    scales = scales_in(parts["weight_scale"].meta.dtype)
    if codes is None or scales is None:
        return None
    zeros: Zeros = "none"
    if "weight_zero_point" in parts:
        is_packed = parts["weight_zero_point"].meta.dtype == torch.int32
        zeros = "down" if is_packed and "weight_packed" in parts else "int8"
    return Encoding(codes, "rows", scales, height, width, zeros, "weight_g_idx" in parts)


def _check_groups(parts: Parts) -> None:
    groups = parts["weight_g_idx"]
    if not ((groups >= 0) & (groups < parts["weight_scale"].shape[-1])).all():
        raise CheckpointError(
            "A weight_g_idx tensor names a group that has no scale. Download the checkpoint again."
        )
