"""The async reader: it cuts reads into chunks and keeps the link full of them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from layerfeed.checkpoint.source import Source
from layerfeed.common.errors import LayerfeedError, StoreError
from layerfeed.pipeline.devices.host_memory import HostMemory
from layerfeed.pipeline.units import Loaded, Unit
from layerfeed.storage.extents import Extent
from layerfeed.storage.protocol import LocalFile

LARGEST_CHUNK = 8 << 20
_SMALLEST_CHUNK = 1 << 20
_CHUNKS_IN_A_RING = 32
_SMALLEST_SHARE = 1 << 19  # A smaller request takes little less time, and costs as much.
# Requests for experts are small and spend half their time waiting, so a full link takes more.
_MORE_FOR_EXPERTS = 1.25
# A disk needs few requests, and each costs a wake-up on cores that are busy computing.
_DISK_REQUESTS = 4
_DISK_CHUNK_FACTOR = 4
# Up to this size, a disk takes about as long for a read as threads take to pass it between them.
_MOST_READ_NOW = 1 << 20


class Priority(IntEnum):
    """How soon a read is needed."""

    URGENT = 0  # It has connections of its own, so it never waits behind the others.
    AHEAD = 1
    GUESS = 2  # It may not be needed at all, so it gets only connections that would be idle.


class Read:
    """One unit on its way into a buffer. Once it is `done`, nothing writes there.

    It has then taken `seconds`, and asked for `bytes_begun`, which is less if it was cancelled.
    """

    def __init__(self, chunks: int) -> None:
        self.began = time.perf_counter()
        self.seconds = 0.0
        self.bytes_begun = 0
        self.done = threading.Event()
        self.error: BaseException | None = None
        self.chunks_left = chunks
        self.tasks: set[asyncio.Task[None]] = set()


class _Chunk(NamedTuple):
    read: Read
    extent: Extent
    buffer: memoryview


class _Lane(NamedTuple):
    """A line of chunks. Those for a disk never wait behind those for a network."""

    priority: Priority
    on_disk: bool


def chunk_size_for(ring_size: int) -> int:
    """The size of a request. A small ring needs small ones, to have many in flight."""
    size = ring_size // _CHUNKS_IN_A_RING
    if not size:  # There is no ring, since all is resident.
        return LARGEST_CHUNK
    return min(max(size, _SMALLEST_CHUNK), LARGEST_CHUNK)


def chunks_of(source: Source, extent: Extent, chunk_size: int) -> Iterator[Extent]:
    """Cut an extent into the ranges that are asked for, one request each."""
    direct = isinstance(extent.file, LocalFile) and not source.is_packed(extent.file)
    return source.cut(extent, chunk_size * (_DISK_CHUNK_FACTOR if direct else 1))


def _stays_remote(source: Source, extent: Extent) -> bool:
    """Whether it is read over a network each time. The disk cache would keep a file a request."""
    if isinstance(extent.file, LocalFile):
        return False
    return not (source.cache and any(map(source.cache.bytes_chosen, source.stored(extent))))


class Reader:
    """Reads units into the buffers that it is given, with a bounded number of requests in flight.

    Its public methods are for the compute thread. The rest runs on the store's loop.
    """

    def __init__(self, source: Source, chunk_size: int = LARGEST_CHUNK) -> None:
        self.stall_seconds = 0.0
        self._source = source
        self._loop = source.loop
        self._chunk_size = chunk_size
        lanes = [_Lane(priority, on_disk) for priority in Priority for on_disk in (True, False)]
        self._waiting: dict[_Lane, deque[_Chunk]] = {lane: deque() for lane in lanes}
        self._in_flight = dict.fromkeys(lanes, 0)
        self._reads: set[Read] = set()
        self._busy: tuple[float, float | None] = (0.0, None)  # Only the loop writes it.
        self._seconds_now = 0.0

    @property
    def read_seconds(self) -> float:
        """The time for which at least one request has been in flight."""
        return self._seconds_on_loop() + self._seconds_now

    def start(
        self,
        unit: Unit,
        buffer: memoryview,
        priority: Priority = Priority.AHEAD,
        among: int = 0,
        *,
        is_alone: bool = False,
    ) -> Read:
        """Begin a read. If it is `among` so many bytes that are awaited, they share the link.

        A few requests would leave most of a network idle, since each connection is slow.

        It `is_alone` if the caller will wait for it, with nothing else to do meanwhile. A small
        one from a disk is then done at once on the caller's thread, which saves four wake-ups.
        """
        if is_alone and self._can_read_now(unit):
            return self._read_now(unit, buffer)
        share = max(_SMALLEST_SHARE, among // self._loop.store.concurrency.limit)
        parts = list(self._cut(unit, buffer, share if among else self._chunk_size))
        read = Read(len(parts))
        self._loop.call_soon(partial(self._enqueue, read, parts, priority))
        return read

    def _can_read_now(self, unit: Unit) -> bool:
        is_small = unit.stored_size <= _MOST_READ_NOW and len(unit.reads) <= _DISK_REQUESTS
        return is_small and all(self._source.can_read_now(extent) for extent, _ in unit.reads)

    def _read_now(self, unit: Unit, buffer: memoryview) -> Read:
        self._loop.check_usable()
        read = Read(0)
        read.bytes_begun = unit.stored_size
        try:
            for extent, start in unit.reads:
                self._source.read_now(extent, buffer[start : start + extent.size])
        except LayerfeedError as error:
            read.error = error
        read.seconds = time.perf_counter() - read.began
        read.done.set()
        self._note_stall(read.began)
        _, busy_since = self._busy
        if busy_since is None:
            self._seconds_now += read.seconds
        return read

    def hurry(self, read: Read, priority: Priority) -> None:
        """Raise the priority of what a read has not yet asked for."""
        if not read.done.is_set():
            self._loop.call_soon(partial(self._promote, read, priority))

    def wait(self, read: Read) -> None:
        self._wait_until(read.done)
        if read.error:
            raise read.error

    def cancel(self, read: Read) -> None:
        if not read.done.is_set():
            self._loop.call_soon(partial(self._fail, read, StoreError("The read was cancelled.")))
            self._wait_until(read.done)

    def cancel_all(self) -> None:
        """Stop every read, also those of which an interrupted caller has lost track."""

        async def fail_all() -> list[Read]:
            reads = list(self._reads)
            for read in reads:
                self._fail(read, StoreError("The read was cancelled."))
            return reads

        for read in self._loop.run(fail_all()):
            self._wait_until(read.done)

    def forget(self) -> None:
        """Let go of the buffers of chunks that were never begun. The loop must have ended."""
        self._waiting = {lane: deque() for lane in self._waiting}
        self._reads = set()

    def _wait_until(self, done: threading.Event) -> None:
        if not done.is_set():
            began = time.perf_counter()
            try:
                while not done.wait(0.2):
                    self._loop.check_usable()
            finally:
                self._note_stall(began)
        self._loop.check_usable()

    def _note_stall(self, began: float) -> None:
        self.stall_seconds += time.perf_counter() - began
        self._source.timeline.add("wait", "waiting for a read", began)

    def _seconds_on_loop(self) -> float:
        seconds, since = self._busy
        return seconds if since is None else seconds + time.perf_counter() - since

    def _cut(
        self, unit: Unit, buffer: memoryview, share: int
    ) -> Iterator[tuple[Extent, memoryview]]:
        for extent, start in unit.reads:
            size = self._chunk_size
            if share < size and _stays_remote(self._source, extent):
                size = share
            for chunk in chunks_of(self._source, extent, size):
                yield chunk, buffer[start + chunk.offset - extent.offset :][: chunk.size]

    def _enqueue(
        self, read: Read, parts: list[tuple[Extent, memoryview]], priority: Priority
    ) -> None:
        self._reads.add(read)
        for extent, buffer in parts:
            lane = _Lane(priority, self._source.is_on_disk(extent))
            self._waiting[lane].append(_Chunk(read, extent, buffer))
        self._count_off(read, 0)
        self._launch()

    def _promote(self, read: Read, priority: Priority) -> None:
        for lane in self._waiting:
            if lane.priority > priority:
                self._waiting[_Lane(priority, lane.on_disk)] += self._take_out(read, lane)
        self._launch()

    def _take_out(self, read: Read, lane: _Lane) -> list[_Chunk]:
        waiting = self._waiting[lane]
        self._waiting[lane] = deque(chunk for chunk in waiting if chunk.read is not read)
        return [chunk for chunk in waiting if chunk.read is read]

    def _has_room(self, lane: _Lane) -> bool:
        concurrency = self._loop.store.concurrency
        if lane.priority is not Priority.GUESS:
            return self._in_flight[lane] < (_DISK_REQUESTS if lane.on_disk else concurrency.limit)
        lanes = [_Lane(priority, lane.on_disk) for priority in Priority]
        if any(self._waiting[other] for other in lanes if other != lane):
            return False
        # More guesses than fill the link would only slow the picks down.
        on_network = int(concurrency.proven_limit * _MORE_FOR_EXPERTS)
        limit = _DISK_REQUESTS if lane.on_disk else on_network
        return sum(self._in_flight[other] for other in lanes) < limit

    def _launch(self) -> None:
        for lane, waiting in self._waiting.items():
            while waiting and self._has_room(lane) and not self._loop.closed:
                chunk = waiting.popleft()
                chunk.read.bytes_begun += chunk.extent.size
                task = asyncio.create_task(self._source.read_into(chunk.extent, chunk.buffer))
                task.add_done_callback(partial(self._finish, chunk, lane))
                chunk.read.tasks.add(task)
                self._in_flight[lane] += 1
        busy = any(self._in_flight.values())
        self._busy = self._seconds_on_loop(), time.perf_counter() if busy else None

    def _finish(self, chunk: _Chunk, lane: _Lane, task: asyncio.Task[None]) -> None:
        self._in_flight[lane] -= 1
        chunk.read.tasks.discard(task)
        error = StoreError("The read was cancelled.") if task.cancelled() else task.exception()
        if error:
            self._fail(chunk.read, error)
        elif lane == _Lane(Priority.AHEAD, on_disk=False):
            backlog = bool(self._waiting[lane])
            self._loop.store.concurrency.finished(chunk.extent.size, backlog=backlog)
        self._launch()
        self._count_off(chunk.read, 1)

    def _fail(self, read: Read, error: BaseException) -> None:
        if read.error or read.done.is_set():
            return
        read.error = error
        for task in read.tasks:
            task.cancel()
        for lane in self._waiting:
            self._count_off(read, len(self._take_out(read, lane)))

    def _count_off(self, read: Read, chunks: int) -> None:
        read.chunks_left -= chunks
        if not read.chunks_left:
            self._reads.discard(read)
            read.seconds = time.perf_counter() - read.began
            read.done.set()


def fetch(reader: Reader, extents: Iterable[Extent]) -> Loaded:
    """Read now, ahead of everything else, into host memory that belongs to the caller."""
    unit = Unit("on demand", extents)
    memory = HostMemory(unit.host_layout.size)
    read = reader.start(unit, memory.buffer, Priority.URGENT, is_alone=True)
    reader.wait(read)
    return Loaded(memory.tensor, unit.host_layout)
