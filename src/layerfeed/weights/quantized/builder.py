"""What the readers of the formats share: the checkpoint's tensors, and checks on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import torch

from layerfeed.common.errors import CheckpointError, UnsupportedError
from layerfeed.weights.recipes.encoding import describes
from layerfeed.weights.recipes.graph import Codec, Quantized, Recipe, Step, aten, view_of
from layerfeed.weights.recipes.rows import op_on

ONE = Fraction(1)
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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
    expanded: set[str] = field(default_factory=set)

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

    def matrix(
        self,
        codec: Codec,
        shape: Sequence[int],
        parts: Mapping[str, Recipe],
        shares: Mapping[str, Fraction],
    ) -> Quantized:
        meta = torch.empty(shape, dtype=self.dtype, device="meta")
        if codec.encoding:
            operands = codec.operands({name: part.meta for name, part in parts.items()})
            if len(shape) != 2 or not describes(codec.encoding, (shape[0], shape[1]), operands):
                codec = replace(codec, encoding=None)
        has_own_product = codec.linear is not None and codec.round_inputs is None
        stays_packed = not (self.exact or has_own_product) and self.dtype in _KERNEL_DTYPES
        return Quantized(codec, dict(parts), shares, meta, stays_packed)

    def put(self, name: str, recipe: Recipe) -> None:
        self.recipes[name] = recipe
        self.expanded.add(name)

    def refuse(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"The checkpoint uses {self.scheme['quant_method']} with {what}, which layerfeed "
            "cannot read. Use another quantization of the model, or the unquantized one."
        )


def each_matrix(convert: Callable[..., Recipe], weight: Recipe, scale: Recipe) -> Recipe:
    """Convert each expert of a fused tensor, whose parts have one entry for each expert."""
    count = len(weight.meta)
    if scale.meta.shape[:1] != (count,):
        raise ValueError(f"{count} experts have scales of the shape {list(scale.meta.shape)}")
    steps = [Step(aten.select.int, (0, number), {}) for number in range(count)]
    matrices = [convert(view_of(weight, step), view_of(scale, step)) for step in steps]
    return op_on(matrices, Step(aten.stack.default, (), {}))


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)
