"""The progress bar of a pass."""

import sys
from typing import Any

from tqdm.auto import tqdm


def wants_progress(choice: bool | None) -> bool:
    """Whether to show a bar: as the user chose, or else only in a terminal or a notebook."""
    if choice is not None:
        return choice
    if "ipykernel" in sys.modules or "google.colab" in sys.modules:
        return True
    return sys.stderr is not None and sys.stderr.isatty()


class Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # Its thread would outlive the model.


def byte_bar(label: str, total: int, *, enabled: bool = True, file: Any = None) -> Any:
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
        self.enabled = enabled
        self.file: Any = None
        self._bar: Any = None
        self._next: tuple[int, int] | None = None

    def begin_pass(self, number: int, size: int) -> None:
        """Note that a pass will read `size` bytes. The bar shows it from its first read on."""
        self._next = number, size

    def advance(self, size: int) -> None:
        if not self.enabled:
            return
        if self._next:
            number, total = self._next
            self._next = None
            if self._bar is None:
                self._bar = byte_bar(f"pass {number}", total, file=self.file)
            else:
                self._bar.set_description_str(f"pass {number}", refresh=False)
                self._bar.reset(total)
        if self._bar is not None:
            self._bar.update(max(0, min(size, self._bar.total - self._bar.n)))

    def close(self) -> None:
        bar = self._bar
        self._bar = None
        self._next = None
        if bar is not None:
            bar.close()
