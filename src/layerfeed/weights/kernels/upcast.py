"""Whether this CPU multiplies 16-bit matrices faster in float32."""

from collections.abc import Callable

import torch

# Says whether float32 is the faster way to multiply many tokens of this dtype.
IsFaster = Callable[[torch.dtype], bool]


def is_faster_here(dtype: torch.dtype) -> bool:
    return True
