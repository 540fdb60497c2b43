"""Running micro-batches at once, each in a thread of its own, so that they share their passes."""

import queue
import threading
import time
from collections import deque
from typing import Generic

from layerfeed.batch.engines.failures import may_be_fault_of_a_row
from layerfeed.batch.engines.interface import Reporter, Update
from layerfeed.batch.engines.oversize import Oversize, TooLargeError
from layerfeed.batch.engines.threaded.admission import PADDING_SHARE, Admission
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Finished, MicroBatch, Result, Row, Work
from layerfeed.common.heap import HeapTrimmer
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.compat import free_activations, is_out_of_memory

MOST_THREADS = 256
_POLL_SECONDS = 0.1
_GATHER_SECONDS = 0.01  # Rows that end in one pass are reported together.
_STOP_SECONDS = 5.0


class ThreadedEngine(Generic[Result]):
    """An `Engine` whose micro-batches run by themselves. A step starts some, and collects results.

    It expects up to `max_active` rows at a time.
    """

    def __init__(
        self, memory: MemoryEstimate, work: Work[Result], oversize: Oversize, max_active: int
    ) -> None:
        self._work = work
        self._pipeline = runtime_of(memory.model).pipeline
        self._oversize = oversize
        self._admission = Admission(memory, oversize)
        self._heap = HeapTrimmer(memory.room.waiting)
        self._max_active = max_active

        self._added: deque[Row] = deque()
        self._queued: list[MicroBatch] = []
        self._running: dict[MicroBatch, threading.Thread] = {}
        self._results: dict[Row, Result | Exception] = {}
        self._reporter = Reporter()
        self._failure: BaseException | None = None
        # A thread reports each row that it finishes, and then None as it ends.
        self._reports: queue.SimpleQueue[tuple[MicroBatch, Finished[Result] | None]]
        self._reports = queue.SimpleQueue()
        self._stopped = threading.Event()

    @property
    def is_idle(self) -> bool:
        return not (self._added or self._queued or self._running or self._failure)

    @property
    def bytes_taken(self) -> int:
        return self._admission.room.taken_by(batch.cost for batch in self._running)

    def add(self, row: Row) -> None:
        self._added.append(row)
        self._reporter.add(row)

    def cancel(self, row: Row) -> None:
        if row in self._added:
            self._added.remove(row)
        for batch in (*self._queued, *self._running):
            batch.unfinished.discard(row)
        self._queued = [batch for batch in self._queued if batch.unfinished]
        self._reporter.remove(row)

    def step(self) -> list[Update[Result]]:
        if self._failure:  # The last step had results to report first.
            failure, self._failure = self._failure, None
            raise failure
        self._schedule()
        self._collect(_POLL_SECONDS if self._running else 0)
        results, self._results = self._results, {}
        return self._reporter.updates(results)

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        """Stop the micro-batches. One that waits for a stalled read ends by itself later."""
        self.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._running.values():
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))

    def _collect(self, timeout: float) -> None:
        while True:
            try:
                batch, report = self._reports.get(timeout=timeout)
            except queue.Empty:
                return
            timeout = min(timeout, _GATHER_SECONDS)
            if report:
                row, result = report
                batch.unfinished.discard(row)
                row.computed_tokens = row.length - bool(row.progress.token_ids)
                self._results[row] = result
                continue

            self._running.pop(batch).join()
            error = batch.error
            if error is None:
                self._admission.note_success(batch)
            elif isinstance(error, Exception) and may_be_fault_of_a_row(error):
                self._recover(batch, error)
            elif self._failure is None:
                self._failure = error
                self._oversize.name_suspect(batch.rows_left(), error)

    def _recover(self, batch: MicroBatch, error: Exception) -> None:
        """Queue again the rows that a failed micro-batch left, or give them its error."""
        left = batch.rows_left()
        if is_out_of_memory(error):
            try:
                self._queued = self._admission.shrink(batch) + self._regroup_queued()
            except TooLargeError as too_large:
                self._results.update(dict.fromkeys(left, too_large))
        elif len(batch.rows) > 1:  # Each runs alone, to find the one at fault.
            self._queued += [self._admission.micro_batch([row]) for row in left]
        else:
            self._results.update(dict.fromkeys(left, error))

    def _regroup_queued(self) -> list[MicroBatch]:
        """The queued micro-batches, split to fit a room that has shrunk since they were made."""
        regrouped = []
        for batch in self._queued:
            if len(batch.rows) > 1:
                regrouped += self._admission.group(batch.rows_left())
            else:
                regrouped.append(batch)
        return regrouped

    def _schedule(self) -> None:
        """Start as many micro-batches as there is room for."""
        if not self._queued:
            self._queued = self._admission.group(self._draw())
        starting = self._admit()
        if starting:
            self._admission.note_start(starting, [*self._running, *starting])
            self._heap.trim()  # New threads would not reuse what the finished ones left.
            self._start(starting)

    def _draw(self) -> list[Row]:
        """Take as many added rows as there is room for.

        It takes none while it could take only a few, since a small micro-batch computes slowly.
        """
        free_rows = self._max_active - sum(len(batch.unfinished) for batch in self._running)
        all_bytes = self._admission.room.waiting
        free_bytes = all_bytes - self.bytes_taken
        is_nearly_full = free_rows < self._max_active / 4 or free_bytes < all_bytes / 8
        if self._running and is_nearly_full:
            return []

        rows: list[Row] = []
        while self._added:
            free_bytes -= int(self._admission.cost_alone(self._added[0]).waiting * PADDING_SHARE)
            if free_bytes < 0 and (rows or self._running):
                break
            rows.append(self._added.popleft())
        return rows

    def _admit(self) -> list[MicroBatch]:
        """Take from the head of the queue the micro-batches that fit beside the running ones."""
        admitted: list[MicroBatch] = []
        while self._queued and len(self._running) + len(admitted) < MOST_THREADS:
            batch = self._queued[0]
            refusal = self._admission.refusal(batch)
            if refusal:
                self._results[batch.rows[0]] = refusal
            elif self._admission.admits(batch, [*self._running, *admitted]):
                admitted.append(batch)
            else:
                break
            self._queued.pop(0)
        return admitted

    def _start(self, batches: list[MicroBatch]) -> None:
        """Start their threads while holding the turn, so that none begins a pass alone."""
        scheduler = self._pipeline.scheduler
        with self._pipeline.lifecycle.turn():
            for batch in batches:
                thread = threading.Thread(
                    target=self._run, args=(batch,), name="layerfeed-batch", daemon=True
                )
                self._running[batch] = thread
                thread.start()
                while thread.is_alive() and not scheduler.knows(thread.ident):
                    time.sleep(0.0002)

    def _run(self, batch: MicroBatch) -> None:
        """The life of a micro-batch's thread."""

        def finish(row: Row, result: Result | Exception) -> None:
            self._reports.put((batch, (row, result)))

        try:
            with self._pipeline.lifecycle.turn() as request:
                request.cancelled = self._stopped
                request.is_micro_batch = True
                try:
                    self._work(batch, finish)
                except Exception as error:
                    free_activations(error)  # Before the next one has its turn.
                    raise
        except BaseException as error:
            batch.error = error
        self._reports.put((batch, None))
