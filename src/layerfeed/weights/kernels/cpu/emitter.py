"""Writing LLVM IR with Python's operators and loops."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
POINTER, VOID = ir.PointerType(), ir.VoidType()
_BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F16: 2, F32: 4}


def vector(element: Any, lanes: int) -> Any:
    """The type of so many elements. One lane is a plain number."""
    return element if lanes == 1 else ir.VectorType(element, lanes)


class Value:
    """A number, a vector or a pointer in the generated code. Integers count as unsigned.

    The other operand may be a Python number, a list with one for each lane, or a single value.
    """

    def __init__(self, emit: "Emitter", raw: Any) -> None:
        self.emit = emit
        self.raw = raw
        is_vector = isinstance(raw.type, ir.VectorType)
        self.lanes: int = raw.type.count if is_vector else 1
        self.element = raw.type.element if is_vector else raw.type

    def __add__(self, other: "Operand") -> "Value":
        return self._with("fadd" if self.element == F32 else "add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self._with("fsub" if self.element == F32 else "sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._with("fmul" if self.element == F32 else "mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self._with("fdiv", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._with("udiv", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._with("urem", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._with("shl", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._with("lshr", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._with("and_", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._with("xor", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._made(self.emit.builder.icmp_unsigned("<", self.raw, self.like(other).raw))

    def like(self, other: "Operand") -> "Value":
        """The operand, with this value's type."""
        if isinstance(other, Value):
            return other.repeated(self.lanes)
        if self.lanes > 1 and not isinstance(other, Sequence):
            other = [other] * self.lanes
        return self._made(ir.Constant(self.raw.type, other))

    def where(self, condition: "Value", other: "Operand") -> "Value":
        return self._made(self.emit.builder.select(condition.raw, self.raw, self.like(other).raw))

    def at_most(self, limit: "Operand") -> "Value":
        return self.where(self < limit, limit)

    def times_plus(self, factor: "Value", addend: "Value") -> "Value":
        operands = [self, self.like(factor), self.like(addend)]
        suffix = "f32" if self.lanes == 1 else f"v{self.lanes}f32"
        return self.emit.call(f"llvm.fmuladd.{suffix}", self.raw.type, *operands)

    def to(self, element: Any, *, signed: bool = False) -> "Value":
        """Convert each lane. Integers become floats as if they were signed."""
        if element == self.element:
            return self
        is_wider = _BYTES[element] > _BYTES[self.element]
        if self.element in (F16, F32):
            name = "fpext" if is_wider else "fptrunc"
        elif element == F32:
            name = "sitofp"
        else:
            name = ("sext" if signed else "zext") if is_wider else "trunc"
        convert = getattr(self.emit.builder, name)
        return self._made(convert(self.raw, vector(element, self.lanes)))

    def view(self, element: Any) -> "Value":
        """The same bits as another type."""
        lanes = self.lanes * _BYTES[self.element] // _BYTES[element]
        return self._made(self.emit.builder.bitcast(self.raw, vector(element, lanes)))

    def lane(self, number: int) -> "Value":
        return self._made(self.emit.builder.extract_element(self.raw, I32(number)))

    def pick(self, lanes: Sequence[int]) -> "Value":
        """A vector of these lanes."""
        if list(lanes) == list(range(self.lanes)):
            return self
        builder, raw = self.emit.builder, self.raw
        if self.lanes == 1:
            raw = builder.insert_element(ir.Constant(ir.VectorType(raw.type, 1), None), raw, I32(0))
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._made(builder.shuffle_vector(raw, raw, mask))

    def mixed_with(self, other: "Value", lanes: Sequence[int]) -> "Value":
        """A vector of these lanes. Those of `other` are numbered after its own."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._made(self.emit.builder.shuffle_vector(self.raw, other.raw, mask))

    def repeated(self, lanes: int) -> "Value":
        return self if self.lanes == lanes else self.pick([0] * lanes)

    def total(self) -> "Value":
        """The sum of the lanes, in a fixed order."""
        value = self
        while value.lanes > 2:
            half = value.lanes // 2
            value = value.pick(range(half)) + value.pick(range(half, 2 * half))
        return value if value.lanes == 1 else value.lane(0) + value.lane(1)

    def offset(self, index: "Value | int", element: Any = I8) -> "Value":
        """This pointer, so many elements further."""
        raw = index.raw if isinstance(index, Value) else I64(index)
        return self._made(self.emit.builder.gep(self.raw, [raw], source_etype=element))

    def distance_from(self, other: "Value") -> "Value":
        """The bytes from another pointer to this one."""
        here, there = (self.emit.builder.ptrtoint(each.raw, I64) for each in (self, other))
        return self._made(here) - self._made(there)

    def load(self, element: Any, index: "Value | int" = 0, lanes: int = 1) -> "Value":
        """Read from this pointer, which need not be aligned."""
        where = self.offset(index, element).raw
        return self._made(self.emit.builder.load(where, typ=vector(element, lanes), align=1))

    def store(self, index: "Value | int", value: "Value") -> None:
        self.emit.builder.store(value.raw, self.offset(index, value.element).raw, align=1)

    def store_first(self, count: "Value", index: "Value", value: "Value") -> None:
        """Write at most so many lanes of a vector. The memory for the others need not exist."""
        wanted = count.repeated(value.lanes)
        mask = wanted.like(list(range(value.lanes))) < wanted
        name = f"llvm.masked.store.v{value.lanes}{value.element.intrinsic_name}.p0"
        alignment = self.emit.integer(1, I32)
        self.emit.call(name, VOID, value, self.offset(index, value.element), alignment, mask)

    def prefetch(self) -> None:
        """Start bringing this address into the second cache. It need not be a valid one."""
        hints = [self._made(I32(number)) for number in (0, 2, 1)]
        self.emit.call("llvm.prefetch.p0", VOID, self, *hints)

    def _with(self, instruction: str, other: "Operand") -> "Value":
        operate = getattr(self.emit.builder, instruction)
        return self._made(operate(self.raw, self.like(other).raw))

    def _made(self, raw: Any) -> "Value":
        return Value(self.emit, raw)


Operand = Value | float | Sequence[float]


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._emit = first.emit
        with self._emit.builder.goto_entry_block():
            self._place = self._emit.builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._emit, self._emit.builder.load(self._place))

    def set(self, value: Value) -> None:
        self._emit.builder.store(value.raw, self._place)


class Emitter:
    """Writes the body of `void name(pointer)`, whose parameter is `argument`."""

    def __init__(self, module: Any, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [POINTER]), name)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.argument = Value(self, function.args[0])

    def finish(self) -> None:
        self.builder.ret_void()

    def integer(self, number: int, element: Any = I64) -> Value:
        return Value(self, element(number))

    def floats(self, number: float, lanes: int = 1) -> Value:
        return Value(self, F32(number)).repeated(lanes)

    def from_lanes(self, values: Sequence[Value]) -> Value:
        raw = ir.Constant(vector(values[0].element, len(values)), None)
        for lane, value in enumerate(values):
            raw = self.builder.insert_element(raw, value.raw, I32(lane))
        return Value(self, raw)

    def table(self, numbers: Sequence[float]) -> Value:
        """A pointer to constant floats."""
        module, kind = self.builder.module, ir.ArrayType(F32, len(numbers))
        table = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        table.initializer = ir.Constant(kind, list(numbers))
        table.global_constant, table.linkage = True, "private"
        table.type = POINTER
        return Value(self, table)

    def room(self, count: int) -> Value:
        """A pointer to so many floats on this thread's stack. They must take less than a page."""
        with self.builder.goto_entry_block():
            place = self.builder.alloca(F32, count)
        place.type = POINTER
        return Value(self, place)

    def call(self, intrinsic: str, result: Any, *arguments: Value) -> Value:
        module = self.builder.module
        raw = [argument.raw for argument in arguments]
        kind = ir.FunctionType(result, [each.type for each in raw])
        function = module.globals.get(intrinsic) or ir.Function(module, kind, intrinsic)
        return Value(self, self.builder.call(function, raw))

    def fetch_and_add(self, counter: Value, amount: Value) -> Value:
        """Add to an integer that threads share, and give what it was."""
        return Value(self, self.builder.atomic_rmw("add", counter.raw, amount.raw, "monotonic"))

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        """`for index in range(start, stop, step)`."""
        counter = Variable(stop.like(start))
        with self.loop_while(counter.get, stop) as index:
            yield index
            counter.set(index + step)

    @contextlib.contextmanager
    def loop_while(self, next_index: Callable[[], Value], stop: Value) -> Iterator[Value]:
        """`while (index := next_index()) < stop`."""
        builder = self.builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = next_index()
        builder.cbranch((index < stop).raw, body, after)
        builder.position_at_end(body)
        yield index
        builder.branch(test)
        builder.position_at_end(after)
