"""The one retry layer, around every store.

A call that fails with a passing fault is tried again, after a backoff. A read that was cut resumes
at its first missing byte. A read that falls silent is hedged: a second request asks for the rest,
and whichever ends first fills the buffer.
"""

import asyncio
import builtins
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from layerfeed.common.errors import (
    DeniedError,
    LayerfeedError,
    MissingFileError,
    StoreError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.files import list_folder
from layerfeed.storage.heartbeat import Heartbeat, current_heartbeat
from layerfeed.storage.network.concurrency import Concurrency
from layerfeed.storage.network.patience import PASSING_FAULTS, Patience, Tries
from layerfeed.storage.protocol import FileInfo, LocalFile, Store
from layerfeed.storage.urls import redact

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 200_000  # For stores that report no progress.
# The least seconds of silence after which a read is hedged.
_WHEN_OVERTAKEN = 0.05  # Other reads have ended meanwhile.
_WHEN_ALONE = 0.5
_WHEN_UNMEASURED = 2.0  # Too few reads have ended to know what is usual.
_READS_TO_MEASURE = 16
_MOST_HEDGES = 4


class _Attempt(Generic[T]):
    """One try at a call, running as a task. `size` is the number of bytes that it reads."""

    def __init__(self, call: Callable[[], Awaitable[T]], size: int = 0) -> None:
        self.heartbeat = Heartbeat()
        self._began = self.heartbeat.heard_at
        self._size = size
        self.task = asyncio.create_task(self._run(call))

    async def _run(self, call: Callable[[], Awaitable[T]]) -> T:
        current_heartbeat.set(self.heartbeat)
        return await call()

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heartbeat.heard_at

    @property
    def succeeded(self) -> bool:
        return self.task.done() and not self.task.cancelled() and not self.task.exception()

    def check_alive(self, allowed: float) -> None:
        """Raise if the store has been silent for more than `allowed` seconds."""
        if self.heartbeat.heard_at == self._began:  # This store may never report.
            allowed += self._size / _SLOWEST_BYTES_PER_SECOND
        if self.silence > allowed:
            raise TransientError(f"no answer for {self.silence:.0f} s (timed out)")

    async def end(self) -> None:
        """Cancel the try, and wait until the store lets go of the buffer, even if cancelled."""
        self.task.cancel()
        cancelled = None
        while not self.task.done():
            try:
                await asyncio.wait([self.task])
            except asyncio.CancelledError as error:
                cancelled = error
        if not self.task.cancelled():
            self.task.exception()  # Marks it as seen.
        if cancelled:
            raise cancelled


class RetryingStore:
    """Adds timeouts, backoff, resumption and hedging, and raises `LayerfeedError` alone."""

    def __init__(self, inner: Store, label: str) -> None:
        self.inner = inner
        self.concurrency = Concurrency()
        self.retries = 0
        self._label = label
        self._patience = Patience(label)
        self._silences: deque[float] = deque(maxlen=64)
        self._last_success = 0.0
        self._awake_since = 0.0
        self._hedges = 0

    async def list(self) -> builtins.list[str]:
        return await self._with_retries("the listing", lambda: self._call(self.inner.list))

    async def list_folder(self, folder: str) -> builtins.list[str]:
        call = partial(list_folder, self.inner, folder)
        return await self._with_retries("the listing", lambda: self._call(call))

    async def stat(self, name: str) -> FileInfo:
        return await self._with_retries(name, lambda: self._call(lambda: self.inner.stat(name)))

    async def read_into(self, file: FileInfo, offset: int, buffer: memoryview) -> None:
        if isinstance(file, LocalFile):
            return await self.inner.read_into(file, offset, buffer)
        filled = 0

        async def read_rest() -> None:
            nonlocal filled
            if filled == len(buffer):
                return
            start = offset + filled
            rest = buffer[filled:]
            first = _Attempt(lambda: self.inner.read_into(file, start, rest), len(rest))
            try:
                await self._watch(first, file, start, rest)
            finally:
                await first.end()
                filled += first.heartbeat.filled

        return await self._with_retries(file.name, read_rest, lambda: filled)

    async def aclose(self) -> None:
        await self.inner.aclose()

    async def _call(self, call: Callable[[], Awaitable[T]]) -> T:
        """Try a call once, and give it up if it stays silent for too long."""
        attempt = _Attempt(call)
        try:
            while not attempt.task.done():
                attempt.check_alive(self._patience.silence_allowed)
                await asyncio.wait([attempt.task], timeout=0.5)
            return attempt.task.result()
        finally:
            await attempt.end()

    async def _watch(
        self, first: _Attempt[None], file: FileInfo, offset: int, buffer: memoryview
    ) -> None:
        """Wait for a read. If it falls silent, hedge it, but only once."""
        hedged = False
        while not first.task.done():
            first.check_alive(self._patience.silence_allowed)
            if not hedged and self._is_straggling(first) and self._may_hedge():
                hedged = True
                if await self._hedge(first, file, offset, buffer):
                    return
            else:
                # Each look takes the GIL, so there is none before the read could be late.
                seconds = max(_WHEN_OVERTAKEN / 2, _WHEN_OVERTAKEN - first.silence)
                due = time.monotonic() + seconds
                await asyncio.wait([first.task], timeout=seconds)
                if time.monotonic() - due > _WHEN_OVERTAKEN:
                    self._awake_since = time.monotonic()  # This process stood still, not the read.
        first.task.result()
        self._last_success = time.monotonic()
        if not hedged:
            self._note_success(first, len(buffer))

    def _note_success(self, attempt: _Attempt[None], size: int) -> None:
        heartbeat = attempt.heartbeat
        heartbeat.report(size)
        if not heartbeat.expects_silence:  # Or it would pass for a read that never had to wait.
            self._silences.append(heartbeat.longest_silence)

    async def _hedge(
        self, first: _Attempt[None], file: FileInfo, offset: int, buffer: memoryview
    ) -> bool:
        """Ask again for what `first` lacks, and return whether that request filled the buffer.

        It reads into memory of its own, because `first` may still write to the buffer.
        """
        done = first.heartbeat.filled
        spare = memoryview(bytearray(len(buffer) - done))
        second = _Attempt(lambda: self.inner.read_into(file, offset + done, spare), len(spare))
        self._hedges += 1
        self.retries += 1
        try:
            while not (first.task.done() or second.task.done()):
                if self._is_straggling(second):
                    first.check_alive(self._patience.silence_allowed)
                await asyncio.wait(
                    [first.task, second.task], timeout=0.5, return_when=asyncio.FIRST_COMPLETED
                )
        finally:
            self._hedges -= 1
            await second.end()
        if second.succeeded:
            await first.end()
            buffer[done:] = spare
            return True
        if first.succeeded:  # The link has slowed as a whole, so expect longer silences.
            self._note_success(first, len(buffer))
        elif not second.task.cancelled():
            fault = second.task.exception()
            self._narrow_if_throttled(fault)
            self._patience.pause_for(fault)
        return False

    def _may_hedge(self) -> bool:
        return self._hedges < _MOST_HEDGES and not self._patience.pause_left

    def _is_straggling(self, attempt: _Attempt[None]) -> bool:
        silence = min(attempt.silence, time.monotonic() - self._awake_since)
        return silence > _WHEN_OVERTAKEN and silence > self._straggler_seconds(attempt)

    def _straggler_seconds(self, attempt: _Attempt[None]) -> float:
        """How long a read may be silent before it is hedged, going by recent reads."""
        if len(self._silences) < _READS_TO_MEASURE:
            return max(_WHEN_UNMEASURED, 3 * max(self._silences, default=0))
        usual = sorted(self._silences)[len(self._silences) * 9 // 10]
        # If other reads go on, the fault is this one's. If not, it may be the link's or our own.
        if self._last_success > attempt.heartbeat.heard_at + usual / 2:
            return max(_WHEN_OVERTAKEN, 2 * usual)
        return max(_WHEN_ALONE, 3 * usual)

    async def _with_retries(
        self, what: str, call: Callable[[], Awaitable[T]], progress: Callable[[], int] = lambda: 0
    ) -> T:
        """Call until it succeeds, fails for good, or has failed for longer than the patience.

        The patience starts again whenever `progress` has grown, and pauses do not use it up.
        """
        tries = Tries(self._patience, what)
        reached = 0
        while True:
            if pause := tries.pause():
                await asyncio.sleep(pause)
                continue  # The server may have asked for more meanwhile.
            try:
                result = await call()
            except PASSING_FAULTS as error:
                fault: Exception = error
            except NotImplementedError:
                raise
            except Exception as error:
                self._patience.answered = True
                if isinstance(error, LayerfeedError):
                    raise
                raise self._translate(error, what) from None  # Its text may hold a signed URL.
            else:
                self._patience.answered = True
                return result

            if progress() > reached:
                reached = progress()
                tries.progressed()
            self._narrow_if_throttled(fault)
            backoff = tries.backoff(fault)
            self.retries += 1
            await asyncio.sleep(backoff)

    def _narrow_if_throttled(self, fault: BaseException | None) -> None:
        if isinstance(fault, ThrottledError):
            self.concurrency.throttled()

    def _translate(self, error: Exception, what: str) -> LayerfeedError:
        """Turn another library's lasting error into one of ours."""
        if isinstance(error, FileNotFoundError):
            return MissingFileError(f"{what} does not exist in {self._label}.")
        if isinstance(error, PermissionError):
            return DeniedError(
                f"Access to {what} of {self._label} is denied. Check the credentials."
            )
        reason = f"{type(error).__name__}: {redact(str(error))}"
        return StoreError(f"Cannot read {what} of {self._label}: {reason}")
