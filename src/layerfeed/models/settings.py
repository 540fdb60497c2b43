"""How a model is to be opened."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from layerfeed.storage.location import Location
from layerfeed.weights.placement import Limits


@dataclass(frozen=True, kw_only=True)
class Compression:
    """A request to open a quantized copy of the model, which is made if need be.

    `format` is "int4", "int8" or "bitsandbytes", whose config has the `fields`.
    """

    format: str
    fields: dict[str, Any]
    folder: str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `from_pretrained`, checked.

    `load_options` go to transformers' `from_pretrained`, and `overrides` to its configs.
    `auto_class` names the auto class of transformers whose choice of class is wanted.
    `quantization` has the arguments that ask for one, as they were written, and their methods.
    `dequantize` is that field of `quantization_config=`. `hub_options` find a `config=` by name.
    `label` names the model, if it is opened from a copy that the user never named.
    """

    device: torch.device
    dtype: torch.dtype | str
    limits: Limits
    disk_cache: int | Literal["auto"]
    cache_dir: str | os.PathLike[str] | None
    adapter: Location | None
    draft: Location | Literal["lookup"] | None
    progress: bool
    trust_remote_code: bool
    read_ahead: bool
    profile: bool
    variant: str | None
    use_safetensors: bool | None
    auto_class: str | None
    quantization: dict[str, str]
    compression: Compression | None
    dequantize: bool
    hub_options: dict[str, Any] = field(repr=False)
    load_options: dict[str, Any]
    overrides: dict[str, Any]
    option_names: list[str]
    label: str | None = None

    @property
    def exact(self) -> bool:
        return self.limits.exact

    @property
    def names_labels(self) -> bool:
        """Whether the caller has said how many labels a classifier has."""
        return bool(self.overrides.keys() & {"num_labels", "id2label"})
