"""From the arguments that users give to checked settings."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch

from layerfeed.api.foreign_options import drop_needless
from layerfeed.api.quantization_options import take_quantization
from layerfeed.common.arguments import check_flag, check_path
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
    *("adapter", "draft", "progress", "compression"),
)
_FOR_TRANSFORMERS = ("attn_implementation", "experts_implementation", "key_mapping")
_ADAPTER_KEYWORDS = ("revision", "subfolder", "token")
_AUTOMATIC_MAPS = (None, "auto", "balanced", "balanced_low_0", "sequential")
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
    "double": torch.float64,
}


def parse_options(
    source: object, options: Mapping[str, Any], auto_class: str | None = None
) -> tuple[Location, Settings]:
    """Check the arguments of `from_pretrained`, and sort them into where and how to open.

    Each helper removes the options that it knows. What is left over must be for the config.
    """
    options = dict(options)
    location = Location.take_from(source, options)
    quantization = take_quantization(options)
    drop_needless(options)
    location, adapter = _place_adapter(location, options)
    caps = _memory_caps(options.pop("max_memory", None))
    device = _one_device(options.pop("device", None), options.pop("device_map", None), caps)
    host_limit, device_limit = _limits(options, device, caps)
    settings = Settings(
        device=device,
        dtype=_dtype(options),
        limits=Limits(host_limit, device_limit, exact=bool(_flag(options, "exact"))),
        disk_cache=_disk_budget(options.pop("disk_cache", 0)),
        cache_dir=options.pop("cache_dir", None),
        adapter=adapter,
        draft=_draft(options, location),
        progress=wants_progress(options.pop("progress", None)),
        trust_remote_code=bool(_flag(options, "trust_remote_code")),
        read_ahead=options.pop("prefetching", True),
        profile=bool(_flag(options, "profiling_mode")),
        variant=options.pop("variant", None),
        use_safetensors=_flag(options, "use_safetensors"),
        auto_class=auto_class,
        quantization=quantization.methods,
        compression=quantization.compression,
        dequantize=quantization.dequantize,
        hub_options=_hub_options(location),
        load_options={name: options.pop(name) for name in _FOR_TRANSFORMERS if name in options},
        overrides=options,
        option_names=[*OPTION_NAMES, "attn_implementation"],
    )
    return location, settings


def _place_adapter(main: Location, options: dict[str, Any]) -> tuple[Location, Location | None]:
    """The places of the source and of `adapter=`.

    transformers' `adapter_kwargs` describe the latter, or without one the source.
    """
    adapter = _other_source(options, "adapter", main)
    keywords = options.pop("adapter_kwargs", None) or {}
    if not isinstance(keywords, Mapping) or keywords.keys() - _ADAPTER_KEYWORDS:
        raise OptionError(f"adapter_kwargs= must be a dict of {', '.join(_ADAPTER_KEYWORDS)}.")
    changes = {name: value for name, value in keywords.items() if value is not None}
    if adapter:
        return main, dataclasses.replace(adapter, **changes)
    for name in changes.keys() & {"revision", "subfolder"}:
        if getattr(main, name) not in (None, "", changes[name]):
            raise OptionError(
                f"{name}= and adapter_kwargs= differ on the source's {name}. To give each its own, "
                "pass the base model as the source, and the adapter as adapter=."
            )
    return dataclasses.replace(main, **changes), None


def _hub_options(location: Location) -> dict[str, Any]:
    names = ("revision", "subfolder", "token", "cache_dir")
    return {name: getattr(location, name) for name in names} | {
        "local_files_only": location.offline
    }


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
    check_path(f"{name}=", source, "a path, a Hub name or a URL")
    return main.beside(source)


def _flag(options: dict[str, Any], name: str) -> bool | None:
    flag = options.pop(name, None)
    check_flag(name, flag)
    return None if flag is None else bool(flag)


def _disk_budget(value: object) -> int | Literal["auto"]:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    return parse_size(value or 0, "disk_cache")


def _memory_caps(max_memory: object) -> dict[str, int]:
    """The bytes in transformers' `max_memory=`, by "cpu" or by the number of a GPU."""
    if not isinstance(max_memory, Mapping | None):
        raise OptionError('max_memory= must be a dict, such as {"cpu": "4GB", 0: "8GB"}.')
    caps = {}
    for key, size in (max_memory or {}).items():
        name = re.sub(r"^[a-z]+:", "", str(key))
        if not (name.isdecimal() or name in ("cpu", "disk", "mps")):
            raise OptionError(f'max_memory= has the key {key!r}. Give "cpu" or a GPU\'s number.')
        caps["0" if name == "mps" else name] = parse_size(size, f"max_memory[{key!r}]")
    caps.pop("disk", None)
    return caps


def _one_device(device: Any, device_map: Any, caps: dict[str, int]) -> torch.device:
    """The device that `device=` names, or the one accelerator in `device_map=` or `max_memory=`."""
    is_automatic = device in ("auto", None)
    if device_map in _AUTOMATIC_MAPS:
        return _device_within(caps) if is_automatic and caps else choose_device(device)
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    accelerators = {str(place) for place in places} - {"cpu", "disk"}
    if len(accelerators) <= 1:  # What the map puts elsewhere is streamed to that one.
        mapped = choose_device(next(iter(accelerators), "cpu"))
        if is_automatic or choose_device(device) == mapped:
            return mapped
    raise OptionError("This device_map is not supported: one device computes. Pass device= alone.")


def _device_within(caps: dict[str, int]) -> torch.device:
    """The first GPU that `max_memory=` gives some memory. As in transformers, no other is used."""
    present = choose_device("auto")
    numbers = [int(name) for name, size in caps.items() if size and name != "cpu"]
    if present.type == "cpu" or not numbers:
        return torch.device("cpu")
    return choose_device(f"{present.type}:{min(numbers)}")


def _dtype(options: dict[str, Any]) -> torch.dtype | str:
    dtype = options.pop("dtype", None)
    by_old_name = options.pop("torch_dtype", None)
    if dtype in ("auto", None):
        dtype = by_old_name
    if dtype in ("auto", None):
        return "auto"
    if isinstance(dtype, Mapping) and len(set(dtype.values())) == 1:  # One for each sub-model.
        (dtype,) = set(dtype.values())
    name = str(dtype).lower().removeprefix("torch.")
    if name in _DTYPES:
        return _DTYPES[name]
    raise OptionError(
        f'dtype={dtype!r} cannot be computed in. Try "auto", "bfloat16" or "float32".'
    )


def _limits(
    options: dict[str, Any], device: torch.device, caps: dict[str, int]
) -> tuple[Limit, Limit | None]:
    """The limits on memory for weights: the host's, and the device's unless it is the CPU."""
    host = _limit(options.pop("host_memory", None), "host_memory")
    on_device = _limit(options.pop("device_memory", None), "device_memory")
    host = _capped(host, caps.get("cpu"))
    on_device = _capped(on_device, caps.get(str(device.index or 0)))
    if device.type == "cpu":
        return host or Limit(auto_host_budget(), explicit=False), None
    auto_host, auto_device = auto_budgets(device, _bytes_in(host), _bytes_in(on_device))
    host = host or Limit(auto_host, explicit=False)
    on_device = on_device or Limit(auto_device, explicit=False)
    return host, on_device


def _capped(limit: Limit | None, cap: int | None) -> Limit | None:
    """The lower of a limit and an entry of `max_memory=`, where 0 means to keep no weight there."""
    if cap is None or (limit and (limit.size == "min" or limit.size <= cap)):
        return limit
    return Limit(cap or "min")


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
