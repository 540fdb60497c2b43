"""The kernels for CUDA."""

from layerfeed.weights.kernels.matrix import Kernel

KERNELS: tuple[Kernel, ...] = ()
