"""How long to keep trying a store, and how long to wait between tries.

It only decides. The caller does the waiting, on an event loop for reads and in a thread for writes.
"""

import contextlib
import logging
import os
import random
import time

from layerfeed.common.errors import (
    OptionError,
    StoreError,
    ThrottledError,
    TransientError,
    UnreachableError,
)
from layerfeed.storage.urls import redact

log = logging.getLogger("layerfeed")

PATIENCE_VARIABLE = "LAYERFEED_RETRY_SECONDS"
PASSING_FAULTS = (TransientError, ConnectionError, TimeoutError)
_PATIENCE_SECONDS = 45.0
_FIRST_CONTACT_SECONDS = 3.0  # A store that has never answered is more likely mistyped than down.
_SILENCE_SECONDS = 15.0
_FIRST_BACKOFF = 0.05
_LONGEST_BACKOFF = 8.0
_LONGEST_PAUSE = 900.0  # A pause is a wait that the server asks for.
_MOST_PAUSES = 8


class Patience:
    """What all the calls to one store share: the time allowed, and the server's request to pause.

    The caller sets `answered` once the store has replied, even if with a lasting error.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.seconds = _read_seconds()
        self.silence_allowed = min(_SILENCE_SECONDS, max(self.seconds, 1.0))
        self.answered = False
        self._paused_until = 0.0

    @property
    def pause_left(self) -> float:
        """The seconds for which the server still wants to be left alone."""
        return max(0.0, self._paused_until - time.monotonic())

    def pause_for(self, fault: BaseException | None) -> bool:
        """Pause every call for as long as the fault asks. Return whether it named a wait."""
        wait = fault.retry_after if isinstance(fault, TransientError) else None
        if not wait:
            return False
        if wait > _LONGEST_PAUSE:
            raise StoreError(
                f"{self.label} is rate-limited for {wait:.0f} s. Try again then, or use "
                "credentials with a higher limit."
            )
        if wait > 5 and not self.pause_left:
            log.warning("%s is rate-limited. Waiting %.0f s.", self.label, wait)
        self._paused_until = max(self._paused_until, time.monotonic() + wait)
        return True


class Tries:
    """The tries at one call. `what` names it in messages, as a file's name does."""

    def __init__(self, patience: Patience, what: str) -> None:
        self._patience = patience
        self._what = what
        self._began = self._failing_since = time.monotonic()
        self._failures = 0
        self._pauses = 0

    def pause(self) -> float:
        """The seconds to wait before a try, on the server's request. They cost no patience."""
        seconds = self._patience.pause_left
        self._failing_since += seconds
        return seconds

    def progressed(self) -> None:
        """Start the patience again, because the last try got further than those before it."""
        self._failing_since = time.monotonic()
        self._failures = 0

    def backoff(self, fault: Exception) -> float:
        """The seconds to wait after a passing fault. It raises if it is time to give up."""
        self._failures += 1
        self._pauses += self._patience.pause_for(fault)
        allowed = self._patience.seconds
        if not self._patience.answered and not isinstance(fault, ThrottledError):
            allowed = min(allowed, _FIRST_CONTACT_SECONDS)
        now = time.monotonic()
        left = allowed - (now - self._failing_since)
        reason = redact(str(fault)) or type(fault).__name__
        waited_enough = self._pauses > _MOST_PAUSES and now - self._began > allowed
        if (left <= 0 and self._failures > 1) or waited_enough:
            raise UnreachableError(
                f"Gave up on {self._what} of {self._patience.label} after {self._failures} tries: "
                f"{reason}. Check the address and the network. {PATIENCE_VARIABLE} sets how long "
                "to try."
            ) from None
        log.info("Retrying %s: %s", self._what, reason)
        longest = min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2 ** min(self._failures - 1, 16))
        # The global generator belongs to the user's seeds.
        jitter = random.SystemRandom().uniform(0.5, 1)
        return min(longest * jitter, max(left, 0))


def _read_seconds() -> float:
    """The seconds for which to keep trying, which the user may set in the environment."""
    text = os.environ.get(PATIENCE_VARIABLE) or _PATIENCE_SECONDS
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise OptionError(f"{PATIENCE_VARIABLE}={text!r} is not a number of seconds. Try 45.")
