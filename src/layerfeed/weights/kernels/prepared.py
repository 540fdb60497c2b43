"""A product of one token with a resident matrix, for which every choice has been made.

Reading a matrix empties the CPU's caches, so the Python between two products runs at half its usual
speed or less. Choosing a kernel anew each time would take a tenth of a token.
"""

from collections import Counter

import torch
from torch import Tensor

from layerfeed.weights.autograd import refuse_tangent
from layerfeed.weights.kernels.matrix import Call


class Prepared:
    """Repeats a product for inputs like `x`, and counts that in `calls` under the kernel's `name`.

    With a bias, `call` must keep its sums in float32.
    """

    def __init__(
        self,
        call: Call,
        x: Tensor,
        outputs: int,
        bias: Tensor | None,
        name: str,
        calls: Counter[str],
    ) -> None:
        self._call = call
        self._inputs = x.shape, x.dtype, torch.get_num_threads()
        self._shape = (*x.shape[:-1], outputs)
        self._bias = bias
        self._name = name
        self._calls = calls

    def multiply(self, x: object, bias: object) -> Tensor | None:
        """None for operands of another kind, for which the choices must be made again."""
        if type(x) is not Tensor or bias is not self._bias or torch.is_autocast_enabled("cpu"):
            return None
        try:
            is_alike = (x.shape, x.dtype, torch.get_num_threads()) == self._inputs
            if not (is_alike and x.is_cpu and x.is_contiguous() and x.data_ptr()):
                return None
        except RuntimeError:  # It is sparse or nested, or a transform has wrapped it.
            return None
        refuse_tangent(x)
        result = self._call(x, self._shape)
        self._calls[self._name] += 1
        return result if self._bias is None else result.add_(self._bias).to(x.dtype)
