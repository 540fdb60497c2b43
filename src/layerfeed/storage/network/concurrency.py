"""How many requests to keep in flight."""

from time import monotonic

_FEWEST, _START, _MOST = 2, 16, 64
_STEP = 1.5
_REAL_GAIN = 1.1
_RESTING_ROUNDS = 8
_ROUND_SECONDS = 0.5


class Concurrency:
    """Tries more connections now and then, and keeps them if throughput rises.

    Throttling halves the number. Only rounds in which requests were waiting for a connection
    count, since the others measure the consumer and not the link.
    """

    def __init__(self) -> None:
        self.limit = _START
        self._before_trial: tuple[int, float] | None = None
        self._rest = 0
        self._halved_at = float("-inf")
        self._begin_round()

    def finished(self, size: int, *, backlog: bool) -> None:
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
        now = monotonic()
        if now - self._halved_at > 1:  # One burst of refusals is one signal.
            self._halved_at = now
            self.limit = max(_FEWEST, self.limit // 2)
            self._before_trial, self._rest = None, 0
            self._begin_round()

    def _adjust(self, rate: float) -> None:
        trial, self._before_trial = self._before_trial, None
        if trial and rate < trial[1] * _REAL_GAIN and self.limit > _START:
            self.limit, self._rest = trial[0], _RESTING_ROUNDS
        elif self._rest:
            self._rest -= 1
        elif self.limit < _MOST:
            self._before_trial = self.limit, rate
            self.limit = min(_MOST, round(self.limit * _STEP))

    def _begin_round(self) -> None:
        self._began, self._bytes, self._requests = monotonic(), 0, 0
