"""Whether this CPU multiplies 16-bit matrices faster in float32."""

import functools
from collections.abc import Callable

import torch

from layerfeed.weights.kernels.cpu.target import AVX2, target_here

# Says whether float32 is the faster way to multiply many tokens of this dtype.
IsFaster = Callable[[torch.dtype], bool]
# LLVM's names for the instructions with which torch multiplies these dtypes as they are.
_INSTRUCTIONS = {torch.bfloat16: ("avx512bf16", "bf16"), torch.float16: ("amx-fp16",)}


@functools.cache
def is_faster_here(dtype: torch.dtype) -> bool:
    """It goes by the CPU's instructions. A timing could come out otherwise in the next run."""
    if target_here() in (None, AVX2) or not torch.backends.mkldnn.is_available():
        return True
    try:
        from llvmlite import binding

        features = binding.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):  # The fused kernels give the notice for that.
        return True
    return not any(features.get(name) for name in _INSTRUCTIONS[dtype])
