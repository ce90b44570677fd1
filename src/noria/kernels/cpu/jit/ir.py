"""A builder of LLVM IR: typed values, and the native function that their operations append to."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal, TypeAlias

from noria.kernels.cpu.jit.targets import Target

SLOT_BYTES = 8


@dataclass(frozen=True)
class Type:
    """An LLVM type: a scalar, or a vector of `lanes` of them. `F32[8]` is eight floats."""

    kind: Literal["int", "float", "address"]
    bits: int
    lanes: int = 1

    def __getitem__(self, lanes: int) -> "Type":
        return replace(self, lanes=lanes)

    @property
    def bytes(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def suffix(self) -> str:
        """As it is spelled in the name of an intrinsic."""
        return f"v{self.lanes}" * (self.lanes > 1) + f"{self.kind[0]}{self.bits}"

    def __str__(self) -> str:
        if self.lanes > 1:
            return f"<{self.lanes} x {self[1]}>"
        if self.kind == "float":
            return {16: "half", 32: "float"}[self.bits]
        return "ptr" if self.kind == "address" else f"i{self.bits}"

    def literal(self, number: float) -> str:
        if self.kind == "float":  # LLVM wants the bits of a double that fp32 holds exactly.
            (rounded,) = struct.unpack("f", struct.pack("f", number))
            return "0x" + struct.pack(">d", rounded).hex()
        assert isinstance(number, int)
        return str(number)


BOOL, I8, I16, I32, I64 = (Type("int", bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = Type("float", 16), Type("float", 32)
ADDRESS = Type("address", 64)

Like: TypeAlias = "Value | float | Sequence[float]"
"""A number stands for itself in every lane; a sequence is repeated until it fills the lanes."""
Operator: TypeAlias = "Callable[[Value, Like], Value]"


def _operator(on_ints: str = "", on_floats: str = "") -> Operator:
    def apply(a: "Value", other: Like) -> "Value":
        b = a.function.value(a.type, other)
        operation = on_floats if a.type.kind == "float" else on_ints
        result = BOOL[a.type.lanes] if operation.startswith(("icmp", "fcmp")) else a.type
        return a.function.compute(result, f"{operation} {a}, {b.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A value in the IR. Each operation on it appends an instruction to its function.

    The left operand decides the type. Floats follow IEEE 754: LLVM may not reorder or fuse them.
    Integers compare as signed; `>>`, `//` and `%` treat them as unsigned. Addresses count bytes.
    """

    function: "Function"
    type: Type
    name: str

    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator(on_floats="fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    equals = _operator("icmp eq", "fcmp oeq")
    differs = _operator("icmp ne", "fcmp une")

    def __add__(self, other: Like) -> "Value":
        if self.type != ADDRESS:
            return _operator("add", "fadd")(self, other)
        offset = self.function.value(I64, other)
        return self.function.compute(ADDRESS, f"getelementptr i8, {self}, {offset}")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A Value is not known until the kernel runs: use Function.when.")

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Convert each lane. Floats are never converted to integers."""
        target = element[self.type.lanes]
        if target == self.type:
            return self
        if target.kind != self.type.kind:
            assert target.kind == "float"
            operation = "sitofp"
        elif target.kind == "float":
            operation = "fpext" if target.bits > self.type.bits else "fptrunc"
        elif target.bits > self.type.bits:
            operation = "sext" if signed else "zext"
        else:
            operation = "trunc"
        return self.function.compute(target, f"{operation} {self} to {target}")

    def view(self, element: Type) -> "Value":
        """The same bits, cut into other lanes."""
        target = element[self.type.bits * self.type.lanes // element.bits]
        return self.function.compute(target, f"bitcast {self} to {target}")

    def pick(self, lanes: Sequence[int], other: "Like | None" = None) -> "Value":
        """The given lanes, where those of `other` are numbered after this vector's own."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        second = self.function.value(self.type, self if other is None else other)
        order = self.function.value(I32[len(lanes)], lanes)
        return self.function.compute(
            self.type[len(lanes)], f"shufflevector {self}, {second}, {order}"
        )

    def lane(self, index: "Value | int") -> "Value":
        at = index if isinstance(index, Value) else self.function.value(I32, index)
        return self.function.compute(self.type[1], f"extractelement {self}, {at}")

    def select(self, chosen: "Value", otherwise: Like) -> "Value":
        """`chosen` where this condition holds."""
        second = self.function.value(chosen.type, otherwise)
        return self.function.compute(chosen.type, f"select {self}, {chosen}, {second}")

    def min(self, other: Like) -> "Value":
        """The smaller of each pair of lanes. A NaN on the left stays, as in `max`."""
        return (self > other).select(self.function.value(self.type, other), self)

    def max(self, other: Like) -> "Value":
        return (self < other).select(self.function.value(self.type, other), self)

    def load(self, type: Type) -> "Value":
        return self.function.compute(type, f"load {type}, {self}, align 1")

    def store(self, value: "Value") -> None:
        self.function.emit(f"store {value}, {self}, align 1")

    def item(self, type: Type, index: "Value | int") -> "Value":
        """Load from an array that starts at this address."""
        return (self + index * type.bytes).load(type)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._address = initial.function.stack(initial.type.bytes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._address.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        assert new.type == self._type
        self._address.store(new)


class Function:
    """A kernel being built: `void kernel(slots, first, last)` does the units `first..last - 1`.

    Python's own `for` and `if` run while the function is written, and so unroll and specialise
    it. `range`, `when` and `repeat` write loops and branches that run with it.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.vector_bits = 256
        """Wider vectors are split. 512 bits lower some processors' clocks, so a kernel must ask."""
        self.slots = Value(self, ADDRESS, "%slots")
        self.first, self.last = Value(self, I64, "%first"), Value(self, I64, "%last")
        self.signature: dict[str, Type] = {}
        self._globals: dict[str, str] = {}
        self._frame: list[str] = []
        self._body: list[str] = []
        self._numbers = count()

    def text(self, symbol: str) -> str:
        """The function as a module of LLVM IR."""
        bits = self.vector_bits
        width = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        head = f"define void @{symbol}({self.slots}, {self.first}, {self.last}) nounwind {width} {{"
        return "\n".join([*self._globals.values(), head, *self._frame, *self._body, "ret void }"])

    def emit(self, line: str) -> None:
        self._body.append(line)

    def compute(self, type: Type, expression: str) -> Value:
        """Append an instruction, and return its result."""
        result = Value(self, type, f"%v{next(self._numbers)}")
        self.emit(f"{result.name} = {expression}")
        return result

    def arguments(self, **types: Type) -> list[Value]:
        """Declare what a step must pass, by name. Each argument fills one slot."""
        self.signature = types
        return [(self.slots + SLOT_BYTES * at).load(type) for at, type in enumerate(types.values())]

    def value(self, type: Type, source: Like) -> Value:
        """`source` as a `type`; a scalar fills every lane."""
        if isinstance(source, Value):
            if source.type == type:
                return source
            assert source.type == type[1], f"{source.type} where {type} is needed"
            vector = self.compute(type, f"insertelement {type} poison, {source}, i32 0")
            return vector.pick([0] * type.lanes)
        if isinstance(source, Sequence):
            assert type.lanes % len(source) == 0
            element, numbers = str(type[1]), [*source] * (type.lanes // len(source))
            lanes = ", ".join(f"{element} {type.literal(number)}" for number in numbers)
            return Value(self, type, f"<{lanes}>")
        literal = type.literal(source)
        return Value(self, type, f"splat ({type[1]} {literal})" if type.lanes > 1 else literal)

    def vector(self, lanes: Sequence[Value]) -> Value:
        result = Value(self, lanes[0].type[len(lanes)], "poison")
        for at, lane in enumerate(lanes):
            result = self.compute(result.type, f"insertelement {result}, {lane}, i32 {at}")
        return result

    def variable(self, type: Type, initial: Like) -> Variable:
        return Variable(self.value(type, initial))

    def stack(self, size_bytes: int) -> Value:
        """The address of new memory on the stack."""
        address = Value(self, ADDRESS, f"%v{next(self._numbers)}")
        self._frame.append(
            f"{address.name} = alloca [{size_bytes} x i8], align {self.vector_bits // 8}"
        )
        return address

    def table(self, data: bytes) -> Value:
        """The address of constant data."""
        name = f"@table{next(self._numbers)}"
        escaped = "\\" + data.hex("\\")
        self._globals[name] = f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'
        return Value(self, ADDRESS, name)

    def call(self, result: Type, name: str, *arguments: Value) -> Value:
        """Call an LLVM intrinsic or a function of the C library."""
        return self.compute(result, self._call(str(result), name, arguments))

    def do(self, name: str, *arguments: Value) -> None:
        """`call`, for one that returns nothing."""
        self.emit(self._call("void", name, arguments))

    def _call(self, result: str, name: str, arguments: Sequence[Value]) -> str:
        types = ", ".join(str(argument.type) for argument in arguments)
        self._globals[name] = f"declare {result} @{name}({types})"
        return f"call {result} @{name}({', '.join(map(str, arguments))})"

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Write a branch: the `with` body runs only if the condition holds."""
        inside, after = self.label(), self.label()
        self.emit(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator["Loop"]:
        """Write a loop, which the body leaves through `Loop.only_while`."""
        loop = Loop(self, self.label())
        top = self.label()
        self.emit(f"br label %{top}\n{top}:")
        yield loop
        self.emit(f"br label %{top}\n{loop.after}:")

    @contextmanager
    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """Write a counted loop, and yield its index."""
        counter = self.variable(I64, start)
        with self.repeat() as loop:
            index = counter.value
            loop.only_while(index < stop)
            yield index
            counter.value = self.compute(I64, f"add nsw {index}, {step}")

    def label(self) -> str:
        return f"block{next(self._numbers)}"


class Loop:
    """The handle through which the body of `Function.repeat` leaves its loop."""

    def __init__(self, function: Function, after: str) -> None:
        self._function, self.after = function, after

    def only_while(self, condition: Value) -> None:
        """Leave the loop here unless the condition holds."""
        rest = self._function.label()
        self._function.emit(f"br {condition}, label %{rest}, label %{self.after}\n{rest}:")
