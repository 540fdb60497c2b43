"""Run Hugging Face models larger than the GPU, the RAM or the disk."""

from importlib import import_module
from typing import TYPE_CHECKING

from layerfeed._errors import LayerfeedError

if TYPE_CHECKING:
    from layerfeed._auto import AutoModel
    from layerfeed._pack import pack
    from layerfeed._plan import plan
    from layerfeed.batch._generating import generate_batch
    from layerfeed.batch._scoring import score

__all__ = ["AutoModel", "LayerfeedError", "generate_batch", "pack", "plan", "score"]
__version__ = "0.1.0"

# torch takes seconds to import, and neither `--help` nor a store needs it.
_MODULE_OF = {
    "AutoModel": "api.auto_model",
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
