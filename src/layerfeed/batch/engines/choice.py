"""Which engine does some work on a model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, TypeGuard, runtime_checkable

from layerfeed.batch.decoding.sequence import Sequence
from layerfeed.batch.engines.interface import Engine
from layerfeed.batch.engines.oversize import Oversize
from layerfeed.batch.engines.paged.engine import PagedEngine
from layerfeed.batch.engines.paged.retention import Retention
from layerfeed.batch.engines.threaded.engine import MOST_THREADS, ThreadedEngine
from layerfeed.batch.generating import Generating
from layerfeed.batch.memory.estimate import MemoryEstimate
from layerfeed.batch.rows import Result, Row, Work
from layerfeed.common.hooks import warn_once
from layerfeed.models.running.feed import runtime_of

if TYPE_CHECKING:
    from layerfeed.models.speculation.speculator import Speculator


@runtime_checkable
class PagedWork(Protocol[Result]):
    """Work that the paged engine can do too, unless there is an `obstacle`."""

    obstacle: str | None

    def start(self, row: Row) -> Sequence[Result]: ...


def can_be_paged(work: Work[Result]) -> TypeGuard[PagedWork[Result]]:
    return isinstance(work, PagedWork) and not work.obstacle


def open_engine(
    memory: MemoryEstimate,
    work: Work[Result],
    max_active: int,
    name_of: Callable[[Row], str] | None = None,
) -> Engine[Result]:
    """The engine for up to `max_active` rows at a time. `name_of` names a row in the log."""
    oversize = Oversize(memory, name_of)
    if can_be_paged(work):
        speculator = runtime_of(memory.model).speculator
        if speculator and isinstance(work, Generating):
            speculator.decline("a batch shares its passes already")
        return PagedEngine(memory, work.start, oversize)
    if isinstance(work, Generating) and work.obstacle:
        warn_once(
            f"The rows run in micro-batches, which share no prefixes, because {work.obstacle}."
        )
    return ThreadedEngine(memory, work, oversize, max_active)


def open_serving_engine(
    memory: MemoryEstimate,
    work: Work[Result],
    retention: Retention | None,
    speculator: "Speculator | None",
) -> Engine[Result]:
    """The engine for rows that keep coming from unrelated senders."""
    oversize = Oversize(memory, gives_up=False)
    if not can_be_paged(work):
        return ThreadedEngine(memory, work, oversize, MOST_THREADS * memory.room.rows_at_once)
    return PagedEngine(memory, work.start, oversize, retention, speculator)
