"""From the arguments that users give to checked settings."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch

from layerfeed.common.errors import OptionError
from layerfeed.common.progress import wants_progress
from layerfeed.common.sizes import parse_size
from layerfeed.models.settings import Settings
from layerfeed.pipeline.devices.choice import choose_device
from layerfeed.pipeline.devices.free_memory import auto_budgets, auto_host_budget
from layerfeed.storage.location import Location
from layerfeed.weights.placement import Limit, Limits

# The keywords that `from_pretrained` has in its signature.
OPTION_NAMES = (
    *("device", "dtype", "host_memory", "device_memory", "disk_cache", "cache_dir", "exact"),
    *("revision", "subfolder", "token", "storage_options", "trust_remote_code"),
    *("adapter", "draft", "progress"),
)
_FOR_TRANSFORMERS = ("attn_implementation", "experts_implementation", "key_mapping")
# AirLLM's arguments, each with the reason why it is ignored.
_NEEDLESS = {
    "layer_shards_saving_path": "no copy of the model is made",
    "max_seq_len": "sequences have no limit",
    "delete_original": "nothing is ever deleted",
}
_QUANTIZE_ELSEWHERE = (
    "quantizing would need a copy of the model. Remove the argument, and open a pre-quantized "
    "checkpoint (bitsandbytes, AWQ, GPTQ, FP8). host_memory= and device_memory= bound the memory, "
    "and `layerfeed pack` makes a smaller, lossless copy"
)
# transformers takes these, and here they mean nothing.
_NO_EFFECT = (
    *("low_cpu_mem_usage", "weights_only"),
    *("offload_folder", "offload_state_dict", "offload_buffers"),
)
# transformers takes these, and here they work at their default alone.
_DEFAULT_ONLY = (
    *("ignore_mismatched_sizes", "use_kernels", "output_loading_info", "force_download"),
    *("max_memory", "gguf_file", "tp_plan", "proxies", "state_dict"),
)
_DTYPES = {
    "bfloat16": torch.bfloat16,
    "bf16": torch.bfloat16,
    "float16": torch.float16,
    "fp16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "fp32": torch.float32,
    "float": torch.float32,
    "float64": torch.float64,
}


def parse_options(source: object, options: Mapping[str, Any]) -> tuple[Location, Settings]:
    """Check the arguments of `from_pretrained`, and sort them into where and how to open.

    Each helper removes the options that it knows. What is left over must be for the config.
    """
    options = dict(options)
    location = Location.take_from(source, options)
    _drop_needless(options)
    device = _one_device(options.pop("device", None), options.pop("device_map", None))
    host_limit, device_limit = _limits(options, device)
    settings = Settings(
        device=device,
        dtype=_dtype(options),
        limits=Limits(host_limit, device_limit, exact=bool(_flag(options, "exact"))),
        disk_cache=_disk_budget(options.pop("disk_cache", 0)),
        cache_dir=options.pop("cache_dir", None),
        adapter=_other_source(options, "adapter", location),
        draft=_draft(options, location),
        progress=wants_progress(options.pop("progress", None)),
        trust_remote_code=bool(_flag(options, "trust_remote_code")),
        read_ahead=options.pop("prefetching", True),
        profile=bool(_flag(options, "profiling_mode")),
        variant=options.pop("variant", None),
        use_safetensors=_flag(options, "use_safetensors"),
        load_options={name: options.pop(name) for name in _FOR_TRANSFORMERS if name in options},
        overrides=options,
        option_names=[*OPTION_NAMES, "attn_implementation"],
    )
    return location, settings


def _draft(options: dict[str, Any], main: Location) -> Location | Literal["lookup"] | None:
    draft = options.get("draft")
    if isinstance(draft, str) and draft == "lookup":
        del options["draft"]
        return "lookup"
    return _other_source(options, "draft", main)


def _other_source(options: dict[str, Any], name: str, main: Location) -> Location | None:
    """The place of an adapter or a draft, with those credentials of `main` that suit it."""
    source = options.pop(name, None)
    if source is None:
        return None
    if not isinstance(source, str | os.PathLike):
        raise OptionError(
            f"{name}= is a {type(source).__name__}. Give a path, a Hub name or a URL."
        )
    return main.beside(source)


def _flag(options: dict[str, Any], name: str) -> bool | None:
    flag = options.pop(name, None)
    if flag is None:
        return None
    if flag not in (True, False):  # "false" would be true.
        raise OptionError(f"{name}={flag!r} must be True or False.")
    return bool(flag)


def _disk_budget(value: object) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_size(value or 0, "disk_cache")


def _drop_needless(options: dict[str, Any]) -> None:
    """Remove the arguments of transformers and AirLLM that streaming has no use for."""
    for name in ("compression", "quantization_config", "load_in_4bit", "load_in_8bit"):
        value = options.pop(name, None)
        if value:
            shown = repr(value) if isinstance(value, str | bool) else "…"
            raise OptionError(f"{name}={shown} is not supported: {_QUANTIZE_ELSEWHERE}.")
    for name in _NO_EFFECT:
        options.pop(name, None)
    for name in _DEFAULT_ONLY:
        if options.pop(name, None):
            raise OptionError(f"transformers' {name}= is not supported when streaming. Remove it.")
    given = {name: options.pop(name, None) for name in _NEEDLESS}
    reasons = [f"{name} ({_NEEDLESS[name]})" for name, value in given.items() if value]
    if reasons:
        warnings.warn(f"layerfeed does not need, and ignores, {', '.join(reasons)}.", stacklevel=4)


def _one_device(device: Any, device_map: Any) -> torch.device:
    """The device that `device=` names, or a `device_map=` that names only one."""
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return choose_device(device)
    if not isinstance(device_map, dict):
        mapped = choose_device(device_map)
        if device in ("auto", None) or choose_device(device) == mapped:
            return mapped
    raise OptionError("This device_map is not supported: one device computes. Pass device= alone.")


def _dtype(options: dict[str, Any]) -> torch.dtype | str:
    dtype = options.pop("dtype", None)
    by_old_name = options.pop("torch_dtype", None)
    if dtype in ("auto", None):
        dtype = by_old_name
    if dtype in ("auto", None):
        return "auto"
    name = str(dtype).lower().removeprefix("torch.")
    if name in _DTYPES:
        return _DTYPES[name]
    raise OptionError(
        f'dtype={dtype!r} cannot be computed in. Try "auto", "bfloat16" or "float32".'
    )


def _limits(options: dict[str, Any], device: torch.device) -> tuple[Limit, Limit | None]:
    """The limits on memory for weights: the host's, and the device's unless it is the CPU."""
    host = _limit(options.pop("host_memory", None), "host_memory")
    on_device = _limit(options.pop("device_memory", None), "device_memory")
    if device.type == "cpu":
        return host or Limit(auto_host_budget(), explicit=False), None
    auto_host, auto_device = auto_budgets(device, _bytes_in(host), _bytes_in(on_device))
    host = host or Limit(auto_host, explicit=False)
    on_device = on_device or Limit(auto_device, explicit=False)
    return host, on_device


def _bytes_in(limit: Limit | None) -> int | None:
    if limit is None:
        return None
    return 0 if limit.size == "min" else limit.size


def _limit(value: object, option: str) -> Limit | None:
    """Parse a size or "min". "auto" gives None."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "auto" or value is None:
        return None
    return Limit("min" if word == "min" else parse_size(value, option))
