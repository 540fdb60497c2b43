"""Blocking calls to a store, with the patience that reads have."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from typing import TypeVar

import fsspec.asyn

from layerfeed.common.errors import (
    ChangedError,
    DeniedError,
    LayerfeedError,
    ThrottledError,
    TransientError,
)
from layerfeed.storage.backends.fsspec import NETWORK_ERRORS
from layerfeed.storage.heartbeat import Heartbeat, current_heartbeat
from layerfeed.storage.network.patience import PASSING_FAULTS, Patience, Tries
from layerfeed.storage.network.replies import retry_after
from layerfeed.storage.urls import redact
from layerfeed.storage.workers import Workers

T = TypeVar("T")
_POLL_SECONDS = 0.1
_BYTES_PER_SILENCE = 1 << 20
_NETWORK_ERRORS = NETWORK_ERRORS | {
    *("ConnectionError", "TimeoutError", "IncompleteReadError"),
    *("HTTPClientError", "ResponseParserError"),  # botocore's
}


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


def classify(error: Exception) -> Exception:
    """Turn a library's error into ours if its kind is known. Others stay as they are."""
    if isinstance(error, LayerfeedError):
        return error
    reason = redact(str(error).strip().partition("\n")[0]) or type(error).__name__
    for cause in filter(None, (error, error.__cause__)):
        status = _status_of(cause)
        if status in (429, 503):
            headers = getattr(getattr(cause, "response", None), "headers", {})
            return ThrottledError(f"HTTP {status}", retry_after=retry_after(headers))
        if status == 408 or 500 <= status < 600:
            return TransientError(f"HTTP {status}")
        if status == 416:
            return ChangedError("A file became shorter while it was read. Run the same command.")
        is_forbidden = reason.startswith("Forbidden")  # gcsfs keeps no status in it.
        if status in (401, 403) or isinstance(cause, PermissionError) or is_forbidden:
            return DeniedError(reason)
        if _NETWORK_ERRORS & {kind.__name__ for kind in type(cause).__mro__}:
            return TransientError(reason)
    return error


def _status_of(error: BaseException) -> int:
    """The HTTP status that an error holds, under any library's name for it, or 0."""
    if in_text := re.search(r"HTTP status \w+ error \((\d{3})", str(error)):  # hf_xet's
        return int(in_text[1])
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    holders = (error, response)
    names = ("status", "status_code")
    found = [getattr(holder, name, None) for holder in holders for name in names]
    codes = found if any(found) else [getattr(error, "code", None)]
    return next((code for code in codes if isinstance(code, int)), 0)
