"""Running many rows through an engine, while the caller tokenizes prompts and saves results."""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, Self

from layerfeed.batch.backlog import Backlog
from layerfeed.batch.engines.choice import can_be_paged, open_engine
from layerfeed.batch.engines.interface import Update
from layerfeed.batch.engines.oversize import TooLargeError
from layerfeed.batch.engines.thread import EngineThread
from layerfeed.batch.engines.threaded.engine import MOST_THREADS
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Finished, Result, Row, Work, shape_of
from layerfeed.common.errors import LayerfeedError
from layerfeed.common.heap import HeapTrimmer
from layerfeed.models.running.streamed_model import StreamedModel

_POLL_SECONDS = 0.2
_MOST_TOKENS = 4_000_000  # Of the rows that have been drawn. Their ids take about 150 MB.


class Runner(Generic[Result]):
    """Does `work` on rows, with as many at a time as memory and `max_active` allow.

    Iterating gives lists of rows with their results, or with the exception that each caused. A
    list comes several times a second, and may be empty. A `TooLargeError` is this machine's fault
    and not the row's, so it must not be saved as a result.

    Up to twice `max_active` rows are drawn. One that is None gives the caller a chance to do
    something else. `memory` is measured now, unless it is given.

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
        self._memory = memory or MemoryEstimate.of(model)
        self._work = work
        self._name_of = name_of
        self._heap = HeapTrimmer(self._memory.room.waiting)
        self._max_active = max_active or MOST_THREADS * self._memory.room.rows_at_once

        self._backlog = Backlog(rows, self._size_if_large)
        self._ready: deque[Row] = deque()
        self._active = 0
        self._tokens = 0  # Of the rows that are ready or active.
        self._thread: EngineThread[Result] | None = None
        self._reports: queue.SimpleQueue[list[Finished[Result]] | BaseException]
        self._reports = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread:
            self._thread.stop()
        self._heap.trim()

    def __iter__(self) -> Iterator[list[Finished[Result]]]:
        while self._active or self._ready or self._backlog:
            if not (self._active or self._ready):
                self._backlog.note_idle()
            self._draw(self._max_active - self._active)
            self._hand_over()
            self._draw(self._max_active)
            finished, failure = self.collect(_POLL_SECONDS if self._active else 0)
            if finished and not failure:
                self._hand_over(is_awaited=True)
            if self._thread:
                self._heap.trim_if_grown(self._thread.bytes_taken)
            yield finished
            if failure:
                raise failure

    def collect(self, timeout: float = 0) -> tuple[list[Finished[Result]], BaseException | None]:
        """The rows that have finished since the last time, and any error that ends the batch."""
        finished: list[Finished[Result]] = []
        failure = None
        while not failure:
            try:
                report = self._reports.get(timeout=0 if finished else timeout)
            except queue.Empty:
                break
            if isinstance(report, BaseException):
                failure = report
            else:
                finished += report
        self._active -= len(finished)
        self._tokens -= sum(len(row.ids) for row, _ in finished)
        return finished, failure

    def _draw(self, count: int) -> None:
        """Try to have this many rows ready."""
        for _ in range(count - len(self._ready)):
            if not self._backlog.is_ready or self._tokens > _MOST_TOKENS:
                return
            row = self._backlog.take()
            if row:
                self._ready.append(row)
                self._tokens += len(row.ids)

    def _hand_over(self, *, is_awaited: bool = False) -> None:
        count = min(len(self._ready), self._max_active - self._active)
        rows = [self._ready.popleft() for _ in range(count)]
        self._active += count
        if rows and not self._thread:
            engine = open_engine(self._memory, self._work, self._max_active, self._name_of)
            report = partial(_put_finished, self._reports.put)
            self._thread = EngineThread(lambda: engine, report, self._reports.put)
        if self._thread and (rows or is_awaited):
            self._thread.add(rows)

    def _size_if_large(self, row: Row) -> int:
        """The bytes that a job's row takes in one call, if that is most of the room, or else 0."""
        if not self._name_of:
            return 0
        size = self._memory.footprint.cost(shape_of([row])).total
        return size if size > self._memory.room.total / 2 else 0


def _put_finished(
    put: Callable[[list[Finished[Result]]], None], updates: list[Update[Result]]
) -> None:
    finished = [(row, result) for row, _, result in updates if result is not None]
    if finished:
        put(finished)


def run_in_order(
    model: StreamedModel, work: Work[Result], rows: list[Row], memory: MemoryEstimate | None = None
) -> list[Result]:
    """Run all the rows, and return their results in the same order. The first failure is raised.

    Each row's key is the number by which an error names it.
    """
    results: dict[Row, Result] = {}
    with Runner(model, work, in_best_order(rows, work), memory=memory) as runner:
        for finished in runner:
            for row, result in finished:
                results[row] = _result_or_raise(row, result)
    return [results[row] for row in rows]


def in_best_order(rows: list[Row], work: Work[Result]) -> list[Row]:
    """Rows that begin alike together, if they can share that. Otherwise the longest first."""
    if can_be_paged(work):
        return sorted(rows, key=lambda row: row.ids)
    return sorted(rows, key=lambda row: -len(row.ids))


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
