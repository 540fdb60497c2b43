"""A product of one token with a resident matrix, for which every choice has been made.

Reading a matrix empties the CPU's caches, so the Python between two products runs at half its usual
speed or less. Choosing a kernel anew each time would take a tenth of a token's time.
"""

from collections import Counter

import torch
from torch import Tensor

from layerfeed.weights.autograd import refuse_tangent
from layerfeed.weights.kernels.matrix import Call


class Prepared:
    """Repeats a product for inputs like `x`, and counts that in `calls` under the kernel's `name`.

    If it `has_bias`, `call` must keep its sums in float32.
    """

    def __init__(
        self, call: Call, x: Tensor, outputs: int, name: str, calls: Counter[str], *, has_bias: bool
    ) -> None:
        self._call = call
        self._case = x.shape, x.dtype, x.dtype if has_bias else None, torch.get_num_threads()
        self._shape = (*x.shape[:-1], outputs)
        self._name = name
        self._calls = calls

    def multiply(self, x: object, bias: Tensor | None) -> Tensor | None:
        """None for operands of another kind, for which the choices must be made again."""
        if type(x) is not Tensor or torch.is_autocast_enabled("cpu"):
            return None
        if bias is not None and not bias.is_cpu:
            return None
        try:
            case = x.shape, x.dtype, None if bias is None else bias.dtype, torch.get_num_threads()
            if not (case == self._case and x.is_cpu and x.is_contiguous() and x.data_ptr()):
                return None
        except RuntimeError:  # It is sparse or nested, or a transform has wrapped it.
            return None
        refuse_tangent(x)
        result = self._call(x, self._shape)
        self._calls[self._name] += 1
        return result if bias is None else result.add_(bias).to(x.dtype)
