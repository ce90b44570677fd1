"""Scalars, vectors and addresses. An operation on one appends a line of LLVM IR to its function."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from noria.kernels.cpu.jit.function import Function


@dataclass(frozen=True)
class Type:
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
"""A number stands for itself in every lane; a sequence gives each lane its own."""
Operator: TypeAlias = "Callable[[Value, Like], Value]"


def _arithmetic(on_ints: str = "", on_floats: str = "") -> Operator:
    def apply(a: "Value", other: Like) -> "Value":
        b = a.function.value(a.type, other)
        operation = on_floats if a.type.kind == "float" else on_ints
        return a.function.compute(a.type, f"{operation} {a}, {b.name}")

    return apply


def _comparison(on_ints: str, on_floats: str) -> Operator:
    def apply(a: "Value", other: Like) -> "Value":
        b = a.function.value(a.type, other)
        operation = f"fcmp {on_floats}" if a.type.kind == "float" else f"icmp {on_ints}"
        return a.function.compute(BOOL[a.type.lanes], f"{operation} {a}, {b.name}")

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """The left operand decides the type. Floats follow IEEE 754: LLVM may not reorder or fuse them.

    Integers compare as signed; `>>`, `//` and `%` treat them as unsigned. Addresses count bytes.
    """

    function: "Function"
    type: Type
    name: str

    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic(on_floats="fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("slt", "olt")
    __gt__ = _comparison("sgt", "ogt")
    equals = _comparison("eq", "oeq")
    differs = _comparison("ne", "une")

    def __add__(self, other: Like) -> "Value":
        if self.type != ADDRESS:
            return _arithmetic("add", "fadd")(self, other)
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
        """A NaN on the left stays, as in `max`."""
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
