"""Pre-quantized checkpoints. transformers is shown the plain weights that their parts stand for."""

import re
from typing import Any

from layerfeed.common.errors import CheckpointError, LayerfeedError
from layerfeed.weights.quantized import (
    auto_round,
    bnb,
    compressed,
    foreign,
    fp4,
    fp8_schemes,
    gptq,
    modelopt,
)
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.quantized.leftovers import find_leftover
from layerfeed.weights.recipes.graph import Recipe

_READERS = {
    "auto-round": auto_round.read,
    "awq": gptq.read_awq,
    "bitsandbytes": bnb.read,
    "compressed-tensors": compressed.read,
    "fbgemm_fp8": fp8_schemes.read_fbgemm,
    "fp8": fp8_schemes.read_fp8,
    "gptq": gptq.read_gptq,
    "modelopt": modelopt.read,
    "mxfp4": fp4.read_mxfp4,
    "mxfp8": fp8_schemes.read_fp8,
}
# Where tools keep their settings when config.json has none, and the method that each file implies.
SETTINGS_FILES = {
    modelopt.SETTINGS_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def take_scheme(stored_config: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the `quantization_config`, so that transformers builds ordinary layers."""
    found = []
    for section in (stored_config, stored_config.get("text_config")):
        if isinstance(section, dict):
            found.append(section.pop("quantization_config", None))
            found.append(section.pop("compression_config", None))
    first = next(filter(None, found), None)
    if first is None:
        return None
    return _with_known_method(first if isinstance(first, dict) else {})


def scheme_in_file(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The scheme that one of the `SETTINGS_FILES` declares."""
    method = fields.get("quant_method") or fields.get("method") or SETTINGS_FILES[name]
    return _with_known_method(fields | {"quant_method": method})


def _with_known_method(fields: dict[str, Any]) -> dict[str, Any]:
    """A copy whose `quant_method` names a reader. `label` keeps the method as it was written."""
    label = method = str(fields.get("quant_method") or "").lower()
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        method = "bitsandbytes"
    elif label.startswith("modelopt") or (not label and modelopt.settings_in(fields)):
        method = "modelopt"
    elif label in ("auto_round", "intel/auto-round"):
        method = "auto-round"
    scheme = fields | {"quant_method": method}
    if method not in _READERS:
        raise foreign.explain_scheme(scheme, list(_READERS))
    return scheme if method == label else scheme | {"label": label}


def build_recipes(builder: QuantizedBuilder) -> None:
    """Replace the parts of each quantized weight by its recipe."""
    method = builder.scheme["quant_method"]
    try:
        _READERS[method](builder)
    except LayerfeedError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(
            f"The quantization_config or the quantized tensors are not valid {method}: "
            f"{type(error).__name__}: {error}. Download the checkpoint again."
        ) from error


def refuse_leftovers(recipes: dict[str, Recipe], method: str) -> None:
    """Raise if a format's reader has left quantized values."""
    name = find_leftover(recipes, has_scheme=True)
    if name:
        raise CheckpointError(
            f"{name} holds quantized values ({recipes[name].meta.dtype}), but the checkpoint lacks "
            f"the scales that {method} needs for it. Download it again."
        )
