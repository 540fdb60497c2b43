"""Run Hugging Face models larger than the GPU, the RAM or the disk.

Start with `AutoModel.from_pretrained`. docs/architecture.md is a guide to the code.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from layerfeed.common.errors import LayerfeedError

if TYPE_CHECKING:
    from layerfeed.api.auto_model import (
        AutoModel,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoModelForMaskedLM,
        AutoModelForMultimodalLM,
        AutoModelForQuestionAnswering,
        AutoModelForSeq2SeqLM,
        AutoModelForSequenceClassification,
        AutoModelForSpeechSeq2Seq,
        AutoModelForTokenClassification,
    )
    from layerfeed.api.finetuning import finetune
    from layerfeed.api.packing import pack
    from layerfeed.api.planning import Plan, plan
    from layerfeed.api.quantizing import quantize
    from layerfeed.batch.embedding import embed
    from layerfeed.batch.generation import generate_batch
    from layerfeed.batch.scoring import Score, score
    from layerfeed.batch.tokens.replies import Completion
    from layerfeed.models.running.feed import Feed
    from layerfeed.pipeline.stats import Stats

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMaskedLM",
    "AutoModelForMultimodalLM",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForTokenClassification",
    "Completion",
    "Feed",
    "LayerfeedError",
    "Plan",
    "Score",
    "Stats",
    "embed",
    "finetune",
    "generate_batch",
    "pack",
    "plan",
    "quantize",
    "score",
]
__version__ = "0.1.0"

# torch takes seconds to import, and neither `--help` nor a store needs it.
_MODULE_OF = {
    **{name: "api.auto_model" for name in __all__ if name.startswith("AutoModel")},
    "Completion": "batch.tokens.replies",
    "Feed": "models.running.feed",
    "Plan": "api.planning",
    "Score": "batch.scoring",
    "Stats": "pipeline.stats",
    "embed": "batch.embedding",
    "finetune": "api.finetuning",
    "generate_batch": "batch.generation",
    "pack": "api.packing",
    "plan": "api.planning",
    "quantize": "api.quantizing",
    "score": "batch.scoring",
}
# AirLLM has a class for each architecture. Here the checkpoint decides, so they are all one.
_AIRLLM_NAMES = (
    *("AirLLMBaseModel", "AirLLMBaichuan", "AirLLMChatGLM", "AirLLMInternLM", "AirLLMLlama2"),
    *("AirLLMKimiK3", "AirLLMMistral", "AirLLMMixtral", "AirLLMQWen", "AirLLMQWen2"),
    *("AirLLMQwen3_5", "AirLLMQwen4Exp"),
)


def __getattr__(name: str) -> object:
    if name in ("ray", "storage"):
        return import_module(f"layerfeed.{name}")
    if name in _AIRLLM_NAMES:
        return import_module("layerfeed.api.airllm").open_like_airllm
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'layerfeed' has no attribute {name!r}")
    return getattr(import_module(f"layerfeed.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    special = [name for name in globals() if name.startswith("__")]
    return sorted([*__all__, *_AIRLLM_NAMES, *special])
