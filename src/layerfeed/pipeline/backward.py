"""Keeping track of backward passes, so that reading runs ahead of them too.

autograd calls its steps one by one, on a thread of its choice, and may stop after any of them. So a
plain `backward()` is not a pass. Each step takes the turn, and the tape links one step to the next.
"""

import contextlib
from collections.abc import Iterator, Sequence

from layerfeed.pipeline.scheduler import Scheduler
from layerfeed.pipeline.tape import Note, Tape
from layerfeed.pipeline.units import Unit


class Tapes:
    """Each request in a pass has a tape, and all others share the latest. It needs the turn."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._latest = Tape()

    @property
    def current(self) -> Tape:
        request = self._scheduler.running()
        return request.tape if request and request.tape else self._latest

    def begin_pass(self) -> None:
        request = self._scheduler.running()
        assert request
        request.tape = Tape()

    def end_pass(self) -> None:
        if request := self._scheduler.running():
            tape = self.current
            self._latest = Tape() if tape.has_begun else tape
            request.tape = None

    def forget(self) -> None:
        self._latest = Tape()

    def note(self, units: Sequence[Unit]) -> Note | None:
        """Note what a step of the backward pass will need. None while a block is recomputed."""
        if not units or self.current.is_rewinding:
            return None
        if self.current.has_begun or self.current.is_full:
            self._switch_to(Tape())
        return self.current.note(units)

    @contextlib.contextmanager
    def rewinding(self, note: Note | None) -> Iterator[None]:
        """Around the step for which the note was made."""
        if note:
            self._switch_to(note.tape)
            note.tape.wind_to(note.stop)
        try:
            yield
        finally:
            if note:
                note.tape.wind_to(note.start)

    @contextlib.contextmanager
    def watching(self) -> Iterator[dict[Unit, None]]:
        """Collect the streamed units that this request is lent, in the order of their first use."""
        request = self._scheduler.running()
        assert request
        outer = request.lent
        lent: dict[Unit, None] = {}
        request.lent = lent
        try:
            yield lent
        finally:
            request.lent = outer if outer is None else outer | lent

    def _switch_to(self, tape: Tape) -> None:
        request = self._scheduler.running()
        if request and request.tape:
            request.tape = tape
        else:
            self._latest = tape
