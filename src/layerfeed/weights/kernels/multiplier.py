"""Running a product on the stored matrices that make up a weight, each by its best kernel."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerfeed.common.hooks import warn_once
from layerfeed.weights.autograd import refuse_tangent
from layerfeed.weights.kernels.matrix import HALF, Case, Kernel, KernelError, StoredMatrix, Task
from layerfeed.weights.kernels.prepared import Prepared
from layerfeed.weights.kernels.table import KERNELS
from layerfeed.weights.kernels.upcast import IsFaster

_FEWEST_WEIGHTS = 1 << 16  # For a smaller 16-bit matrix, a call costs more than it saves.
_FEW_TOKENS = 128  # Their sums take little room, so a bias is added before they are rounded.
_MANY_TOKENS = 1024  # No kernel tells larger numbers apart.


class Placed(NamedTuple):
    """A stored matrix, or its transpose, that begins at this row and column of a weight W."""

    matrix: StoredMatrix
    is_transposed: bool = False
    row: int = 0
    column: int = 0

    @classmethod
    def half(cls, value: Tensor, row: int = 0) -> "Placed":
        """A 16-bit matrix on the CPU, which is copied only if it has gaps."""
        if not value.is_contiguous() and value.T.is_contiguous():
            return cls(StoredMatrix.half(value.T), True, row)
        return cls(StoredMatrix.half(value.contiguous()), False, row)


class Multiplier:
    """Multiplies for one model. `calls` counts the products of each kernel, by its name."""

    def __init__(self, device: torch.device, tile: Tensor, upcast_is_faster: IsFaster) -> None:
        self.calls: Counter[str] = Counter()
        self._device = device
        self._device_type = device.type
        self._has_autocast = torch.amp.is_autocast_available(device.type)
        self._tile = tile
        self._upcast_is_faster = upcast_is_faster
        self._choices: dict[tuple[object, ...], tuple[Case, list[Kernel]]] = {}

    def accepts(self, x: Any, bias: Any, inputs: int, dtype: torch.dtype | None) -> bool:
        """Whether kernels can take these operands. `dtype` is None if they are going to be cast."""
        for operand in (x,) if bias is None else (x, bias):
            if not (isinstance(operand, Tensor) and operand.device == self._device):
                return False
            if not (operand.dtype == dtype if dtype else operand.is_floating_point()):
                return False
        return _has_address(x) and x.shape[-1:] == (inputs,)

    def autocast_dtype(self) -> torch.dtype | None:
        """The dtype to which torch would cast the operands of a product just now."""
        if self._has_autocast and torch.is_autocast_enabled(self._device_type):
            return torch.get_autocast_dtype(self._device_type)
        return None

    def may_take_half(self, weight: Tensor) -> bool:
        """Whether `takes_half` can be true of this weight."""
        is_large = weight.numel() >= _FEWEST_WEIGHTS
        return is_large and weight.dtype in HALF and self._device_type == "cpu"

    def takes_half(self, x: object, weight: Tensor, *, transposed: bool) -> bool:
        """Whether a kernel of ours beats torch's on a weight that is not quantized.

        `weight` may be a meta tensor. The product is `x @ weight.T` if `transposed`.
        """
        dtype = weight.dtype
        if not (isinstance(x, Tensor) and x.dtype == dtype and x.ndim and x.numel()):
            return False
        if not self.may_take_half(weight):
            return False
        tokens = min(x.numel() // x.shape[-1], _MANY_TOKENS)
        _, kernels = self._choose("cpu", HALF[dtype], False, transposed, tokens, dtype)
        return bool(kernels) and not self.autocast_dtype()

    def multiply(
        self,
        x: Tensor,
        blocks: Iterable[Placed],
        outputs: int,
        bias: Tensor | None,
        *,
        transposed: bool,
        rounds_inputs: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`x @ W.T` if `transposed`, and else `x @ W`. The result has `dtype`, or that of `x`.

        With `rounds_inputs`, a format that quantizes activations does so first.
        """
        refuse_tangent(x)
        inputs = x.shape[-1]
        dtype = dtype or x.dtype
        result = None
        for matrix, is_transposed, row, column in blocks:
            stored_is_transposed = transposed != is_transposed
            width, depth = matrix.shape if stored_is_transposed else matrix.shape[::-1]
            first_output, first_input = (row, column) if transposed else (column, row)
            flat = _rounded_for(matrix, x) if rounds_inputs else x
            if x.ndim != 2:
                flat = flat.reshape(-1, inputs)
            if depth < inputs:
                flat = flat[:, first_input : first_input + depth]
            adds_bias = bias is not None and len(flat) <= _FEW_TOKENS
            keeps_sums = depth < inputs or dtype != x.dtype or adds_bias
            part = self._run(flat, matrix, stored_is_transposed, keeps_sums)
            if result is None and width == outputs:
                result = part
                continue
            if result is None:
                kept = torch.float32 if keeps_sums else dtype
                result = part.new_zeros((len(part), outputs), dtype=kept)
            result.narrow(1, first_output, width).add_(part)
        assert result is not None
        if x.ndim != 2:
            result = result.view(*x.shape[:-1], outputs)
        if bias is not None:
            result.add_(bias)
        return result if result.dtype == dtype else result.to(dtype)

    def prepare(
        self, x: Tensor, blocks: list[Placed], bias: Tensor | None, *, transposed: bool
    ) -> Prepared | None:
        """What repeats the product that `multiply` has just made, if that was of the simplest kind.

        The blocks must stay where they are for as long as it is used.
        """
        matrix, is_transposed, _, _ = blocks[0]
        rounds_inputs = matrix.recipe and matrix.recipe.codec.round_inputs
        if len(blocks) > 1 or x.numel() > x.shape[-1] or rounds_inputs:
            return None
        transposed = transposed != is_transposed
        case, kernels = self._choose_for(matrix, transposed, 1, x.dtype)
        if not (kernels and kernels[0].prepare):
            return None
        has_bias = bias is not None
        call = kernels[0].prepare(Task(x.reshape(1, -1), matrix, case, self._tile, has_bias))
        if call is None:
            return None
        outputs = matrix.shape[0 if transposed else 1]
        return Prepared(call, x, outputs, kernels[0].name, self.calls, has_bias=has_bias)

    def close(self) -> None:
        """Let go of the tile."""
        self._tile = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _run(self, x: Tensor, matrix: StoredMatrix, transposed: bool, keeps_sums: bool) -> Tensor:
        case, kernels = self._choose_for(matrix, transposed, x.shape[0], x.dtype)
        while kernels:
            kernel = kernels[0]
            try:
                product = kernel.multiply(Task(x, matrix, case, self._tile, keeps_sums))
            except KernelError as error:
                warn_once(str(error))
                del kernels[0]
            else:
                self.calls[kernel.name] += 1
                return product
        # Only a 16-bit matrix gets here, since the plain path takes every quantized one.
        assert matrix.operands
        value = matrix.operands.codes
        product = x @ (value.T if transposed else value)
        return product.float() if keeps_sums else product

    def _choose_for(
        self, matrix: StoredMatrix, transposed: bool, tokens: int, dtype: torch.dtype
    ) -> tuple[Case, list[Kernel]]:
        device_type = matrix.device_type if matrix.device_type == self._device_type else None
        tokens, is_quantized = min(tokens, _MANY_TOKENS), matrix.recipe is not None
        return self._choose(device_type, matrix.encoding, is_quantized, transposed, tokens, dtype)

    def _choose(self, *key: object) -> tuple[Case, list[Kernel]]:
        """The case whose first fields are `key`, and the kernels for it that have not failed."""
        choice = self._choices.get(key)
        if choice is None:
            case = Case._make((*key, key[-1]))
            is_half_on_cpu = self._device_type == "cpu" and case.dtype in HALF
            if is_half_on_cpu and self._upcast_is_faster(case.dtype):
                case = case._replace(tile_dtype=torch.float32)
            here = [each for each in KERNELS if each.device_type in (None, case.device_type)]
            choice = self._choices[key] = case, [each for each in here if each.supports(case)]
        return choice


def _rounded_for(matrix: StoredMatrix, x: Tensor) -> Tensor:
    round_inputs = matrix.recipe and matrix.recipe.codec.round_inputs
    return round_inputs(x, matrix.parts) if round_inputs else x


def _has_address(x: Tensor) -> bool:
    """An empty tensor has none. Nor has a sparse one, or a subclass that wraps others."""
    try:
        return x.numel() > 0 and x.data_ptr() != 0
    except RuntimeError:
        return False
