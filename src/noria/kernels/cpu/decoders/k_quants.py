"""Blocks of 256 whose groups have small integer scales. `g` is a group's number, 0 to 7."""

from functools import partial

from noria.kernels.cpu.decoders.span import Span, bits, each, merged
from noria.kernels.cpu.decoders.weights import Codes
from noria.kernels.cpu.jit.ir import F32, I8, I16, I32, Value
from noria.kernels.cpu.jit.vectors import LANES, pick_in_fours


def _two_bits(span: Span, place: int, to: int = 0) -> list[Value]:
    """Four groups share 32 bytes, each with two bits of every byte."""
    return bits(span.words(lambda g: place + g // 4 * 32, 8), lambda g: g % 4 * 2, 2, to)


def _four_bits(span: Span, place: int) -> list[Value]:
    """Two groups share 32 bytes, each with half of every byte."""
    return bits(span.words(lambda g: place + g // 2 * 32, 8), lambda g: g % 2 * 4, 4)


def _one_bit(span: Span, place: int, to: int) -> list[Value]:
    """All groups share 32 bytes, each with one bit of every byte."""
    return bits(span.words(place, 8), lambda g: g, 1, to)


# | s: 16 | q: 64 | d: 2 | m: 2 |
# Every 16 weights have a byte of s: a scale in its low half and a minimum in its high half.
# weight = d * scale * code - m * minimum
def q2_k(span: Span) -> Codes:
    """Decode a span of Q2_K weights."""
    pair, d, m = span.field(I16, lambda g: 2 * g), span.half(80), span.half(82) * -1.0
    return Codes(
        _two_bits(span, 16),
        [(pair >> at & 15).to(F32) * d for at in (0, 8)],
        top=3,
        offsets=[(pair >> at & 15).to(F32) * m for at in (4, 12)],
    )


# | h: 32 | q: 64 | s: 12 | d: 2 |
# h has each code's third bit. s has 16 scales: their low nibbles in 8 bytes, their top bits in 4.
# weight = d * (scale - 32) * (code - 4)
def q3_k(span: Span) -> Codes:
    """Decode a span of Q3_K weights."""
    low = span.field(I16, lambda g: 96 + g % 4 * 2) >> each(lambda g: g // 4 * 4) & 0x0F0F
    high = span.field(I16, lambda g: 104 + g % 2 * 2) >> each(lambda g: g // 2 * 2) & 0x0303
    pair, d = low | high << 4, span.half(108)
    scales = [((pair >> at & 63) - 32).to(F32) * d for at in (0, 8)]
    return Codes(merged(_two_bits(span, 32), _one_bit(span, 0, to=2)), scales, top=7, zero=4)


def _six_bit_bytes(span: Span) -> list[Value]:
    """The scales and the minimums of Q4_K or Q5_K, with a byte for each group.

    Bytes 4..11 hold the scales, then the minimums, of groups 0..3 in their low six bits. Their top
    bits are those of groups 4..7, whose low nibbles lie in bytes 12..15.
    """
    f = span.function
    if f.target.is_x86:
        head = span.joined(lambda block: block.load(I32[4]))
        own, rest = (pick_in_fours(head, head, lanes) for lanes in ([1, 1, 2, 2], [3, 3, 3, 3]))
        low = rest >> [0, 0, 0, 4] & [0, 0x0F0F0F0F]
        both = (own >> [0, 2] & [0x3F3F3F3F, 0x30303030] | low).view(I8)
        lanes = range(both.type.lanes)
        return [both.pick([at for at in lanes if at & LANES == half]) for half in (0, LANES)]

    def unpack(place: int, shift: int, block: Value) -> Value:
        """Arm has fewer vector units to spare, so scalars do the same."""
        own, rest = (block + place).load(I32), (block + 12).load(I32) >> shift
        return f.vector([own & 0x3F3F3F3F, rest & 0x0F0F0F0F | own >> 2 & 0x30303030]).view(I8)

    return [span.joined(partial(unpack, place, shift)) for place, shift in ((4, 0), (8, 4))]


def _with_minimums(span: Span, words: list[Value], top: int) -> Codes:
    scales, minimums = (part.to(I32, signed=False).to(F32) for part in _six_bit_bytes(span))
    return Codes(words, [scales * span.half(0)], top, offsets=[minimums * (span.half(2) * -1.0)])


# | d: 2 | m: 2 | s: 12 | q: 128 |
# s has a scale and a minimum of six bits for each group.
# weight = d * scale * code - m * minimum
def q4_k(span: Span) -> Codes:
    """Decode a span of Q4_K weights."""
    return _with_minimums(span, _four_bits(span, 16), top=15)


# | d: 2 | m: 2 | s: 12 | h: 32 | q: 128 |
# As Q4_K, and h has each code's fifth bit.
# weight = d * scale * code - m * minimum
def q5_k(span: Span) -> Codes:
    """Decode a span of Q5_K weights."""
    return _with_minimums(span, merged(_four_bits(span, 48), _one_bit(span, 16, to=4)), top=31)


# | q: 128 | h: 64 | s: 16 | d: 2 |
# In q, groups g and g + 2 share bytes. h has the top two bits, s a signed scale for every 16.
# weight = d * scale * (code - 32)
def q6_k(span: Span) -> Codes:
    """Decode a span of Q6_K weights."""
    low = bits(span.words(lambda g: g // 4 * 64 + g % 2 * 32, 8), lambda g: g % 4 // 2 * 4, 4)
    pairs, d = span.joined(lambda block: (block + 192).load(I8[16])), span.half(208)
    scales = [pairs.pick(range(half, pairs.type.lanes, 2)).to(F32) * d for half in (0, 1)]
    return Codes(merged(low, _two_bits(span, 128, to=4)), scales, top=63, zero=32)
