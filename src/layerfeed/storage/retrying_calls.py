"""Blocking calls to a store, with the patience that reads have."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from typing import TypeVar

import fsspec.asyn

from layerfeed.common.errors import (
    TransientError,
)
from layerfeed.storage.heartbeat import Heartbeat, current_heartbeat
from layerfeed.storage.network.library_errors import classify
from layerfeed.storage.network.patience import PASSING_FAULTS, Patience, Tries
from layerfeed.storage.workers import Workers

T = TypeVar("T")
_POLL_SECONDS = 0.1
_BYTES_PER_SILENCE = 1 << 20


class RetryingCalls:
    """Makes calls that are safe to repeat, and tries again after a passing fault or a silence.

    `what` names a call in messages. `size` is the number of bytes that it moves without reporting
    to the current heartbeat, for which it may be silent longer.
    """

    def __init__(self, label: str) -> None:
        self._patience = Patience(label)
        self._workers = Workers("layerfeed-call")

    def close(self) -> None:
        self._workers.close()

    def call(self, what: str, function: Callable[[], T], size: int = 0) -> T:
        """Call a blocking function in a thread. A try that stays silent is left behind."""
        return self.run(what, lambda: self._workers.run_detached(function), size)

    def run(self, what: str, start: Callable[[], Awaitable[T]], size: int = 0) -> T:
        """Run a coroutine on fsspec's loop. A try that stays silent is cancelled."""
        tries = Tries(self._patience, what)
        silence_allowed = self._patience.silence_allowed * (1 + size / _BYTES_PER_SILENCE)
        furthest = 0
        while True:
            time.sleep(tries.pause())
            heartbeat = Heartbeat()
            try:
                result = _try_once(start, heartbeat, silence_allowed)
            except Exception as error:
                fault = classify(error)
                if not isinstance(fault, PASSING_FAULTS):
                    self._patience.answered = True
                    raise fault from None
                if heartbeat.filled > furthest:
                    furthest = heartbeat.filled
                    tries.progressed()
                if isinstance(fault, _SilenceError):
                    silence_allowed *= 2  # The call may only be slow, as a long listing is.
                time.sleep(tries.backoff(fault))
            else:
                self._patience.answered = True
                return result


class _SilenceError(TransientError):
    """A try was given up, because nothing was heard of it."""


def _try_once(start: Callable[[], Awaitable[T]], heartbeat: Heartbeat, silence_allowed: float) -> T:
    async def attempt() -> T:
        current_heartbeat.set(heartbeat)
        return await start()

    running = asyncio.run_coroutine_threadsafe(attempt(), fsspec.asyn.get_loop())
    try:
        while not wait([running], _POLL_SECONDS).done:
            if time.monotonic() - heartbeat.heard_at > silence_allowed:
                raise _SilenceError(f"no answer for {silence_allowed:.0f} s")
        return running.result()
    finally:
        running.cancel()
