"""Tokenizers and processors."""

from typing import Any

import transformers
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, TokenizersBackend

from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.common.errors import CheckpointError, LayerfeedError, UnsupportedError
from layerfeed.models import compat


def load_preprocessor(kind: str, files: SideFiles, trust_remote_code: bool) -> Any:
    """The checkpoint's "tokenizer" or "processor", with the chat template that belongs to it."""
    if kind == "tokenizer":
        loaded = _load_named_tokenizer(files, trust_remote_code)
    else:
        loaded = load_from_folder(kind, files, trust_remote_code)
        _correct_tokenizer_of(loaded, files, trust_remote_code)
    if hasattr(loaded, "chat_template"):  # A processor of images alone has none.
        loaded.chat_template = files.choose_chat_template(loaded.chat_template)
    return loaded


def load_from_folder(kind: str, files: SideFiles, trust_remote_code: bool, **options: Any) -> Any:
    """What transformers makes of the files alone."""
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
        compat.restore_moved_function()
    elif _only_its_code_can_read(files, present):
        raise UnsupportedError(
            f"The tokenizer of {label} needs code from its repository. Read it, and if you "
            "trust it pass trust_remote_code=True (--trust-remote-code). The model runs without it."
        )
    loader = AutoTokenizer if kind == "tokenizer" else AutoProcessor
    try:
        return loader.from_pretrained(files.folder, trust_remote_code=trust_remote_code, **options)
    except LayerfeedError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot load the {kind} of {label}: {error} "
            f"{' '.join(files.rejections)}"
            f"Load one from elsewhere, and assign it to model.{kind}."
        ) from error


def _only_its_code_can_read(files: SideFiles, present: set[str]) -> bool:
    """A tiktoken file lacks the pattern that splits text, which the tokenizer's code holds.

    transformers would take GPT-4's pattern, and give other tokens than the model was trained on.
    """
    fields = files.read_json("tokenizer_config.json")
    is_own = fields.get("auto_map") and not hasattr(
        transformers, str(fields.get("tokenizer_class"))
    )
    has_ranks = any("tiktoken" in name for name in present)
    return bool(is_own) and has_ranks and "tokenizer.json" not in present


def _load_named_tokenizer(files: SideFiles, trust_remote_code: bool) -> Any:
    """Some repositories name the wrong class, and transformers corrects those by their Hub name.

    It takes the name from the config, which would otherwise have that of the temporary folder.
    """
    try:
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception:  # transformers meets it again, and either does without or raises.
        config = None
    else:
        config.name_or_path = files.label.removeprefix("hf://").partition("@")[0]
    tokenizer = load_from_folder("tokenizer", files, trust_remote_code, config=config)
    tokenizer.name_or_path = files.label
    return tokenizer


def _correct_tokenizer_of(processor: Any, files: SideFiles, trust_remote_code: bool) -> None:
    """Make the same correction in a processor, which passes no config on to its tokenizer."""
    own = getattr(processor, "tokenizer", None)
    if not isinstance(own, TokenizersBackend) or type(own) is TokenizersBackend:
        return
    named = _load_named_tokenizer(files, trust_remote_code)
    if type(named) is TokenizersBackend:
        added = own.added_tokens_decoder  # The processor may have added a token for images.
        named.add_tokens([added[number] for number in sorted(added)])
        processor.tokenizer = named
