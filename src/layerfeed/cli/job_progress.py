"""Showing how far `layerfeed batch` has come, and what went wrong on the way."""

import sys
import time

from layerfeed.batch.jobs.input_files import InputFiles
from layerfeed.batch.jobs.job import Job
from layerfeed.common.progress import Bar, wants_progress

_LOG_SECONDS = 60
_MOST_REASONS = 3
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"
_BAR_SECONDS = 0.5


def describe_files(files: InputFiles, rows: int) -> str:
    """Say what was found in a folder or by a glob, since the user has not seen the list."""
    names = files.names
    found = names[0] if len(names) == 1 else f"{len(names):,} files, {names[0]} to {names[-1]}"
    line = f"layerfeed: Found {rows:,} rows in {found}."
    left_out = files.left_out
    if left_out:
        more = f" and {len(left_out) - 1:,} more" if left_out[1:] else ""
        line += f" Left out as hidden: {left_out[0]}{more}."
    return line


class JobProgress:
    """A bar on a terminal, and a line each minute in a log. `choice` is that of `--progress`."""

    def __init__(self, job: Job, choice: bool | None) -> None:
        self._job = job
        self._output = job.output
        self._total = len(job.output.saved)
        self._shown = time.monotonic()
        shows_bar = wants_progress(choice)
        self._logs = choice is None and not shows_bar
        self._bar = Bar(
            desc=self._state(),
            total=self._total,
            initial=job.output.count,
            bar_format=_BAR_FORMAT,
            disable=not shows_bar,
        )

    def update(self) -> None:
        now = time.monotonic()
        if now - self._shown < (_LOG_SECONDS if self._logs else _BAR_SECONDS):
            return
        self._shown = now
        if self._logs:
            print(f"layerfeed: {self._state()}", file=sys.stderr, flush=True)
        else:
            self._draw()

    def close(self) -> None:
        self._draw()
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

    def _draw(self) -> None:
        self._bar.n = self._output.count
        self._bar.set_description_str(self._state())

    def _state(self) -> str:
        meter = self._job.meter
        state = f"{self._output.count:,} of {self._total:,} rows, {meter.done.total:,} tokens"
        if meter.seconds_left is not None and not self._job.is_complete:
            state += f", {Bar.format_interval(meter.seconds_left)} left"
        return state
