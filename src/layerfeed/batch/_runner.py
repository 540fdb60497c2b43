"""Micro-batches, each an ordinary call in a thread of its own, that share their passes."""

import queue
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

from layerfeed._errors import LayerfeedError, NotNumbersError
from layerfeed.batch._heap import HeapTrimmer
from layerfeed.batch._spill import spilled
from layerfeed.models import footprint

_MOST_THREADS = 256
_PADDING_SHARE, _FREE_PADDING = 1.25, 64
_POLL_SECONDS, _STOP_SECONDS = 0.2, 5.0
_OF_THE_MACHINE = re.compile(r"alloc|out of memory|CUDA|CUBLAS|cuDNN|HIP|MPS|XPU")


@dataclass(eq=False)
class Row:
    """`key` is the caller's own."""

    key: Any
    ids: list[int]
    max_new_tokens: int = 0
    options: Any = None


Finished = tuple[Row, Any]


class Work(Protocol):
    def __call__(
        self, rows: list[Row], finish: Callable[[Row, Any], None], *, offload: bool
    ) -> None:
        """Run the rows together, and `finish` each as soon as it is done."""


@dataclass(eq=False)
class _MicroBatch:
    rows: list[Row]
    size: int
    offload: bool
    unfinished: set[Row] = field(default_factory=set)
    error: BaseException | None = None


