"""Running micro-batches at once, each in a thread of its own, so that they share their passes."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Self

from layerfeed.batch import failures
from layerfeed.batch.admission import PADDING_SHARE, Admission, TooLargeError
from layerfeed.batch.backlog import Backlog
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.memory.heap import HeapTrimmer
from layerfeed.batch.rows import Finished, MicroBatch, Result, Row, Work
from layerfeed.common.errors import LayerfeedError
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.weights.compat import is_out_of_memory

log = logging.getLogger("layerfeed")
_MOST_THREADS = 256
_MOST_WARNINGS = 10
_POLL_SECONDS = 0.2
_GATHER_SECONDS = 0.01  # Rows that end in one pass are reported together.
_STOP_SECONDS = 5.0


class Runner(Generic[Result]):
    """Does `work` on rows, with as many at a time as memory and `max_active` allow.

    Iterating gives lists of rows with their results, or with the exception that each caused. A
    list comes several times a second, and may be empty. A `TooLargeError` is this machine's fault
    and not the row's, so it must not be saved as a result.

    Rows are drawn as there is room. One that is None gives the caller a chance to do something
    else. `memory` is measured now, unless it is given.

    A job, which saves rows as they finish, passes `name_of` to say what a row is called. The large
    rows then run last, and one that may end the job is named in the log.
    """

    def __init__(
        self,
        model: StreamedModel,
        work: Work[Result],
        rows: Iterable[Row | None],
        max_active: int | None = None,
        *,
        memory: MemoryEstimate | None = None,
        name_of: Callable[[Row], str] | None = None,
    ) -> None:
        memory = memory or MemoryEstimate.of(model)
        self._work = work
        self._pipeline = runtime_of(model).pipeline
        self._admission = Admission(model, memory, counts_positions=work.counts_positions)
        self._heap = HeapTrimmer(memory.room.waiting)
        self._max_active = max_active or _MOST_THREADS * memory.room.rows_at_once

        self._name_of = name_of
        self._warnings_left = _MOST_WARNINGS

        self._backlog = Backlog(rows, self._admission.size_if_large if name_of else lambda _: 0)
        self._queued: list[MicroBatch] = []
        self._running: dict[MicroBatch, threading.Thread] = {}
        self._refused: list[Finished[Result]] = []

        # A thread reports each row that it finishes, and then None as it ends.
        self._reports: queue.SimpleQueue[tuple[MicroBatch, Finished[Result] | None]]
        self._reports = queue.SimpleQueue()
        self._cancelled = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the micro-batches. One that waits for a stalled read ends by itself later."""
        self._cancelled.set()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._running.values():
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        self._heap.trim()

    def __iter__(self) -> Iterator[list[Finished[Result]]]:
        while self._running or self._queued or self._backlog:
            self._schedule()
            finished, failure = self.collect(_POLL_SECONDS if self._running else 0)
            self._heap.trim_if_grown(self._bytes_taken())
            yield finished
            if failure:
                raise failure

    def collect(self, timeout: float = 0) -> tuple[list[Finished[Result]], BaseException | None]:
        """The rows that have finished since the last time, and any error that ends the batch."""
        finished = self._refused
        self._refused = []
        failure: BaseException | None = None
        while True:
            try:
                batch, report = self._reports.get(timeout=timeout)
            except queue.Empty:
                return finished, failure
            timeout = min(timeout, _GATHER_SECONDS)
            if report:
                row, _ = report
                batch.unfinished.remove(row)
                finished.append(report)
                continue

            self._running.pop(batch).join()
            error = batch.error
            if error is None:
                self._admission.note_success(batch)
            elif isinstance(error, Exception) and failures.may_be_fault_of_a_row(error):
                finished += self._recover(batch, error)
            elif failure is None:
                failure = error
                self._name_suspect(batch)

    def _name_suspect(self, failed: MicroBatch) -> None:
        """Name the longest row after a device's failure, which its size may have caused."""
        left = failed.rows_left()
        if self._name_of and left and isinstance(failed.error, RuntimeError):
            row = max(left, key=lambda row: len(row.ids))
            name = self._name_of(row)
            log.warning("%s (%s tokens) was running at the failure.", name, f"{len(row.ids):,}")

    def _warn_if_risky(self, batch: MicroBatch) -> None:
        """Name a row that may get the process killed, since nothing can be said afterwards."""
        risk = self._admission.risk(batch)
        if risk and self._name_of and self._warnings_left:
            self._warnings_left -= 1
            log.warning("%s starts now. %s", self._name_of(batch.rows[0]), risk)

    def _recover(self, batch: MicroBatch, error: Exception) -> list[Finished[Result]]:
        """Queue again the rows that a failed micro-batch left, or return them with their error."""
        left = batch.rows_left()
        if is_out_of_memory(error):
            try:
                smaller = self._admission.shrink(batch)
            except TooLargeError as too_large:
                return [(row, too_large) for row in left]
            self._queued = smaller + self._regroup_queued()
            return []
        if len(batch.rows) > 1:  # Each runs alone, to find the one at fault.
            self._queued += [self._admission.micro_batch([row]) for row in left]
            return []
        return [(row, error) for row in left]

    def _regroup_queued(self) -> list[MicroBatch]:
        """The queued micro-batches, split to fit a room that has shrunk since they were made."""
        regrouped = []
        for batch in self._queued:
            if len(batch.rows) > 1:
                regrouped += self._admission.group(batch.rows)
            else:
                regrouped.append(batch)
        return regrouped

    def _bytes_taken(self) -> int:
        return self._admission.room.taken_by(batch.cost for batch in self._running)

    def _schedule(self) -> None:
        """Start as many micro-batches as there is room for."""
        if not self._queued:
            self._queued = self._admission.group(self._draw())
        starting = self._admit()
        if starting:
            self._admission.note_start(starting, [*self._running, *starting])
            for batch in starting:
                self._warn_if_risky(batch)
            self._heap.trim()  # New threads would not reuse what the finished ones left.
            self._start(starting)

    def _draw(self) -> list[Row]:
        """Take as many new rows as there is room for.

        It takes none while it could take only a few, since a small micro-batch computes slowly.
        """
        free_rows = self._max_active - sum(len(batch.unfinished) for batch in self._running)
        all_bytes = self._admission.room.waiting
        free_bytes = all_bytes - self._bytes_taken()
        is_nearly_full = free_rows < self._max_active / 4 or free_bytes < all_bytes / 8
        if self._running and is_nearly_full:
            return []

        if not self._running:
            self._backlog.note_idle()
        rows: list[Row] = []
        for _ in range(free_rows):
            if not self._backlog.is_ready:
                break
            row = self._backlog.take()
            if row is None:
                continue
            free_bytes -= int(self._admission.cost_alone(row).waiting * PADDING_SHARE)
            if free_bytes < 0 and (rows or self._running):
                self._backlog.put_back(row)
                break
            rows.append(row)
        return rows

    def _admit(self) -> list[MicroBatch]:
        """Take from the head of the queue the micro-batches that fit beside the running ones."""
        admitted: list[MicroBatch] = []
        while self._queued and len(self._running) + len(admitted) < _MOST_THREADS:
            batch = self._queued[0]
            refusal = self._admission.refusal(batch)
            if refusal:
                self._refused.append((batch.rows[0], refusal))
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

        def finish(row: Row, result: Result) -> None:
            self._reports.put((batch, (row, result)))

        try:
            with self._pipeline.lifecycle.turn() as request:
                request.cancelled = self._cancelled
                request.is_micro_batch = True
                try:
                    self._work(batch, finish)
                except Exception as error:
                    failures.free_activations(error)  # Before the next one has its turn.
                    raise
        except BaseException as error:
            batch.error = error
        self._reports.put((batch, None))


def run_in_order(
    model: StreamedModel, work: Work[Result], rows: list[Row], memory: MemoryEstimate | None = None
) -> list[Result]:
    """Run all the rows, and return their results in the same order. The first failure is raised.

    Each row's key is the number by which an error names it.
    """
    results: dict[Row, Result] = {}
    longest_first = sorted(rows, key=lambda row: -len(row.ids))
    with Runner(model, work, longest_first, memory=memory) as runner:
        for finished in runner:
            for row, result in finished:
                results[row] = _result_or_raise(row, result)
    return [results[row] for row in rows]


def _result_or_raise(row: Row, result: Result | Exception) -> Result:
    if isinstance(result, TooLargeError):
        raise LayerfeedError(f"Item {row.key} cannot run. {result}") from result
    if isinstance(result, LayerfeedError):
        raise result
    if isinstance(result, Exception):
        raise LayerfeedError(
            f"The model failed on item {row.key} ({len(row.ids)} tokens): "
            f"{type(result).__name__}: {result}. Shorten or remove it."
        ) from result
    return result
