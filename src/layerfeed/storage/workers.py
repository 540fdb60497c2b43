"""Threads for blocking calls."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_JOIN_SECONDS = 1.0


class StoreThread(threading.Thread):
    """A thread that reads depend on: a store's event loop, or a worker.

    It must never wait for a store to close. `StoreLoop.is_own_thread` knows it by this class.
    """


class Workers:
    """A pool of threads that grows with demand. Its callers bound the demand.

    The standard executor does not suit: it holds up interpreter exit for a stalled call, and
    cancelling its future leaves the thread writing to the caller's buffer.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._threads: list[StoreThread] = []
        self._idle = threading.Semaphore(0)

    async def run(self, call: Callable[[], T], must_wait: Callable[[], bool] = lambda: True) -> T:
        """Run `call` in a thread.

        On cancellation, `must_wait` may interrupt the call, and says whether it can still write
        to the caller's memory. If so, the cancellation takes effect when the call has ended.
        """
        job: Future[T] = Future()
        job.set_running_or_notify_cancel()
        if not self._idle.acquire(blocking=False):
            thread = StoreThread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._jobs.put((call, job))
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            if must_wait():
                while not job.done():
                    with contextlib.suppress(Exception, asyncio.CancelledError):
                        await asyncio.wrap_future(job)
            raise

    async def run_detached(self, call: Callable[[], T]) -> T:
        """Run a call that writes to no memory of the caller's. Cancelling leaves it behind."""
        return await self.run(call, must_wait=lambda: False)

    def close(self) -> None:
        """End the threads. One that is stuck in a call is left behind after a short wait."""
        threads, self._threads = self._threads, []
        for _ in threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        self._idle = threading.Semaphore(0)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Run the next call. Return False if the thread is to end.

        It is a function of its own so that an idle thread holds no reference to the last buffer.
        """
        item = self._jobs.get()
        if item is None:
            return False
        call, job = item
        try:
            result = call()
        except BaseException as error:
            self._idle.release()
            job.set_exception(error)
        else:
            self._idle.release()
            job.set_result(result)
        return True
