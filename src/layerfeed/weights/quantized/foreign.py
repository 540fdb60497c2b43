"""Recognising quantized checkpoints that do not declare their format as transformers does.

None of them is read. Each gets an error that says what it is, and what to do about it.
"""

from typing import Any

from layerfeed.common.errors import CheckpointError, UnsupportedError

_FIELD_OF_METHOD = {"gptq": "desc_act", "awq": "zero_point", "compressed-tensors": "config_groups"}


def explain_scheme(scheme: dict[str, Any], readable: list[str]) -> CheckpointError:
    """The error for a `quantization_config` that names none of the `readable` methods."""
    method = scheme.get("quant_method")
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


def explain_undeclared(fault: str, config: dict[str, Any]) -> CheckpointError:
    """The error for quantized tensors, which `fault` names, where nothing declares a scheme."""
    if _is_mlx(config.get("quantization")):
        return _mlx_error()
    return CheckpointError(
        f"{fault}, but config.json has no quantization_config. Restore that part of it, or the "
        "file in which the tool kept its settings, such as hf_quant_config.json."
    )


def _is_mlx(fields: object) -> bool:
    return isinstance(fields, dict) and {"bits", "group_size"} <= fields.keys()


def _mlx_error() -> UnsupportedError:
    return UnsupportedError(
        "The checkpoint is quantized for Apple's MLX, which layerfeed cannot read. Run it with "
        "mlx-lm, or open the model that it was converted from, which its model card names."
    )
