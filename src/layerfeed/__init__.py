"""Run Hugging Face models larger than the GPU, the RAM or the disk."""

from typing import TYPE_CHECKING

from layerfeed._errors import LayerfeedError

if TYPE_CHECKING:
    from layerfeed._auto import AutoModel

__all__ = ["AutoModel", "LayerfeedError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    # torch takes seconds to import, and neither `--help` nor a store needs it.
    if name == "AutoModel":
        from layerfeed._auto import AutoModel

        return AutoModel
    raise AttributeError(f"module 'layerfeed' has no attribute {name!r}")
