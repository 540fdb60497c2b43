"""Running the rows of many callers on one model, for as long as it is open."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from layerfeed.batch.embedding import Embedding
from layerfeed.batch.engines.choice import open_serving_engine
from layerfeed.batch.engines.interface import Engine, Update
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.thread import EngineThread
from layerfeed.batch.generating import Generating
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Row, Work
from layerfeed.batch.tokens.prompts import PromptEncoder, check_model
from layerfeed.common.errors import ChangedError, LayerfeedError, OptionError, UnsupportedError
from layerfeed.common.heap import HeapTrimmer
from layerfeed.models.running.feed import runtime_of
from layerfeed.models.running.streamed_model import StreamedModel
from layerfeed.storage.urls import redact
from layerfeed.weights.kernels.cpu.threads import dismiss_team

if TYPE_CHECKING:
    from layerfeed.models.speculation.speculator import Speculator

log = logging.getLogger("layerfeed")
Listener = Callable[[Update[Any]], None]
_SHARE_FOR_EMBEDDING = 1 / 4  # Of the memory, if the model generates too.
_STOP_SECONDS = 2.0  # For each engine, well within the time that a signal leaves.
_CLOSED = "layerfeed is shutting down. Send the request again once it is back."


class UnavailableError(LayerfeedError):
    """A row has ended through no fault of its own, and may be sent again."""


class Service:
    """Takes rows from any thread, and runs all that it has in shared passes.

    The keys and values of ended rows stay in up to `prefix_cache` bytes, where a later turn of a
    conversation finds them. A row that runs alone uses the model's draft.
    """

    def __init__(self, model: StreamedModel, *, prefix_cache: int | None = None) -> None:
        self.model = model
        self.encoder = PromptEncoder(model)
        self.lasting_fault: Exception | None = None
        """What keeps every later row from running, until the model is opened again."""
        self._generating: Generating | str  # Or why the model cannot. Likewise for the next.
        self._embedding: Embedding | str | None = None
        try:
            check_model(model)
        except OptionError:
            self._generating = f"{type(model).__name__} does not generate. Use /v1/embeddings."
            self._embedding = Embedding(model)  # A model that can do neither fails now.
        else:
            self._generating = Generating(model, {})

        self._memory = MemoryEstimate.of(model)
        self._retention = self._plan_retention(prefix_cache)
        self._speculator = self._usable_speculator()
        self._heap = HeapTrimmer(self._memory.room.waiting)
        self._lock = threading.Lock()
        self._embedding_lock = threading.Lock()
        self._threads: dict[Work[Any], EngineThread[Any]] = {}
        self._active: dict[Row, tuple[Work[Any], Listener]] = {}
        self._is_closed = False
        dismiss_team()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def generating(self) -> Generating:
        """The work of continuing rows. It raises `OptionError` if the model cannot."""
        if isinstance(self._generating, str):
            raise OptionError(self._generating)
        return self._generating

    @property
    def embedding(self) -> Embedding:
        """The work of embedding rows. It raises `OptionError` if the model cannot.

        The first use may read small files from the store.
        """
        with self._embedding_lock:
            if self._embedding is None:
                try:
                    self._embedding = Embedding(self.model, own_tokenizer=True)
                except (OptionError, UnsupportedError) as error:
                    self._embedding = str(error)
        if isinstance(self._embedding, str):
            raise OptionError(self._embedding)
        return self._embedding

    @property
    def active_rows(self) -> int:
        """Those that have been submitted, and have neither ended nor been cancelled."""
        return len(self._active)

    def submit(self, work: Work[Any], rows: list[Row], listener: Listener) -> None:
        """Queue rows. `listener` hears of each on the engine's thread, and must not block."""
        with self._lock:
            if not self._is_closed:
                self._active.update(dict.fromkeys(rows, (work, listener)))
                if work not in self._threads:
                    self._threads[work] = self._start(work)
                self._threads[work].add(rows)
                return
        for row in rows:
            _tell(listener, Update(row, (), UnavailableError(_CLOSED)))

    def cancel(self, rows: list[Row]) -> None:
        """Free these rows at the end of the pass. Any that has ended is passed over."""
        with self._lock:
            for row in rows:
                if row in self._active:
                    work, _ = self._active.pop(row)
                    self._threads[work].cancel([row])

    def close(self) -> None:
        """End every active row with an `UnavailableError`, and stop the engines."""
        with self._lock:
            self._is_closed = True
            active, self._active = self._active, {}
            threads, self._threads = self._threads, {}
        for row, (_, listener) in active.items():
            _tell(listener, Update(row, (), UnavailableError(_CLOSED)))
        for thread in threads.values():
            thread.stop(_STOP_SECONDS)

    def _plan_retention(self, prefix_cache: int | None) -> Retention | None:
        work = self._generating
        if isinstance(work, str):
            return None
        if work.obstacle:
            log.warning(
                "Each turn computes its whole conversation again, because %s.", work.obstacle
            )
            return None
        return Retention.of(self._memory_for(work), prefix_cache, self.encoder)

    def _usable_speculator(self) -> "Speculator | None":
        speculator = runtime_of(self.model).speculator
        if not speculator:
            return None
        if isinstance(self._generating, str):
            reason: str | None = "the model does not generate"
        else:
            reason = self._generating.obstacle or speculator.why_no_grower(self.model)
        if reason:
            speculator.decline(reason)
        return None if reason else speculator

    def _memory_for(self, work: Work[Any]) -> MemoryEstimate:
        """Only one call works at a time, so the engines divide just the room for waiting."""
        if isinstance(self._generating, str):
            return self._memory
        share = 1 - _SHARE_FOR_EMBEDDING if work is self._generating else _SHARE_FOR_EMBEDDING
        room = self._memory.room
        return replace(self._memory, room=replace(room, waiting=int(room.waiting * share)))

    def _start(self, work: Work[Any]) -> EngineThread[Any]:
        def open_engine() -> Engine[Any]:
            memory = self._memory_for(work)
            return open_serving_engine(memory, work, self._retention, self._speculator)

        return EngineThread(open_engine, self._report, partial(self._fail, work), gathers=True)

    def _report(self, updates: list[Update[Any]]) -> None:
        for update in updates:
            with self._lock:
                _, listener = self._active.get(update.row, (None, None))
                if update.result is not None:
                    self._active.pop(update.row, None)
            if listener:
                _tell(listener, update)
        with self._lock:
            in_use = sum(thread.bytes_taken for thread in self._threads.values())
        self._heap.trim_if_grown(in_use)

    def _fail(self, work: Work[Any], error: BaseException) -> None:
        """End the rows of an engine that has failed. The next row opens a new one."""
        with self._lock:
            if self._is_closed:
                return
            del self._threads[work]
            rows = [row for row, (of, _) in self._active.items() if of is work]
            listeners = [self._active.pop(row)[1] for row in rows]
        message = str(error)
        if not isinstance(error, LayerfeedError):
            message = f"{type(error).__name__}: {redact(message)}"
        log.info("A pass failed: %s", message, exc_info=error)
        if isinstance(error, ChangedError):
            self.lasting_fault = ChangedError(message)
        for row, listener in zip(rows, listeners, strict=True):
            _tell(listener, Update(row, (), UnavailableError(message)))


def _tell(listener: Listener, update: Update[Any]) -> None:
    """One caller's fault must not end the rows of the others."""
    try:
        listener(update)
    except Exception:
        log.exception("A request could not be told of its progress.")
