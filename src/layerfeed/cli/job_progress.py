"""Showing how far `layerfeed batch` has come."""

import sys
import time

from layerfeed.batch.jobs.output import Output
from layerfeed.common.progress import Bar, wants_progress

_LOG_SECONDS = 60


class JobProgress:
    """A bar on a terminal, and a line each minute in a log. `choice` is that of `--progress`."""

    def __init__(self, output: Output, choice: bool | None) -> None:
        self._output = output
        self._total = len(output.saved)
        self._resumed = output.count
        self._began = self._logged = time.monotonic()
        shows_bar = wants_progress(choice)
        self._logs = choice is None and not shows_bar
        self._bar = Bar(
            total=self._total, initial=output.count, unit="row", smoothing=0, disable=not shows_bar
        )

    def update(self) -> None:
        count = self._output.count
        self._bar.update(count - self._bar.n)
        now = time.monotonic()
        if self._logs and now - self._logged > _LOG_SECONDS:
            self._logged = now
            self._log(count, now - self._began)

    def close(self) -> None:
        self._bar.close()

    def _log(self, count: int, seconds: float) -> None:
        line = f"layerfeed: {count:,} of {self._total:,} rows"
        done_now = count - self._resumed
        if done_now:
            seconds_left = (self._total - count) * seconds / done_now
            line += f", {Bar.format_interval(seconds_left)} left"
        print(line, file=sys.stderr, flush=True)
