"""The file names that mean something in a checkpoint's folder."""

from typing import Any

from layerfeed.common.errors import CheckpointError
from layerfeed.storage.files import check_relative
from layerfeed.storage.packed.manifest import MANIFEST, Manifest

JOURNAL = "layerfeed-unfinished.json"
"""It marks a copy that `layerfeed pack` or `layerfeed quantize` has not finished."""
JOB_RECORD = "layerfeed-finetune.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


def weight_file_names(
    config: dict[str, Any], variant: str | None, use_safetensors: bool | None
) -> list[str]:
    """The names that the weights or their index may have, in the order that transformers tries."""
    if explicit := config.get("transformers_weights"):
        return [check_relative(explicit, "config.json")]
    mark = f".{variant}" if variant else ""
    safe = [f"model{mark}.safetensors", f"model.safetensors.index{mark}.json"]
    pickled = [f"pytorch_model{mark}.bin", f"pytorch_model.bin.index{mark}.json"]
    if use_safetensors is None:
        return safe + pickled
    return safe if use_safetensors else pickled


USUAL_WEIGHTS = weight_file_names({}, variant=None, use_safetensors=None)


def conflicting_names(manifest: Manifest) -> list[str]:
    """The names under which transformers would find weights that were saved into a packed copy."""
    indexes = [name for name in manifest.packed if name.endswith(".json")]
    return sorted({*USUAL_WEIGHTS, *(indexes or manifest.packed)})


def conflict_error(label: str, name: str) -> CheckpointError:
    """The error for a packed copy that also holds one of its `conflicting_names`."""
    return CheckpointError(
        f"{label} holds both a packed model and {name}. Move {name} away to use the packed "
        f"model, or {MANIFEST} to use the other. Check that config.json belongs to that one."
    )
