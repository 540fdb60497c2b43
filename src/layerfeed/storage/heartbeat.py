"""How a store tells the retry layer that a read is alive, without widening the protocol."""

import time
from contextvars import ContextVar


class Heartbeat:
    """The progress of one attempt at one call.

    The retry layer puts it in `current_heartbeat`, and the store reports to it as bytes arrive.
    For a store that never reports, the whole call is one silence.
    """

    def __init__(self) -> None:
        self.filled = 0
        self.longest_silence = 0.0
        self.heard_at = time.monotonic()
        self.expects_silence = False

    def report(self, filled: int) -> None:
        """Say that the server is answering, and that the first `filled` bytes are final."""
        now = time.monotonic()
        self.longest_silence = max(self.longest_silence, now - self.heard_at)
        self.heard_at = now
        self.filled = filled

    def expect_silence(self, seconds: float) -> None:
        """Say that no report will come for this long, even if all is well."""
        self.heard_at = time.monotonic() + seconds
        self.expects_silence = True


current_heartbeat: ContextVar[Heartbeat | None] = ContextVar("heartbeat", default=None)


def own_heartbeat() -> Heartbeat:
    """That of the current attempt. Outside the retry layer, it is one that nobody listens to."""
    return current_heartbeat.get() or Heartbeat()


def report_progress(filled: int) -> None:
    """Report to the current attempt."""
    own_heartbeat().report(filled)
