"""Streams, events and copies, behind one narrow interface."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from layerfeed._errors import OptionError

log = logging.getLogger("layerfeed")
Event = Any
Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]


class Device(Protocol):
    """A compute stream and a copy stream. Each runs its work in order, and at any later time."""

    def empty(self, size: int) -> torch.Tensor: ...

    def pin(self, memory: torch.Tensor) -> None: ...

    def copy(self, copies: Copies) -> Event:
        """Queue (device, host) copies. The event marks their end."""

    def mark_compute(self) -> Event:
        """An event after all the computing that has been queued."""

    def copy_waits_for(self, event: Event) -> None: ...

    def compute_waits_for(self, event: Event) -> None: ...

    def host_waits_for(self, event: Event) -> None: ...

    def has_passed(self, event: Event) -> bool: ...

    def drain(self) -> None:
        """Wait for both streams."""

    def unpin_all(self) -> None: ...


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device)
        self._pinned: list[torch.Tensor] = []

    def empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def pin(self, memory: torch.Tensor) -> None:
        # torch's pinned allocator would round up to a power of two, and break the budget.
        if not memory.numel():
            return
        with torch.cuda.device(self._device):
            status = torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.numel(), 0)
            if int(status) == 0:
                self._pinned.append(memory)
                return
            with contextlib.suppress(RuntimeError):  # The next launch reports it, and clears it.
                torch.ones(1, device=self._device)
        log.warning("Host memory could not be pinned, so copies to the GPU will be slower.")

    def copy(self, copies: Copies) -> Event:
        with torch.cuda.stream(self._copy_stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)
        return self._copy_stream.record_event(torch.cuda.Event(blocking=True))

    def mark_compute(self) -> Event:
        return torch.cuda.current_stream(self._device).record_event()

    def copy_waits_for(self, event: Event) -> None:
        self._copy_stream.wait_event(event)

    def compute_waits_for(self, event: Event) -> None:
        torch.cuda.current_stream(self._device).wait_event(event)

    def host_waits_for(self, event: Event) -> None:
        event.synchronize()

    def has_passed(self, event: Event) -> bool:
        return bool(event.query())

    def drain(self) -> None:
        torch.cuda.synchronize(self._device)

    def unpin_all(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop().data_ptr())


class BlockingDevice:
    """Any other accelerator: one stream, and copies that are over when they return."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def copy(self, copies: Copies) -> Event:
        for target, source in copies:
            target.copy_(source)

    def has_passed(self, event: Event) -> bool:
        return True

    def _nothing_to_do(self, *_: object) -> None:
        pass

    pin = mark_compute = drain = unpin_all = _nothing_to_do
    copy_waits_for = compute_waits_for = host_waits_for = _nothing_to_do


def open_device(device: torch.device) -> Device | None:
    """None for the CPU, which computes on host memory."""
    if device.type == "cpu":
        return None
    return CudaDevice(device) if device.type == "cuda" else BlockingDevice(device)


def choose_device(wanted: str | int | torch.device | None) -> torch.device:
    if str(wanted).removeprefix("-").isdecimal():  # As in transformers' pipelines, -1 is the CPU.
        wanted = "cpu" if str(wanted) == "-1" else f"cuda:{wanted}"
    if wanted is None or wanted == "auto":
        wanted = next((kind for kind in ("cuda", "xpu", "mps") if _count(kind)), "cpu")
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise OptionError(f'device={wanted!r} is no device. Try "auto", "cpu" or "cuda".') from None
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := _count(device.type)):
        raise OptionError(
            f"device={wanted!r}, but torch {torch.__version__} finds {count or 'no'} "
            f'{device.type.upper()} device(s) here. Pass device="auto" or "cpu".'
        )
    return torch.empty(0, device=device).device  # With its index.


def _count(kind: str) -> int:
    backend = getattr(torch, kind, None)
    if not (hasattr(backend, "is_available") and hasattr(backend, "device_count")):
        return 0
    return int(backend.device_count()) if backend.is_available() else 0  # type: ignore[union-attr]
