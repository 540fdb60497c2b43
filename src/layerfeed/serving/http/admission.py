"""The limits on what the server holds, and each request's share of it.

Only the event loop calls what is here.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from layerfeed.batch.options.sampling import Sampling
from layerfeed.batch.rows import Row
from layerfeed.common.errors import OptionError
from layerfeed.serving.http.errors import RETRY_SOON, ApiError

Unit = Literal["rows", "tokens", "bytes"]
_CURES = {
    "rows": "Lower n, or send the prompts in several requests.",
    "tokens": "Lower n, max_tokens or the number of logprobs, or send fewer prompts at once.",
    "bytes": "Send less at once.",
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The size of one `body`, and the `rows`, `tokens` and `bytes` of all unfinished requests."""

    body: int = 16_000_000
    rows: int = 4096
    tokens: int = 8_000_000
    bytes: int = 256_000_000


class Queue:
    """Counts what the unfinished requests hold, whether they are running or waiting."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.held: Counter[Unit] = Counter()


class Place:
    """One request's share of the queue, which grows as more becomes known of the request."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._held: Counter[Unit] = Counter()

    def hold(self, amount: int, unit: Unit) -> None:
        """Have this much in all. It raises if the queue is too full, or could never take it."""
        most = getattr(self._queue.limits, unit)
        if amount > most:
            raise OptionError(
                f"The request comes to {amount:,} {unit}, and the server takes {most:,}. "
                f"{_CURES[unit]}"
            )
        more = amount - self._held[unit]
        if self._queue.held[unit] + more > most:
            message = f"The queue is full: it takes {most:,} {unit}. Send the request again later."
            raise ApiError(429, "queue_full", message, RETRY_SOON)
        self.add(more, unit)

    def add(self, amount: int, unit: Unit) -> None:
        """Count more, whatever the limit. Later requests then find less room."""
        self._queue.held[unit] += amount
        self._held[unit] += amount

    def leave(self) -> None:
        self._queue.held.subtract(self._held)
        self._held.clear()


def tokens_of(rows: list[Row]) -> int:
    """The most tokens that the rows can come to, with each alternative of `logprobs` as one."""
    total = 0
    for row in rows:
        total += len(row.ids) + row.max_new_tokens
        if isinstance(row.options, Sampling) and row.options.logprobs:
            scored = row.max_new_tokens + (len(row.ids) if row.options.echo else 0)
            total += scored * row.options.logprobs
    return total
