"""Showing how far a job has come."""

import sys
import time

from layerfeed.common.progress import Bar, wants_progress

_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}"


class Progress:
    """A bar in a terminal or a notebook, and a line for each step in a log.

    `choice` is that of `--progress`. The work is counted in tokens, since steps differ in size.
    """

    def __init__(self, choice: bool | None, *, step: int, steps: int, tokens_left: int) -> None:
        self._steps = steps
        self._tokens_left = tokens_left
        self._tokens = 0
        self._seconds = 0.0
        self._began = time.perf_counter()
        shows_bar = wants_progress(choice)
        self._logs = choice is None and not shows_bar
        self._bar = Bar(
            desc=f"step {step:,} of {steps:,}",
            total=steps,
            initial=step,
            bar_format=_BAR_FORMAT,
            disable=not shows_bar,
        )

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def end_step(self, step: int, loss: float, tokens: int) -> None:
        self._seconds += time.perf_counter() - self._began
        self._tokens += tokens
        self._tokens_left -= tokens
        speed = self._tokens / self._seconds
        line = f"step {step:,} of {self._steps:,}, loss {loss:.4f}, {speed:,.1f} tokens/s"
        if step < self._steps:
            line += f", {Bar.format_interval(self._tokens_left / speed)} left"
        if self._logs:
            say(line)
        self._bar.n = step
        self._bar.set_description_str(line)

    def close(self) -> None:
        self._bar.close()


def say(line: str) -> None:
    """Print a line on stderr, above any bar."""
    if sys.stderr is not None:
        Bar.write(f"layerfeed: {line}", file=sys.stderr)
        sys.stderr.flush()
