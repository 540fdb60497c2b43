"""The async reader: it cuts reads into chunks and keeps the link full of them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from layerfeed._errors import StoreError
from layerfeed.pipeline.units import Unit, round_up
from layerfeed.storage._loop import StoreLoop
from layerfeed.storage._protocol import PAGE, LocalFile
from layerfeed.storage._tensors import Extent

LARGEST_CHUNK = 8 << 20
_DISK_REQUESTS = 4


class Read:
    """One unit on its way into a buffer. Once it is `done`, nothing writes there."""

    def __init__(self, chunks: int) -> None:
        self.done = threading.Event()
        self.error: BaseException | None = None
        self.chunks_left = chunks
        self.tasks: set[asyncio.Task[None]] = set()


class _Chunk(NamedTuple):
    read: Read
    extent: Extent
    buffer: memoryview


class Reader:
    """Its public methods are for the compute thread; the rest runs on the store's loop."""

    def __init__(self, loop: StoreLoop, chunk_size: int = LARGEST_CHUNK) -> None:
        self.bytes_read = 0
        self.requests = 0
        self.stall_seconds = 0.0
        self._loop, self._chunk_size = loop, chunk_size
        # Urgent chunks have connections of their own, so they never wait behind read-ahead.
        self._waiting: dict[bool, deque[_Chunk]] = {True: deque(), False: deque()}
        self._in_flight = {True: 0, False: 0}
        self._reads: set[Read] = set()
        self._busy: tuple[float, float | None] = (0.0, None)

    @property
    def read_seconds(self) -> float:
        seconds, since = self._busy
        return seconds if since is None else seconds + time.perf_counter() - since

    def start(self, unit: Unit, buffer: memoryview, *, urgent: bool = False) -> Read:
        parts = list(self._cut(unit, buffer))
        read = Read(len(parts))
        self._loop.call_soon(partial(self._enqueue, read, parts, urgent))
        return read

    def wait(self, read: Read) -> None:
        self._wait_until(read.done)
        if read.error:
            raise read.error

    def cancel(self, read: Read) -> None:
        if not read.done.is_set():
            self._loop.call_soon(partial(self._fail, read, StoreError("The read was cancelled.")))
            self._wait_until(read.done)

    def cancel_all(self) -> None:
        """Also those reads of which an interrupted caller has lost track."""

        async def fail_all() -> list[Read]:
            reads = list(self._reads)
            for read in reads:
                self._fail(read, StoreError("The read was cancelled."))
            return reads

        for read in self._loop.run(fail_all()):
            self._wait_until(read.done)

    def forget(self) -> None:
        """Let go of the buffers of chunks that were never begun. The loop must have ended."""
        self._waiting = {True: deque(), False: deque()}
        self._reads = set()

    def _wait_until(self, done: threading.Event) -> None:
        if not done.is_set():
            began = time.perf_counter()
            try:
                while not done.wait(0.2):
                    self._loop.check_usable()
            finally:
                self.stall_seconds += time.perf_counter() - began
        self._loop.check_usable()

    def _cut(self, unit: Unit, buffer: memoryview) -> Iterator[tuple[Extent, memoryview]]:
        """Chunks of about equal size that meet on page boundaries."""
        for (file, offset, size), start in unit.spans:
            end = offset + size
            step = round_up(size // -(-size // self._chunk_size) + PAGE, PAGE) if size else 0
            while offset < end:
                length = min(end, (offset + step) // PAGE * PAGE) - offset
                yield Extent(file, offset, length), buffer[start : start + length]
                offset, start = offset + length, start + length

    def _enqueue(self, read: Read, parts: list[tuple[Extent, memoryview]], urgent: bool) -> None:
        self._reads.add(read)
        self._waiting[urgent].extend(_Chunk(read, *part) for part in parts)
        self._count_off(read, 0)
        self._launch()

    def _launch(self) -> None:
        for urgent, waiting in self._waiting.items():
            while waiting and self._in_flight[urgent] < self._limit(waiting[0]):
                chunk = waiting.popleft()
                task = asyncio.create_task(
                    self._loop.store.read_into(chunk.extent.file, chunk.extent.offset, chunk.buffer)
                )
                task.add_done_callback(partial(self._finish, chunk, urgent))
                chunk.read.tasks.add(task)
                self._in_flight[urgent] += 1
        busy = any(self._in_flight.values())
        self._busy = self.read_seconds, time.perf_counter() if busy else None

    def _limit(self, chunk: _Chunk) -> int:
        if self._loop.closed:
            return 0
        if isinstance(chunk.extent.file, LocalFile):
            return _DISK_REQUESTS
        return self._loop.store.concurrency.limit

    def _finish(self, chunk: _Chunk, urgent: bool, task: asyncio.Task[None]) -> None:
        self._in_flight[urgent] -= 1
        chunk.read.tasks.discard(task)
        if error := StoreError("The read was cancelled.") if task.cancelled() else task.exception():
            self._fail(chunk.read, error)
        else:
            self.bytes_read += chunk.extent.size
            self.requests += 1
            if not isinstance(chunk.extent.file, LocalFile):
                backlog = any(self._waiting.values())
                self._loop.store.concurrency.finished(chunk.extent.size, backlog=backlog)
        self._launch()
        self._count_off(chunk.read, 1)

    def _fail(self, read: Read, error: BaseException) -> None:
        if read.error or read.done.is_set():
            return
        read.error = error
        for task in read.tasks:
            task.cancel()
        for urgent, waiting in self._waiting.items():
            self._waiting[urgent] = deque(chunk for chunk in waiting if chunk.read is not read)
            self._count_off(read, len(waiting) - len(self._waiting[urgent]))

    def _count_off(self, read: Read, chunks: int) -> None:
        read.chunks_left -= chunks
        if not read.chunks_left:
            self._reads.discard(read)
            read.done.set()
