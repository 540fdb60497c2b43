"""The queue of the experts that a router has picked."""

from collections import deque
from collections.abc import Sequence

from layerfeed.pipeline.queues.device import DeviceQueue
from layerfeed.pipeline.queues.host import HostQueue
from layerfeed.pipeline.units import Loaded, Unit


class ExpertQueue:
    """Lends one expert at a time, and reads ahead those that the router has picked."""

    def __init__(self, queue: HostQueue | DeviceQueue, *, read_ahead: bool) -> None:
        self._queue, self._read_ahead = queue, read_ahead
        self._picked: deque[Unit] = deque()
        self._likely: Sequence[Unit] = ()
        self._lent: tuple[Unit, Loaded] | None = None

    def expect(self, picked: Sequence[Unit], likely: Sequence[Unit]) -> None:
        """Start reading the `picked` ones, which will be used in order, and then the `likely`."""
        used = self._take_back()
        self._picked, self._likely = deque(picked), likely
        self._queue.expect(picked, likely)
        self._queue.read_ahead(self._upcoming(), used)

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
        self._picked, self._likely, self._lent = deque(), (), None
        self._queue.reset()

    def _upcoming(self) -> list[Unit]:
        return [*self._picked, *self._likely] if self._read_ahead else []

    def _take_back(self) -> list[Unit]:
        lent, self._lent = self._lent, None
        return [lent[0]] if lent else []
