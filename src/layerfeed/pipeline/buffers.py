"""The memory beside the queues in which stored bytes are turned into weights."""

from collections import deque

import torch

from layerfeed.pipeline.budget import Allocation
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.devices.interface import Device

_MOST_HELD = 32


class WorkBuffers:
    """Three buffers of bytes, each taken once and counted in the budget.

    `scratch` holds what is cast or dequantized from the unit in hand. `companion` holds the small
    tensors of a block whose large ones pass one by one. `tile` holds the few rows of a quantized or
    16-bit matrix that are expanded for a product.
    """

    def __init__(self, allocation: Allocation, device: Device | None) -> None:
        self.scratch = _empty(allocation.scratch, device)
        self.companion = _empty(allocation.companion, device)
        self.tile = _empty(allocation.tile, device)
        self._held: deque[torch.Tensor] = deque(maxlen=_MOST_HELD)

    def hold(self, tensor: torch.Tensor) -> None:
        """Keep a tensor alive while a kernel from outside torch may have its address."""
        self._held.append(tensor)

    def end_pass(self) -> None:
        self._held.clear()

    def close(self) -> None:
        del self.scratch, self.companion, self.tile
        self._held.clear()


def _empty(size: int, device: Device | None) -> torch.Tensor:
    return device.empty(size) if device else HostMemory(size).tensor
