"""The front door."""

import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from layerfeed._errors import OptionError
from layerfeed._sizes import parse_size
from layerfeed.models.fitting import Limit
from layerfeed.models.opening import Settings, open_model
from layerfeed.pipeline.device import choose_device
from layerfeed.pipeline.free_memory import auto_device_budget, auto_host_budget
from layerfeed.pipeline.progress import is_interactive
from layerfeed.storage._registry import Location

_FOR_TRANSFORMERS = ("attn_implementation", "experts_implementation", "key_mapping")
_NEEDLESS = {
    "layer_shards_saving_path": "no copy of the model is made",
    "max_seq_len": "sequences have no limit",
    "delete_original": "nothing is ever deleted",
}
_QUANTIZE_ELSEWHERE = (
    "layerfeed reads a checkpoint as it is, and quantizing would need a copy of it. Remove the "
    "argument: host_memory= and device_memory= bound the memory without it. To read fewer bytes, "
    "use a checkpoint that was published quantized"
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


class AutoModel:
    """Opens a transformers model whose weights are streamed."""

    @staticmethod
    def from_pretrained(
        source: str | os.PathLike[str],
        *,
        device: str | int | torch.device = "auto",
        dtype: str | torch.dtype | None = "auto",
        host_memory: int | str = "auto",
        device_memory: int | str = "auto",
        exact: bool = False,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        trust_remote_code: bool | None = False,
        progress: bool | None = None,
        **options: Any,
    ) -> Any:
        """Return the transformers model that `source` holds, with `tokenizer` and `feed` added.

        Only the headers are read now. The weights are read as the model runs.

        Args:
            source: A folder, `org/name`, `hf://org/name@revision`, `s3://…` or any fsspec URL.
            device: Where to compute. "auto" is CUDA, else another accelerator, else the CPU.
            dtype: The dtype to compute in. "auto" is the checkpoint's own.
            host_memory: All the RAM that weights may take: bytes, "4GB", "512 MiB", "auto", or
                "min" for the least that works.
            device_memory: The same for the accelerator. It is ignored on the CPU.
            exact: Use only transformers' own kernels and shapes, for bit-identical logits.
            revision: A branch, tag or commit on the Hub.
            subfolder: The folder inside the source that holds config.json.
            token: A Hub token.
            storage_options: Passed to the store, as in fsspec.
            trust_remote_code: Consent to run the repository's own Python code.
            progress: Show a bar on stderr. The default is on in a terminal or a notebook.
            **options: What transformers takes, such as `attn_implementation` and config
                overrides, and AirLLM's arguments. An unknown name is an error.

        Raises:
            LayerfeedError: With the cause and the cure.
        """
        if not isinstance(source, str | os.PathLike):
            raise OptionError(f"The source is a {type(source).__name__}. Give a path or a URL.")
        if not isinstance(storage_options, Mapping | None):
            raise OptionError("storage_options must be a dict.")
        for name, flag in {"exact": exact, "trust_remote_code": trust_remote_code}.items():
            if flag not in (True, False, None):  # The text "false" would count as consent.
                raise OptionError(f"{name}={flag!r} must be True or False.")
        _drop_needless(options)
        hf_token = options.pop("hf_token", None)
        location = Location(
            source,
            revision=revision,
            subfolder=os.fspath(subfolder or ""),
            token=hf_token if token is None else token,
            storage_options=dict(storage_options or {}),
            offline=options.pop("local_files_only", False),
        )
        chosen = choose_device(_merge_device_map(device, options.pop("device_map", None)))
        old_dtype = options.pop("torch_dtype", None)
        device_limit = _limit(device_memory, "device_memory")
        on_cpu = chosen.type == "cpu"
        settings = Settings(
            device=chosen,
            dtype=_parse_dtype(old_dtype if dtype in ("auto", None) else dtype),
            host_memory=_limit(host_memory, "host_memory") or Limit(auto_host_budget(), False),
            device_memory=None
            if on_cpu
            else device_limit or Limit(auto_device_budget(chosen), False),
            exact=bool(exact),
            progress=is_interactive() if progress is None else progress,
            trust_remote_code=bool(trust_remote_code),
            read_ahead=options.pop("prefetching", True),
            profile=options.pop("profiling_mode", False),
            variant=options.pop("variant", None),
            use_safetensors=options.pop("use_safetensors", None),
            load_options={name: options.pop(name) for name in _FOR_TRANSFORMERS if name in options},
            overrides=options,
            option_names=[*inspect.signature(AutoModel.from_pretrained).parameters],
        )
        return open_model(location, settings)


def _drop_needless(options: dict[str, Any]) -> None:
    for name in ("compression", "quantization_config", "load_in_4bit", "load_in_8bit"):
        if value := options.pop(name, None):
            shown = repr(value) if isinstance(value, str | bool) else "…"
            raise OptionError(f"{name}={shown} is not supported: {_QUANTIZE_ELSEWHERE}.")
    for always_so in ("low_cpu_mem_usage", "weights_only"):
        options.pop(always_so, None)
    given = {name: options.pop(name, None) for name in _NEEDLESS}
    if reasons := [f"{name} ({_NEEDLESS[name]})" for name, value in given.items() if value]:
        warnings.warn(f"layerfeed does not need, and ignores, {', '.join(reasons)}.", stacklevel=3)


def _merge_device_map(device: Any, device_map: Any) -> Any:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map in (None, "auto"):
        return device
    if isinstance(device_map, dict) or device not in ("auto", device_map):
        raise OptionError("device_map is not supported: one device computes. Pass device= alone.")
    return device_map


def _parse_dtype(dtype: object) -> torch.dtype | str:
    if dtype in ("auto", None):
        return "auto"
    if found := _DTYPES.get(str(dtype).lower().removeprefix("torch.")):
        return found
    raise OptionError(
        f'dtype={dtype!r} cannot be computed in. Try "auto", "bfloat16" or "float32".'
    )


def _limit(value: object, option: str) -> Limit | None:
    """None for "auto"."""
    word = value.strip().lower() if isinstance(value, str) else None
    if word == "auto" or value is None:
        return None
    return Limit("min" if word == "min" else parse_size(value, option))
