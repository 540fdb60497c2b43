"""How a store tells the retry layer that a read is alive, without widening the protocol."""

import time
from contextvars import ContextVar


class Heartbeat:
    """One attempt at one call. For a store that never reports, the whole call is one silence."""

    def __init__(self) -> None:
        self.filled = 0
        self.longest_silence = 0.0
        self.heard_at = time.monotonic()

    def report(self, filled: int) -> None:
        """The first `filled` bytes of the buffer are final."""
        now = time.monotonic()
        self.longest_silence = max(self.longest_silence, now - self.heard_at)
        self.heard_at, self.filled = now, filled


current_heartbeat: ContextVar[Heartbeat | None] = ContextVar("heartbeat", default=None)
