"""NVIDIA ModelOpt: NVFP4, MXFP4, MXFP8 and FP8, for the whole model or module by module."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from layerfeed.common.errors import CheckpointError
from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized.builder import (
    QuantizedBuilder,
    as_bytes,
    each_matrix,
    is_exponent,
    reshaped,
    transposed_copy,
    transposed_experts,
)
from layerfeed.weights.quantized.fp4 import MX_BLOCK, NV_BLOCK, mxfp4_matrix, nvfp4_matrix
from layerfeed.weights.quantized.fp8 import (
    fp8_from_columns,
    fp8_matrix,
    is_fp8,
    share_scales_among_shards,
)
from layerfeed.weights.recipes.graph import Codec, Dequantize, Parts, Quantized, Recipe

SETTINGS_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
# The algorithms of one layout differ only in what they do to the activations.
_LAYOUTS = {
    "nvfp4": ("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8"),
    "mxfp4": ("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    "mxfp8": ("MXFP8",),
    "tensor": ("FP8",),
    "channel": ("FP8_PER_CHANNEL_PER_TOKEN",),
    "block": ("FP8_PB_WO", "FP8_BLOCK_SCALES"),
}
_LAYOUT_OF = {name: layout for layout, names in _LAYOUTS.items() for name in names}
_GROUP_SIZES = {"nvfp4": NV_BLOCK, "mxfp4": MX_BLOCK, "mxfp8": MX_BLOCK, "block": 128}
_ALGORITHM_OF_METHOD = {"modelopt_fp4": "NVFP4", "modelopt_fp8": "FP8", "modelopt_mxfp8": "MXFP8"}

Convert = Callable[..., Recipe]


class _Algorithm(NamedTuple):
    name: str
    layout: str | None
    group_size: int

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "_Algorithm":
        name = str(fields.get("quant_algo")).upper()
        layout = _LAYOUT_OF.get(name)
        own_size = fields.get("group_size") if layout in ("nvfp4", "block") else None
        return cls(name, layout, int(own_size or _GROUP_SIZES.get(layout or "", 0)))


class _Declared:
    """The algorithms that the settings declare, and the modules that they name."""

    def __init__(self, settings: dict[str, Any]) -> None:
        is_mixed = _Algorithm.of(settings).name == _MIXED
        layers = (settings.get("quantized_layers") or {}) if is_mixed else {"": settings}
        self._by_module = {name: _Algorithm.of(fields) for name, fields in layers.items()}
        self.all = list(dict.fromkeys(self._by_module.values()))

    def for_weight(self, name: str) -> list[_Algorithm]:
        """That of its module, or of one that holds it, such as the experts.

        Modules are named as they were in memory, which may not be as in the checkpoint. Then it
        is whichever algorithm fits, since no two layouts have the same dtypes and shapes.
        """
        while len(self.all) > 1 and name:
            name = name.rpartition(".")[0]
            if name in self._by_module:
                return [self._by_module[name]]
        return self.all


def settings_in(fields: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's settings, which its own file and some configs nest. Empty if there are none."""
    nested = fields.get("quantization")
    settings = nested if isinstance(nested, dict) else fields
    return settings if settings.get("quant_algo") else {}


def read(builder: QuantizedBuilder) -> None:
    settings = _find_settings(builder)
    if not settings and not builder.stems("weight_scale"):  # Only the KV cache is quantized.
        builder.drop_activation_scales()
        return
    declared = _Declared(settings)
    if not settings or not declared.all:
        raise CheckpointError(
            "The checkpoint is quantized by NVIDIA ModelOpt, but does not say how: it lacks "
            f"quant_algo or quantized_layers. Restore config.json and {SETTINGS_FILE}."
        )
    for algorithm in declared.all:
        if algorithm.layout is None and len(declared.all) == 1:
            raise builder.refuse(f"the algorithm {algorithm.name}")
    share_scales_among_shards(builder)
    for ending in ("weight_scale", "weight_scale_inv"):
        for prefix in builder.stems(ending):
            _read_weight(builder, prefix, prefix + ending, declared)
    builder.drop_activation_scales()


def read_nvfp4_beside_fp8(builder: QuantizedBuilder) -> None:
    """ModelOpt keeps the label of an FP8 model when it turns some of its matrices into NVFP4."""
    prefixes = builder.stems("weight_scale_2")
    if not prefixes:
        return
    settings = _find_settings(builder)
    if not settings and builder.scheme.get("moe_quant_algo"):
        settings = builder.scheme | {"quant_algo": builder.scheme["moe_quant_algo"]}
    declared = _Declared(settings)
    if not any(algorithm.layout == "nvfp4" for algorithm in declared.all):
        raise CheckpointError(
            f"{prefixes[0]}weight_scale_2 belongs to NVFP4, which the quantization_config does not "
            f"declare. Restore config.json and {SETTINGS_FILE}."
        )
    for prefix in prefixes:
        _read_weight(builder, prefix, f"{prefix}weight_scale", declared)


def _find_settings(builder: QuantizedBuilder) -> dict[str, Any]:
    """Those of config.json, or else of ModelOpt's own file, which older versions wrote alone."""
    settings = settings_in(builder.scheme)
    if settings and _Declared(settings).all:
        return settings
    implied = _ALGORITHM_OF_METHOD.get(builder.scheme.get("label", ""))
    return settings_in(builder.read_json(SETTINGS_FILE)) or settings_in({"quant_algo": implied})


