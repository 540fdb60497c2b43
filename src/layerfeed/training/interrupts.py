"""SIGTERM and Ctrl-C during training: they end a step at once, but never cut an update."""

import contextlib
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Interrupts:
    """Turns the signals into exceptions, while it is entered on the main thread.

    That thread may be in native code for longer than a cloud waits, so another one calls
    `on_signal` at once. Nothing here ends the process, since saving may take all the time there is.
    """

    def __init__(self) -> None:
        self.on_signal: Callable[[], object] = lambda: None
        self._received: int | None = None
        self._is_held = False
        self._cleanup = contextlib.ExitStack()
        self._handlers_before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in _SIGNALS:
            before = signal.getsignal(number)
            if before not in (signal.SIG_IGN, None):  # Python could not restore the latter.
                self._handlers_before[number] = signal.signal(number, self._handle)
                self._cleanup.callback(signal.signal, number, before)
        listener, wakeup = socket.socketpair()
        self._cleanup.enter_context(wakeup).setblocking(False)
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
        threading.Thread(
            target=self._watch, args=(listener,), name="layerfeed-signals", daemon=True
        ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()
        before = self._handlers_before.get(signal.SIGTERM)
        if self._received == signal.SIGTERM and callable(before):
            before(signal.SIGTERM, None)

    @contextlib.contextmanager
    def held(self, *, is_ending: bool = False) -> Iterator[None]:
        """Put a signal off until the end of the block. Only a second Ctrl-C cuts it.

        An earlier signal is raised again there, since a finalizer may have swallowed it.
        """
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
        if self._received and not is_ending:
            _raise(self._received)

    def _handle(self, number: int, _: FrameType | None) -> None:
        is_first = self._received is None
        self._received = self._received or number
        # A launcher may pass on a SIGTERM that its whole group was sent.
        must_raise = not self._is_held if is_first else number == signal.SIGINT
        if must_raise:
            _raise(number)

    def _watch(self, listener: socket.socket) -> None:
        with listener:
            while numbers := listener.recv(1):
                if numbers[0] in self._handlers_before:
                    with contextlib.suppress(Exception):  # The main thread tries too, and reports.
                        self.on_signal()
                    return


def _raise(number: int) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
