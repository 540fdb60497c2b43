"""How many requests to keep in flight."""

from time import monotonic
from typing import NamedTuple

_FEWEST = 2
_START = 16
MOST_IN_FLIGHT = 120  # At the 100 MB/s that S3 gives a connection, about 100 Gbit/s.
_STEP = 1.5
REAL_GAIN = 1.1  # More connections are kept only if they make reading this much faster.
_COOLDOWN_ROUNDS = 8
_ROUND_SECONDS = 0.5


class _Round(NamedTuple):
    limit: int
    bytes_per_second: float


class Concurrency:
    """Tries more connections now and then, and keeps them if throughput rises.

    Throttling halves the number. Only rounds in which requests were waiting for a connection
    count, since the others measure the consumer and not the link.
    """

    def __init__(self) -> None:
        self.limit = _START
        self._before_trial: _Round | None = None
        self._cooldown = 0
        self._halved_at = float("-inf")
        self._begin_round()

    @property
    def proven_limit(self) -> int:
        """The limit without a trial that has yet to show a gain, and may stay open for long."""
        return self._before_trial.limit if self._before_trial else self.limit

    def finished(self, size: int, *, backlog: bool) -> None:
        """Count a finished request. `backlog` says whether others were waiting to begin."""
        if not backlog:
            self._begin_round()
            return
        self._bytes += size
        self._requests += 1
        elapsed = monotonic() - self._began
        if self._requests >= 2 * self.limit and elapsed >= _ROUND_SECONDS:
            self._adjust(self._bytes / elapsed)
            self._begin_round()

    def throttled(self) -> None:
        """Halve the limit, because the server has asked for fewer requests."""
        now = monotonic()
        if now - self._halved_at > 1:  # One burst of refusals is one signal.
            self._halved_at = now
            self.limit = max(_FEWEST, self.limit // 2)
            self._before_trial = None
            self._cooldown = 0
            self._begin_round()

    def _adjust(self, rate: float) -> None:
        """End a round: undo a trial that gained nothing, wait out a cooldown, or try more."""
        before = self._before_trial
        self._before_trial = None
        if before and rate < before.bytes_per_second * REAL_GAIN and self.limit > _START:
            self.limit = before.limit
            self._cooldown = _COOLDOWN_ROUNDS
        elif self._cooldown:
            self._cooldown -= 1
        elif self.limit < MOST_IN_FLIGHT:
            self._before_trial = _Round(self.limit, rate)
            self.limit = min(MOST_IN_FLIGHT, round(self.limit * _STEP))

    def _begin_round(self) -> None:
        self._began = monotonic()
        self._bytes = 0
        self._requests = 0
