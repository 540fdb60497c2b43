"""Which of several concurrent calls runs, so that all of them use each read.

One call runs at a time. It parks when it wants another unit than the present one, and the unit
changes only when every call in the pass has parked.
"""

import contextlib
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from layerfeed.common.errors import LayerfeedError

Place = tuple[int, int]
# Calls meet once the others have had any unit that is out of the usual order, such as an encoder's.
_MEETING = (0, sys.maxsize)
_POLL_SECONDS = 0.1
# Between its passes, `generate` keeps its turn this long, so that it is in time for the next one.
_PATIENCE_SECONDS = 1.0


class Request:
    """A thread's outermost use of the model."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.cancelled = threading.Event()
        self.state: dict[Any, Any] | None = None
        self.woken = threading.Event()
        self.ticket: int | None = None  # Its place in the line, while it waits.
        self.wants: object = None
        self.place: Place = (0, 0)
        self.is_micro_batch = False
        self.at_gate = self.in_pass = self.must_not_park = False
        self.away_since: float | None = None
        self.request: list[Any] = []
        self.answer: list[Any] = []


class SchedulerHooks(Protocol):
    def check_usable(self) -> None: ...

    def resumes(self, call: Request) -> None: ...

    def pauses(self) -> None: ...


class Scheduler:
    """With `exclusive`, every call keeps its turn between its passes, however long that takes."""

    def __init__(self, host: SchedulerHooks, *, exclusive: bool = False) -> None:
        self._host, self._exclusive = host, exclusive
        self._mutex = threading.RLock()
        self._calls: dict[int, Request] = {}
        self._holder: Request | None = None
        self._tickets = itertools.count()
        self._present: object = None
        self._steps: float = 0

    @property
    def is_shared(self) -> bool:
        return len(self._calls) > 1

    def mine(self) -> Request | None:
        return self._calls.get(threading.get_ident())

    def running(self) -> Request | None:
        """The calling thread's call, if it has the turn."""
        call = self._holder
        is_mine = call and call.thread == threading.get_ident() and call.away_since is None
        return call if is_mine else None

    def knows(self, thread: int | None) -> bool:
        return thread in self._calls

    def arrive(self, call: Request) -> None:
        """Wait for the turn, as a new call or as one that was away."""
        with self._mutex:
            self._calls[call.thread], call.away_since = call, None
            if self._holder is not call:
                call.ticket = next(self._tickets)
                self._pass_on(None)
        self._await_turn(call)

    def reclaim(self, call: Request) -> bool:
        """Whether it still has the turn, which nobody can then take away."""
        with self._mutex:
            call.away_since = None
            return self._holder is call

    def depart(self, call: Request) -> None:
        """It may be repeated, should Ctrl-C cut it short."""
        with self._mutex:
            self._calls.pop(call.thread, None)
            self._pass_on(call)

    def step_away(self) -> None:
        """User code runs next. If that takes long, the others go on without this call."""
        if call := self.running():
            self._host.pauses()
            call.away_since = time.monotonic()

    def join_pass(self, call: Request) -> bool:
        """Wait until a pass can be joined. Return whether this call is the first in it."""
        if self.is_shared and not self._gate_is_open():
            call.at_gate = True
            self._park(call)
            call.at_gate = False
        if first := not self._in_pass():
            self._steps, self._present = 0, None
        call.in_pass = True
        return first

    def let_others_join(self, call: Request) -> None:
        self._park(call)

    def is_last_in_pass(self, call: Request) -> bool:
        return self.running() is call and self._in_pass() == [call]

    def close_gate(self) -> None:
        """A call that comes now would need a unit again, so it waits for the next pass."""
        self._steps = math.inf

    def wait_for(self, wanted: object, place: Place) -> None:
        """Of the things that parked calls want, that with the least `place` comes first."""
        call = self._holder
        if call is None or wanted is self._present or call.must_not_park:
            return
        call.wants, call.place = wanted, place
        self._park(call)
        call.wants = None
        if wanted is not self._present:
            self._present = wanted
            self._steps += place[0] > 0

    def rendezvous(self, key: object, request: Any, serve: Callable[[list[Any]], list[Any]]) -> Any:
        """One of the calls that meet at `key` serves the requests of all, in one go."""
        call = self._holder
        assert call
        call.request, call.answer = [request], []
        self.wait_for(key, _MEETING)
        if not call.answer:
            met = [call, *(c for c in self._others(call) if c.wants is key and not c.answer)]
            with self.without_parking():
                answers = serve([member.request[0] for member in met])
            for member, answer in zip(met, answers, strict=True):
                member.answer = [answer]
        return call.answer.pop()

    @contextlib.contextmanager
    def without_parking(self) -> Iterator[None]:
        call = self._holder
        assert call
        before, call.must_not_park = call.must_not_park, True
        try:
            yield
        finally:
            call.must_not_park = before

    def others_may_need(self, unit: object) -> bool:
        return self.is_shared and any(
            call.wants is unit or self._is_ready(call) for call in self._others(self._holder)
        )

    def wait_until_idle(self) -> None:
        """Once the host is unusable, until no other thread is inside it."""
        while (call := self._holder) and call.away_since is None and not self.running():
            time.sleep(0.01)

    def _park(self, call: Request) -> None:
        if self.is_shared:
            with self._mutex:
                call.ticket = next(self._tickets)
                if stays := self._choose() is call:
                    call.ticket = None
            if not stays:
                self._host.pauses()
                with self._mutex:
                    self._pass_on(call)
                self._await_turn(call)
        _check_wanted(call)

    def _await_turn(self, call: Request) -> None:
        while self._holder is not call:
            if call.woken.wait(_POLL_SECONDS):
                call.woken.clear()
                continue
            self._host.check_usable()
            _check_wanted(call)
            with self._mutex:
                self._pass_on(self._holder if self._holder_is_late() else None)
        self._host.check_usable()
        self._host.resumes(call)

    def _holder_is_late(self) -> bool:
        holder = self._holder
        # A batch has room for only one micro-batch to work, between passes too.
        if holder is None or holder.is_micro_batch or self._exclusive:
            return False
        away_since = holder.away_since
        return away_since is not None and time.monotonic() - away_since > _PATIENCE_SECONDS

    def _pass_on(self, holder: Request | None) -> None:
        """Give the turn to the next call, if `holder` has it. Needs the mutex."""
        if self._holder is holder:
            self._holder = chosen = self._choose()
            if chosen:
                chosen.ticket = None
                chosen.woken.set()

    def _choose(self) -> Request | None:
        waiting = [call for call in self._calls.values() if call.ticket is not None]
        gate_is_open = self._gate_is_open()
        able = [call for call in waiting if gate_is_open or not call.at_gate]
        return min(able, key=self._rank, default=None)

    def _rank(self, call: Request) -> tuple[Place, int]:
        is_ready = call.wants is None or call.wants is self._present
        return (-1, 0) if is_ready else call.place, call.ticket or 0

    def _is_ready(self, call: Request) -> bool:
        waits = call.ticket is not None and call.wants is None
        return waits and (call.in_pass or self._steps <= 1)

    def _gate_is_open(self) -> bool:
        return self._steps <= 1 or not self._in_pass()

    def _in_pass(self) -> list[Request]:
        return [call for call in list(self._calls.values()) if call.in_pass]

    def _others(self, one: Request | None) -> list[Request]:
        return [call for call in list(self._calls.values()) if call is not one]


def _check_wanted(call: Request) -> None:
    if call.cancelled.is_set():
        raise LayerfeedError("The call was cancelled.")