class Runner:
    """Iterating gives lists of rows with their results, or with the exception that each caused.

    A list comes several times a second, and may be empty. Rows are drawn as there is room. One
    that is None gives the caller a chance to do something else.
    """

    def __init__(
        self, model: Any, work: Work, rows: Iterable[Row | None], max_active: int | None = None
    ) -> None:
        self._model, self._work, self._rows = model, work, iter(rows)
        self._pipeline = model.feed._pipeline
        self._footprint = footprint.measure(model)
        self._heap = HeapTrimmer(self._footprint.room)
        self._pads = footprint.ignores_padding(model)
        self._context = footprint.context_length(model) or 1 << 60
        self._keeps_apart = getattr(work, "counts_positions", False)
        self._max_active = max_active or _MOST_THREADS * self._footprint.rows_at_once
        self._live: dict[_MicroBatch, threading.Thread] = {}
        self._groups: list[list[Row]] = []
        self._next: Row | None = None
        self._drawn_all = False
        self._events: queue.SimpleQueue[tuple[_MicroBatch, Finished | None]] = queue.SimpleQueue()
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
        while self._live or self._groups or not self._drawn_all:
            self._start_more()
            finished, failure = self.collect(_POLL_SECONDS if self._live else 0)
            self._heap.trim_if_grown(self._taken())
            yield finished
            if failure:
                raise failure

    def collect(self, timeout: float = 0) -> tuple[list[Finished], BaseException | None]:
        finished: list[Finished] = []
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
            elif len(batch.rows) > 1:  # Each runs alone, to find the one at fault.
                self._groups += [[row] for row in batch.rows if row in batch.unfinished]
            else:
                finished += [(row, batch.error) for row in batch.unfinished]

    def _taken(self) -> int:
        return sum(batch.size for batch in self._live)

    def _start_more(self) -> None:
        if not self._groups:
            self._groups = self._group(self._draw())
        taken = self._taken()
        starting: list[_MicroBatch] = []
        while self._groups and len(self._live) + len(starting) < _MOST_THREADS:
            size = self._size_of(self._groups[0])
            if taken and taken + size > self._footprint.room:
                break
            rows, taken = self._groups.pop(0), taken + size
            starting.append(_MicroBatch(rows, size, False, set(rows)))
        if not starting:
            return
        self._heap.trim()  # New threads would not reuse what the finished ones left.
        device_room = self._footprint.device_room
        with self._pipeline.turn():  # None of them begins a pass without the others.
            for batch in starting:
                batch.offload = device_room is not None and taken > device_room
                self._live[batch] = thread = threading.Thread(
                    target=self._run, args=(batch,), name="layerfeed-batch", daemon=True
                )
                thread.start()
                while thread.is_alive() and not self._pipeline.turns.knows(thread.ident):
                    time.sleep(0.0002)

    def _draw(self) -> list[Row]:
        """Not a few at a time, since a small micro-batch computes slowly."""
        count = self._max_active - sum(len(batch.unfinished) for batch in self._live)
        room = self._footprint.room - self._taken()
        if self._live and (count < self._max_active / 4 or room < self._footprint.room / 8):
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
            room -= int(self._size_of([row]) * _PADDING_SHARE)
            if room < 0 and (rows or self._live):
                self._next = row
                break
            rows.append(row)
        return rows

    def _group(self, rows: list[Row]) -> list[list[Row]]:
        groups: list[list[Row]] = []
        tokens = 0
        for row in sorted(rows, key=lambda row: (len(row.ids), row.max_new_tokens)):
            if not (groups and self._has_room(groups[-1], tokens, row)):
                groups.append([])
                tokens = 0
            groups[-1].append(row)
            tokens += len(row.ids)
        return groups

    def _has_room(self, group: list[Row], tokens: int, row: Row) -> bool:
        """Every row runs on to the last one's end, which must not pass the model's positions."""
        length, rows = len(row.ids), [*group, row]
        if length + max(each.max_new_tokens for each in rows) > max(
            self._context, *(len(each.ids) + each.max_new_tokens for each in rows)
        ):
            return False
        if self._keeps_apart and (len(group[0].ids), group[0].max_new_tokens) != (
            length,
            row.max_new_tokens,
        ):
            return False
        padded = (len(group) + 1) * length
        most = (tokens + length) * _PADDING_SHARE + _FREE_PADDING if self._pads else tokens + length
        return len(group) < self._footprint.rows_at_once and padded <= min(
            most, self._footprint.tokens_at_once
        )

    def _size_of(self, rows: list[Row]) -> int:
        about = self._footprint
        prompt, new = max(len(row.ids) for row in rows), max(row.max_new_tokens for row in rows)
        generating = (prompt + new) * about.cached + about.per_row if new else 0
        return len(rows) * (prompt * about.waiting + generating)

    def _run(self, batch: _MicroBatch) -> None:
        def finish(row: Row, result: Any) -> None:
            self._events.put((batch, (row, result)))

        try:
            with self._pipeline.turn() as call:
                call.cancelled = self._cancelled
                if batch.offload:
                    kept = self._model.feed._call_state.storages
                    call.while_parked = partial(spilled, self._model.device, kept)
                self._work(batch.rows, finish, offload=batch.offload)
        except BaseException as error:
            batch.error = error
        self._events.put((batch, None))


def _ends_the_job(error: BaseException | None) -> bool:
    """The fault of a store or of the machine must never be saved as that of a row."""
    if error is None or isinstance(error, NotNumbersError):
        return False
    if isinstance(error, RuntimeError):
        return bool(_OF_THE_MACHINE.search(str(error)))
    is_ours = isinstance(error, LayerfeedError | MemoryError | OSError)
    return is_ours or not isinstance(error, Exception)


def in_order(model: Any, work: Work, rows: list[Row]) -> list[Any]:
    """The results of rows whose keys count from 0. The first failure is raised."""
    results: list[Any] = [None] * len(rows)
    with Runner(model, work, sorted(rows, key=lambda row: -len(row.ids))) as runner:
        for finished in runner:
            for row, result in finished:
                if isinstance(result, LayerfeedError):
                    raise result
                if isinstance(result, Exception):
                    raise LayerfeedError(
                        f"The model failed on item {row.key} ({len(row.ids)} tokens): "
                        f"{type(result).__name__}: {result}. Shorten or remove it."
                    ) from result
                results[row.key] = result
    return results
