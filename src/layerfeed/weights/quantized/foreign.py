"""Recognising quantized checkpoints that do not declare their format as transformers does.

None of them is read. Each gets an error that says what it is, and what to do about it.
"""

from collections.abc import Callable
from typing import Any

from layerfeed.common.errors import CheckpointError, UnsupportedError

ReadJson = Callable[[str], dict[str, Any]]
"""Gives the object in one of the checkpoint's JSON files, or an empty one if it is not there."""

_FILE_OF_METHOD = {"gptq": "quantize_config.json", "awq": "quant_config.json"}
_FIELD_OF_METHOD = {"gptq": "desc_act", "awq": "zero_point", "compressed-tensors": "config_groups"}


def explain_scheme(scheme: dict[str, Any], readable: list[str]) -> CheckpointError:
    """The error for a `quantization_config` that names none of the `readable` methods."""
    method = scheme.get("quant_method")
    if _modelopt_algorithm(scheme):
        return _modelopt_error(scheme, "its quantization_config")
    if method:
        return UnsupportedError(
            f"The checkpoint is quantized with {method!r}, which layerfeed cannot read. "
            f"Use the unquantized one, or one in: {', '.join(readable)}."
        )
    for likely, field in _FIELD_OF_METHOD.items():
        if field in scheme:
            return CheckpointError(
                f'The quantization_config has no "quant_method", and its fields are those of '
                f'{likely}. Add "quant_method": "{likely}" to it, in config.json.'
            )
    if _is_mlx(scheme):
        return _mlx_error()
    return CheckpointError(
        'The quantization_config has no "quant_method". Add it to config.json if the format is '
        f"one of {', '.join(readable)}. Otherwise use the unquantized checkpoint."
    )


def explain_undeclared(fault: str, config: dict[str, Any], read_json: ReadJson) -> CheckpointError:
    """The error for quantized tensors, which `fault` names, beside no `quantization_config`."""
    modelopt = read_json("hf_quant_config.json")
    if _modelopt_algorithm(modelopt):
        return _modelopt_error(modelopt, "hf_quant_config.json")
    if _is_mlx(config.get("quantization")):
        return _mlx_error()
    cure = "Restore that part of it."
    for method, name in _FILE_OF_METHOD.items():
        if read_json(name):
            cure = f'Copy {name} into it under that key, and add "quant_method": "{method}".'
    return CheckpointError(f"{fault}, but config.json has no quantization_config. {cure}")


def _modelopt_algorithm(fields: dict[str, Any]) -> str | None:
    nested = fields.get("quantization")
    algorithm = (nested if isinstance(nested, dict) else fields).get("quant_algo")
    return str(algorithm) if algorithm else None


def _modelopt_error(fields: dict[str, Any], where: str) -> UnsupportedError:
    algorithm = _modelopt_algorithm(fields)
    cure = "Use the unquantized checkpoint, or another quantization of it."
    if algorithm == "FP8":  # Its tensors are laid out as FP8 with one scale each.
        cure += ' Or set "quantization_config": {"quant_method": "fp8"} in config.json.'
    return UnsupportedError(
        f"The checkpoint is quantized to {algorithm} by NVIDIA ModelOpt, as {where} says, and "
        f"layerfeed does not read that tool's settings. {cure}"
    )


def _is_mlx(fields: object) -> bool:
    return isinstance(fields, dict) and {"bits", "group_size"} <= fields.keys()


def _mlx_error() -> UnsupportedError:
    return UnsupportedError(
        "The checkpoint is quantized for Apple's MLX, which layerfeed cannot read. Run it with "
        "mlx-lm, or open the model that it was converted from, which its model card names."
    )
