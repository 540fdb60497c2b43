"""Products in float32, a tile at a time, for CPUs on which bfloat16 or float16 is slow."""

import functools
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.models.sliced import Slices

HALF = (torch.bfloat16, torch.float16)
LARGEST_TILE = 8 << 20
_FEWEST_TOKENS, _MOST_TOKENS_TIMED, _FEWEST_WEIGHTS = 4, 64, 1 << 16
_CLEAR_GAIN = 1.25
_MOST_ROWS = 256  # A small tile is still in the cache when it is multiplied.


class Upcaster:
    def __init__(self, memory: Tensor) -> None:
        self._memory = memory[: len(memory) // 4 * 4].view(torch.float32)

    def pays(self, x: object, weight: Tensor) -> bool:
        """`weight` may be a meta tensor."""
        if not (isinstance(x, Tensor) and x.ndim and x.dtype == weight.dtype and x.dtype in HALF):
            return False
        tokens = x.numel() // max(1, x.shape[-1])
        if tokens < _FEWEST_TOKENS or weight.numel() < _FEWEST_WEIGHTS:
            return False
        if weight.shape[-1] > len(self._memory):
            return False
        timed = min(1 << (tokens.bit_length() - 1), _MOST_TOKENS_TIMED)
        return not torch.is_autocast_enabled("cpu") and _is_faster(x.dtype, timed)

    def tiles(self, slices: Slices) -> Iterator[tuple[slice, Tensor]]:
        """Each tile overwrites the one before."""
        for some, value in slices:
            step = min(len(self._memory) // value.shape[1], _MOST_ROWS)
            step -= step % 64 if step > 64 else 0
            for start in range(0, len(value), step):
                part = value[start : start + step]
                rows = slice(some.start + start, some.start + start + len(part))
                yield rows, self._memory[: part.numel()].view(part.shape).copy_(part)


@functools.cache
def _is_faster(dtype: torch.dtype, tokens: int) -> bool:
    """It is measured, since the CPU's name does not tell which kernels torch has for it."""
    weight, x = torch.ones(1024, 1024, dtype=dtype), torch.ones(tokens, 1024, dtype=dtype)
    tile = torch.empty(weight.shape, dtype=torch.float32)
    native = _seconds(lambda: functional.linear(x, weight))
    upcast = _seconds(lambda: functional.linear(x.float(), tile.copy_(weight)).to(dtype))
    return upcast * _CLEAR_GAIN < native


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
