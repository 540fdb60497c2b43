"""Seeing which matrix products really run, in torch and in layerfeed's kernels."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from layerfeed.models.running.feed import runtime_of

# The position of the matrix on the right among each kernel's arguments.
MATRIX_AT = {torch.ops.aten.mm.default: 1, torch.ops.aten.addmm.default: 2}


def always(dtype):
    """As `upcast_is_faster`, it stands for a CPU without instructions for 16 bits."""
    return True


def never(dtype):
    return False


def kernels_used(model):
    """How many products each of layerfeed's kernels has run."""
    return runtime_of(model).provider.multiplier.calls


class Products(TorchDispatchMode):
    """Notes the dtype and shape of each product's right-hand matrix, as a meta tensor."""

    def __init__(self):
        super().__init__()
        self.matrices = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        matrix = args[MATRIX_AT[op]] if op in MATRIX_AT else None
        if type(matrix) is torch.Tensor and not matrix.is_meta:
            self.matrices.append(torch.empty_like(matrix, device="meta"))
        return op(*args, **kwargs or {})

    def weights_in(self, dtype):
        """The number of matrix elements that were multiplied in this dtype."""
        return sum(matrix.numel() for matrix in self.matrices if matrix.dtype == dtype)
