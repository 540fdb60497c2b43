"""Run Hugging Face models larger than the GPU, the RAM or the disk.

Start with `AutoModel.from_pretrained`. docs/architecture.md is a guide to the code.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from layerfeed.common.errors import LayerfeedError

if TYPE_CHECKING:
    from layerfeed.api.auto_model import AutoModel
    from layerfeed.api.packing import pack
    from layerfeed.api.planning import Plan, plan
    from layerfeed.batch.generation import Completion, generate_batch
    from layerfeed.batch.scoring import Score, score
    from layerfeed.models.running.feed import Feed
    from layerfeed.pipeline.stats import Stats

__all__ = [
    "AutoModel",
    "Completion",
    "Feed",
    "LayerfeedError",
    "Plan",
    "Score",
    "Stats",
    "generate_batch",
    "pack",
    "plan",
    "score",
]
__version__ = "0.1.0"

# torch takes seconds to import, and neither `--help` nor a store needs it.
_MODULE_OF = {
    "AutoModel": "api.auto_model",
    "Completion": "batch.generation",
    "Feed": "models.running.feed",
    "Plan": "api.planning",
    "Score": "batch.scoring",
    "Stats": "pipeline.stats",
    "generate_batch": "batch.generation",
    "pack": "api.packing",
    "plan": "api.planning",
    "score": "batch.scoring",
}


def __getattr__(name: str) -> object:
    if name == "ray":
        return import_module("layerfeed.ray")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'layerfeed' has no attribute {name!r}")
    return getattr(import_module(f"layerfeed.{_MODULE_OF[name]}"), name)
