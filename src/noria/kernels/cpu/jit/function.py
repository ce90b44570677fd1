"""One native function under construction: its arguments, memory, control flow and calls."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from noria.kernels.cpu.jit.targets import Target
from noria.kernels.cpu.jit.values import ADDRESS, I64, Like, Type, Value

SLOT_BYTES = 8


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.type
        self._home = initial.function.stack(initial.type.bytes)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._home.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        assert new.type == self._type
        self._home.store(new)


class Function:
    """`void kernel(slots, first, last)`: do the units of work from `first` up to `last`.

    Python's own `for` and `if` run while the function is written, and so unroll and specialise
    it. `range`, `when` and `repeat` write loops and branches that run with it.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.slots = Value(self, ADDRESS, "%slots")
        self.first, self.last = Value(self, I64, "%first"), Value(self, I64, "%last")
        self.signature: dict[str, Type] = {}
        self._globals: dict[str, str] = {}
        self._frame: list[str] = []
        self._body: list[str] = []
        self._numbers = count()

    def text(self, symbol: str) -> str:
        # 512-bit instructions would lower some processors' clocks, for no gain in these kernels.
        width = '"prefer-vector-width"="256" "min-legal-vector-width"="256"'
        head = f"define void @{symbol}({self.slots}, {self.first}, {self.last}) nounwind {width} {{"
        return "\n".join([*self._globals.values(), head, *self._frame, *self._body, "ret void }"])

    def emit(self, line: str) -> None:
        self._body.append(line)

    def compute(self, type: Type, expression: str) -> Value:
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
            assert len(source) == type.lanes
            element = str(type[1])
            lanes = ", ".join(f"{element} {type.literal(number)}" for number in source)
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
        address = Value(self, ADDRESS, f"%v{next(self._numbers)}")
        self._frame.append(f"{address.name} = alloca [{size_bytes} x i8], align 32")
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
        inside, after = self.label(), self.label()
        self.emit(f"br {condition}, label %{inside}, label %{after}\n{inside}:")
        yield
        self.emit(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat(self) -> Iterator["Loop"]:
        loop = Loop(self, self.label())
        top = self.label()
        self.emit(f"br label %{top}\n{top}:")
        yield loop
        self.emit(f"br label %{top}\n{loop.after}:")

    @contextmanager
    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        counter = self.variable(I64, start)
        with self.repeat() as loop:
            index = counter.value
            loop.only_while(index < stop)
            yield index
            counter.value = self.compute(I64, f"add nsw {index}, {step}")

    def label(self) -> str:
        return f"block{next(self._numbers)}"


class Loop:
    def __init__(self, function: Function, after: str) -> None:
        self._function, self.after = function, after

    def only_while(self, condition: Value) -> None:
        """Leave the loop here unless the condition holds."""
        rest = self._function.label()
        self._function.emit(f"br {condition}, label %{rest}, label %{self.after}\n{rest}:")
