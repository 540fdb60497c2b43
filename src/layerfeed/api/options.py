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

_FOR_TRANSFORMERS = ("attn_implementation", "experts_implementation", "key_mapping")
_OWN_NAMES = """device dtype host_memory device_memory disk_cache cache_dir exact revision subfolder
    token storage_options trust_remote_code progress adapter draft attn_implementation"""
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
# transformers takes these, and here they mean nothing, or work at their default alone.
_NO_EFFECT = "low_cpu_mem_usage weights_only offload_folder offload_state_dict offload_buffers"
_DEFAULT_ONLY = """ignore_mismatched_sizes use_kernels output_loading_info force_download max_memory
    gguf_file tp_plan proxies state_dict"""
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
    """The arguments of `from_pretrained`. What is left over must be for the config."""
    options = dict(options)
    location = Location.take_from(source, options)
    _drop_needless(options)
    device = _one_device(options.pop("device", None), options.pop("device_map", None))
    dtype, old_dtype = options.pop("dtype", None), options.pop("torch_dtype", None)
    host_limit, device_limit = _limits(options, device)
    looks_up = isinstance(options.get("draft"), str) and options["draft"] == "lookup"
    return location, Settings(
        device=device,
        dtype=_parse_dtype(old_dtype if dtype in ("auto", None) else dtype),
        limits=Limits(host_limit, device_limit, exact=_flag(options, "exact")),
        disk_cache=_disk_budget(options.pop("disk_cache", 0)),
        cache_dir=options.pop("cache_dir", None),
        adapter=_other_source(options, "adapter", location),
        draft=options.pop("draft") if looks_up else _other_source(options, "draft", location),
        progress=wants_progress(options.pop("progress", None)),
        trust_remote_code=_flag(options, "trust_remote_code"),
        read_ahead=options.pop("prefetching", True),
        profile=_flag(options, "profiling_mode"),
        variant=options.pop("variant", None),
        use_safetensors=_flag(options, "use_safetensors", None),
        load_options={name: options.pop(name) for name in _FOR_TRANSFORMERS if name in options},
        overrides=options,
        option_names=_OWN_NAMES.split(),
    )


def _other_source(options: dict[str, Any], name: str, main: Location) -> Location | None:
    if not isinstance(source := options.pop(name, None), str | os.PathLike | None):
        raise OptionError(
            f"{name}= is a {type(source).__name__}. Give a path, a Hub name or a URL."
        )
    return None if source is None else main.beside(source)


def _flag(options: dict[str, Any], name: str, default: Any = False) -> Any:
    if (flag := options.pop(name, None)) not in (True, False, None):  # "false" would be true.
        raise OptionError(f"{name}={flag!r} must be True or False.")
    return default if flag is None else bool(flag)


def _disk_budget(value: object) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_size(value or 0, "disk_cache")


def _drop_needless(options: dict[str, Any]) -> None:
    for name in ("compression", "quantization_config", "load_in_4bit", "load_in_8bit"):
        if value := options.pop(name, None):
            shown = repr(value) if isinstance(value, str | bool) else "…"
            raise OptionError(f"{name}={shown} is not supported: {_QUANTIZE_ELSEWHERE}.")
    for name in _NO_EFFECT.split():
        options.pop(name, None)
    for name in _DEFAULT_ONLY.split():
        if options.pop(name, None):
            raise OptionError(f"transformers' {name}= is not supported when streaming. Remove it.")
    given = {name: options.pop(name, None) for name in _NEEDLESS}
    if reasons := [f"{name} ({_NEEDLESS[name]})" for name, value in given.items() if value]:
        warnings.warn(f"layerfeed does not need, and ignores, {', '.join(reasons)}.", stacklevel=4)


def _one_device(device: Any, device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return choose_device(device)
    if not isinstance(device_map, dict):
        mapped = choose_device(device_map)
        if device in ("auto", None) or choose_device(device) == mapped:
            return mapped
    raise OptionError("This device_map is not supported: one device computes. Pass device= alone.")


def _parse_dtype(dtype: object) -> torch.dtype | str:
    if dtype in ("auto", None):
        return "auto"
    if found := _DTYPES.get(str(dtype).lower().removeprefix("torch.")):
        return found
    raise OptionError(
        f'dtype={dtype!r} cannot be computed in. Try "auto", "bfloat16" or "float32".'
    )


def _limits(options: dict[str, Any], device: torch.device) -> tuple[Limit, Limit | None]:
    """The host's, and the device's unless it is the CPU."""
    host = _limit(options.pop("host_memory", None), "host_memory")
    on_device = _limit(options.pop("device_memory", None), "device_memory")
    if device.type == "cpu":
        return host or Limit(auto_host_budget(), explicit=False), None
    auto_host, auto_device = auto_budgets(device, _bytes_in(host), _bytes_in(on_device))
    return host or Limit(auto_host, explicit=False), on_device or Limit(auto_device, explicit=False)


def _bytes_in(limit: Limit | None) -> int | None:
    if limit is None:
        return None
    return 0 if limit.size == "min" else limit.size


def _limit(value: object, option: str) -> Limit | None:
    """None for "auto"."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "auto" or value is None:
        return None
    return Limit("min" if word == "min" else parse_size(value, option))
