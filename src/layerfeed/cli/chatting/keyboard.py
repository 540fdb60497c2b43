"""Reading the user's messages, from a terminal or from a pipe."""

import contextlib
import os
import re
import select
import sys

COMMAND = re.compile(r"/[a-z]+|/\?")
_FENCE = '"""'
_PROMPT = ">>> "
_MORE_PROMPT = "... "


class Keyboard:
    """A message is a line, pasted text, or the lines between two fences of three quotes."""

    def __init__(self) -> None:
        self.is_interactive = sys.stdin.isatty()
        self._has_ended = False
        if self.is_interactive:
            _edit_lines()

    def read_message(self) -> str | None:
        """The next message, which may be empty, or None at the end of the input."""
        text = self._read_line(_PROMPT)
        if self._has_ended:
            return None
        if COMMAND.fullmatch(text.strip()):  # Whatever was typed after it is not part of it.
            return text
        if _opens_a_fence(text):
            text = text.removeprefix(_FENCE)
            while not (self._has_ended or text.rstrip().endswith(_FENCE)):
                text += "\n" + self._read_line(_MORE_PROMPT)
            return _trimmed(text.rstrip().removesuffix(_FENCE))
        while self._is_pasting():
            text += "\n" + self._read_line(_MORE_PROMPT)
        return _trimmed(text)

    def _read_line(self, prompt: str) -> str:
        if self._has_ended:  # A terminal says so only once.
            return ""
        try:
            return self._input(prompt)
        except EOFError:
            self._has_ended = True
            if self.is_interactive:
                print(file=sys.stderr)
            return ""

    def _input(self, prompt: str) -> str:
        if self.is_interactive:
            if sys.stdout.isatty():
                return input(prompt)
            print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it in the file.
        return input().removeprefix("\ufeff")

    def _is_pasting(self) -> bool:
        """Whether more has come already, as it does where a paste is not marked as one."""
        if self._has_ended or not self.is_interactive or os.name != "posix":
            return False
        readable, _, _ = select.select([sys.stdin], [], [], 0)
        return bool(readable)


def _opens_a_fence(text: str) -> bool:
    """Not if the quotes close before the text ends, as around a docstring in a question."""
    _, closing, after = text.removeprefix(_FENCE).partition(_FENCE)
    return text.startswith(_FENCE) and not (closing and after.strip())


def _edit_lines() -> None:
    """Give `input` its editing keys and its history."""
    with contextlib.suppress(ImportError):  # Windows has no readline, and edits lines itself.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
            readline.parse_and_bind("tab: tab-insert")


def _trimmed(text: str) -> str:
    """Without the empty lines around it. The first line keeps its indentation."""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip().lstrip("\n")
