"""What a decoder makes of a span of weights, and the two things that kernels do with it."""

from collections.abc import Sequence
from dataclasses import dataclass

from noria.kernels.cpu.jit.ir import F32, I8, Type, Value
from noria.kernels.cpu.jit.vectors import FLOATS, LANES, WORDS, dot, fma, join
from noria.kernels.cpu.operands import HALF_SUMS, SCALES, SUMS
from noria.kernels.cpu.scratch import GROUP


@dataclass(frozen=True)
class Repeated:
    """A span of the operand, with each vector repeated for outputs that lie side by side."""

    address: Value
    outputs: int

    def item(self, type: Type, index: int) -> Value:
        """The span's vector `index`, once for each output."""
        return join(*[self.address.item(type, index)] * self.outputs)


@dataclass(frozen=True)
class Floats:
    """A decoded span of a float type: 64 weights in their own order."""

    vectors: Sequence[Value]

    def accumulate(self, operand: Value | Repeated, sums: Value) -> Value:
        """Add the products with one row's span of the operand to eight running sums."""
        terms = [(weights, operand.item(FLOATS, at)) for at, weights in enumerate(self.vectors)]
        chains = [weights * x for weights, x in terms[:2]]
        for at, (weights, x) in enumerate(terms[2:]):
            chains[at % 2] = fma(weights, x, chains[at % 2])
        return sums + (chains[0] + chains[1])

    def store(self, out: Value) -> None:
        """Write the weights as fp32, in order."""
        for at, weights in enumerate(self.vectors):
            (out + at * FLOATS.bytes).store(weights)


@dataclass(frozen=True)
class OneGroup:
    """One group of the operand's span, as a span that has it in every lane."""

    address: Value
    """Of its lane in the span's first vector."""

    def item(self, type: Type, index: int) -> Value:
        """The group's lane of the span's vector `index`, in every lane."""
        return self.address.function.value(type, (self.address + index * type.bytes).load(type[1]))


@dataclass(frozen=True)
class Codes:
    """Decoded spans of weights, each `scale * (code - zero) + offset`. Each lane holds a group."""

    words: Sequence[Value]
    """Eight vectors; the bytes of vector `j` are the codes `4j .. 4j+3` of each group."""
    scales: Sequence[Value]
    """One vector, or one for each half of the groups."""
    top: int | None
    """Codes lie in `0..top`, which is under 128. None if they are any signed bytes."""
    zero: int = 0
    offsets: Sequence[Value] = ()
    """As many as `scales`, or none."""

    def accumulate(self, operand: Value | Repeated | OneGroup, sums: Value) -> Value:
        """Add the products with one row's span of the operand to eight running sums."""
        # Each group's integer sum is exact, so its order is free. That of the floats is fixed here.
        parts = len(self.scales)
        offsets = self.offsets or [scale * -self.zero for scale in self.scales if self.zero]
        code_sums = [operand.item(FLOATS, place) for place in (HALF_SUMS if parts == 2 else [SUMS])]
        terms = list(zip(offsets, code_sums, strict=False))
        for part, scale in enumerate(self.scales):
            places = range(part * 8 // parts, (part + 1) * 8 // parts)
            codes = [self.words[place] for place in places]
            inputs = [operand.item(WORDS, place) for place in places]
            if self.top is None and scale.function.target.dot == "vnni":
                # VNNI needs unsigned codes. Taking the added 128 out again is exact in fp32.
                raised = dot([word ^ 0x80808080 for word in codes], inputs, top=255)
                terms.append((scale, fma(code_sums[part], -128.0, raised.to(F32))))
            else:
                terms.append((scale, dot(codes, inputs, self.top).to(F32)))
        total = terms[0][0] * terms[0][1]
        for factor, term in terms[1:]:
            total = fma(factor, term, total)
        return fma(total, operand.item(FLOATS, SCALES), sums)

    def store(self, out: Value) -> None:
        """Write the weights as fp32, in order."""
        each_byte = [byte // 4 for byte in range(4 * LANES)]
        for j, word in enumerate(self.words):
            part = j * len(self.scales) // 8
            values = (word.view(I8) - self.zero).to(F32) * self.scales[part].pick(each_byte)
            if self.offsets:
                values += self.offsets[part].pick(each_byte)
            for group in range(LANES):
                four = values.pick(range(4 * group, 4 * group + 4))
                (out + (group * GROUP + 4 * j) * F32.bytes).store(four)

    def __post_init__(self) -> None:
        assert len(self.words) == 8 and not (self.zero and self.offsets)