def _read_weight(builder: QuantizedBuilder, prefix: str, key: str, declared: _Declared) -> None:
    """`prefix` is a module and a dot, or fused experts like Llama 4's and an underscore."""
    name = f"{prefix}weight" if prefix.endswith(".") else prefix.removesuffix("_")
    weight, scale = builder.take(name), builder.take(key)
    # Such experts have their outputs as columns, and FP4 is packed down them.
    is_transposed = weight.meta.ndim == 3 and not prefix.endswith(".")
    algorithms = declared.for_weight(name)
    for algorithm in algorithms:
        if algorithm.layout in ("nvfp4", "mxfp4"):
            matrix = _fp4(builder, name, prefix, weight, scale, algorithm, is_transposed)
        else:
            matrix = _fp8(builder, weight, scale, algorithm, is_transposed)
        if matrix:
            break
    else:
        raise builder.refuse(
            f"{weight.meta.dtype} values of the shape {list(weight.meta.shape)} and "
            f"{scale.meta.dtype} scales of the shape {list(scale.meta.shape)} as "
            f"{' or '.join(each.name for each in algorithms)}, in {name}"
        )
    if isinstance(matrix, Quantized) and builder.has(f"{prefix}pre_quant_scale"):
        factors = builder.take(f"{prefix}pre_quant_scale", matrix.meta.shape[1:])
        codec = Codec(partial(_dequantize_smoothed, matrix.codec.dequantize))
        parts = matrix.parts | {"pre_quant_scale": factors}
        matrix = builder.matrix(codec, matrix.meta.shape, parts, matrix.shares)
    builder.put(name, matrix)


def _fp4(
    builder: QuantizedBuilder,
    name: str,
    prefix: str,
    weight: Recipe,
    scale: Recipe,
    algorithm: _Algorithm,
    is_transposed: bool,
) -> Recipe | None:
    """The weight, or None if its parts are not those of the algorithm."""
    is_nvfp4 = algorithm.layout == "nvfp4"
    has_right_scales = scale.meta.dtype == torch.float8_e4m3fn if is_nvfp4 else is_exponent(scale)
    if weight.meta.dtype != torch.uint8 or weight.meta.ndim not in (2, 3) or not has_right_scales:
        return None
    grid = list(weight.meta.shape)
    inputs = -2 if is_transposed else -1
    grid[inputs] = ceil_div(2 * grid[inputs], algorithm.group_size)
    # Only NVFP4 is known to be packed down the columns.
    if list(scale.meta.shape) != grid or (is_transposed and not is_nvfp4):
        return None

    convert: Convert = partial(mxfp4_matrix, builder, name)
    parts = [weight, scale]
    if is_nvfp4:
        convert = partial(nvfp4_matrix, builder, name, width=algorithm.group_size, divides=False)
        parts.append(builder.take(f"{prefix}weight_scale_2"))
    if weight.meta.ndim == 2:
        return convert(*parts)
    if not is_transposed:
        return _each_expert(convert, *parts)
    return transposed_experts(_each_expert(partial(_from_columns, convert), *parts))


def _from_columns(convert: Convert, weight: Recipe, scale: Recipe, global_scale: Recipe) -> Recipe:
    """The kernels read FP4 along rows, so an expert's bytes are transposed as it is used."""
    return convert(transposed_copy(weight), transposed_copy(as_bytes(scale)), global_scale)


def _fp8(
    builder: QuantizedBuilder,
    weight: Recipe,
    scale: Recipe,
    algorithm: _Algorithm,
    is_transposed: bool,
) -> Recipe | None:
    """The weight, or None if its parts are not those of the algorithm."""
    if not is_fp8(weight) or weight.meta.ndim not in (2, 3):
        return None
    *experts, rows, columns = weight.meta.shape
    grid = tuple(scale.meta.shape[len(experts) :])
    blocks: dict[tuple[int, ...], tuple[int, int]] = {}
    size = algorithm.group_size
    if algorithm.layout == "mxfp8" and is_exponent(scale):
        blocks = {(rows, ceil_div(columns, size)): (1, size)}
    elif algorithm.layout == "block" and scale.meta.is_floating_point():
        down, across = ceil_div(rows, size), ceil_div(columns, size)
        blocks = dict.fromkeys([(down, across), (down, 1, across, 1)], (size, size))
    elif algorithm.layout in ("tensor", "channel") and scale.meta.itemsize > 1:
        if algorithm.layout == "tensor" or experts:  # Fused, an expert may count as a channel.
            blocks = dict.fromkeys([(), (1,), (1, 1)], (rows, columns))
        if algorithm.layout == "channel":
            blocks |= _channels(rows, columns, is_fused=bool(experts))
    if grid not in blocks:
        return None
    if is_transposed and algorithm.layout in ("tensor", "channel"):
        convert = partial(fp8_from_columns, builder, block=blocks[grid])
        return transposed_experts(_each_expert(convert, weight, scale))
    convert = partial(fp8_matrix, builder, block=blocks[grid])
    return _each_expert(convert, weight, scale) if experts else convert(weight, scale)


def _channels(rows: int, columns: int, *, is_fused: bool) -> dict[tuple[int, ...], tuple[int, int]]:
    """The block for each shape of scales. Fused experts may have their outputs either way."""
    row, column = (1, columns), (rows, 1)
    if not is_fused:
        return {(rows,): row, (rows, 1): row}
    if rows == columns:
        return {}
    return {(rows,): row, (rows, 1): row, (columns,): column, (1, columns): column}


def _each_expert(convert: Convert, *parts: Recipe) -> Recipe:
    """The last part may be one number for all the experts."""
    *others, last = parts
    if last.meta.numel() > 1:
        return each_matrix(convert, *parts)
    shared = reshaped(last, 1)
    return each_matrix(lambda *own: convert(*own, shared), *others)


def _dequantize_smoothed(dequantize: Dequantize, parts: Parts, out: torch.Tensor) -> None:
    """AWQ scales each input before the product, which is the same as scaling that column."""
    dequantize(parts, out)
    out.mul_(parts["pre_quant_scale"])
