"""Showing how far `layerfeed batch` has come, and what went wrong on the way."""

import sys
import time

from layerfeed.batch.jobs.input import Input
from layerfeed.batch.jobs.output import Output
from layerfeed.common.progress import Bar, wants_progress

_LOG_SECONDS = 60
_MOST_REASONS = 3


def describe_files(requests: Input) -> str:
    """Say what was found in a folder or by a glob, since the user has not seen the list."""
    names = requests.files.names
    found = names[0] if len(names) == 1 else f"{len(names):,} files, {names[0]} to {names[-1]}"
    line = f"layerfeed: Found {requests.count:,} rows in {found}."
    left_out = requests.files.left_out
    if left_out:
        more = f" and {len(left_out) - 1:,} more" if left_out[1:] else ""
        line += f" Left out as hidden: {left_out[0]}{more}."
    return line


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

    def tally(self) -> str:
        output = self._output
        return f"{output.count:,} of {self._total:,} rows are saved, {output.failures:,} as errors."

    def reasons(self) -> list[str]:
        """A line for each of the commonest kinds of error row, with those of earlier runs."""
        return [
            f"layerfeed: {count:,} {'row' if count == 1 else 'rows'} failed like this: {message}"
            for count, message in self._output.reasons.commonest(_MOST_REASONS)
        ]

    def _log(self, count: int, seconds: float) -> None:
        line = f"layerfeed: {count:,} of {self._total:,} rows"
        done_now = count - self._resumed
        if done_now:
            seconds_left = (self._total - count) * seconds / done_now
            line += f", {Bar.format_interval(seconds_left)} left"
        print(line, file=sys.stderr, flush=True)
