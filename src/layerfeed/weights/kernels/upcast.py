"""Whether this CPU multiplies 16-bit matrices faster in float32."""

import functools
from collections.abc import Callable

import torch

from layerfeed.weights.kernels.cpu.target import AVX2, has_instructions, target_here

# Says whether float32 is the faster way to multiply many tokens of this dtype.
IsFaster = Callable[[torch.dtype], bool]
# LLVM's names for the instructions with which torch multiplies these dtypes as they are.
_INSTRUCTIONS = {torch.bfloat16: ("avx512bf16", "bf16"), torch.float16: ("amx-fp16",)}


@functools.cache
def is_faster_here(dtype: torch.dtype) -> bool:
    """It goes by the CPU's instructions. A timing could come out otherwise in the next run."""
    if target_here() in (None, AVX2) or not torch.backends.mkldnn.is_available():
        return True
    return not any(map(has_instructions, _INSTRUCTIONS[dtype]))
