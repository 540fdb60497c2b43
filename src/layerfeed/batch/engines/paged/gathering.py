"""Copying the keys and values that a call reads out of their slots."""

import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_GROWTH = 1.5


@dataclass
class _Buffer:
    memory: Tensor
    user: weakref.ref[np.ndarray]  # It lives as long as any tensor in that memory.


class Gatherer:
    """On a CPU it reuses its memory, since fresh pages cost ten times as much as the copy.

    A model may keep what it was given for later layers, so memory is reused only once that is gone.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []

    def gather(self, states: Tensor, slots: Tensor) -> Tensor:
        """The states in each bundle's slots, by bundle, head and key, as attention takes them."""
        shape = (slots.numel(), *states.shape[1:])
        if states.is_cpu:
            size = slots.numel() * states[0].nbytes
            found = self._take(size).view(states.dtype).view(shape)
        else:
            found = states.new_empty(shape)
        torch.index_select(states, 0, slots.flatten(), out=found)
        return found.view(*slots.shape, *states.shape[1:]).transpose(1, 2)

    def _take(self, size: int) -> Tensor:
        free = next((buffer for buffer in self._buffers if buffer.user() is None), None)
        self._buffers = [buffer for buffer in self._buffers if buffer is not free]
        if free and len(free.memory) >= size:
            memory = free.memory
        else:
            memory = torch.empty(int(size * _GROWTH), dtype=torch.uint8, device="cpu")
        part = memory.numpy()[:size]
        self._buffers.append(_Buffer(memory, weakref.ref(part)))
        return torch.from_numpy(part)
