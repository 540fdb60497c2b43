"""Giving freed memory back to the system.

glibc keeps what each thread has freed, and small survivors split it into gaps that no tensor fits.
With a thread for each call of a pass, that comes to several times the memory in use.
"""

import ctypes
import sys

import psutil

# How far the process may grow before it is trimmed again.
_LEAST_SLACK = 32 << 20
_MOST_SLACK = 384 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class HeapTrimmer:
    """Trims the heap of a batch that has `room` bytes. It does nothing without glibc."""

    def __init__(self, room: int) -> None:
        self._most_slack = min(room // 4, _MOST_SLACK)
        self._process = psutil.Process()
        self._at_first = self._trimmed_to = self._process.memory_info().rss

    def trim(self) -> None:
        """Give back every free page now."""
        if _malloc_trim:
            _malloc_trim(0)
            self._trimmed_to = self._process.memory_info().rss

    def trim_if_grown(self, in_use: int) -> None:
        """Trim only after some growth, since pages that were given back are slow to touch again."""
        slack = max(min(in_use // 4, self._most_slack), _LEAST_SLACK)
        if self._process.memory_info().rss > self._trimmed_to + slack:
            self.trim()

    def trim_if_over(self, allowance: int) -> None:
        """Trim if the process has grown by more than `allowance`, and also since the last trim."""
        limit = max(self._at_first + allowance, self._trimmed_to + _LEAST_SLACK)
        if self._process.memory_info().rss > limit:
            self.trim()
