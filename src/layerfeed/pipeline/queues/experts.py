"""The queue of the experts that a router has picked."""

from collections import deque
from collections.abc import Iterable, Sequence

from layerfeed.pipeline.queues.device import DeviceQueue
from layerfeed.pipeline.queues.expert_reads import Expected
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.units import Loaded, Unit


class ExpertQueue:
    """Lends one expert at a time, and reads ahead those that the router has picked."""

    def __init__(self, queue: HostQueue | DeviceQueue, *, read_ahead: bool) -> None:
        self.reads = queue.expert_reads
        self._queue, self._read_ahead = queue, read_ahead
        self._picked: deque[Unit] = deque()
        self._later: Sequence[Unit] = ()
        self._lent: tuple[Unit, Loaded] | None = None

    def expect(
        self, picked: Sequence[Unit], likely: Sequence[Unit] = (), guessed: Sequence[Unit] = ()
    ) -> None:
        """Start reading the `picked` ones, then the `likely`, and the `guessed` on an idle link.

        The picks will be used in order, unless `soonest` says otherwise.
        """
        used = self._take_back()
        expected = Expected(picked, likely, guessed)
        self._picked, self._later = deque(picked), expected.later
        self._queue.expect(expected)
        self._queue.read_ahead(self._upcoming(), used)

    def keeps(self, unit: Unit) -> bool:
        """Whether the expert is in the cache, so that picking it would cost no read."""
        return self._queue.keeps(unit)

    def soonest(self, units: Iterable[Unit]) -> Unit:
        """The one of these that is here, or will be first. It is expected before the others."""
        unit = min(units, key=self._queue.turn_of)
        if unit in self._picked:
            self._picked.remove(unit)
            self._picked.appendleft(unit)
        return unit

    def acquire(self, unit: Unit) -> Loaded:
        if self._lent is None or self._lent[0] is not unit:
            if unit in self._picked:
                while self._picked.popleft() is not unit:
                    pass
            used = self._take_back()
            self._lent = unit, self._queue.get(unit, self._upcoming(), used)
        return self._lent[1]

    @property
    def lent(self) -> Unit | None:
        return self._lent[0] if self._lent else None

    def release(self) -> None:
        if used := self._take_back():
            self._queue.read_ahead(self._upcoming(), used)

    def reset(self) -> None:
        self._picked, self._later, self._lent = deque(), (), None
        self._queue.reset()

    def _upcoming(self) -> list[Unit]:
        return [*self._picked, *self._later] if self._read_ahead else []

    def _take_back(self) -> list[Unit]:
        lent, self._lent = self._lent, None
        return [lent[0]] if lent else []
