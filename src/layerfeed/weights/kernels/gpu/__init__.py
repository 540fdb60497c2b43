"""The kernels for CUDA, none of which has run on a GPU yet. Start with `by_triton.py`."""

from layerfeed.weights.kernels.gpu import by_bitsandbytes, by_triton

KERNELS = (*by_bitsandbytes.KERNELS, *by_triton.KERNELS)
