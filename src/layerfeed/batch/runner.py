"""Micro-batches, each an ordinary call in a thread of its own, that share their passes."""

import gc
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self

from layerfeed.batch.admission import PADDING_SHARE, Admission, MicroBatch, Row, TooLargeError
from layerfeed.batch.memory.heap import HeapTrimmer
from layerfeed.common.errors import LayerfeedError, NonFiniteError
from layerfeed.models.running.feed import runtime_of
from layerfeed.weights.compat import is_fault_of_the_machine, is_out_of_memory

_MOST_THREADS = 256
_POLL_SECONDS, _STOP_SECONDS = 0.2, 5.0
Finished = tuple[Row, Any]


class Work(Protocol):
    def __call__(self, batch: MicroBatch, finish: Callable[[Row, Any], None]) -> None:
        """Run its rows together, and `finish` each as soon as it is done."""


class Runner:
    """Iterating gives lists of rows with their results, or with the exception that each caused.

    A list comes several times a second, and may be empty. Rows are drawn as there is room. One
    that is None gives the caller a chance to do something else. A `TooLargeError` is this
    machine's fault and not the row's, so it must not be saved as a result.
    """

    def __init__(
        self, model: Any, work: Work, rows: Iterable[Row | None], max_active: int | None = None
    ) -> None:
        self._work, self._rows = work, iter(rows)
        self._pipeline = runtime_of(model).pipeline
        self._admission = Admission(model, keeps_apart=getattr(work, "counts_positions", False))
        self._heap = HeapTrimmer(self._admission.room.waiting)
        self._max_active = max_active or _MOST_THREADS * self._admission.room.rows_at_once
        self._live: dict[MicroBatch, threading.Thread] = {}
        self._queued: list[MicroBatch] = []
        self._refused: list[Finished] = []
        self._next: Row | None = None
        self._drawn_all = False
        self._events: queue.SimpleQueue[tuple[MicroBatch, Finished | None]] = queue.SimpleQueue()
        self._cancelled = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A thread that waits for a stalled read ends by itself later."""
        self._cancelled.set()
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._live.values():
            if thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
        self._heap.trim()

    def __iter__(self) -> Iterator[list[Finished]]:
        while self._live or self._queued or not self._drawn_all:
            self._start_more()
            finished, failure = self.collect(_POLL_SECONDS if self._live else 0)
            self._heap.trim_if_grown(self._taken())
            yield finished
            if failure:
                raise failure

    def collect(self, timeout: float = 0) -> tuple[list[Finished], BaseException | None]:
        finished, self._refused = self._refused, []
        failure = None
        while True:
            try:
                batch, result = self._events.get(timeout=timeout)
            except queue.Empty:
                return finished, failure
            timeout = min(timeout, 0.01)  # Rows that end in one pass are saved together.
            if result:
                batch.unfinished.remove(result[0])
                finished.append(result)
                continue
            self._live.pop(batch).join()
            if _ends_the_job(batch.error):
                failure = failure or batch.error
                continue
            try:
                finished += self._after(batch)
            except LayerfeedError as error:
                failure = failure or error

    def _after(self, batch: MicroBatch) -> list[Finished]:
        """Queue again what a micro-batch left undone, or return it with its error."""
        left = [row for row in batch.rows if row in batch.unfinished]
        if batch.error is None:
            self._admission.note_success(batch)
        elif is_out_of_memory(batch.error):
            try:
                again = self._admission.with_less(batch)
            except TooLargeError as error:
                return [(row, error) for row in left]
            # Those that are queued were made for the room that there was.
            for queued in self._queued:
                again += self._admission.group(queued.rows) if len(queued.rows) > 1 else [queued]
            self._queued = again
        elif len(batch.rows) > 1:  # Each runs alone, to find the one at fault.
            self._queued += [self._admission.micro_batch([row]) for row in left]
        else:
            return [(row, batch.error) for row in left]
        return []

    def _taken(self) -> int:
        return self._admission.room.taken_by(batch.cost for batch in self._live)

    def _start_more(self) -> None:
        if not self._queued:
            self._queued = self._admission.group(self._draw())
        running = list(self._live)
        while self._queued and len(running) < _MOST_THREADS:
            if refusal := self._admission.refusal(self._queued[0]):
                self._refused.append((self._queued.pop(0).rows[0], refusal))
            elif self._admission.admits(self._queued[0], running):
                running.append(self._queued.pop(0))
            else:
                break
        if not (starting := running[len(self._live) :]):
            return
        self._admission.note_start(starting, running)
        self._heap.trim()  # New threads would not reuse what the finished ones left.
        with self._pipeline.lifecycle.turn():  # None of them begins a pass without the others.
            for batch in starting:
                self._live[batch] = thread = threading.Thread(
                    target=self._run, args=(batch,), name="layerfeed-batch", daemon=True
                )
                thread.start()
                while thread.is_alive() and not self._pipeline.scheduler.knows(thread.ident):
                    time.sleep(0.0002)

    def _draw(self) -> list[Row]:
        """Not a few at a time, since a small micro-batch computes slowly."""
        count = self._max_active - sum(len(batch.unfinished) for batch in self._live)
        whole = self._admission.room.waiting
        room = whole - self._taken()
        if self._live and (count < self._max_active / 4 or room < whole / 8):
            return []
        rows: list[Row] = []
        for _ in range(count):
            try:
                row, self._next = self._next or next(self._rows), None
            except StopIteration:
                self._drawn_all = True
                break
            if row is None:
                continue
            room -= int(self._admission.micro_batch([row]).cost.waiting * PADDING_SHARE)
            if room < 0 and (rows or self._live):
                self._next = row
                break
            rows.append(row)
        return rows

    def _run(self, batch: MicroBatch) -> None:
        def finish(row: Row, result: Any) -> None:
            self._events.put((batch, (row, result)))

        try:
            with self._pipeline.lifecycle.turn() as call:
                call.cancelled, call.is_micro_batch = self._cancelled, True
                try:
                    self._work(batch, finish)
                except Exception as error:
                    _free_activations(error)  # Before the next one runs.
                    raise
        except BaseException as error:
            batch.error = error
        self._events.put((batch, None))


def _free_activations(error: BaseException) -> None:
    """The frames of its traceback hold them."""
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    if is_out_of_memory(error):
        gc.collect()


def _ends_the_job(error: BaseException | None) -> bool:
    """The fault of a store or of the machine must never be saved as that of a row."""
    if error is None or isinstance(error, NonFiniteError) or is_out_of_memory(error):
        return False
    if isinstance(error, RuntimeError):
        return is_fault_of_the_machine(error)
    is_ours = isinstance(error, LayerfeedError | OSError)
    return is_ours or not isinstance(error, Exception)


def in_order(model: Any, work: Work, rows: list[Row]) -> list[Any]:
    """The results of rows whose keys count from 0. The first failure is raised."""
    results: list[Any] = [None] * len(rows)
    with Runner(model, work, sorted(rows, key=lambda row: -len(row.ids))) as runner:
        for finished in runner:
            for row, result in finished:
                if isinstance(result, TooLargeError):
                    raise LayerfeedError(f"Item {row.key} cannot run. {result}") from result
                if isinstance(result, LayerfeedError):
                    raise result
                if isinstance(result, Exception):
                    raise LayerfeedError(
                        f"The model failed on item {row.key} ({len(row.ids)} tokens): "
                        f"{type(result).__name__}: {result}. Shorten or remove it."
                    ) from result
                results[row.key] = result
    return results
