"""bitsandbytes: NF4, FP4 and LLM.int8, by the library's own kernels."""

import json
import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import torch

from layerfeed.common.extras import import_extra
from layerfeed.common.sizes import ceil_div
from layerfeed.weights.quantized.builder import ONE, QuantizedBuilder, as_bytes, reshaped, role_of
from layerfeed.weights.recipes.encoding import Encoding
from layerfeed.weights.recipes.graph import Codec, Parts

_BLOCK_SIZES = [32 << shift for shift in range(8)]


def read(builder: QuantizedBuilder) -> None:
    bnb = import_extra("bitsandbytes", "bitsandbytes", "This checkpoint")
    _read_4bit(builder, bnb)
    _read_8bit(builder, bnb)


@dataclass(frozen=True)
class _FourBit:
    bnb: Any
    state: dict[str, Any]
    compute_dtype: torch.dtype

    def dequantize(self, parts: Parts, out: torch.Tensor) -> None:
        out.copy_(self._expand(parts, out.shape, getattr(torch, self.state["dtype"])))

    def linear(self, x: torch.Tensor, parts: Parts, shape: torch.Size, bias: Any) -> Any:
        inputs = x.to(self.compute_dtype)
        bias = None if bias is None else bias.to(self.compute_dtype)
        if x.is_cpu and self._splits_blocks(shape):
            weight = self._expand(parts, shape, self.compute_dtype)
            return torch.nn.functional.linear(inputs, weight, bias).to(x.dtype)
        packed, state = self.arguments(parts, shape)
        # Before 0.50, a column of codes means the transpose of the matrix.
        return self.bnb.matmul_4bit(inputs, packed.t(), state, bias=bias).to(x.dtype)

    def arguments(self, parts: Parts, shape: torch.Size) -> tuple[torch.Tensor, Any]:
        """The codes and their `QuantState`, whose `from_dict` would make a GPU wait."""
        packed, state = self._to_expand(parts, shape)
        if state.nested:
            state.offset = packed.new_full((), state.offset.item(), dtype=state.offset.dtype)
        return packed, state

    def _splits_blocks(self, shape: torch.Size) -> bool:
        """Before 0.51, its AVX-512 kernel takes the wrong scales if a row ends inside a block."""
        return bool(shape[-1] % self.state["blocksize"])

    def _expand(self, parts: Parts, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        given = torch.Size([1, shape.numel()]) if self._splits_blocks(shape) else shape
        packed, state = self._to_expand(parts, given)
        state.dtype = dtype
        values: torch.Tensor = self.bnb.functional.dequantize_4bit(packed, state)
        return values.reshape(shape)

    def _to_expand(self, parts: Parts, shape: torch.Size) -> tuple[torch.Tensor, Any]:
        """The offset stays on the CPU, which saves a launch. A product cannot take it so."""
        packed, state = parts["weight"], self.state
        make_state = self.bnb.functional.QuantState
        nested = {}
        if "nested_absmax" in parts:
            dtype = getattr(torch, state["nested_dtype"])
            nested["offset"] = torch.tensor(state["nested_offset"], dtype=dtype, device="cpu")
            nested["state2"] = make_state(
                parts["nested_absmax"],
                code=parts["nested_quant_map"],
                blocksize=state["nested_blocksize"],
                dtype=dtype,
            )
        return packed.view(-1, 1), make_state(
            parts["absmax"],
            shape=shape,
            code=parts["quant_map"],
            blocksize=state["blocksize"],
            quant_type=state["quant_type"],
            dtype=getattr(torch, state["dtype"]),
            **nested,
        )


def _read_4bit(builder: QuantizedBuilder, bnb: Any) -> None:
    keys = [name for name in builder.recipes if ".quant_state.bitsandbytes__" in name]
    compute_dtype = getattr(torch, builder.scheme.get("bnb_4bit_compute_dtype") or "float32")
    for key, text in builder.take_values({key: _kind_of(builder, key) for key in keys}).items():
        name = key.partition(".quant_state.")[0]
        state = json.loads(text.numpy().tobytes())
        shape, block = state["shape"], state["blocksize"]
        if state["quant_type"] not in ("nf4", "fp4") or block not in _BLOCK_SIZES:
            raise builder.refuse(f"the type {state['quant_type']} in blocks of {block}")
        count, row = math.prod(shape), math.prod(shape[1:])
        packed = builder.take(name)
        packed = as_bytes(reshaped(packed, packed.meta.numel()))
        if len(packed.meta) != ceil_div(count, 2):
            raise ValueError(f"{name} has {len(packed.meta)} bytes for the shape {shape}")
        parts = {
            "weight": packed,
            "absmax": builder.take(f"{name}.absmax", [ceil_div(count, block)]),
            "quant_map": builder.take(f"{name}.quant_map", [16]),
        }
        shares = {"weight": Fraction(row, 2), "absmax": Fraction(row, block)}
        encoding = Encoding("table", "flat", "float32", 1, block)
        roles = {"codes": "weight", "scales": "absmax", "table": "quant_map"}
        if "nested_blocksize" in state:
            encoding = encoding._replace(scales="nested", nested_width=state["nested_blocksize"])
            roles |= {"nested_scales": "nested_absmax", "nested_table": "nested_quant_map"}
            block *= state["nested_blocksize"]
            parts["nested_absmax"] = builder.take(f"{name}.nested_absmax", [ceil_div(count, block)])
            parts["nested_quant_map"] = builder.take(f"{name}.nested_quant_map", [256])
            shares["nested_absmax"] = Fraction(row, block)
        kernels = _FourBit(bnb, state, compute_dtype)
        # On a CPU its product dequantizes the whole matrix, often to float32, outside the budget.
        codec = Codec(
            kernels.dequantize,
            kernels.linear if builder.exact else None,
            encoding=encoding,
            roles=roles,
            nested_offset=float(state.get("nested_offset", 0)),
            library_arguments=kernels.arguments,
        )
        builder.put(name, builder.matrix(codec, shape, parts, shares))


def _kind_of(builder: QuantizedBuilder, key: str) -> Hashable:
    """Matrices of one kind have the same `quant_state`.

    With double quantization it holds the mean of the matrix's own scales, so each must be read.
    """
    name, _, variant = key.partition(".quant_state.")
    parts = [builder.recipes.get(each) for each in (key, name, f"{name}.absmax")]
    if builder.has(f"{name}.nested_absmax"):
        return key
    module, _, leaf = name.rpartition(".")
    return role_of(module), leaf, variant, *(part and part.meta.shape for part in parts)


def _read_8bit(builder: QuantizedBuilder, bnb: Any) -> None:
    kinds = {f"{stem}.weight_format": role_of(stem) for stem in builder.stems(".weight_format")}
    layouts = builder.take_values(kinds)
    if any(layout.any() for layout in layouts.values()):
        raise builder.refuse("int8 weights in the tiled layout of an old GPU")
    threshold = float(builder.scheme.get("llm_int8_threshold", 6.0))
    codec = Codec(partial(_dequantize_8bit, bnb), partial(_linear_8bit, bnb, threshold))
    for stem in builder.stems(".SCB"):
        logging.getLogger(bnb.matmul.__module__).addFilter(_is_news)  # It is added once.
        weight = builder.take(f"{stem}.weight")
        if weight.meta.dtype != torch.int8:
            raise builder.refuse(f"scales for the {weight.meta.dtype} tensor {stem}.weight")
        parts = {"weight": weight, "scale": builder.take(f"{stem}.SCB", weight.meta.shape[:1])}
        shares = dict.fromkeys(parts, ONE)
        builder.put(f"{stem}.weight", builder.matrix(codec, weight.meta.shape, parts, shares))


def _dequantize_8bit(bnb: Any, parts: Parts, out: torch.Tensor) -> None:
    out.copy_(bnb.functional.int8_vectorwise_dequant(parts["weight"], parts["scale"]))


def _linear_8bit(
    bnb: Any, threshold: float, x: torch.Tensor, parts: Parts, _: torch.Size, bias: Any
) -> Any:
    """LLM.int8's own product. It quantizes the activations too, so no other gives its numbers."""
    state = bnb.MatmulLtState(CB=parts["weight"], SCB=parts["scale"])
    state.threshold = threshold
    state.is_training = False
    state.has_fp16_weights = False
    product = bnb.matmul(x.reshape(-1, x.shape[-1]), parts["weight"], state=state, bias=bias)
    return product.reshape(*x.shape[:-1], -1)


def _is_news(record: logging.LogRecord) -> bool:
    """Drop the notice of a cast to float16, which would come for every slice of every layer."""
    return "inputs will be cast" not in str(record.msg)
