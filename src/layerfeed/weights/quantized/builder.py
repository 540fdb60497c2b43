"""What the readers of the formats share: the checkpoint's tensors, and checks on them."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import torch

from layerfeed.common.errors import CheckpointError, UnsupportedError
from layerfeed.weights import compat
from layerfeed.weights.recipes.encoding import Encoding, Operands, describes
from layerfeed.weights.recipes.graph import (
    Codec,
    Op,
    Quantized,
    Recipe,
    Step,
    aten,
    shared_meta,
    view_of,
)
from layerfeed.weights.recipes.rows import op_on

ReadJson = Callable[[str], dict[str, Any]]
"""Gives the object in one of the checkpoint's JSON files, or an empty one if it is not there."""

ONE = Fraction(1)
E8M0 = getattr(torch, "float8_e8m0fnu", None)
_AS_BYTES = Step(aten.view.dtype, (torch.uint8,), {})
_TRANSPOSE = Step(aten.t.default, (), {})
_CONTIGUOUS = Step(aten.clone.default, (), {"memory_format": torch.contiguous_format})
_OF_ACTIVATIONS = (
    *("activation_scale", "input_scale", ".input_scale_ub", ".input_global_scale"),
    *(".output_scale", ".kv_scale", ".q_scale", ".k_scale", ".v_scale", ".prob_scale"),
    *(".k_proj.k_bias", ".v_proj.v_bias"),  # The offsets of ModelOpt's affine KV cache.
)
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NUMBER_IN_STACK = re.compile(r"(^h|\.h|layers?|blocks?|experts)\.\d+\.")


@dataclass
class QuantizedBuilder:
    """A format's reader takes the stored parts out of `recipes`, and puts whole weights in.

    `scheme` is the quantization config, and `dtype` the one to compute in. `absent` maps tensors to
    shards that are missing. `expanded` has the names of the weights that were put in.
    """

    recipes: dict[str, Recipe]
    scheme: dict[str, Any]
    dtype: torch.dtype
    exact: bool
    absent: dict[str, str]
    read_now: Callable[[Sequence[Recipe]], list[torch.Tensor]]
    read_json: ReadJson
    expanded: set[str] = field(default_factory=set)
    _described: dict[Hashable, bool] = field(default_factory=dict)

    def stems(self, ending: str) -> list[str]:
        """The names that have this ending, without it."""
        return [name.removesuffix(ending) for name in self.recipes if name.endswith(ending)]

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this tensor, or should."""
        return name in self.recipes or name in self.absent

    def take(self, name: str, *shapes: Sequence[int]) -> Recipe:
        """Remove a part, which must have one of the `shapes` if any are given."""
        if name not in self.recipes:
            cure = f"Restore {self.absent[name]}." if name in self.absent else "Download it again."
            raise CheckpointError(f"The quantized checkpoint lacks {name}. {cure}")
        part = self.recipes.pop(name)
        if shapes and list(part.meta.shape) not in map(list, shapes):
            raise CheckpointError(
                f"{name} has the shape {list(part.meta.shape)}, and {self.scheme['quant_method']} "
                f"needs {list(shapes[0])} here. Check that config.json belongs to these weights."
            )
        return part

    def drop(self, *endings: str) -> None:
        for name in [name for name in self.recipes if name.endswith(endings)]:
            del self.recipes[name]

    def drop_activation_scales(self) -> None:
        """The activations and the KV cache then keep the model's dtype, and need no scales."""
        self.drop(*_OF_ACTIVATIONS)

    def matrix(
        self,
        codec: Codec,
        shape: Sequence[int],
        parts: Mapping[str, Recipe],
        shares: Mapping[str, Fraction],
    ) -> Quantized:
        meta = shared_meta(tuple(shape), None, self.dtype)
        if codec.encoding and not self.describes(codec.encoding, shape, codec.roles, parts):
            codec = replace(codec, encoding=None)
        has_own_product = codec.linear is not None and codec.round_inputs is None
        stays_packed = not (self.exact or has_own_product) and self.dtype in _KERNEL_DTYPES
        return Quantized(codec, dict(parts), shares, meta, stays_packed)

    def describes(
        self,
        encoding: Encoding,
        shape: Sequence[int],
        roles: Mapping[str, str],
        parts: Mapping[str, Recipe],
    ) -> bool:
        """Whether kernels can read these parts. It is worked out once for all that are alike."""
        metas = {role: parts[name].meta for role, name in roles.items()}
        layouts = [(role, meta.shape, meta.stride(), meta.dtype) for role, meta in metas.items()]
        key = encoding, *shape, *layouts
        if key not in self._described:
            self._described[key] = len(shape) == 2 and describes(
                encoding, (shape[0], shape[1]), Operands(**metas)
            )
        return self._described[key]

    def take_values(self, kinds: Mapping[str, Hashable]) -> dict[str, torch.Tensor]:
        """Remove these small tensors and give their values. One of each kind is read for all."""
        parts = {name: self.take(name) for name in kinds}
        samples = {kind: parts[name] for name, kind in kinds.items()}
        values = dict(zip(samples, self.read_now(list(samples.values())), strict=True))
        return {name: values[kind] for name, kind in kinds.items()}

    def put(self, name: str, recipe: Recipe) -> None:
        self.recipes[name] = recipe
        self.expanded.add(name)

    def refuse(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"The checkpoint uses {self.scheme['quant_method']} with {what}, which layerfeed "
            "cannot read. Use another quantization of the model, or the unquantized one."
        )


def each_matrix(convert: Callable[..., Recipe], *parts: Recipe) -> Recipe:
    """Convert each expert of a fused tensor, whose parts have one entry for each expert."""
    count = len(parts[0].meta)
    for part in parts:
        if part.meta.shape[:1] != (count,):
            raise ValueError(f"{count} experts have scales of the shape {list(part.meta.shape)}")
    steps = [Step(aten.select.int, (0, number), {}) for number in range(count)]
    matrices = [convert(*(view_of(part, step) for part in parts)) for step in steps]
    return op_on(matrices, Step(aten.stack.default, (), {}))


def transposed(matrix: Quantized) -> Recipe:
    return view_of(matrix, _TRANSPOSE)


def transposed_experts(experts: Recipe) -> Recipe:
    return op_on(view_of(experts, Step(aten.transpose.int, (1, 2), {})), _CONTIGUOUS)


def transposed_copy(part: Recipe) -> Recipe:
    """For a part whose outputs are its columns. The kernels need them as rows."""
    rows, columns = part.meta.shape
    meta = shared_meta((columns, rows), None, part.meta.dtype)
    return Op(view_of(part, _TRANSPOSE), _CONTIGUOUS, meta)


def is_exponent(scale: Recipe) -> bool:
    return scale.meta.dtype in (torch.uint8, E8M0)


def role_of(module: str) -> str:
    """What a module's name has in common with its like in other layers and experts.

    Other numbers stay, since `fc1` and `fc2`, or `mlp.0` and `mlp.2`, are not alike.
    """
    return _NUMBER_IN_STACK.sub(r"\1.", module)


def cast(part: Recipe, dtype: torch.dtype) -> Recipe:
    if part.meta.dtype == dtype:
        return part
    step = Step(compat.CAST, (), {"dtype": dtype})
    return Op(part, step, step.meta_after(part.meta))


def reshaped(part: Recipe, *shape: int) -> Recipe:
    if part.meta.shape == shape:
        return part
    return view_of(part, Step(aten.view.default, (list(shape),), {}))


def as_bytes(part: Recipe) -> Recipe:
    return part if part.meta.dtype == torch.uint8 else view_of(part, _AS_BYTES)
