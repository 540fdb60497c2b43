"""The arguments that ask for a quantized model: AirLLM's `compression`, and transformers'."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from layerfeed.common.errors import OptionError
from layerfeed.models.settings import Compression

_FORMAT_OF = {"4bit": "int4", "8bit": "int8"}
_FLAGS = ("load_in_4bit", "load_in_8bit")
_BITSANDBYTES_FIELDS = (*_FLAGS, "bnb_4bit_", "llm_int8_")


class Quantization(NamedTuple):
    """The fields of `Settings` that these arguments decide. `methods` is its `quantization`."""

    methods: dict[str, str]
    compression: Compression | None
    dequantize: bool


def take_quantization(options: dict[str, Any]) -> Quantization:
    """Remove these arguments from `options`."""
    config = _fields_of(options.pop("quantization_config", None))
    flags = {name: True for name in _FLAGS if options.pop(name, None)}
    methods = {f"{name}=True": "bitsandbytes" for name in flags}
    if config:
        method = config.get("quant_method") or "bitsandbytes"  # Its oldest configs name none.
        methods["quantization_config="] = str(getattr(method, "value", method)).lower()
    loose = [name for name in options if methods and name.startswith(_BITSANDBYTES_FIELDS)]
    fields = {name.lstrip("_"): value for name, value in config.items()}
    fields |= flags | {name: options.pop(name) for name in loose}
    fields = {name: fields[name] for name in fields if name.startswith(_BITSANDBYTES_FIELDS)}

    compression = None
    level = options.pop("compression", None)
    if level:
        compression = Compression(format=_format_of(level), fields={}, folder=_folder(options))
        if methods:
            raise OptionError(f"compression= and {min(methods)} both ask to quantize. Remove one.")
        methods[f"compression={level!r}"] = "compressed-tensors"
    elif set(methods.values()) == {"bitsandbytes"}:
        compression = Compression(format="bitsandbytes", fields=fields, folder=_folder(options))
    return Quantization(methods, compression, bool(config.get("dequantize")))


def _format_of(level: object) -> str:
    if not (isinstance(level, str) and level in _FORMAT_OF):
        raise OptionError(f'compression={level!r} is not known. Give "4bit", "8bit" or None.')
    return _FORMAT_OF[level]


def _folder(options: dict[str, Any]) -> str | os.PathLike[str] | None:
    folder = options.pop("layer_shards_saving_path", None) or options.get("cache_dir")
    if not isinstance(folder, str | os.PathLike | None):
        raise OptionError(f"layer_shards_saving_path is a {type(folder).__name__}. Give a path.")
    if folder and "://" in os.fspath(folder):
        raise OptionError(
            "The quantized copy needs a folder on this machine, and not a URL. To keep it in a "
            "bucket, write it there with `layerfeed quantize`, and open that."
        )
    return folder


def _fields_of(config: object) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if config and not hasattr(config, "__dict__"):
        raise OptionError("quantization_config= takes one of transformers' configs, or a dict.")
    return vars(config) if config else {}
