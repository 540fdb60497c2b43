"""Choosing which of a source's files make up its checkpoint, to copy or to check them."""

import logging
import re
from functools import partial
from typing import Any

from layerfeed.checkpoint.file_names import weight_file_names
from layerfeed.checkpoint.index import Checkpoint
from layerfeed.checkpoint.json_files import MAX_JSON_BYTES
from layerfeed.checkpoint.sentence_files import MODULES
from layerfeed.checkpoint.side_files import SideFiles
from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import CheckpointError, DeniedError
from layerfeed.common.wording import some_of
from layerfeed.storage.files import check_relative, for_each, stat_if_present
from layerfeed.storage.protocol import FileInfo

log = logging.getLogger("layerfeed")
_OTHER_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|tflite|npz|lfz)$"
    r"|\.(safetensors|bin)\.index\.|(^|/)layerfeed-"
)
_MODULE_WEIGHTS = re.compile(r"\d+_\w+/(model\.safetensors|pytorch_model\.bin)")
_HIDDEN = re.compile(r"(^|/)\.")
_IN_HIDDEN_FOLDER = re.compile(r"(^|/)\..*/")
_NAMES_SHOWN = 8


def checkpoint_files(
    source: Source,
    side_files: SideFiles,
    variant: str | None = None,
    use_safetensors: bool | None = None,
    *,
    warn: bool = True,
    with_modules: bool = False,
) -> tuple[Checkpoint, list[FileInfo]]:
    """Find the weights, and the small files that belong with them.

    With `warn`, the files that are left out are logged. `with_modules` takes the weights of a
    sentence-transformers model's further modules for small files.
    """
    loop, store = source.loop, source.files
    config = source.read_config()
    checkpoint = source.read_checkpoint(weight_file_names(config, variant, use_safetensors))
    if checkpoint.absent:
        raise CheckpointError(
            f"{loop.label} lacks {min(checkpoint.absent.values())}, which its index names. "
            "Restore it, or take its tensors out of the index."
        )

    names = _listing(source)
    if names is None:
        if warn:
            log.warning("%s cannot be listed, so only the usual small files are found.", loop.label)
        names = _usual_names(side_files, config)
        if warn:
            for rejection in side_files.rejections:
                log.warning("Left out: %s", rejection)

    weights = {file.name for file in checkpoint.files}
    others = {name for name in set(names) - weights if not _IN_HIDDEN_FOLDER.search(name)}
    wanted = sorted(filter(_is_side_file, others))
    if with_modules and MODULES in others:
        wanted += sorted(filter(_MODULE_WEIGHTS.fullmatch, others))
    found = loop.run(for_each(wanted, partial(stat_if_present, store)))
    small_files = [file for file in found if file and file.size <= MAX_JSON_BYTES]
    left_out = others - {file.name for file in small_files}
    if warn and left_out:
        shown = [name if name.isprintable() else repr(name) for name in sorted(left_out)]
        log.warning("Left out, as no part of the checkpoint: %s.", some_of(shown, _NAMES_SHOWN))
    return checkpoint, small_files


def _listing(source: Source) -> list[str] | None:
    """List the source's files, or return None if the store cannot or may not list.

    Any other failure is raised, since it would lose files.
    """
    try:
        names = source.loop.run(source.files.list())
    except (NotImplementedError, DeniedError):
        return None
    return names if "config.json" in names else None  # fsspec turns some failures into no files.


def _usual_names(side_files: SideFiles, config: dict[str, Any]) -> list[str]:
    """Ask for the files that opening the model would ask for, and name those that exist."""
    side_files.fetch(["config.json", "generation_config.json"])
    side_files.fetch_for_tokenizer()
    side_files.fetch_code(config.get("auto_map") or {})
    side_files.fetch_tokenizer_code()
    return side_files.names()


def _is_side_file(name: str) -> bool:
    """Whether a file of this name belongs in a copy, beside the weights.

    Hidden files may hold secrets, and the manifest's reader refuses some names.
    """
    if _HIDDEN.search(name) or _OTHER_WEIGHTS.search(name):
        return False
    try:
        return check_relative(name, "The source") == name
    except CheckpointError:
        return False
