import io
import sys

import pytest

from layerfeed.cli.screen import Screen
from layerfeed.common.progress import ProgressBar

UNRULY = "a\x1b]52;c;eA==\x07\x9b2J\tb\r\n"


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_terminal(monkeypatch):
    """Call this in the test, since pytest sets the streams again after the fixtures."""

    def on_terminal(columns=40):
        terminal = FakeTerminal()
        monkeypatch.setattr(sys, "stdout", terminal)
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)
        bar = ProgressBar(enabled=True)
        return Screen(bar), bar, terminal

    return on_terminal


def begin_pass(bar):
    bar.begin_pass(1, lambda: 100)
    bar.advance(10)


def test_a_terminal_shows_control_characters_and_does_not_obey_them(on_terminal):
    screen, _, terminal = on_terminal()
    screen.write(UNRULY)
    screen.write("\x1b", is_aside=True)
    assert terminal.getvalue() == "a\\x1b]52;c;eA==\\x07\\x9b2J\tb\n" + "\x1b[2m\\x1b\x1b[22m"


def test_a_pipe_gets_the_text_as_it_is(capsys):
    Screen(ProgressBar(enabled=False)).write(UNRULY)
    assert capsys.readouterr().out == UNRULY


@pytest.mark.parametrize(
    ("text", "is_at_margin"),
    [("x" * 9, False), ("x" * 20, True), ("a\n日本語e\u0301\txx", True), ("x" * 9 + "日", False)],
)
def test_the_bar_does_not_cost_a_full_line_its_last_character(on_terminal, text, is_at_margin):
    screen, bar, terminal = on_terminal(columns=10)
    screen.write(text)
    begin_pass(bar)
    bar.close()
    assert terminal.getvalue().startswith(f"{text} \b") == is_at_margin
    assert "\x1b[?7lpass 1:  \x1b" in terminal.getvalue()


def test_a_pass_that_outlives_its_reply_draws_nothing(on_terminal):
    screen, bar, terminal = on_terminal()
    screen.hide_bar()
    begin_pass(bar)
    bar.close()
    assert terminal.getvalue() == ""
