"""Which of several concurrent requests runs, so that all of them use each read.

One request runs at a time: it has the turn. It parks when it wants another unit than the one in
hand, and that unit changes only when every request in the pass has parked. A new request can join
a pass until the pass has moved on from its first unit. After that the gate is closed, and the
request waits there for the next pass.

A request that is in a callback of the user's, such as a streamer, lets the others have the turn. So
their callbacks run at the same time, and the next pass waits for them all at once.
"""

import contextlib
import itertools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from layerfeed.common.errors import LayerfeedError
from layerfeed.pipeline.tape import Tape
from layerfeed.pipeline.units import Unit

Question = TypeVar("Question")
Answer = TypeVar("Answer")


class Place(NamedTuple):
    """Where a wanted unit lies in a pass. One that is not `in_order` is served before the rest."""

    in_order: bool
    position: int


# A request that can go on with the unit in hand runs before any that wants another.
_READY = Place(False, -1)
# Requests meet once the others have had any unit that is out of order, such as an encoder's.
_RENDEZVOUS = Place(False, sys.maxsize)
_POLL_SECONDS = 0.1
# The others wait this long for a `generate` that is between two passes, so that it is in the next.
_PATIENCE_SECONDS = 1.0


@dataclass(eq=False)
class Request:
    """A thread's outermost use of the model, such as one call of `generate`."""

    thread: int = field(default_factory=threading.get_ident)
    cancelled: threading.Event = field(default_factory=threading.Event)
    is_micro_batch: bool = False
    module_state: dict[Any, Any] | None = None  # What the model's modules held when it last ran.

    in_pass: bool = False
    at_gate: bool = False
    skips_gate: bool = False  # A request that is in the pass waits for this one.
    must_not_park: bool = False
    away_since: float | None = None  # Set while it runs code of its own, between two passes.
    in_callback: bool = False
    awaited_until: float = 0  # After a callback has begun, the next pass waits for it so long.

    woken: threading.Event = field(default_factory=threading.Event)
    ticket: int | None = None  # Its place in the line, while it waits.
    wants: object = None
    place: Place = _READY
    condition: Callable[[], bool] | None = None  # It cannot have the turn until this holds.

    before_parking: Callable[[], None] | None = None  # It frees what it need not hold meanwhile.
    after_parking: Callable[[], None] | None = None

    tape: Tape | None = None  # Its own, while it is in a pass.
    lent: dict[Unit, None] | None = None  # What it has been lent, while that is watched.

    question: Any = None  # What it brings to a rendezvous.
    answer: Any = None
    is_answered: bool = False


class SchedulerHooks(Protocol):
    """What is told when the turn changes hands."""

    def check_usable(self) -> None:
        """Raise if waiting is of no use, since the model has been closed."""

    def on_resume(self, request: Request) -> None:
        """Runs on the request's thread, when it has got the turn."""

    def on_pause(self) -> None:
        """Runs on the thread that has the turn, when it may be about to lose it."""


