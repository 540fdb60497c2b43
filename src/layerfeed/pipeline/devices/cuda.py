"""An NVIDIA or AMD GPU: copies from pinned memory, on a stream of their own."""

import contextlib
import logging
import sys
from collections import deque
from collections.abc import Iterator

import torch

from layerfeed.common.errors import LayerfeedError
from layerfeed.pipeline.devices.interface import Copies, Event, TransferTimes
from layerfeed.pipeline.devices.pinning import cut_into_pieces

log = logging.getLogger("layerfeed")
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713


class CudaDevice:
    largest_block = sys.maxsize
    is_exclusive = False

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.pinner = CudaPinner(device)
        self._copy_stream = torch.cuda.Stream(device)
        self._copying, self._waiting = _Stopwatch(), _Stopwatch()

    def empty(self, size: int) -> torch.Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
        # However it comes to be freed, torch must not reuse it while a copy still writes there.
        memory.record_stream(self._copy_stream)
        return memory

    def copy(self, copies: Copies) -> Event:
        with torch.cuda.stream(self._copy_stream), self._copying.timing(self._copy_stream):
            for target, source in copies:
                on_host = source if source.is_cpu else target
                pieces = cut_into_pieces(on_host.data_ptr(), len(on_host))
                if len(pieces) == 1:
                    target.copy_(source, non_blocking=True)
                    continue
                # CUDA refuses a copy that runs from one registration into the next.
                sizes = [len(piece) for piece in pieces]
                for part, source_part in zip(target.split(sizes), source.split(sizes), strict=True):
                    part.copy_(source_part, non_blocking=True)
        return self._copy_stream.record_event(torch.cuda.Event(blocking=True))

    def mark_compute(self) -> Event:
        return self._compute_stream().record_event()

    def copy_waits_for(self, event: Event) -> None:
        self._copy_stream.wait_event(event)

    def compute_waits_for(self, event: Event) -> None:
        stream = self._compute_stream()
        with self._waiting.timing(stream):
            stream.wait_event(event)

    def host_waits_for(self, event: Event) -> None:
        event.synchronize()

    def has_passed(self, event: Event) -> bool:
        return bool(event.query())

    def drain(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def transfer_times(self) -> TransferTimes:
        self._compute_stream().synchronize()  # The copy stream goes on, into the next pass.
        self._copying.is_on = self._waiting.is_on = True
        return TransferTimes(self._copying.seconds(), self._waiting.seconds())

    def _compute_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.torch_device)


class CudaPinner:
    """torch's own pinned memory would round up to a power of two, and break the budget."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._was_refused = False

    def pin(self, start: int, size: int) -> bool:
        with torch.cuda.device(self._device):
            status = int(torch.cuda.cudart().cudaHostRegister(start, size, 0))
            self._clear(status)
        if status == _ALREADY_REGISTERED:
            raise LayerfeedError(
                "CUDA takes newly mapped memory to be pinned already, so it could copy stale "
                "bytes in place of the weights. Some other code in this process has freed pinned "
                "memory without unregistering it. Restart the process."
            )
        if status and not self._was_refused:
            self._was_refused = True
            log.warning(
                "Some host memory could not be pinned (CUDA error %d), so the weights in that part "
                "reach the GPU more slowly. A smaller host_memory may avoid it.",
                status,
            )
        return not status

    def unpin(self, start: int) -> bool:
        with torch.cuda.device(self._device):
            status = int(torch.cuda.cudart().cudaHostUnregister(start))
            self._clear(status)
        return status in (0, _NOT_REGISTERED)

    def drain(self) -> None:
        torch.cuda.synchronize(self._device)

    def _clear(self, status: int) -> None:
        """The thread's next kernel would report the error, so a needless one is launched."""
        if status:
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)


class _Stopwatch:
    """Adds up stretches of a stream's time. It is off until asked, since timed events cost more."""

    def __init__(self) -> None:
        self.is_on = False
        self._total = 0.0
        self._running: deque[tuple[Event, Event]] = deque()

    @contextlib.contextmanager
    def timing(self, stream: torch.cuda.Stream) -> Iterator[None]:
        if not self.is_on:
            yield
            return
        self.seconds()  # Lets go of the events that have passed.
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        yield
        self._running.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))

    def seconds(self) -> float:
        """Of the stretches that have ended."""
        while self._running and self._running[0][1].query():
            start, end = self._running.popleft()
            self._total += start.elapsed_time(end) / 1000
        return self._total
