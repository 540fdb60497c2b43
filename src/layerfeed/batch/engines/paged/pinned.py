"""Tensors in host memory that is pinned at its exact size."""

import torch
from torch import Tensor

from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.devices.interface import Device

_ALIGNMENT = 64


class PinnedTensors:
    """`tensors` are like the given ones, with `length` on their first axis."""

    def __init__(self, like: list[Tensor], length: int, device: Device) -> None:
        self._size = sum(_size(each, length) for each in like)
        self._memory = HostMemory(self._size, device.pinner)
        self._memory.pin(range(self._size))
        self.tensors: list[Tensor] = []
        self.reshape(like, length)

    def reshape(self, like: list[Tensor], length: int) -> bool:
        """Use the same memory for other tensors. Return whether they fit."""
        if sum(_size(each, length) for each in like) > self._size:
            return False
        self.tensors = []
        offset = 0
        for each in like:
            shape = torch.Size((length, *each.shape[1:]))
            memory = self._memory.tensor[offset : offset + shape.numel() * each.itemsize]
            self.tensors.append(memory.view(each.dtype).view(shape))
            offset += _size(each, length)
        return True

    def close(self) -> None:
        self.tensors = []
        self._memory.discard()


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.view(-1).view(torch.uint8)


def _size(like: Tensor, length: int) -> int:
    size = length * like.shape[1:].numel() * like.itemsize
    return size + -size % _ALIGNMENT
