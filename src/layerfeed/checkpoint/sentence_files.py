"""The files in which sentence-transformers says how a checkpoint embeds a text."""

import contextlib
import json
from collections.abc import Callable

from layerfeed.common.errors import CheckpointError
from layerfeed.storage.files import check_relative

MODULES = "modules.json"
SETTINGS = "config_sentence_transformers.json"
# Early releases named the transformer's settings after its architecture.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{kind}_config.json"
    for kind in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
MODULE_SETTINGS = "config.json"
MODULE_WEIGHTS = "model.safetensors"

Read = Callable[[list[str]], dict[str, bytes]]
"""It returns the bytes of those of the named files that exist."""


def read_sentence_files(read: Read) -> dict[str, bytes]:
    """The bytes of each such file, by name. A checkpoint without modules.json has none.

    Nothing is checked here, since a damaged file must not keep a model from opening or copying.
    """
    files = read([MODULES])
    if not files:
        return {}
    names = [SETTINGS, TRANSFORMER_SETTINGS[0]]
    for folder in _folders_in(files[MODULES]):
        names += [f"{folder}/{MODULE_SETTINGS}", f"{folder}/{MODULE_WEIGHTS}"]
    files |= read(names)
    if TRANSFORMER_SETTINGS[0] not in files:
        files |= read(list(TRANSFORMER_SETTINGS[1:]))
    return files


def _folders_in(listing: bytes) -> list[str]:
    """The folders of the modules after the first, which is the model itself."""
    folders = []
    with contextlib.suppress(CheckpointError, ValueError, TypeError, KeyError, RecursionError):
        for module in json.loads(listing)[1:]:
            if module["path"]:
                folders.append(check_relative(module["path"], MODULES))
    return [folder for folder in folders if folder]
