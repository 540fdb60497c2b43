"""What a micro-batch keeps for its backward pass, which leaves the device while it waits."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from layerfeed.weights.view import WeightView


def put_away(tensor: Tensor) -> Callable[[], Tensor]:
    """Copy a tensor to the host. The result makes a new copy where the tensor was."""
    device, is_pinned = tensor.device, tensor.is_cuda
    kept = torch.empty_like(tensor, device="cpu", pin_memory=is_pinned, requires_grad=False)
    kept.copy_(tensor.detach(), non_blocking=is_pinned)
    return lambda: kept.to(device, non_blocking=is_pinned, copy=True)


class Saved:
    """Stands in the graph for one saved tensor. It is empty until its block is recomputed."""

    def __init__(self) -> None:
        self._tensor: Tensor | None = None
        self._fetch: Callable[[], Tensor] | None = None

    def hold(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach()

    def leave_device(self) -> None:
        assert self._tensor is not None
        self._fetch = put_away(self._tensor)
        self._tensor = None

    def get(self) -> Tensor:
        tensor = self._fetch() if self._fetch else self._tensor
        assert tensor is not None
        return tensor


class Activations:
    """The saved tensors of one micro-batch."""

    def __init__(self) -> None:
        self._on_device: weakref.WeakSet[Saved] = weakref.WeakSet()

    def save(self, tensor: Tensor, saved: Saved | None = None) -> Saved:
        saved = saved or Saved()
        saved.hold(tensor)
        # One without a history is a weight, or is shared by the blocks, as a mask is.
        if not (isinstance(tensor, WeightView) or tensor.is_cpu or tensor.grad_fn is None):
            self._on_device.add(saved)
        return saved

    def leave_device(self) -> None:
        for saved in list(self._on_device):
            saved.leave_device()
        self._on_device.clear()
