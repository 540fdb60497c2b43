"""One reply of a chat, which can be stopped and continued."""

import contextlib
import queue
import signal
import threading
from collections.abc import Iterator
from dataclasses import replace

from layerfeed.batch.engines.interface import Update
from layerfeed.batch.rows import Progress, Row
from layerfeed.batch.tokens.markers import Parted
from layerfeed.batch.tokens.replies import Completion
from layerfeed.cli.screen import Screen
from layerfeed.cli.token_printer import ReplyPrinter
from layerfeed.serving.service import Service

_POLL_SECONDS = 0.2  # On Windows, Ctrl-C does not end a wait.
_Updates = queue.SimpleQueue[Update[Completion] | None]  # None stands for Ctrl-C.


class Turn:
    """A message, and as much of its reply as has been printed."""

    def __init__(self, service: Service, screen: Screen, question: str, row: Row) -> None:
        self.question = question
        self.row = row
        self.tokens: list[int] = []
        self.reply = Parted("", None)
        self.is_finished = False
        self._service = service
        self._screen = screen
        self._printer = ReplyPrinter(screen)

    @property
    def is_answered(self) -> bool:
        """Whether there is a reply for the conversation to keep."""
        return self.is_finished or bool(self.reply.text)

    def run(self, max_new_tokens: int) -> None:
        """Print up to this many further tokens. Ctrl-C or a failure raises, and loses none."""
        self.row = replace(
            self.row,
            max_new_tokens=len(self.tokens) + max_new_tokens,
            progress=Progress(tuple(self.tokens)),
            reused_tokens=0,
            computed_tokens=0,
        )
        updates: _Updates = queue.SimpleQueue()
        try:
            self._screen.show_bar()
            self._service.submit(self._service.generating, [self.row], updates.put)
            with _queueing_ctrl_c(updates):
                is_over = False
                while not is_over:
                    is_over = self._take(_next_of(updates))
        finally:
            self._service.cancel([self.row])
            self._screen.hide_bar()
            self._printer.end()

    def _take(self, update: Update[Completion]) -> bool:
        """Print what the update brings, and return whether it is the last."""
        self.tokens += update.token_ids
        result = update.result
        if isinstance(result, Completion) and result.finish_reason != "length":
            self.reply = Parted(result.text, result.reasoning)
            self.is_finished = True
        else:
            self.reply = self._service.generating.decoder.so_far(self.row, self.tokens)
        self._printer.show(*self.reply)
        if isinstance(result, Exception):
            raise result
        return result is not None


@contextlib.contextmanager
def _queueing_ctrl_c(updates: _Updates) -> Iterator[None]:
    """Keep Ctrl-C from coming between printing a token and keeping it. A second one raises."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        updates.put(None)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        was_pressed = signal.signal(signal.SIGINT, signal.default_int_handler) is not note
    if was_pressed:  # Just as the reply ended.
        raise KeyboardInterrupt


def _next_of(updates: _Updates) -> Update[Completion]:
    while True:
        with contextlib.suppress(queue.Empty):
            update = updates.get(timeout=_POLL_SECONDS)
            if update is None:
                raise KeyboardInterrupt
            return update
