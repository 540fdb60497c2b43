"""Pre-quantized checkpoints. transformers is shown the plain weights that their parts stand for."""

from typing import Any

from layerfeed.common.errors import CheckpointError, LayerfeedError
from layerfeed.weights.quantized import bnb, compressed, foreign, fp8, int4, mxfp4
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.quantized.leftovers import find_leftover
from layerfeed.weights.recipes.graph import Recipe

_READERS = {
    "awq": int4.read_awq,
    "bitsandbytes": bnb.read,
    "compressed-tensors": compressed.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "fp8": fp8.read_fp8,
    "gptq": int4.read_gptq,
    "mxfp4": mxfp4.read_mxfp4,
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
    scheme = dict(first) if isinstance(first, dict) else {}
    if scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
        scheme["quant_method"] = "bitsandbytes"
    scheme["quant_method"] = str(scheme.get("quant_method") or "").lower()
    if scheme["quant_method"] not in _READERS:
        raise foreign.explain_scheme(scheme, list(_READERS))
    return scheme


def build_recipes(builder: QuantizedBuilder) -> None:
    """Replace the parts of each quantized weight by its recipe."""
    method = builder.scheme["quant_method"]
    try:
        _READERS[method](builder)
    except LayerfeedError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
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
