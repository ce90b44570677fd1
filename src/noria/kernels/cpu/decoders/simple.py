"""Floats, and the types with one scale for a block. In the pictures, sizes are in bytes."""

from noria.kernels.cpu.decoders.span import Span, flags, nibbles
from noria.kernels.cpu.decoders.weights import Codes, Floats
from noria.kernels.cpu.jit.ir import F16, F32, I8, I16, I32, Value


def f32(span: Span) -> Floats:
    """Decode a span of F32 weights."""
    return Floats(span.elements(F32))


def f16(span: Span) -> Floats:
    """Decode a span of F16 weights."""
    return Floats([vector.to(F32) for vector in span.elements(F16)])


def bf16(span: Span) -> Floats:
    """Decode a span of BF16 weights."""
    return Floats([(vector.to(I32) << 16).view(F32) for vector in span.elements(I16)])


# | sign | exponent: 4 bits | mantissa: 3 bits |
def f8_e4m3(span: Span) -> Floats:
    """Decode a span of F8_E4M3 weights."""
    vectors = []
    for vector in span.elements(I8):
        # These bits are the fp16 of a 256th of the weight. All ones is NaN, which carries over.
        bits = vector.to(I16) << 7 & 0xBF80
        vectors.append((bits | (bits + 0x80) & 0x4000).view(F16).to(F32) * 256.0)
    return Floats(vectors)


# | d: 2 | q: 16 |
# A block has 128 weights, and bit i of q belongs to weight i.
# weight = d * (2 * bit - 1)
def q1_0(span: Span) -> Codes:
    """Decode a span of Q1_0 weights."""
    signs = flags(span.field(I32, lambda g: 2 + g % 4 * 4))
    return Codes([(sign.to(I8) & 2).view(I32) for sign in signs], [span.half(0)], top=2, zero=1)


# | d: 2 | q: 16 |
# A block has 64 weights. Each byte of q holds four codes, the first in its lowest bits.
# weight = d * (code - 1)
def q2_0(span: Span) -> Codes:
    """Decode a span of Q2_0 weights."""
    words = span.words(lambda g: 2 + g % 2 * 8, 2)
    fours = [word >> at & 255 for word in words for at in (0, 8, 16, 24)]
    twos = [four | four << 12 for four in fours]
    return Codes([(two | two << 6) & 0x03030303 for two in twos], [span.half(0)], top=3, zero=1)


# | d: 2 | q: 16 |
# Byte i of q holds code i in its low half and code i + 16 in its high half.
# weight = d * (code - 8)
def q4_0(span: Span) -> Codes:
    """Decode a span of Q4_0 weights."""
    return Codes(nibbles(span.words(2, 4)), [span.half(0)], top=15, zero=8)


# | d: 2 | m: 2 | q: 16 |
# q is as in Q4_0.
# weight = d * code + m
def q4_1(span: Span) -> Codes:
    """Decode a span of Q4_1 weights."""
    return Codes(nibbles(span.words(4, 4)), [span.half(0)], top=15, offsets=[span.half(2)])


def _five_bits(span: Span, place: int) -> list[Value]:
    low, high = nibbles(span.words(place + 4, 4)), flags(span.field(I32, place))
    return [word | (flag.to(I8) & 16).view(I32) for word, flag in zip(low, high, strict=True)]


# | d: 2 | h: 4 | q: 16 |
# q is as in Q4_0, and bit i of h is the fifth bit of code i.
# weight = d * (code - 16)
def q5_0(span: Span) -> Codes:
    """Decode a span of Q5_0 weights."""
    return Codes(_five_bits(span, 2), [span.half(0)], top=31, zero=16)


# | d: 2 | m: 2 | h: 4 | q: 16 |
# h and q are as in Q5_0.
# weight = d * code + m
def q5_1(span: Span) -> Codes:
    """Decode a span of Q5_1 weights."""
    return Codes(_five_bits(span, 4), [span.half(0)], top=31, offsets=[span.half(2)])


# | d: 2 | q: 32 |
# Each byte of q is a signed code.
# weight = d * code
def q8_0(span: Span) -> Codes:
    """Decode a span of Q8_0 weights."""
    return Codes(span.words(2, 8), [span.half(0)], top=None)
