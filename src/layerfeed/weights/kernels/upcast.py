"""Products in float32, a tile at a time, for CPUs on which bfloat16 or float16 is slow."""

import functools
from collections.abc import Callable, Iterable, Iterator
from timeit import Timer

import torch
from torch import Tensor
from torch.nn import functional

from layerfeed.weights.kernels.sliced import Slices

HALF = (torch.bfloat16, torch.float16)
LARGEST_TILE = 8 << 20
_TOKENS_TIMED = (4, 8, 16, 32, 64, 128)
_FEWEST_WEIGHTS = 1 << 16
_ROUNDS = 6
_CLEAR_GAIN = 1.25
_MOST_ROWS = 256  # A small tile is still in the cache when it is multiplied.
# Says whether float32 is the faster way to multiply this many tokens of this dtype.
IsFaster = Callable[[torch.dtype, int], bool]


class Upcaster:
    """Copies a few rows of a 16-bit matrix at a time into one float32 buffer."""

    def __init__(self, memory: Tensor, dtypes: Iterable[torch.dtype], is_faster: IsFaster) -> None:
        self._memory = memory[: len(memory) // 4 * 4].view(torch.float32)
        self._is_faster = is_faster
        # Asked now, since the reader's threads can make a product seem ten times as slow.
        for dtype in set(dtypes).intersection(HALF):
            for tokens in _TOKENS_TIMED:
                is_faster(dtype, tokens)

    def pays(self, x: object, weight: Tensor) -> bool:
        """Whether this product is faster in float32. `weight` may be a meta tensor."""
        if not (isinstance(x, Tensor) and x.ndim and x.dtype == weight.dtype and x.dtype in HALF):
            return False
        tokens = x.numel() // max(1, x.shape[-1])
        if tokens < _TOKENS_TIMED[0] or weight.numel() < _FEWEST_WEIGHTS:
            return False
        if weight.shape[-1] > len(self._memory):
            return False
        timed = min(1 << (tokens.bit_length() - 1), _TOKENS_TIMED[-1])
        return not torch.is_autocast_enabled("cpu") and self._is_faster(x.dtype, timed)

    def tiles(self, slices: Slices) -> Iterator[tuple[slice, Tensor]]:
        """The rows of the slices in float32. Each tile overwrites the one before."""
        for some, value in slices:
            step = min(len(self._memory) // value.shape[1], _MOST_ROWS)
            if step > 64:
                step -= step % 64
            for start in range(0, len(value), step):
                part = value[start : start + step]
                rows = slice(some.start + start, some.start + start + len(part))
                yield rows, self._memory[: part.numel()].view(part.shape).copy_(part)


@functools.cache
def is_faster_here(dtype: torch.dtype, tokens: int) -> bool:
    """Time both ways once, since a CPU's name does not tell which kernels torch has for it."""
    weight, x = torch.ones(1024, 1024, dtype=dtype), torch.ones(tokens, 1024, dtype=dtype)
    tile = torch.empty(weight.shape, dtype=torch.float32)
    native = Timer(lambda: functional.linear(x, weight))
    upcast = Timer(lambda: functional.linear(x.float(), tile.copy_(weight)).to(dtype))
    native_times, upcast_times = [], []
    for _ in range(_ROUNDS):  # In turns, so that other work on the machine slows both.
        native_times.append(native.timeit(1))
        upcast_times.append(upcast.timeit(1))
    return min(upcast_times) * _CLEAR_GAIN < min(native_times)
