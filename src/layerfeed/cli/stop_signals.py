"""Ending a job on SIGTERM or Ctrl-C: in good order if it can, and in any case soon."""

import atexit
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any, Self

# `docker stop` allows 10 s, and a spot machine 30 s or more.
GRACE_SECONDS = 8.0
_LAST_WORDS_SECONDS = 0.5
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopSignals:
    """Handles the two signals, while it is entered on the main thread.

    At first a signal raises at once. After `defer` it only sets `status`, so that it cannot cut a
    write. The same signal has its usual effect when it comes a second time.

    Any thread may be waiting for a frozen link, so a watchdog ends the process `GRACE_SECONDS`
    after the signal. That loses no saved row, since an output is made to survive `kill -9`.
    """

    def __init__(self) -> None:
        self.status = 0  # To exit with, once a signal has come.
        self._last_words: Callable[[], None] | None = None
        self._handlers_before: dict[int, Any] = {}
        self._has_left = threading.Event()
        self._is_exiting = False

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        atexit.register(self._skip_teardown)  # It runs after those that the job registers.
        # A Python handler waits for the main thread, which may be stuck in native code.
        listener, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        self._wakeup_before = signal.set_wakeup_fd(self._wakeup.fileno())
        threading.Thread(
            target=self._watch, args=(listener,), name="layerfeed-watchdog", daemon=True
        ).start()
        for number in _SIGNALS:
            self._handlers_before[number] = signal.getsignal(number) or signal.SIG_DFL
            signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_left.set()
        ends_the_process = self._is_exiting or self._is_fatal(self.status - 128)
        if not (kind is SystemExit and ends_the_process):
            atexit.unregister(self._skip_teardown)
        if self._handlers_before:
            for number, handler in self._handlers_before.items():
                signal.signal(number, handler)
            signal.set_wakeup_fd(self._wakeup_before)
            self._wakeup.close()

    def defer(self, last_words: Callable[[], None]) -> None:
        """Leave stopping to the caller. The watchdog calls `last_words` if that takes too long."""
        self._last_words = last_words

    def exit_in_good_order(self) -> None:
        """End the process with the status 0, if a signal is the usual way to end it."""
        if self._handlers_before:
            self.status = 0
            self._is_exiting = True
            raise SystemExit(0)

    def _is_fatal(self, number: int) -> bool:
        """Whether the signal would have killed the process, had it not been handled here."""
        return self._handlers_before.get(number) == signal.SIG_DFL

    def _skip_teardown(self) -> None:
        """Unloading torch takes seconds on a busy machine, and by then no watchdog can run."""
        os._exit(self.status)

    def _note(self, number: int, _: object) -> None:
        self.status = self.status or 128 + number
        signal.signal(number, self._handlers_before[number])
        if self._last_words is None:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(self.status)

    def _watch(self, listener: socket.socket) -> None:
        with listener:
            while (received := listener.recv(1)) and received[0] not in _SIGNALS:
                pass
            if not received:
                return
            # After a fatal signal the interpreter's exit is watched too, since it joins threads.
            reprieve = threading.Event() if self._is_fatal(received[0]) else self._has_left
            if reprieve.wait(GRACE_SECONDS):
                return
        try:
            if not self._has_left.is_set():  # In a thread, since stderr may be stuck as well.
                speaker = threading.Thread(target=self._last_words, daemon=True)
                speaker.start()
                speaker.join(_LAST_WORDS_SECONDS)
        finally:
            os._exit(128 + received[0])
