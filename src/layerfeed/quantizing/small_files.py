"""The config, the tokenizer and the other small files of a quantized copy."""

import json
import logging
from typing import Any

from layerfeed.checkpoint.digests import read_plain
from layerfeed.checkpoint.source import Source
from layerfeed.quantizing.record import Record, digest_of
from layerfeed.storage.destination import Destination
from layerfeed.storage.protocol import FileInfo

log = logging.getLogger("layerfeed")
CONFIG = "config.json"
_SCHEME_FIELDS = ("quantization_config", "compression_config")
_DTYPE_FIELDS = ("dtype", "torch_dtype")


def copy_small_files(
    source: Source, files: list[FileInfo], config: dict[str, Any], record: Record, dest: Destination
) -> dict[str, list[str]]:
    """Write those that are new or changed in the source, and return the record's `files`.

    Nothing opens without config.json, so that is written last. A file that the user has put in
    the copy stays, and so does an edit, until the source's own content changes.
    """
    gone = record.files.keys() - {file.name for file in files}
    for name in sorted(gone):
        log.warning("%s is removed from %s, since the source has it no longer.", name, dest.label)
    if gone:
        dest.remove(*gone)

    digests = {}
    for file in sorted(files, key=lambda file: file.name == CONFIG):
        version = digest_of(version_of(file))
        earlier = record.files.get(file.name)
        is_there = file.name in dest.sizes
        if is_there and earlier and file.version and earlier[0] == version:
            digests[file.name] = earlier
            continue
        if is_there and record.files and not earlier:
            log.warning("%s has a %s of its own, which is kept.", dest.label, file.name)
            continue
        is_config = file.name == CONFIG
        data = as_json(_config_for(record, config)) if is_config else read_plain(source, file)[0]
        digests[file.name] = [version, digest_of(data)]
        if is_there and earlier:
            if earlier[1] == digest_of(data):
                continue
            log.warning("%s has changed in the source, and replaces the copy's.", file.name)
        dest.write(file.name, [data])
    return digests


def meaning_of_weights(config: dict[str, Any]) -> list[object]:
    """The fields that decide what values the stored tensors stand for."""
    sections = config, config.get("text_config") or {}
    return [each.get(name) for each in sections for name in (*_DTYPE_FIELDS, *_SCHEME_FIELDS)]


def version_of(file: FileInfo) -> list[object]:
    return [file.name, file.size, file.version]


def as_json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _config_for(record: Record, stored: dict[str, Any]) -> dict[str, Any]:
    config = _without_scheme(stored)
    config.pop("transformers_weights", None)
    if config.get("text_config"):
        config["text_config"] = _without_scheme(config["text_config"])
    # Loaders would otherwise go by the first tensor, which may now be in FP8.
    names = [name for name in _DTYPE_FIELDS if name in config] or ["dtype"]
    config |= dict.fromkeys(names, record.dtype)
    return config | {"quantization_config": record.quantization_config}


def _without_scheme(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _SCHEME_FIELDS}
