"""Finding the quantization settings that are not in config.json."""

from typing import Any

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.weights.quantized.schemes import SETTINGS_FILES, scheme_in_file


def find_scheme_in_files(side_files: SideFiles) -> dict[str, Any] | None:
    """The settings that a tool has kept in a file of its own, such as hf_quant_config.json.

    Ask only once the tensors are seen to be quantized. Other checkpoints are then spared the
    requests, and a file that was left beside unquantized weights does no harm.
    """
    side_files.fetch(SETTINGS_FILES)
    for name in SETTINGS_FILES:
        fields = side_files.read_json(name)
        if fields:
            return scheme_in_file(name, fields)
    return None
