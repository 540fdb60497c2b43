"""What the writer needs from a quantized format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerfeed.models.loading.quantizable import Linear

Shape = tuple[int, int]
Pieces = dict[str, Tensor]
Compare = Callable[[Tensor, Tensor], None]
"""It is called with some weights and with what their codes stand for, which it may overwrite."""
ROW_GRANULE = 64
"""A format gets a multiple of this many rows at a time, until the last ones."""


class Part(NamedTuple):
    """A tensor that is yet to be written."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Format(ABC):
    """A way to store a matrix that has a row for each output.

    `name` is what users call it, and `method` is its `quant_method` in a config.
    """

    name: str
    method: str
    has_fused_experts = True
    """Whether transformers can put experts in this format together again."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that tells its output from that of another format."""

    def fitted_to(self, weights_of_width: Mapping[int, int]) -> "Format":
        """The variant for a model that has so many weights in matrices of each width."""
        return self

    def takes(self, layer: Linear) -> bool:
        """Whether the layer is one to quantize."""
        if "weight" in layer.path:  # transformers would lose it. Such layers are tiny.
            return False
        return not (layer.is_head or layer.is_small_and_decisive or layer.stays_in_float32)

    def fits(self, shape: Shape) -> bool:
        return True

    def transposes(self, layer: Linear) -> bool:
        """Whether the layer's weight is stored the other way round than the model has it."""
        return False

    @abstractmethod
    def parts(self, shape: Shape, dtype: torch.dtype) -> dict[str, Part]:
        """The tensors of one matrix, by the endings of their names. The codes come first."""

    @abstractmethod
    def encode(self, rows: Tensor, dtype: torch.dtype, compare: Compare) -> Pieces:
        """Quantize some contiguous rows, for a model that computes in `dtype`, on any thread."""

    @abstractmethod
    def assemble(
        self, encoded: Iterable[Pieces], shape: Shape, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor]]:
        """All the pieces of a matrix's `parts`, from what `encode` made of its rows."""

    @abstractmethod
    def config(self, taken: Sequence[Linear], kept: Sequence[str]) -> dict[str, Any]:
        """The `quantization_config`. `kept` names the modules that stay as they are."""
