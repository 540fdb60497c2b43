"""The rules by which transformers' quantizers choose and name layers."""

import re
from collections.abc import Sequence

import transformers
from transformers import PreTrainedModel

from layerfeed.models.compat.lookup import hf_hook

_CHOOSING_LAYERS = "Choosing the layers to quantize"
HEADS = hf_hook("quantizers.base.get_keys_to_not_convert", _CHOOSING_LAYERS)
SHOULD_CONVERT = hf_hook("quantizers.quantizers_utils.should_convert_module", _CHOOSING_LAYERS)
IN_FLOAT32 = tuple(
    hf_hook(name, _CHOOSING_LAYERS)
    for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
)
CONVERSIONS = hf_hook(
    "modeling_utils.get_model_conversion_mapping", "Quantizing experts that are stored fused"
)
SEPARATED_EXPERTS = hf_hook(
    "quantizers.base.MODULES_TO_PATCH_FOR_QUANTIZATION", CONVERSIONS.feature
)


def heads_of(model: PreTrainedModel) -> list[str]:
    """The modules that transformers' quantizers leave alone by default: the output's, and tied."""
    return list(HEADS.require(transformers)(model))


def kept_in_float32(model: PreTrainedModel) -> list[str]:
    return [pattern for hook in IN_FLOAT32 for pattern in hook.require(model) or ()]


def should_convert(path: str, patterns: Sequence[str]) -> bool:
    return bool(SHOULD_CONVERT.require(transformers)(path, list(patterns)))


def names_when_separate(model: PreTrainedModel) -> dict[str, list[str]]:
    """For a fused parameter, the matrices of an expert that transformers would join to make it."""
    found = {}
    for conversion in CONVERSIONS.require(transformers)(model):
        steps = [type(step).__name__ for step in getattr(conversion, "operations", ())]
        sources = [re.search(r"\*\\?\.(\w+)\\?\.weight", p) for p in conversion.source_patterns]
        if steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) and all(sources):
            fused = conversion.target_patterns[0].rpartition(".")[2]
            found[fused] = [source[1] for source in sources if source]
    return found


def separates_experts(module: object, method: str) -> bool:
    """Whether transformers gives each expert a module of its own, for this `quant_method`."""
    entry = SEPARATED_EXPERTS.require(transformers).get(type(module).__name__)
    return bool(entry and method in entry["quantization_methods"])
