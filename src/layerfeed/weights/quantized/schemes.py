"""Pre-quantized checkpoints. transformers is shown the plain weights that their parts stand for."""

from typing import Any

from layerfeed.common.errors import CheckpointError, LayerfeedError, UnsupportedError
from layerfeed.weights.quantized import bnb, compressed, fp8, int4, mxfp4
from layerfeed.weights.quantized.builder import QuantizedBuilder
from layerfeed.weights.recipes.graph import Recipe

_READERS = {
    "awq": int4.read_awq,
    "bitsandbytes": bnb.read,
    "compressed-tensors": compressed.read,
    "fp8": fp8.read_fp8,
    "gptq": int4.read_gptq,
    "mxfp4": mxfp4.read_mxfp4,
}
_PACKED_NAMES = ("weight", "weight_packed", "_proj", "_blocks")
_SCALE_ENDINGS = ("_scale", "_scale_inv")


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
    if not scheme.get("quant_method"):
        raise CheckpointError(
            'The quantization_config has no "quant_method". Add it to config.json.'
        )
    scheme["quant_method"] = str(scheme["quant_method"]).lower()
    if scheme["quant_method"] not in _READERS:
        raise UnsupportedError(
            f"The checkpoint is quantized with {scheme['quant_method']!r}, which layerfeed cannot "
            f"read. Use the unquantized one, or one in: {', '.join(_READERS)}."
        )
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


def refuse_leftovers(recipes: dict[str, Recipe], method: str | None) -> None:
    """Raise if quantized values are left, which must never be cast as if they were weights."""
    for name, recipe in recipes.items():
        meta = recipe.meta
        if meta.ndim < 2 or not name.endswith(_PACKED_NAMES):
            continue
        scaled = any(name + ending in recipes for ending in _SCALE_ENDINGS)
        if not meta.is_floating_point() or (meta.itemsize == 1 and (method or scaled)):
            cause = (
                f"the checkpoint lacks the scales that {method} needs for it. Download it again"
                if method
                else "config.json has no quantization_config. Restore that part of it"
            )
            raise CheckpointError(f"{name} holds quantized values ({meta.dtype}), but {cause}.")