class Scheduler:
    """Passes the turn between the threads that use one model.

    With `exclusive`, every request keeps its turn between its passes, however long that takes.
    """

    _hooks: SchedulerHooks

    def __init__(self, *, exclusive: bool = False) -> None:
        self._exclusive = exclusive
        self._mutex = threading.RLock()
        self._requests: dict[int, Request] = {}
        self._holder: Request | None = None
        self._tickets = itertools.count()
        self._in_hand: object = None
        self._units_begun: float = 0  # In this pass, and infinite once the gate is closed.
        self._pass_waits_until = 0.0

    def set_hooks(self, hooks: SchedulerHooks) -> None:
        self._hooks = hooks

    @property
    def is_shared(self) -> bool:
        return len(self._requests) > 1

    def mine(self) -> Request | None:
        """The calling thread's request, whether or not it has the turn."""
        return self._requests.get(threading.get_ident())

    def running(self) -> Request | None:
        """The calling thread's request, if it has the turn."""
        holder = self._holder
        if holder and holder.thread == threading.get_ident() and holder.away_since is None:
            return holder
        return None

    def in_pass(self) -> bool:
        """Whether the calling thread has the turn, inside a pass."""
        request = self.running()
        return request is not None and request.in_pass

    def knows(self, thread: int | None) -> bool:
        """Whether that thread's request has arrived."""
        return thread in self._requests

    def arrive(self, request: Request) -> None:
        """Wait for the turn, as a new request or as one that was away."""
        with self._mutex:
            self._requests[request.thread] = request
            request.away_since = None
            if self._holder is not request:
                request.ticket = next(self._tickets)
                self._pass_on_if_free()
        self._await_turn(request)

    def reclaim(self, request: Request) -> bool:
        """Come back without waiting. Return whether it has the turn, which nobody can then take."""
        with self._mutex:
            request.away_since = None
            return self._holder is request

    def depart(self, request: Request) -> None:
        """End a request. This may be repeated, should Ctrl-C cut it short."""
        with self._mutex:
            self._requests.pop(request.thread, None)
            self._pass_on(request)

    def step_away(self) -> None:
        """Note that user code runs next. If that takes long, the others go on without it."""
        if request := self.running():
            self._hooks.on_pause()
            request.away_since = time.monotonic()

    @contextlib.contextmanager
    def callback(self) -> Iterator[None]:
        """Let the others have the turn while the user's code runs, and take it back afterwards."""
        request = self.mine()
        if not request or request.in_pass or request.in_callback or self._keeps_turn(request):
            yield
            return
        was_running = self.running() is request
        self.step_away()
        with self._mutex:
            request.in_callback = True
            request.awaited_until = request.awaited_until or time.monotonic() + _PATIENCE_SECONDS
            if self.is_shared:
                self._pass_on(request)
        try:
            yield
        finally:
            request.in_callback = False
        self.arrive(request)
        if not was_running:
            self.step_away()

    def join_pass(self, request: Request) -> bool:
        """Wait until a pass can be joined. Return whether this request is the first in it."""
        if self.is_shared and not (request.skips_gate or self._gate_is_open()):
            request.at_gate = True
            self._park(request)
            request.at_gate = False
        is_first = not self._pass_members()
        if is_first:
            self._units_begun = 0
            self._in_hand = None
            self._pass_waits_until = time.monotonic() + _PATIENCE_SECONDS
        request.in_pass = True
        request.awaited_until = 0
        return is_first

    def let_others_join(self, request: Request) -> None:
        self._park(request)

    def is_last_in_pass(self, request: Request) -> bool:
        return self.running() is request and self._pass_members() == [request]

    def close_gate(self) -> None:
        """Make new requests wait for the next pass, since they would need a unit again."""
        self._units_begun = math.inf

    def wait_for(self, wanted: object, place: Place) -> None:
        """Park until `wanted` is next. Of all that is wanted, the least `place` comes first."""
        request = self._holder
        if request is None or wanted is self._in_hand or request.must_not_park:
            return
        request.wants = wanted
        request.place = place
        self._park(request)
        request.wants = None
        if wanted is not self._in_hand:
            self._in_hand = wanted
            if place.in_order:
                self._units_begun += 1

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Park until the other requests have made this true. It is asked on their threads."""
        request = self._holder
        assert request
        request.condition = condition
        try:
            while not condition():
                self._park(request)
        finally:
            request.condition = None

    def rendezvous(
        self, key: object, question: Question, serve: Callable[[list[Question]], list[Answer]]
    ) -> Answer:
        """Meet the other requests at `key`, where one serves all their questions at once."""
        request = self._holder
        assert request
        request.question = question
        request.is_answered = False
        self.wait_for(key, _RENDEZVOUS)
        if not request.is_answered:
            others = self._others(request)
            met = [
                request,
                *(each for each in others if each.wants is key and not each.is_answered),
            ]
            with self.without_parking():
                answers = serve([member.question for member in met])
            for member, answer in zip(met, answers, strict=True):
                member.answer = answer
                member.is_answered = True
        own: Answer = request.answer
        request.question = request.answer = None
        return own

    @contextlib.contextmanager
    def without_parking(self) -> Iterator[None]:
        """Keep the turn, for work that no other request may see half done."""
        request = self._holder
        assert request
        before = request.must_not_park
        request.must_not_park = True
        try:
            yield
        finally:
            request.must_not_park = before

    def others_may_need(self, unit: object) -> bool:
        """Whether another request waits for this unit, or has yet to say what it wants."""
        if not self.is_shared:
            return False
        others = self._others(self._holder)
        return any(other.wants is unit or self._is_undecided(other) for other in others)

    def wait_until_idle(self) -> None:
        """Wait until no other thread is inside the pipeline, which must be unusable by now."""
        while True:
            holder = self._holder
            if holder is None or holder.away_since is not None or self.running():
                return
            time.sleep(0.01)

    def _park(self, request: Request) -> None:
        """Join the line, and return when this request has the turn again."""
        if self.is_shared:
            with self._mutex:
                request.ticket = next(self._tickets)
                stays = self._choose() is request
                if stays:
                    request.ticket = None
            if not stays:
                if request.before_parking:
                    request.before_parking()
                self._hooks.on_pause()
                with self._mutex:
                    self._pass_on(request)
                self._await_turn(request)
                if request.after_parking:
                    request.after_parking()
        _check_not_cancelled(request)

    def _await_turn(self, request: Request) -> None:
        while self._holder is not request:
            if request.woken.wait(_POLL_SECONDS):
                request.woken.clear()
                continue
            self._hooks.check_usable()
            _check_not_cancelled(request)
            with self._mutex:
                self._pass_on_if_free()
        self._hooks.check_usable()
        self._hooks.on_resume(request)

    def _keeps_turn(self, request: Request) -> bool:
        # A batch has room for only one micro-batch to work, between passes too.
        return request.is_micro_batch or self._exclusive

    def _pass_on_if_free(self) -> None:
        """Give out the turn, unless its holder still has a claim to it. It needs the mutex."""
        holder = self._holder
        if holder is None or self._has_lost_claim(holder):
            self._pass_on(holder)

    def _has_lost_claim(self, holder: Request) -> bool:
        away_since = holder.away_since
        if away_since is None or self._keeps_turn(holder):
            return False
        return holder.in_callback or time.monotonic() - away_since > _PATIENCE_SECONDS

    def _pass_on(self, holder: Request | None) -> None:
        """Give the turn to the next request, if `holder` has it. It needs the mutex."""
        if self._holder is holder:
            self._holder = chosen = self._choose()
            if chosen:
                chosen.ticket = None
                chosen.woken.set()

    def _choose(self) -> Request | None:
        waiting = [request for request in self._requests.values() if _can_run(request)]
        if not self._gate_is_open():
            waiting = [request for request in waiting if not request.at_gate]
        chosen = min(waiting, key=self._rank, default=None)
        if chosen and self._rank(chosen)[0].in_order and self._awaits_a_callback():
            return None
        return chosen

    def _awaits_a_callback(self) -> bool:
        """Whether the pass should not take its first unit yet, since a request is about to join."""
        now = time.monotonic()
        if self._units_begun or now > self._pass_waits_until:
            return False
        return any(now < request.awaited_until for request in self._requests.values())

    def _rank(self, request: Request) -> tuple[Place, int]:
        is_ready = request.wants is None or request.wants is self._in_hand
        place = _READY if is_ready else request.place
        return place, request.ticket or 0

    def _is_undecided(self, request: Request) -> bool:
        """Whether it will run in this pass before it says which unit it wants."""
        waits = request.wants is None and _can_run(request)
        return waits and (request.in_pass or self._units_begun <= 1)

    def _gate_is_open(self) -> bool:
        return self._units_begun <= 1 or not self._pass_members()

    def _pass_members(self) -> list[Request]:
        return [request for request in list(self._requests.values()) if request.in_pass]

    def _others(self, one: Request | None) -> list[Request]:
        return [request for request in list(self._requests.values()) if request is not one]


def _can_run(request: Request) -> bool:
    """Whether it waits for the turn, and for nothing else."""
    condition = request.condition
    return request.ticket is not None and (condition is None or condition())


def _check_not_cancelled(request: Request) -> None:
    if request.cancelled.is_set():
        raise LayerfeedError("The call was cancelled.")
