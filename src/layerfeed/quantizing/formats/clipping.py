"""Choosing the scale of each group of weights.

Plain rounding gives the largest weight the last level. A range that is a little narrower or wider
usually fits the others better, so several are tried. But a model leans on its largest weights, and
the range with the least plain error clips those too much. So their errors count for more.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Snap = Callable[[Tensor], Tensor]
"""Gives the nearest level of each value. It may overwrite its argument."""

_PEAK_EMPHASIS = 30
# The search goes over a tile many times, so it should stay in the cache. With a smaller one, the
# workers would spend their time handing over the GIL.
_WEIGHTS_IN_TILE = 1 << 19


def tiles_of(groups: Tensor) -> Iterator[Tensor]:
    """A few rows at a time, in float32."""
    for tile in groups.split(max(1, _WEIGHTS_IN_TILE // groups.shape[1])):
        yield tile.float()


def signed_peaks(groups: Tensor) -> Tensor:
    """The weight of each row that is furthest from zero."""
    highest = groups.amax(1, keepdim=True)
    lowest = groups.amin(1, keepdim=True)
    return torch.where(highest > -lowest, highest, lowest)


def search_scales(groups: Tensor, peaks: Tensor, reaches: Sequence[float], snap: Snap) -> Tensor:
    """The scale for each row that leaves the least weighted squared error.

    A trial puts the row's peak at one of the `reaches`, rounds, and fits a scale to those levels.
    """
    units = divide(groups, peaks)
    emphasis = units.square().square_().mul_(_PEAK_EMPHASIS).add_(1)
    emphasised = units * emphasis
    buffer, product = torch.empty_like(units), torch.empty_like(units)
    overlaps = units.new_empty(len(reaches), len(units))
    lengths = torch.empty_like(overlaps)
    for reach, overlap, length in zip(reaches, overlaps, lengths, strict=True):
        levels = snap(torch.mul(units, reach, out=buffer))
        torch.sum(torch.mul(levels, emphasised, out=product), dim=1, out=overlap)
        torch.sum(levels.square_().mul_(emphasis), dim=1, out=length)
    scales = divide(overlaps, lengths)
    # With the fitted scale, the error is the row's own squared length less this product.
    best = (overlaps * scales).max(0, keepdim=True).indices
    return scales.gather(0, best).T * peaks


def divide(values: Tensor, by: Tensor) -> Tensor:
    """A group of zeros has a scale of zero, and stays zeros."""
    return values / torch.where(by == 0, 1, by)
