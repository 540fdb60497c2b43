"""What every generated function starts with: its arguments, and its share of the work."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from layerfeed.weights.kernels.cpu.emitter import I64, POINTER, Emitter, Value, Variable
from layerfeed.weights.kernels.cpu.job import FIELDS, POINTERS, CallFields, MatrixFields, place_of
from layerfeed.weights.kernels.cpu.target import Target


class Function(Emitter):
    """A function that several threads run at once, on one job."""

    def __init__(self, module: Any, name: str, target: Target) -> None:
        super().__init__(module, name)
        self.target = target
        fields = []
        for field in FIELDS:
            value = self.argument.load(I64, place_of(field))
            if field in POINTERS:
                value = Value(self, self.builder.inttoptr(value.raw, POINTER))
            fields.append(value)
        count = len(MatrixFields._fields)
        self.matrix = MatrixFields(*fields[:count])
        self.job = CallFields(*fields[count:])

    @contextlib.contextmanager
    def shares(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the ranges that this thread takes. One that the system delays takes fewer."""
        step = self.job.step
        with self.loop_while(lambda: self.fetch_and_add(self.argument, step), count) as start:
            yield start, (start + step).at_most(count)

    @contextlib.contextmanager
    def shrinking_shares(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Each range begins with a wait for RAM, so they are long until little is left."""
        step = self.job.step
        size = Variable(step)

        def take() -> Value:
            left = count - self.fetch_and_add(self.argument, self.integer(0)).at_most(count)
            size.set((left // (self.job.parts * step) + 1) * step)
            return self.fetch_and_add(self.argument, size.get())

        with self.loop_while(take, count) as start:
            yield start, (start + size.get()).at_most(count)

    @functools.cached_property
    def thread_number(self) -> Value:
        """It must first be asked for outside any loop."""
        return self.fetch_and_add(self.argument.offset(1, I64), self.integer(1))
