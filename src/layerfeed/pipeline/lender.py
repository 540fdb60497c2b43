"""Lending units to the computing: ask for a unit, and get its bytes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layerfeed.pipeline.backward import Tapes
from layerfeed.pipeline.buffers import WorkBuffers
from layerfeed.pipeline.forecast import Forecast
from layerfeed.pipeline.metrics import Metrics
from layerfeed.pipeline.queues.experts import ExpertQueue
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.queues.opening import Queues
from layerfeed.pipeline.residency import Residency
from layerfeed.pipeline.scheduler import Place, Scheduler
from layerfeed.pipeline.units import Loaded, Unit, Use


class _Loan(NamedTuple):
    unit: Unit
    loaded: Loaded


class Lender:
    """Lends one unit at a time, and keeps the queue reading ahead. Every method needs the turn.

    A unit's bytes are valid until the next unit is lent or the turn ends. A resident unit's stay
    for good, and a companion's until the next companion. Experts have a queue of their own, so a
    block stays in hand while its experts pass.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        queues: Queues,
        forecast: Forecast,
        tapes: Tapes,
        residency: Residency,
        scheduler: Scheduler,
        buffers: WorkBuffers,
        metrics: Metrics,
        *,
        read_ahead: bool,
    ) -> None:
        self.experts: ExpertQueue | None = None
        if queues.experts:
            self.experts = ExpertQueue(queues.experts, read_ahead=read_ahead)
        self._queue = queues.dense
        self._positions = {unit: position for position, unit in enumerate(units)}
        self._forecast = forecast
        self._tapes = tapes
        self._residency = residency
        self._scheduler = scheduler
        self._buffers = buffers
        self._metrics = metrics
        self._reads_ahead = read_ahead
        self._current: _Loan | None = None
        self._companion: _Loan | None = None

    def lend(self, unit: Unit, one_off: Sequence[Unit] | None = None) -> Loaded:
        """Wait for a unit's bytes. A converted unit has none to lend: see `make_resident`.

        With `one_off`, this unit and those are wanted just this once, before all others.
        """
        self._wait_for_others(unit, is_one_off=one_off is not None)
        if self.experts and unit.use is Use.ROUTED:
            self._metrics.stop_computing()
            expert = self.experts.acquire(unit)
            self._metrics.compute_on(unit)
            return expert
        for loan in (self._current, self._companion):
            if loan and loan.unit is unit:
                return loan.loaded
        if resident := self._residency.bytes_of(unit):
            self.move_on_to(unit)
            return resident
        self._load_those_due_before(unit)
        return self._load(unit, one_off)

    def make_resident(self, unit: Unit, one_off: Sequence[Unit] | None = None) -> None:
        """Load a unit that the residency keeps, unless another request does so meanwhile."""
        self._wait_for_others(unit, is_one_off=one_off is not None)
        if unit not in self._residency:
            self._load_those_due_before(unit)
            self._load(unit, one_off)

    def move_on_to(self, resident: Unit) -> None:
        """The computing has reached a resident unit, so the one in hand may go."""
        if self._current is None or resident.is_companion:
            return
        if not self._scheduler.others_may_need(self._current.unit):
            self.release()

    def release(self) -> None:
        """End the loan of the unit in hand, so that reading can go on into its room."""
        if self._current:
            self._scheduler.close_gate()
            self._read_ahead(self._take_back())
            self._metrics.compute_on()

    def release_all(self) -> None:
        """End every loan, so that reading goes on into the next pass."""
        if not self._tapes.current.is_rewinding:  # Its next step is likely to need the same unit.
            self._companion = None
            self.release()
        if self.experts:
            self.experts.release()

    def give_back_ring(self) -> None:
        """Return the ring's pages to the system, if no unit lies there or is being read."""
        if isinstance(self._queue, HostQueue):
            self.release()
            self._queue.give_back_idle_pages()
            self._metrics.stop_computing()

    def reset(self) -> None:
        """Stop the reads and forget all that is not resident, as after an interrupted pass."""
        self._current = self._companion = None
        self._forecast.restart_pass()
        self._tapes.forget()
        self._queue.reset()
        if self.experts:
            self.experts.reset()

    def close(self) -> None:
        """Let go of the memory that was lent."""
        self._current = self._companion = self.experts = None

    def _wait_for_others(self, unit: Unit, *, is_one_off: bool) -> None:
        """Let the other requests finish with the unit in hand. Every loan of this one may end."""
        request = self._scheduler.running()
        is_dense = unit.use is not Use.ROUTED
        # A resident unit is lent only to the first request that uses it, and they must note alike.
        is_read_again = is_dense and not (is_one_off or self._residency.keeps(unit))
        if request and request.lent is not None and is_read_again:
            request.lent[unit] = None
        if self._is_companion_in_hand(unit):
            return
        position = self._positions[unit]
        tape = self._tapes.current
        if tape.is_rewinding and is_dense:
            tape.advance(unit)
            position = len(self._positions) + tape.progress
        in_order = unit.recurs and not is_one_off and self._scheduler.in_pass()
        self._scheduler.wait_for(unit, Place(in_order, position))

    def _load_those_due_before(self, unit: Unit) -> None:
        if self._scheduler.in_pass():
            for earlier in self._forecast.due_before(unit):
                if earlier not in self._residency:
                    self._load(earlier)

    def _load(self, unit: Unit, one_off: Sequence[Unit] | None = None) -> Loaded:
        """Take a unit from the queue, after its companion unless a tape says when that is due."""
        is_backward = self._tapes.current.has_begun
        companion = None if is_backward else unit.companion
        if companion and not (
            companion in self._residency or self._is_companion_in_hand(companion)
        ):
            self._load(companion)
        if one_off is None and self._scheduler.in_pass() and not is_backward:
            self._forecast.advance(unit)

        used = self._take_back()
        self._metrics.stop_computing()
        loaded = self._queue.get(unit, self._upcoming(one_off or ()), used)
        self._metrics.compute_on(unit)
        self._metrics.progress.advance(unit.stored_size)
        self._current = _Loan(unit, loaded)

        if self._residency.keeps(unit):
            self._residency.admit(unit, loaded)
            if self._residency.converts(unit):
                self.release()
        elif unit.is_companion:  # It must outlast its place in the ring.
            copy = self._buffers.companion[: len(loaded.memory)].copy_(loaded.memory)
            loaded = Loaded(copy, loaded.layout)
            self._current = self._companion = _Loan(unit, loaded)
        return loaded

    def _is_companion_in_hand(self, unit: Unit) -> bool:
        return self._companion is not None and self._companion.unit is unit

    def _take_back(self) -> list[Unit]:
        used = [self._current.unit] if self._current else []
        self._current = None
        return used

    def _read_ahead(self, used: list[Unit]) -> None:
        self._queue.read_ahead(self._upcoming(()), used)

    def _upcoming(self, one_off: Sequence[Unit]) -> Iterator[Unit]:
        if not self._reads_ahead:
            return iter(())
        tape, in_pass = self._tapes.current, self._scheduler.in_pass()
        if tape.is_blank:
            units = self._forecast.to_read(one_off, in_pass=in_pass)
        else:
            units = self._forecast.to_read_with(tape, one_off, in_pass=in_pass)
        return (unit for unit in units if unit not in self._residency)
