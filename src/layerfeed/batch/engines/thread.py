"""Stepping an engine in a thread of its own, so that passes go on while its owner works."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple

from layerfeed.batch.engines.interface import Engine, Update
from layerfeed.batch.rows import Result, Row
from layerfeed.weights.kernels.cpu.threads import dismiss_team

_REFILL_SECONDS = 0.05  # The next pass waits so long for rows in place of those that have left.
_STOP_SECONDS = 5.0
# Clients that send together arrive apart. Waiting for the next is worth this share of a pass.
_SHARE_FOR_A_GAP = 1 / 20
_MOST_GAPS = 10


class _Change(NamedTuple):
    added: list[Row]
    cancelled: list[Row]


class EngineThread(Generic[Result]):
    """Opens an engine, and steps it whenever it has rows. Any thread may call the methods.

    `report` gets the updates of each step. `fail` gets the error that ends the engine. With
    `gathers`, rows come from many senders, and a pass waits a little while more keep coming.
    """

    def __init__(
        self,
        open_engine: Callable[[], Engine[Result]],
        report: Callable[[list[Update[Result]]], None],
        fail: Callable[[BaseException], None],
        *,
        gathers: bool = False,
    ) -> None:
        self.bytes_taken = 0
        self._open_engine = open_engine
        self._report = report
        self._fail = fail
        self._gathers = gathers
        self._engine: Engine[Result] | None = None
        self._inbox: queue.SimpleQueue[_Change] = queue.SimpleQueue()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="layerfeed-batch", daemon=True)
        dismiss_team()
        self._thread.start()

    def add(self, rows: list[Row]) -> None:
        self._inbox.put(_Change(rows, []))

    def cancel(self, rows: list[Row]) -> None:
        """Take rows out once the step that is running has ended."""
        self._inbox.put(_Change([], rows))

    def stop(self, timeout: float = _STOP_SECONDS) -> None:
        """A pass that waits for a stalled read ends by itself later."""
        self._is_stopped = True
        if self._engine:
            self._engine.stop()
        self.add([])
        self._thread.join(timeout)

    def _run(self) -> None:
        try:
            self._engine = self._open_engine()
            self._step_until_stopped(self._engine)
        except BaseException as error:
            self._fail(error)
        finally:
            if self._engine:
                self._engine.close()

    def _step_until_stopped(self, engine: Engine[Result]) -> None:
        has_a_row_left = False
        gap = _REFILL_SECONDS
        while not self._is_stopped:
            if engine.is_idle:
                dismiss_team()  # Another engine's thread may compute next.
                self._take_changes(engine, None, gap)
            elif has_a_row_left:
                self._take_changes(engine, gap, gap)
            else:
                self._take_changes(engine, 0, 0)
            has_a_row_left = False
            if engine.is_idle or self._is_stopped:
                continue

            began = time.monotonic()
            updates = engine.step()
            if self._gathers:
                gap = min(_REFILL_SECONDS, (time.monotonic() - began) * _SHARE_FOR_A_GAP)
            self.bytes_taken = engine.bytes_taken
            has_a_row_left = any(update.result is not None for update in updates)
            self._report(updates)

    def _take_changes(self, engine: Engine[Result], timeout: float | None, gap: float) -> None:
        """Wait up to `timeout` for a change. If it gathers, wait up to `gap` for each next one."""
        deadline = None
        while not self._is_stopped:
            try:
                added, cancelled = self._inbox.get(timeout=timeout)
            except queue.Empty:
                return
            for row in added:
                engine.add(row)
            for row in cancelled:
                engine.cancel(row)
            deadline = deadline or time.monotonic() + _MOST_GAPS * gap
            timeout = gap if self._gathers and time.monotonic() < deadline else 0
