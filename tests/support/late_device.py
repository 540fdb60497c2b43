"""A device that runs queued work late and in seeded random order, so a missing wait shows."""

import random
import sys
from collections import deque

import torch

POISON = 0xFF


class Event:
    passed = False


class LateDevice:
    """Each stream keeps its own order, and nothing else is promised.

    `without` names a wait, as (method, calling function), that is to be ignored. With
    `synchronous_compute`, real kernels on the CPU stand for the compute stream.
    """

    def __init__(self, seed, without=None, synchronous_compute=False):
        self.waits_seen = set()
        self._random = random.Random(seed)
        self._without, self._synchronous = without, synchronous_compute
        self._copies, self._compute = deque(), deque()
        self._streams = [self._copies, self._compute]
        self._pinned = []
        self._eagerness = self._random.choice([0, 0.1, 0.5])
        self._preference = self._random.choice([0.02, 1, 50])

    def launch(self, kernel):
        self._compute.append(kernel)
        self._dawdle()

    def switch_stream(self):
        self._streams.append(stream := deque())
        self._compute = stream

    def finish(self):
        self._run_until(lambda: not any(self._streams))

    def empty(self, size):
        memory = torch.zeros(size, dtype=torch.uint8)
        if not self._synchronous:  # Its last owner has a kernel still queued.
            self._compute.append(lambda: memory.fill_(POISON))
        return memory

    def pin(self, memory):
        self._pinned.append(memory)

    def unpin_all(self):
        for memory in self._pinned:
            memory.fill_(POISON)

    def copy(self, copies):
        for target, source in copies:
            self._copies.append(lambda target=target: target.fill_(POISON))
            self._copies.append(lambda target=target, source=source: target.copy_(source))
        return self._record(self._copies)

    def mark_compute(self):
        return self._record(self._compute)

    def copy_waits_for(self, event):
        if self._obeys():
            self._copies.append(event)

    def compute_waits_for(self, event):
        if self._obeys():
            self._compute.append(event)
            if self._synchronous:
                self._run_until(lambda: not self._compute)

    def host_waits_for(self, event):
        if self._obeys():
            self._run_until(lambda: event.passed)

    def has_passed(self, event):
        self._dawdle()
        return not self._obeys() or event.passed

    def drain(self):
        if self._obeys():
            self.finish()

    def _obeys(self):
        wait = (sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name)
        self.waits_seen.add(wait)
        return wait != self._without

    def _record(self, stream):
        event = Event()
        stream.append(lambda: setattr(event, "passed", True))
        self._dawdle()
        return event

    def _dawdle(self):
        while self._random.random() < self._eagerness and self._step():
            pass

    def _run_until(self, done):
        while not done():
            assert self._step(), "the streams are deadlocked"

    def _step(self):
        ready = [s for s in self._streams if s and (not isinstance(s[0], Event) or s[0].passed)]
        if ready:
            odds = [self._preference if stream is self._copies else 1 for stream in ready]
            if callable(work := self._random.choices(ready, odds)[0].popleft()):
                work()
        return bool(ready)
