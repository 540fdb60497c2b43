"""Streams, events and copies, behind one narrow interface."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

Event = Any
Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]


class TransferTimes(NamedTuple):
    """The seconds for which copies ran, and those for which computing waited for one."""

    copying: float = 0.0
    waiting: float = 0.0


class Pinner(Protocol):
    """Registers host memory with the device's driver."""

    def pin(self, start: int, size: int) -> bool:
        """Whether the system allowed it."""

    def unpin(self, start: int) -> bool:
        """Whether the range is now surely not registered."""

    def drain(self) -> None: ...


class Device(Protocol):
    """A compute stream and a copy stream. Each runs its work in order, and at any later time.

    `pinner` is None if copies gain nothing from pinning. No one allocation should be larger than
    `largest_block` bytes. A device that `is_exclusive` must not be used by two threads at once.
    """

    torch_device: torch.device
    largest_block: int
    is_exclusive: bool

    @property
    def pinner(self) -> Pinner | None: ...

    def empty(self, size: int) -> torch.Tensor: ...

    def copy(self, copies: Copies) -> Event:
        """Queue (target, source) copies of bytes, either way. The event marks their end."""

    def mark_compute(self) -> Event:
        """An event after all the computing that has been queued."""

    def copy_waits_for(self, event: Event) -> None: ...

    def compute_waits_for(self, event: Event) -> None: ...

    def host_waits_for(self, event: Event) -> None: ...

    def has_passed(self, event: Event) -> bool: ...

    def drain(self) -> None:
        """Wait for both streams."""

    def transfer_times(self) -> TransferTimes:
        """Wait for the queued computing, and return the totals since the first such call."""


def as_current(device: torch.device) -> AbstractContextManager[object]:
    """Make it this thread's current device, where pinning and Triton's kernels take place."""
    if device.type in ("cuda", "xpu"):
        return torch.get_device_module(device).device(device)  # type: ignore[no-any-return]
    return contextlib.nullcontext()


def synchronize(device: torch.device) -> None:
    """Wait for all the work that is queued on it."""
    if device.type == "mps":  # torch 2.6's `accelerator.synchronize` passes it over.
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)
