"""Finding out how a checkpoint says that it is quantized."""

from typing import Any

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.weights.quantized.schemes import take_scheme


def find_scheme(stored_config: dict[str, Any], side_files: SideFiles) -> dict[str, Any] | None:
    """The quantization config, which is removed from the fields of config.json."""
    return take_scheme(stored_config)
