"""The formats of bitsandbytes.

`Nf4` searches for its scales. The others stand for a `BitsAndBytesConfig`, and leave the rounding
to that library, so that they give the weights that transformers would.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from layerfeed.common.extras import import_extra
from layerfeed.common.sizes import ceil_div
from layerfeed.common.wording import dtype_name
from layerfeed.models.loading.quantizable import Linear, is_skipped
from layerfeed.quantizing.formats.clipping import divide, search_scales, signed_peaks, tiles_of
from layerfeed.quantizing.formats.interface import Compare, Format, Part, Pieces, Shape

_BLOCK = 64
_NESTED_BLOCK = 256
_STATE_BYTES = 256  # A header is written before the state is known, so it is padded with spaces.
_STEPS = 4096  # NF4's levels are looked up by so many steps from 0 to 1. A search would be slow.


def _library() -> Any:
    return import_extra("bitsandbytes.functional", "bitsandbytes", "This format")


class _BitsAndBytes(Format):
    """It has layers for `Linear` and `Conv1D` alone, so experts that are fused stay as they are."""

    method = "bitsandbytes"
    has_fused_experts = False

    def __init__(self, config: BitsAndBytesConfig) -> None:
        self._library = _library()
        self._config = config

    def settings(self) -> dict[str, Any]:
        return {"format": self.name, "bitsandbytes": self._config.to_dict()}

    def takes(self, layer: Linear) -> bool:
        if layer.is_subclass or layer.stays_in_float32:
            return False
        patterns = self._config.llm_int8_skip_modules
        return not (layer.is_head if patterns is None else is_skipped(layer.path, patterns))

    def transposes(self, layer: Linear) -> bool:
        return layer.is_conv1d

    def config(self, taken: Sequence[Linear], kept: Sequence[str]) -> dict[str, Any]:
        own = {"llm_int8_skip_modules": list(kept), "bnb_4bit_quant_storage": "uint8"}
        fields: dict[str, Any] = json.loads(json.dumps(self._config.to_dict() | own))
        return fields


class FourBit(_BitsAndBytes):
    def __init__(self, config: BitsAndBytesConfig) -> None:
        super().__init__(config)
        self._kind: str = config.bnb_4bit_quant_type
        self._is_nested: bool = config.bnb_4bit_use_double_quant
        self._state_name = f"weight.quant_state.bitsandbytes__{self._kind}"
        self._levels: Tensor = self._library.get_4bit_type(self._kind, device="cpu")
        self.name = f"bitsandbytes {self._kind}"

    def parts(self, shape: Shape, dtype: torch.dtype) -> dict[str, Part]:
        count = shape[0] * shape[1]
        blocks = ceil_div(count, _BLOCK)
        parts = {
            "weight": Part(torch.uint8, (ceil_div(count, 2), 1)),
            "weight.absmax": Part(torch.uint8 if self._is_nested else torch.float32, (blocks,)),
            "weight.quant_map": Part(torch.float32, (16,)),
        }
        if self._is_nested:
            parts["weight.nested_absmax"] = Part(torch.float32, (ceil_div(blocks, _NESTED_BLOCK),))
            parts["weight.nested_quant_map"] = Part(torch.float32, (256,))
        return parts | {self._state_name: Part(torch.uint8, (_STATE_BYTES,))}

    def encode(self, rows: Tensor, dtype: torch.dtype, compare: Compare) -> Pieces:
        weights = rows.to(dtype)
        codes, state = self._library.quantize_4bit(weights, blocksize=_BLOCK, quant_type=self._kind)
        # The library's own way back compiles code for each shape, on some CPUs.
        halves = torch.cat([codes >> 4, codes & 15], 1).flatten()[: rows.numel()]
        scales = state.absmax.repeat_interleave(_BLOCK)[: rows.numel()]
        compare(weights.float().flatten(), self._levels.index_select(0, halves.int()).mul_(scales))
        return {"weight": codes, "weight.absmax": state.absmax}

    def assemble(
        self, encoded: Iterable[Pieces], shape: Shape, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        all_scales = []
        for pieces in encoded:
            all_scales.append(pieces["weight.absmax"])
            yield "weight", pieces["weight"]
        absmax = torch.cat(all_scales)
        state: dict[str, Any] = {"quant_type": self._kind, "blocksize": _BLOCK, "shape": shape}
        state["dtype"] = dtype_name(dtype)
        if self._is_nested:
            offset = absmax.mean()
            absmax, nest = self._library.quantize_blockwise(
                absmax - offset, blocksize=_NESTED_BLOCK
            )
            state["nested_blocksize"] = _NESTED_BLOCK
            state["nested_dtype"] = "float32"
            state["nested_offset"] = offset.item()
            yield "weight.nested_absmax", nest.absmax
            yield "weight.nested_quant_map", nest.code
        yield "weight.absmax", absmax
        yield "weight.quant_map", self._levels
        text = bytearray(json.dumps(state).encode().ljust(_STATE_BYTES))
        yield self._state_name, torch.frombuffer(text, dtype=torch.uint8)


class Nf4(FourBit):
    _REACHES = (0.92, 0.96, 1.0, 1.04, 1.08)

    def __init__(self) -> None:
        super().__init__(BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"))
        self.name = "nf4"

    def takes(self, layer: Linear) -> bool:
        return not layer.is_subclass and Format.takes(self, layer)

    def fits(self, shape: Shape) -> bool:
        return shape[0] * shape[1] % _BLOCK == 0

    def encode(self, rows: Tensor, dtype: torch.dtype, compare: Compare) -> Pieces:
        all_codes, all_scales = [], []
        code_of_step, level_of_step = _nf4_tables()
        for blocks in tiles_of(rows.view(-1, _BLOCK)):
            peaks = signed_peaks(blocks).abs()
            scales = search_scales(blocks, peaks, self._REACHES, self._snap)
            steps = _steps_of(divide(blocks, scales))
            codes = code_of_step.index_select(0, steps)
            all_codes.append(codes[::2] << 4 | codes[1::2])
            all_scales.append(scales.flatten())
            compare(blocks, level_of_step.index_select(0, steps).view_as(blocks).mul_(scales))
        return {"weight": torch.cat(all_codes), "weight.absmax": torch.cat(all_scales)}

    @staticmethod
    def _snap(values: Tensor) -> Tensor:
        return _nf4_tables()[1].index_select(0, _steps_of(values)).view_as(values)


class EightBit(_BitsAndBytes):
    """LLM.int8. Its outliers are among the activations, so the weights are simply rounded."""

    name = "bitsandbytes int8"

    def parts(self, shape: Shape, dtype: torch.dtype) -> dict[str, Part]:
        return {
            "weight": Part(torch.int8, shape),
            "SCB": Part(torch.float32, shape[:1]),
            "weight_format": Part(torch.uint8, ()),
        }

    def encode(self, rows: Tensor, dtype: torch.dtype, compare: Compare) -> Pieces:
        codes, peaks, _ = self._library.int8_vectorwise_quant(rows.to(dtype).half())
        compare(rows.float(), self._library.int8_vectorwise_dequant(codes, peaks))
        return {"weight": codes, "SCB": peaks.float()}

    def assemble(
        self, encoded: Iterable[Pieces], shape: Shape, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        for pieces in encoded:
            yield from pieces.items()
        yield "weight_format", torch.zeros(1, dtype=torch.uint8, device="cpu")  # By rows.


def _steps_of(values: Tensor) -> Tensor:
    """The step that each value lies in, as a flat index. It overwrites `values`."""
    # A weight that is not a number is reported later, and must not index outside the table.
    return values.add_(1).mul_(_STEPS).nan_to_num_().clamp_(0, 2 * _STEPS - 1).int().flatten()


@cache
def _nf4_tables() -> tuple[Tensor, Tensor]:
    """The nearest code to each step from -1 to 1, and its level."""
    levels = _library().get_4bit_type("nf4", device="cpu")
    middles = (torch.arange(2 * _STEPS, device="cpu") + 0.5) / _STEPS - 1
    codes = (middles[:, None] - levels).abs().argmin(1)
    return codes.to(torch.uint8), levels[codes]
