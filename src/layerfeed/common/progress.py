"""Progress bars on stderr."""

import sys
from collections.abc import Callable
from typing import TextIO

from tqdm.auto import tqdm


def wants_progress(choice: bool | None) -> bool:
    """Whether to show a bar: as the user chose, or else only in a terminal or a notebook."""
    if choice is not None:
        return choice
    if "ipykernel" in sys.modules or "google.colab" in sys.modules:
        return True
    return sys.stderr is not None and sys.stderr.isatty()


class Bar(tqdm):  # type: ignore[type-arg]
    """tqdm's bar without its monitoring thread, which would outlive the model."""

    monitor_interval = 0


def byte_bar(label: str, total: int, *, enabled: bool = True, file: TextIO | None = None) -> Bar:
    """A bar that counts bytes, and leaves no line behind when it closes."""
    return Bar(
        desc=label,
        total=total,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=not enabled,
        file=file,
    )


class ProgressBar:
    """One bar, reused by the passes of a call. A pass that reads nothing shows none."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._file: TextIO | None = None
        self._bar: Bar | None = None
        self._next: tuple[int, int] | None = None

    def write_to(self, file: TextIO) -> None:
        """Draw on this file in place of stderr, from the next call on."""
        self._file = file

    def begin_pass(self, number: int, bytes_to_read: Callable[[], int]) -> None:
        """Note a new pass, which the bar shows from its first read on.

        `bytes_to_read` goes through every unit, so it is called only if the bar is on.
        """
        if self._enabled:
            self._next = number, bytes_to_read()

    def advance(self, size: int) -> None:
        if self._next:
            self._show_pass(*self._next)
            self._next = None
        if self._bar is not None:
            left = (self._bar.total or 0) - self._bar.n
            self._bar.update(max(0, min(size, left)))

    def close(self) -> None:
        """Take the bar off the screen. The next pass brings it back."""
        bar = self._bar
        self._bar = None
        self._next = None
        if bar is not None:
            bar.close()

    def _show_pass(self, number: int, total: int) -> None:
        label = f"pass {number}"
        if self._bar is None:
            self._bar = byte_bar(label, total, file=self._file)
        else:
            self._bar.set_description_str(label, refresh=False)
            self._bar.reset(total)
