"""A store together with the thread that runs its event loop."""

import asyncio
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from layerfeed.common.errors import LayerfeedError, StoreError
from layerfeed.storage.location import Location
from layerfeed.storage.network.retry import RetryingStore
from layerfeed.storage.registry import open_store
from layerfeed.storage.urls import redact
from layerfeed.storage.workers import StoreThread, Workers

T = TypeVar("T")
_CLOSE_SECONDS = 10.0
_POLL_SECONDS = 0.2


def _result_of(future: "Future[T]") -> T:
    while not future.done():  # On Windows, Ctrl-C does not end a wait.
        wait([future], _POLL_SECONDS)
    return future.result()


class StoreLoop:
    """Opens a store, and runs its coroutines for callers on other threads.

    The loop is our own, so it works the same in scripts, in notebooks and inside the user's loop.
    """

    def __init__(self, location: Location) -> None:
        self.label = str(location)
        self._process = os.getpid()
        self.closed = False
        self.workers = Workers("layerfeed-worker")
        self._closing = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = StoreThread(target=self._serve, name="layerfeed-loop", daemon=True)
        self._thread.start()
        try:
            self.store = self.run(self._open(location))
        except BaseException:
            self.close()
            raise

    @property
    def forked(self) -> bool:
        """Whether this is a forked child, which has the object but none of its threads."""
        return os.getpid() != self._process

    def is_own_thread(self) -> bool:
        """Whether the caller is a loop's thread or a worker, and so must not wait for this loop.

        The garbage collector may close a model on any thread. The threads of this loop would wait
        for themselves. Those of another model's loop count too: waiting would hold up its reads.
        """
        return isinstance(threading.current_thread(), StoreThread)

    def check_usable(self) -> None:
        """Raise if the loop is closed, or was left behind by a fork."""
        if self.forked:
            raise LayerfeedError(
                "This model was opened before a fork, and its reader did not come along. "
                'Open it in the child process, or use the "spawn" start method.'
            )
        if self.closed:
            raise LayerfeedError("This model's feed is closed. Open the model again.")

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> "Future[T]":
        """Start a coroutine on the loop, and return without waiting for it."""
        # A forked child may have copied the lock while it was held.
        not_closing = contextlib.nullcontext() if self.forked else self._closing
        try:
            with not_closing:
                self.check_usable()
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except LayerfeedError:
            coroutine.close()
            raise

    def in_order(self, coroutines: Iterable[Coroutine[Any, Any, T]], ahead: int) -> Iterator[T]:
        """Run coroutines and yield their results in order, with at most `ahead` begun at once."""
        running: deque[Future[T]] = deque()
        for coroutine in coroutines:
            running.append(self.submit(coroutine))
            if len(running) >= ahead:
                yield _result_of(running.popleft())
        while running:
            yield _result_of(running.popleft())

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop and wait for its result. Ctrl-C cancels it."""
        future = self.submit(coroutine)
        try:
            return _result_of(future)
        except BaseException:
            future.cancel()
            self.check_usable()
            raise

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Have the loop's thread call a plain function."""
        self.check_usable()
        try:
            self._loop.call_soon_threadsafe(callback)
        except RuntimeError:
            self.check_usable()
            raise

    def close(self) -> None:
        """Cancel every read and close the store. Waits for that, unless `is_own_thread`."""
        if self.forked:
            return
        with self._closing:
            if self.closed:
                return
            self.closed = True
            self._loop.call_soon_threadsafe(self._stop.set)
        if not self.is_own_thread():
            self._thread.join(_CLOSE_SECONDS)

    async def _open(self, location: Location) -> RetryingStore:
        try:
            return RetryingStore(open_store(location), self.label)
        except LayerfeedError:
            raise
        except Exception as error:
            raise StoreError(
                f"Cannot open {self.label}: {type(error).__name__}: {redact(str(error))}. "
                "Check the source and storage_options."
            ) from None

    def _serve(self) -> None:
        # `asyncio.Runner` would start a thread to close, which Python 3.12.1 forbids at exit.
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._close_when_asked())

    async def _close_when_asked(self) -> None:
        await self._stop.wait()
        await _end_other_tasks()
        if hasattr(self, "store"):  # Opening it may have failed.
            await self.store.aclose()
        await _end_other_tasks()
        await self._loop.shutdown_asyncgens()
        self.workers.close()


async def _end_other_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
