"""int4, int8 and FP8 as compressed-tensors stores them, which transformers and vLLM both load.

No zero points are written, since transformers ignores those of experts. The activations are not
quantized, so no data is needed.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.common.sizes import ceil_div
from layerfeed.models.loading.quantizable import Linear
from layerfeed.quantizing.formats.clipping import divide, search_scales, signed_peaks, tiles_of
from layerfeed.quantizing.formats.interface import Compare, Format, Part, Pieces, Shape

GROUP_SIZES = (16, 32, 64, 128, 256)
_DEFAULT_GROUP_SIZES = (64, 32, 16)
_ENOUGH_WEIGHTS = 0.9  # With smaller groups for the sake of the rest, the model would grow.
_FP8 = torch.float8_e4m3fn


class _Compressed(Format):
    """A level for each weight, and a scale for each group or row."""

    method = "compressed-tensors"
    layout: str
    codes_name: str

    @abstractmethod
    def _arguments(self) -> dict[str, Any]:
        """The `weights` of the config group."""

    @abstractmethod
    def _codes_part(self, shape: Shape) -> Part: ...

    @abstractmethod
    def _scales(self, groups: Tensor, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def _snap(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def _pack(self, levels: Tensor) -> Tensor: ...

    def _width(self, columns: int) -> int:
        """How many weights share a scale."""
        return columns

    def settings(self) -> dict[str, Any]:
        return {"format": self.name}

    def parts(self, shape: Shape, dtype: torch.dtype) -> dict[str, Part]:
        scales = Part(dtype, (shape[0], shape[1] // self._width(shape[1])))
        parts = {self.codes_name: self._codes_part(shape), "weight_scale": scales}
        if self.codes_name == "weight_packed":
            parts["weight_shape"] = Part(torch.int64, (2,))
        return parts

    def encode(self, rows: Tensor, dtype: torch.dtype, compare: Compare) -> Pieces:
        codes, all_scales = [], []
        for groups in tiles_of(rows.view(-1, self._width(rows.shape[1]))):
            # transformers keeps scales in the model's dtype, so the codes must suit those.
            stored_scales = self._scales(groups, dtype).to(dtype)
            scales = stored_scales.float()
            levels = self._snap(divide(groups, scales))
            codes.append(self._pack(levels))
            all_scales.append(stored_scales)
            compare(groups, levels.mul_(scales))
        return {self.codes_name: torch.cat(codes), "weight_scale": torch.cat(all_scales)}

    def assemble(
        self, encoded: Iterable[Pieces], shape: Shape, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        for pieces in encoded:
            yield from pieces.items()
        if self.codes_name == "weight_packed":
            yield "weight_shape", torch.tensor(shape, device="cpu")

    def config(self, taken: Sequence[Linear], kept: Sequence[str]) -> dict[str, Any]:
        group = {
            "targets": ["Linear", "Conv1D"] if any(e.is_conv1d for e in taken) else ["Linear"],
            "weights": self._arguments() | {"symmetric": True, "dynamic": False},
            "input_activations": None,
            "output_activations": None,
            "format": self.layout,
        }
        return {
            "quant_method": self.method,
            "quantization_status": "compressed",
            "format": self.layout,
            "config_groups": {"group_0": group},
            "ignore": list(kept),
            # transformers expands the weights in any case. If it waits until the first call, many
            # of its classes fail to load, such as Gemma 3's, or lose layers, as GPT-2's does.
            "dequantize": True,
        }


@dataclass(frozen=True)
class Int4(_Compressed):
    """There is one level more below zero than above. A scale's sign gives it to the group's peak.

    Without a `group_size`, it takes the largest usual one that suits the model.
    """

    group_size: int | None = None

    name = "int4"
    layout = "pack-quantized"
    codes_name = "weight_packed"
    _REACHES = (-7.6, -7.85, -8.1, -8.35)

    def settings(self) -> dict[str, Any]:
        return {"format": self.name, "group_size": self.group_size}

    def fitted_to(self, weights_of_width: Mapping[int, int]) -> Format:
        def weights_that_fit(size: int) -> int:
            return sum(count for width, count in weights_of_width.items() if width % size == 0)

        enough = _ENOUGH_WEIGHTS * weights_that_fit(min(_DEFAULT_GROUP_SIZES))
        size = next(size for size in _DEFAULT_GROUP_SIZES if weights_that_fit(size) >= enough)
        return replace(self, group_size=self.group_size or size)

    def fits(self, shape: Shape) -> bool:
        return shape[1] % self._width(shape[1]) == 0

    def _width(self, columns: int) -> int:
        assert self.group_size
        return self.group_size

    def _arguments(self) -> dict[str, Any]:
        return {"type": "int", "num_bits": 4, "strategy": "group", "group_size": self.group_size}

    def _codes_part(self, shape: Shape) -> Part:
        return Part(torch.int32, (shape[0], shape[1] // 8))

    def _scales(self, groups: Tensor, dtype: torch.dtype) -> Tensor:
        return search_scales(groups, signed_peaks(groups), self._REACHES, self._snap)

    def _snap(self, values: Tensor) -> Tensor:
        return values.round_().clamp_(-8, 7)

    def _pack(self, levels: Tensor) -> Tensor:
        # Two neighbours are read as one number, since taking every second byte is slow.
        pairs = levels.to(torch.int8).add_(8).view(torch.int16)
        return (pairs | pairs >> 4).to(torch.uint8)


class Int8(_Compressed):
    name = "int8"
    layout = "pack-quantized"  # transformers takes experts of integers in no other layout.
    codes_name = "weight_packed"
    _REACHES = (126.0, 127.0, 128.0)

    def _arguments(self) -> dict[str, Any]:
        return {"type": "int", "num_bits": 8, "strategy": "channel"}

    def _codes_part(self, shape: Shape) -> Part:
        return Part(torch.int32, (shape[0], ceil_div(shape[1], 4)))

    def _scales(self, groups: Tensor, dtype: torch.dtype) -> Tensor:
        return search_scales(groups, signed_peaks(groups).abs(), self._REACHES, self._snap)

    def _snap(self, values: Tensor) -> Tensor:
        return values.round_().clamp_(-128, 127)

    def _pack(self, levels: Tensor) -> Tensor:
        codes = levels.to(torch.int8).view(torch.uint8).add_(128)
        return functional.pad(codes, (0, -codes.shape[1] % 4))


class Fp8(_Compressed):
    """Its relative precision is the same all over its range, so clipping would gain nothing."""

    name = "fp8"
    layout = "float-quantized"
    codes_name = "weight"
    _LARGEST = torch.finfo(_FP8).max

    def _arguments(self) -> dict[str, Any]:
        return {"type": "float", "num_bits": 8, "strategy": "channel"}

    def _codes_part(self, shape: Shape) -> Part:
        return Part(_FP8, shape)

    def _scales(self, groups: Tensor, dtype: torch.dtype) -> Tensor:
        scales = signed_peaks(groups).abs() / self._LARGEST
        return scales.clamp_(min=torch.finfo(dtype).tiny)  # Or float16 would lose small ones.

    def _snap(self, values: Tensor) -> Tensor:
        return values.clamp_(-self._LARGEST, self._LARGEST).to(_FP8).float()

    def _pack(self, levels: Tensor) -> Tensor:
        return levels.to(_FP8).view(torch.uint8)
