"""The inside of `from_pretrained`."""

import contextlib
import importlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import transformers
from transformers import (
    PreTrainedModel,
)

from layerfeed.models.compat.lookup import hf_hook

CLASS_FROM_CODE = hf_hook(
    "dynamic_module_utils.get_class_from_dynamic_module", "Running a repository's own code"
)
TIED_WEIGHTS = hf_hook("all_tied_weights_keys", "Checking a damaged checkpoint's tied weights")
_HIDING_THE_BAR = "Hiding transformers' bar for loading weights"
SET_BAR_HOOK = hf_hook("utils.logging.set_tqdm_hook", _HIDING_THE_BAR)
EMPTY_BAR = hf_hook("utils.logging.EmptyTqdm", _HIDING_THE_BAR)
_LOADER_LOG = "transformers.modeling_utils"
_MISLEADING = ("LOAD REPORT", "so we will NOT tie them")


def class_from_code(reference: str, folder: Path) -> type[PreTrainedModel]:
    """Import a model class that `auto_map` names, from the Python files in `folder`."""
    found: type[PreTrainedModel] = CLASS_FROM_CODE.require(transformers)(reference, folder)
    return found


def restore_moved_function() -> None:
    """Kimi K2's tokenizer imports `bytes_to_unicode` from where transformers 4 had it."""
    old = importlib.import_module("transformers.models.gpt2.tokenization_gpt2")
    new = importlib.import_module("transformers.convert_slow_tokenizer")
    if hasattr(new, "bytes_to_unicode"):
        vars(old).setdefault("bytes_to_unicode", new.bytes_to_unicode)


def tied_weights(model: PreTrainedModel) -> dict[str, str]:
    """For the name of each tied weight, that of the weight whose values it takes."""
    return dict(TIED_WEIGHTS.require(model))


@contextlib.contextmanager
def quiet_loading() -> Iterator[list[str]]:
    """Collect what `from_pretrained` logs, and hold back its bar and its report.

    Both would mislead, since no weight is being loaded.
    """
    messages: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        messages.append(text)
        return not any(phrase in text for phrase in _MISLEADING)

    with contextlib.ExitStack() as undo:
        logger = logging.getLogger(_LOADER_LOG)
        logger.addFilter(collect)
        undo.callback(logger.removeFilter, collect)
        set_hook = SET_BAR_HOOK.find_or_warn(transformers)
        empty_bar = EMPTY_BAR.find_or_warn(transformers)
        if set_hook and empty_bar:
            previous = set_hook(lambda _, args, kwargs: empty_bar(*args, **kwargs))
            undo.callback(set_hook, previous)
        yield messages


def failed_conversions(messages: list[str]) -> list[str]:
    """The tensors that the loader could not assemble. Only the report that it logs names them."""
    report = re.sub(r"\x1b\[\d+m", "", "\n".join(messages))
    return re.findall(r"^(\S+) *\| CONVERSION", report, re.MULTILINE)
