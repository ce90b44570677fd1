"""How decoders read. Each lane of a vector works on its own group of 32 weights."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from noria.formats.tensor_types import TensorType
from noria.kernels.cpu.jit.ir import F16, F32, I8, I16, I32, Type, Value
from noria.kernels.cpu.jit.vectors import FLOATS, LANES, join, transposed_words
from noria.kernels.cpu.scratch import CODED_SPAN, FLOAT_SPAN, GROUP

Place: TypeAlias = int | Callable[[int], int]
"""A byte offset in a block: the same for every group, or a function of the group's number."""


def span_weights(kind: TensorType) -> int:
    """The number of weights that a decoder of this type handles at a time."""
    return FLOAT_SPAN if kind.block_weights == 1 else CODED_SPAN


def each(place: Place) -> list[int]:
    """The value of `place` for each of a span's eight groups."""
    return [place if isinstance(place, int) else place(group) for group in range(LANES)]


class Span:
    """The weights that are decoded in one go: the blocks that hold 256 weights, or 64 floats.

    Given the `starts` of several outputs' spans, vectors have eight lanes for each, side by side.

    A row may end after only `groups` groups of its last span. The missing ones then repeat the
    last: nothing foreign is read, and the operand's zeros cancel them.
    """

    def __init__(
        self, kind: TensorType, starts: Sequence[Value], groups: Value | None = None
    ) -> None:
        self.kind, self.function, self._starts = kind, starts[0].function, starts
        self._is_one_block = kind.block_weights == CODED_SPAN
        sharing = max(kind.block_weights // GROUP, 1)
        step = kind.bytes_for(sharing * GROUP)
        self._offsets = [
            (group if groups is None else (groups - 1).min(group)) // sharing * step
            for group in range(span_weights(kind) // GROUP)
        ]
        """For each group, how far into the span the block that holds it lies."""

    def joined(self, read: Callable[[Value], Value]) -> Value:
        """Side by side, the vectors that `read` makes from the address of each output's span."""
        return join(*map(read, self._starts))

    def words(self, place: Place, count: int) -> list[Value]:
        """`count` consecutive 32-bit words from each group's place, a vector for each."""
        starts = self._addresses(place)
        in_pairs = self._is_one_block and each(place)[::2] == each(place)[1::2]
        words = []
        for offset in range(0, 4 * count, 16):
            words += transposed_words([start + offset for start in starts], in_pairs=in_pairs)
        return words[:count]

    def field(self, type: Type, place: Place) -> Value:
        """An unsigned integer for each group, widened to 32 bits."""
        places = each(place)
        first = min(places)
        if self._is_one_block and max(places) + type.bytes <= first + 16:
            zero = 16
            order = [at - first + i if i < type.bytes else zero for at in places for i in range(4)]
            return self.joined(lambda block: (block + first).load(I8[16]).pick(order, 0).view(I32))
        return self._gather(type, place).to(I32, signed=False)

    def half(self, place: int) -> Value:
        """The fp16 number at this place in each group's block."""
        if self._is_one_block:
            f = self.function
            return self.joined(lambda block: f.value(FLOATS, (block + place).load(F16).to(F32)))
        return self._gather(I16, place).view(F16).to(F32)

    def elements(self, type: Type) -> list[Value]:
        """The weights of a float type as they are stored, eight of each output in a vector."""
        vector = type[LANES]
        return [
            join(*((start + offset).item(vector, at) for start in self._starts))
            for offset in self._offsets
            for at in range(GROUP // LANES)
        ]

    def _gather(self, type: Type, place: Place) -> Value:
        return self.function.vector([address.load(type) for address in self._addresses(place)])

    def _addresses(self, place: Place) -> list[Value]:
        places = list(zip(self._offsets, each(place), strict=True))
        return [start + offset + at for start in self._starts for offset, at in places]


def bits(words: Sequence[Value], shift: Place, count: int, to: int = 0) -> list[Value]:
    """In every byte, keep the `count` bits that start at `shift`, and move them to bit `to`."""
    shifts = each(shift)
    mask = 0x01010101 * ((1 << count) - 1 << to)
    if max(shifts) <= to:
        return [word << [to - at for at in shifts] & mask for word in words]
    if min(shifts) >= to:
        return [word >> [at - to for at in shifts] & mask for word in words]
    return [word >> shifts << to & mask for word in words]


def nibbles(words: Sequence[Value]) -> list[Value]:
    """The low halves of all bytes, then the high halves."""
    return bits(words, 0, 4) + bits(words, 4, 4)


def merged(low: Sequence[Value], high: Sequence[Value]) -> list[Value]:
    """Combine the low and the high bits of codes, word by word."""
    return [a | b for a, b in zip(low, high, strict=True)]


def flags(word: Value) -> list[Value]:
    """From one bit for each of a group's weights, a condition for each byte of its eight words."""
    conditions = []
    for j in range(8):
        spread = word.view(I8).pick([byte // 4 * 4 + j // 2 for byte in range(word.type.bytes)])
        masks = [1 << j % 2 * 4 + byte % 4 for byte in range(4 * LANES)]
        conditions.append((spread & masks).equals(masks))
    return conditions
