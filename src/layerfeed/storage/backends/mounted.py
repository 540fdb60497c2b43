"""Reading files on a network mount, where a call may fail for a while or never return."""

import asyncio
import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from layerfeed.common.errors import ChangedError
from layerfeed.storage.backends.direct_io import DirectFile, address_of
from layerfeed.storage.heartbeat import Heartbeat, own_heartbeat
from layerfeed.storage.mounts import Mount
from layerfeed.storage.network.patience import Patience
from layerfeed.storage.protocol import PAGE, MountedFile
from layerfeed.storage.workers import Workers

_PIECE_BYTES = 1 << 20
_MOST_IDLE = 64
_TICK_SECONDS = 0.25
# Some mounts download all of a file before they return its first byte.
_SILENT_PATIENCES = 3
# Earlier times are what mounts without times make up, in any time zone: 1970 or 1980.
_FIRST_REAL_TIME = 316_000_000
_per_thread = threading.local()


def version_on_mount(status: os.stat_result) -> str:
    """A version that survives a remount. It is empty if the mount keeps no times."""
    return f"{status.st_size}-{status.st_mtime_ns}" if status.st_mtime > _FIRST_REAL_TIME else ""


def expect_a_slow_answer(heartbeat: Heartbeat, patience: Patience) -> None:
    """Have the retry layer wait for longer than it would for a server."""
    heartbeat.expect_silence(_SILENT_PATIENCES * patience.seconds)


class _Handle(NamedTuple):
    """An open file that no read is using, and the offset at which the last one ended."""

    file: MountedFile
    position: int
    opened: DirectFile


class _Delivery:
    """The caller's buffer, which can be taken back from a thread that is stuck in a read."""

    def __init__(self, buffer: memoryview, patience: Patience) -> None:
        self.size = len(buffer)
        self.filled = 0
        self._buffer: memoryview | None = buffer
        self._patience = patience
        self._heartbeat = own_heartbeat()
        self._lock = threading.Lock()
        expect_a_slow_answer(self._heartbeat, patience)

    def add(self, piece: memoryview) -> bool:
        """Append to the buffer. Return False if it has been taken back."""
        with self._lock:
            if self._buffer is None:
                return False
            # Unlike an assignment, it lets go of the GIL.
            ctypes.memmove(address_of(self._buffer) + self.filled, address_of(piece), len(piece))
            self.filled += len(piece)
            self._heartbeat.report(self.filled)
            expect_a_slow_answer(self._heartbeat, self._patience)
            return True

    def take_back(self) -> bool:
        """Stop all writing to the buffer. It returns False, for `Workers.run` need not wait."""
        with self._lock:
            self._buffer = None
        return False


class MountReader:
    """Reads in threads that can be left behind, each with an open file of its own.

    A FUSE mount downloads ahead for each open file, and throws that away at every seek. So there a
    read that begins where another ends waits for it, and goes on with the same open file.
    """

    def __init__(self, workers: Workers, patience: Patience) -> None:
        self._workers = workers
        self._patience = patience
        self._idle: list[_Handle] = []
        self._ending_at: dict[tuple[MountedFile, int], asyncio.Future[None]] = {}
        self._closed = False
        self._lock = threading.Lock()

    async def read_into(
        self, file: MountedFile, mount: Mount, offset: int, buffer: memoryview
    ) -> None:
        """Fill the buffer, or raise the system's error."""
        before = self._ending_at.get((file, offset)) if mount.is_fuse else None
        end = (file, offset + len(buffer))
        done = self._ending_at[end] = asyncio.get_running_loop().create_future()
        try:
            while before and not before.done():  # That read has a timeout of its own.
                expect_a_slow_answer(own_heartbeat(), self._patience)
                await asyncio.wait([before], timeout=_TICK_SECONDS)
            delivery = _Delivery(buffer, self._patience)
            await self._workers.run(
                lambda: self._read(file, mount, offset, delivery), delivery.take_back
            )
        finally:
            done.set_result(None)
            if self._ending_at.get(end) is done:
                del self._ending_at[end]

    def close(self) -> None:
        """Close the idle files. It blocks for as long as the mount does."""
        with self._lock:
            self._closed = True
        self._close_idle(lambda _: True)

    def _read(self, file: MountedFile, mount: Mount, offset: int, delivery: _Delivery) -> None:
        # Through FUSE, direct reads lose the kernel's read-ahead. Mountpoint does not take them.
        opened = self._take(file, offset) or DirectFile(Path(file.path), direct=not mount.is_fuse)
        try:
            _copy(opened, file, offset, delivery)
        except BaseException:
            _close(opened)
            self._close_idle(lambda handle: handle.file == file)  # A remount ends them all.
            raise
        self._put_back(_Handle(file, offset + delivery.filled, opened))

    def _take(self, file: MountedFile, offset: int) -> DirectFile | None:
        """The idle handle that is nearest to the offset, and so may have read ahead to it."""
        with self._lock:
            handles = [handle for handle in self._idle if handle.file == file]
            if not handles:
                return None
            nearest = min(handles, key=lambda handle: abs(offset - handle.position))
            self._idle.remove(nearest)
            return nearest.opened

    def _put_back(self, handle: _Handle) -> None:
        with self._lock:
            self._idle.append(handle)
            is_surplus = self._closed or len(self._idle) > _MOST_IDLE
            oldest = self._idle.pop(0) if is_surplus else None
        if oldest:
            _close(oldest.opened)

    def _close_idle(self, is_meant: Callable[[_Handle], bool]) -> None:
        with self._lock:
            meant = [handle for handle in self._idle if is_meant(handle)]
            self._idle = [handle for handle in self._idle if not is_meant(handle)]
        for handle in meant:
            _close(handle.opened)


def _copy(opened: DirectFile, file: MountedFile, offset: int, delivery: _Delivery) -> None:
    """Read a piece at a time into this thread's own memory, and pass each on."""
    if not hasattr(_per_thread, "pieces"):
        _per_thread.pieces = memoryview(mmap.mmap(-1, _PIECE_BYTES + PAGE))
    while delivery.filled < delivery.size:
        start = offset + delivery.filled
        size = min(_PIECE_BYTES, delivery.size - delivery.filled)
        piece = _per_thread.pieces[start % PAGE :][:size]
        try:
            opened.fill(start, piece)
        except ChangedError:
            _check_version(opened, file)
            raise OSError(0, "a read ended before the file did") from None
        # Only once, since it may cost a request, but before the read can count as complete.
        if delivery.filled + size == delivery.size:
            _check_version(opened, file)
        if not delivery.add(piece):
            return


def _check_version(opened: DirectFile, file: MountedFile) -> None:
    status = opened.status()
    if (status.st_size, version_on_mount(status)) != (file.size, file.version):
        raise ChangedError.of(file.path)


def _close(opened: DirectFile) -> None:
    with contextlib.suppress(OSError):  # A mount that has gone refuses even this.
        opened.raw.close()
