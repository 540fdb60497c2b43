"""Device memory that is allocated once and reused."""

from bisect import bisect_right
from collections.abc import Iterable

import torch

from layerfeed.pipeline.devices.interface import Device


class DeviceMemory:
    """One range of offsets, in as few allocations as the device allows.

    It consists of `parts`, which follow one another from 0. No part is split between allocations.
    """

    def __init__(self, device: Device, parts: Iterable[range]) -> None:
        blocks = [range(0)]
        for part in parts:
            if blocks[-1] and part.stop - blocks[-1].start > device.largest_block:
                blocks.append(part)
            else:
                blocks[-1] = range(blocks[-1].start, part.stop)
        self._starts = [block.start for block in blocks]
        self.blocks = [device.empty(len(block)) for block in blocks]

    def __getitem__(self, span: range) -> torch.Tensor:
        number = bisect_right(self._starts, span.start) - 1
        start = span.start - self._starts[number]
        return self.blocks[number][start : start + len(span)]
