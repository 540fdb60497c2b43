"""An accelerator without a copy stream, or one whose copy stream cannot be trusted."""

import time

import torch

from layerfeed.pipeline.devices.interface import Copies, Event, TransferTimes, synchronize


class BlockingDevice:
    """Copies run on the compute stream, from unpinned memory, and are over when they return."""

    pinner = None
    # Several of Apple's kernels count elements in 32 bits, and Metal limits a buffer's size too.
    largest_block = (1 << 31) - 1

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.is_exclusive = device.type == "mps"
        self._copy_seconds: float | None = None

    def empty(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.torch_device)

    def copy(self, copies: Copies) -> Event:
        if self._copy_seconds is not None:
            self.drain()  # Or the wait for earlier kernels would count as copying.
        began = time.perf_counter()
        for target, source in copies:
            target.copy_(source)
        if self._copy_seconds is not None:
            self._copy_seconds += time.perf_counter() - began

    def mark_compute(self) -> Event:
        """Only CUDA's callers are known to change streams between their turns."""
        if self.torch_device.type == "cuda":
            return torch.cuda.current_stream(self.torch_device).record_event()
        return None

    def compute_waits_for(self, event: Event) -> None:
        if event is not None:
            torch.cuda.current_stream(self.torch_device).wait_event(event)

    copy_waits_for = compute_waits_for

    def host_waits_for(self, event: Event) -> None:
        pass

    def has_passed(self, event: Event) -> bool:
        return True

    def drain(self) -> None:
        synchronize(self.torch_device)

    def transfer_times(self) -> TransferTimes:
        self.drain()
        self._copy_seconds = self._copy_seconds or 0.0
        return TransferTimes(copying=self._copy_seconds, waiting=self._copy_seconds)
