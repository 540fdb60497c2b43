"""Sharing a terminal between the text of a reply and the progress bar below it."""

import io
import os
import re
import shutil
import sys
import threading
import unicodedata
from typing import Any, TextIO, cast

from layerfeed.common.progress import ProgressBar

# A terminal would obey these, so a model could move the cursor, or set the clipboard.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TAB_WIDTH = 8


class Screen:
    """Writes replies to standard output, and all that is said beside them to standard error.

    The bar may be drawn from any thread. What goes to a file or a pipe is written as it is.
    """

    def __init__(self, bar: ProgressBar) -> None:
        self._lock = threading.Lock()
        is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._has_styles = sys.stderr.isatty() and not is_plain
        self._shows_bar = True
        self._has_bar_below = False
        self._column = 0
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        if sys.stderr.isatty():
            bar.write_to(cast(TextIO, _BarFile(self)))

    def write(self, text: str, *, is_aside: bool = False) -> None:
        """Write a part of an answer, or with `is_aside` of reasoning or of a note."""
        file = sys.stderr if is_aside else sys.stdout
        with self._lock:
            if file.isatty():
                self._erase_bar()
                text = _CONTROL.sub(_escaped, text.replace("\r", ""))
                self._move_column(text)
            if is_aside and self._has_styles:
                text = f"\x1b[2m{text}\x1b[22m"
            print(text, end="", file=file, flush=True)

    def show_bar(self) -> None:
        self._shows_bar = True

    def hide_bar(self) -> None:
        """Keep the bar off the screen, although a pass may still be running."""
        with self._lock:
            self._shows_bar = False
            self._erase_bar()

    def draw_bar(self, line: str) -> None:
        with self._lock:
            if not self._shows_bar:
                return
            if not line.strip():
                self._erase_bar()
                return
            if self._column >= _width():
                # At the margin a terminal puts off wrapping, and forgets it if the cursor moves.
                sys.stderr.write(" \b")
                self._column = 0
            self._has_bar_below = True
            _write_below(line[: _width() - 1])

    def _erase_bar(self) -> None:
        if self._has_bar_below:
            self._has_bar_below = False
            _write_below("")

    def _move_column(self, text: str) -> None:
        width = _width()
        for character in text:
            if character == "\n":
                self._column = 0
            elif character == "\t":
                self._column = min((self._column // _TAB_WIDTH + 1) * _TAB_WIDTH, width - 1)
            else:
                cells = _cells_of(character)
                self._column = self._column + cells if self._column + cells <= width else cells


class _BarFile:
    """What tqdm writes to in place of standard error."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen

    def write(self, text: str) -> None:
        if text:
            self._screen.draw_bar(text.lstrip("\r"))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


def _write_below(line: str) -> None:
    # Down and up scrolls if need be. Then: save, down, clear, the line without wrapping, restore.
    sys.stderr.write(f"\x1bD\x1bM\x1b7\x1bD\r\x1b[K\x1b[?7l{line}\x1b[?7h\x1b8")
    sys.stderr.flush()


def _escaped(control: re.Match[str]) -> str:
    return f"\\x{ord(control[0]):02x}"


def _width() -> int:
    return shutil.get_terminal_size().columns


def _cells_of(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
