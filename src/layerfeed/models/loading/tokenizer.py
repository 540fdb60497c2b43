"""Tokenizers and processors."""

from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import CheckpointError, LayerfeedError


def load_preprocessor(kind: str, files: SideFiles, trust_remote_code: bool) -> Any:
    label = files.label
    files.fetch_for_tokenizer()
    present = {path.name for path in files.folder.iterdir() if path.suffix != ".py"}
    files.check_rejections()
    if not present - {"config.json", "generation_config.json"}:
        raise CheckpointError(
            f"{label} has no {kind} files. Put them beside the weights, or in Python assign "
            f"one to model.{kind}."
        )
    if trust_remote_code:
        files.fetch_tokenizer_code()
    loader = AutoTokenizer if kind == "tokenizer" else AutoProcessor
    try:
        loaded = loader.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except LayerfeedError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot load the {kind} of {label}: {error} "
            f"{' '.join(files.rejections)}"
            f"Load one from elsewhere, and assign it to model.{kind}."
        ) from error
    if kind == "tokenizer":
        loaded.name_or_path = label
    return loaded
