"""What a pass costs for some number of tokens, as measured, and how many are worth checking."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from layerfeed.pipeline.devices.interface import TransferTimes
from layerfeed.pipeline.pipeline import Pipeline

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# Guesses for the first pass: bytes a second, and the most tokens to risk.
_DISK, _NETWORK = (4e9, 8), (3e8, 96)
_PCIE = 12e9
_MOST_GROWTH = 4
_TOKENS_PER_DOUBLING = 0.85


class _Timing(NamedTuple):
    tokens: int
    seconds: float
    computing: float
    reading: float


class PassCosts:
    def __init__(self, pipeline: Pipeline, *, is_remote: bool) -> None:
        self._pipeline = pipeline
        speed, self.most_tokens = _NETWORK if is_remote else _DISK
        self._guess = max(
            pipeline.metrics.streamed_bytes / speed, pipeline.metrics.transferred_bytes / _PCIE
        )
        self._timings: dict[int, _Timing] = {}

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        """Copying weights to a device counts as reading: it takes no longer for more tokens."""
        pipeline = self._pipeline
        transfer_before = self._transfer_times()
        before, began = pipeline.metrics.stats(), time.perf_counter()
        yield
        transfer_after = self._transfer_times()  # Until now, a device's work was only queued.
        seconds, after = time.perf_counter() - began, pipeline.metrics.stats()
        reading = after.read_seconds - before.read_seconds
        stalled = after.stall_seconds - before.stall_seconds
        copying = transfer_after.copying - transfer_before.copying
        waiting = transfer_after.waiting - transfer_before.waiting
        computing = max(1e-6, seconds - stalled - waiting)
        if not before.passes:  # It also loaded what is kept.
            loaded = max(1, after.bytes_read + after.bytes_from_cache)
            read_again = min(1, pipeline.metrics.streamed_bytes / loaded)
            copied_again = min(1, pipeline.metrics.transferred_bytes / loaded)
            reading, copying = reading * read_again, copying * copied_again
            seconds = computing + stalled * read_again + waiting * copied_again
        self.record(_Timing(tokens, seconds, computing, max(reading, copying)))

    def _transfer_times(self) -> TransferTimes:
        if self._pipeline.allocation.device is None:
            return TransferTimes()
        with self._pipeline.lifecycle.turn():
            return self._pipeline.metrics.transfer_times()

    def record(self, new: _Timing) -> None:
        key = round(2 * math.log2(new.tokens))
        if old := self._timings.get(key):
            new = _Timing(new.tokens, *((a + b) / 2 for a, b in zip(old[1:], new[1:], strict=True)))
        self._timings[key] = new
        self.most_tokens = max(self.most_tokens, _MOST_GROWTH * min(new.tokens, self.most_tokens))

    def seconds(self, tokens: int) -> float:
        """From the nearest measurement, and hopefully, so that other sizes get tried."""
        if not self._timings:
            return self._guess * (1 + tokens / 2000) + 1e-6 * tokens
        known = min(self._timings.values(), key=lambda each: abs(math.log(each.tokens / tokens)))
        computing = known.computing * math.pow(tokens / known.tokens, 0.7)
        change = computing - known.computing
        if change > 0:  # Computing hides behind reading, though not all of it.
            return max(known.seconds + 0.1 * change, computing)
        return max(known.seconds + change, min(known.reading, known.seconds) + 0.1 * change)

    def best_size(self, odds: Sequence[float], drafting: float, extra: int) -> tuple[int, float]:
        """How many nodes to check, given their odds in falling order, and the tokens a second."""
        tokens = list(accumulate(odds))
        most = min(len(odds), self.most_tokens, SIZES[-1])
        rates = {
            size: tokens[size - 1] / (drafting + self.seconds(size + extra))
            for size in (*(size for size in SIZES if size < most), most)
        }
        return max(rates.items(), key=lambda item: item[1])


def usual_gain(
    plain: float, computing: float, step: float, per_token: float
) -> tuple[float, float]:
    """The tokens and seconds of a pass, if the draft is as good as SmolLM2-135M is for 1.7B."""

    def with_tree(size: int) -> tuple[float, float]:
        if size == 1:
            return 1, plain
        tokens = 1 + _TOKENS_PER_DOUBLING * math.log2(size)
        more = per_token * (size - 1)
        return tokens, step * (tokens + size / 16) + max(plain + 0.1 * more, computing + more)

    return max(map(with_tree, SIZES), key=lambda cost: cost[0] / cost[1])
