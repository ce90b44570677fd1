"""Types whose codes index a fixed table: of 16 values, or of runs of 4 or 8 (a grid)."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from noria.kernels.codebooks import codebook
from noria.kernels.cpu.decoders.span import Span, each, flags, nibbles
from noria.kernels.cpu.decoders.weights import Codes
from noria.kernels.cpu.jit.ir import F16, F32, I8, I16, I32, I64, Value
from noria.kernels.cpu.jit.vectors import FLOATS, LANES, fold, gather, translate


def _translated(span: Span, words: Sequence[Value], zero: int = 0) -> list[Value]:
    table = [int(value) + zero for value in codebook(span.kind.name)]
    return [translate(word, table) for word in nibbles(words)]


# | d: 2 | q: 16 |
# q is as in Q4_0.
# weight = d * table[code]
def iq4_nl(span: Span) -> Codes:
    """Decode a span of IQ4_NL weights."""
    return Codes(_translated(span, span.words(2, 4)), [span.half(0)], top=None)


# | d: 2 | h: 2 | s: 4 | q: 8 x 16 |
# A group's scale has four bits in s and two more in h. Its part of q is as in Q4_0.
# weight = d * (scale - 32) * table[code]
def iq4_xs(span: Span) -> Codes:
    """Decode a span of IQ4_XS weights."""
    low = span.field(I32, 4) >> each(lambda g: 4 * g) & 15
    high = span.field(I16, 2) >> each(lambda g: 2 * g) & 3
    scale = ((low | high << 4) - 32).to(F32) * span.half(0)
    return Codes(_translated(span, span.words(lambda g: 8 + 16 * g, 4)), [scale], top=None)


# | e: 1 | q: 16 |
# q is as in Q4_0. The table holds the 4-bit floats, doubled.
# weight = 2 ** (e - 128) * table[code]
def mxfp4(span: Span) -> Codes:
    """Decode a span of MXFP4 weights."""
    e = span.field(I8, 0)
    scale = (e < 2).select(e + 1 << 21, e - 1 << 23).view(F32)
    return Codes(_translated(span, span.words(1, 4), zero=12), [scale], top=24, zero=12)


# | s: 4 | q: 4 x 8 |
# Every 16 weights have an unsigned E4M3 in s, and 8 bytes of q: low nibbles first, then high ones.
# weight = s / 2 * table[code], with the table of MXFP4. An s of 127, which is NaN, counts as 0.
def nvfp4(span: Span) -> Codes:
    """Decode a span of NVFP4 weights."""
    words = _translated(span, span.words(lambda g: 4 + g % 2 * 16, 4), zero=12)
    pair = span.field(I16, lambda g: g % 2 * 2)
    bits = [s.differs(127).select(s & 127, 0) << 7 for s in (pair & 255, pair >> 8)]
    scales = [each.to(I16).view(F16).to(F32) * 128.0 for each in bits]
    return Codes([words[j] for j in (0, 1, 4, 5, 2, 3, 6, 7)], scales, top=24, zero=12)


def _entries(span: Span, indices: Sequence[Value]) -> list[Value]:
    """The eight words of each group, from its four or eight indices into the grid."""
    f, grid = span.function, codebook(span.kind.name)
    table = f.table(grid.tobytes())
    entry = I32 if grid.shape[1] == I32.bytes else I64
    if indices[0].type.lanes > LANES:
        parts = range(0, entry.bytes, I32.bytes)
        return [gather(table + at, index, entry.bytes) for index in indices for at in parts]
    words = []
    for index in indices:
        found = [table.item(entry, index.lane(g).to(I64, signed=False)) for g in range(LANES)]
        if entry == I32:
            words.append(f.vector(found))
        else:
            a, b = (f.vector([found[g + i] for i in (0, 1, 4, 5)]).view(I32) for g in (0, 2))
            words += [a.pick([i + half for i in (0, 2, 8, 10, 4, 6, 12, 14)], b) for half in (0, 1)]
    return words


def _signed(span: Span, indices: Sequence[Value], signs: Value, scales: Sequence[Value]) -> Codes:
    """Grid entries are magnitudes, and bit `i` of `signs` makes a group's weight `i` negative."""
    zero = int(codebook(span.kind.name).max())
    words = []
    for word, negative in zip(_entries(span, indices), flags(signs), strict=True):
        mask = negative.to(I8)
        words.append(((word.view(I8) ^ mask) - mask + zero).view(I32))
    return Codes(words, scales, top=2 * zero, zero=zero)


def _with_parity(sevens: Sequence[Value]) -> Value:
    """Of every eight signs seven are stored, and the last makes the count of minuses even."""
    signs = reduce(or_, [(seven & 127) << 8 * at for at, seven in enumerate(sevens)])
    parity = signs
    for distance in (4, 2, 1):
        parity ^= parity << distance
    return signs | parity & 0x80808080


def _bytes(*words: Value) -> list[Value]:
    return [word >> at & 255 for word in words for at in (0, 8, 16, 24)]


def _odd(scale: Value, d: Value) -> Value:
    return (scale * 2 + 1).to(F32) * d


def _packed_signs(span: Span, indices: Sequence[Value], word: Value, d: Value) -> Codes:
    signs = _with_parity([word >> at for at in (0, 7, 14, 21)])
    return _signed(span, indices, signs, [_odd(word >> 28, d)])


def _nibble_scales(span: Span, place: int) -> list[Value]:
    pair, d = span.field(I8, lambda g: place + g), span.half(0) * 0.125
    return [_odd(pair & 15, d), _odd(pair >> 4, d)]


# | d: 2 | 8 x (q: 4 | w: 4) |
# Each byte of q indexes 8 weights. w has 4 x 7 bits of signs, then a scale of four bits.
# weight = d / 8 * (2 * scale + 1) * sign * grid
def iq2_xxs(span: Span) -> Codes:
    """Decode a span of IQ2_XXS weights."""
    q, w = span.words(lambda g: 2 + 8 * g, 2)
    return _packed_signs(span, _bytes(q), w, span.half(0) * 0.125)


# | d: 2 | q: 32 x 2 | s: 8 |
# Each q has an index of nine bits and seven signs. s has a nibble for every 16 weights.
# weight = d / 8 * (2 * scale + 1) * sign * grid
def iq2_xs(span: Span) -> Codes:
    """Decode a span of IQ2_XS weights."""
    q = [word >> at for word in span.words(lambda g: 2 + 8 * g, 2) for at in (0, 16)]
    signs = _with_parity([part >> 9 for part in q])
    return _signed(span, [part & 511 for part in q], signs, _nibble_scales(span, 66))


def _extended(low: Sequence[Value], high: Value, count: int, stride: int) -> list[Value]:
    """Give index `i` the `count` bits of `high` at `i * stride`, above its own eight."""
    return [index | (high >> i * stride & (1 << count) - 1) << 8 for i, index in enumerate(low)]


# | d: 2 | q: 32 | signs: 32 | h: 8 | s: 8 |
# Each byte of q, with two more bits from h, indexes 8 weights. s is as in IQ2_XS.
# weight = d / 8 * (2 * scale + 1) * sign * grid
def iq2_s(span: Span) -> Codes:
    """Decode a span of IQ2_S weights."""
    low, high = _bytes(span.field(I32, lambda g: 2 + 4 * g)), span.field(I8, lambda g: 66 + g)
    signs = span.field(I32, lambda g: 34 + 4 * g)
    return _signed(span, _extended(low, high, 2, 2), signs, _nibble_scales(span, 74))


# | d: 2 | q: 64 | w: 8 x 4 |
# Each byte of q indexes 4 weights. w is as in IQ2_XXS.
# weight = d / 4 * (2 * scale + 1) * sign * grid
def iq3_xxs(span: Span) -> Codes:
    """Decode a span of IQ3_XXS weights."""
    indices = _bytes(*span.words(lambda g: 2 + 8 * g, 2))
    return _packed_signs(span, indices, span.field(I32, lambda g: 66 + 4 * g), span.half(0) * 0.25)


# | d: 2 | q: 64 | h: 8 | signs: 32 | s: 4 |
# Each byte of q, with one more bit from h, indexes 4 weights. s has a nibble for each group.
# weight = d * (2 * scale + 1) * sign * grid
def iq3_s(span: Span) -> Codes:
    """Decode a span of IQ3_S weights."""
    low, high = _bytes(*span.words(lambda g: 2 + 8 * g, 2)), span.field(I8, lambda g: 66 + g)
    scale = _odd(span.field(I32, 106) >> each(lambda g: 4 * g) & 15, span.half(0))
    return _signed(span, _extended(low, high, 1, 1), span.field(I32, lambda g: 74 + 4 * g), [scale])


def _ternary(
    span: Span, indices: Sequence[Value], lowered: Sequence[Value], scales: Sequence[Value]
) -> Codes:
    """Entries of -1, 0 and 1 are moved up by 1/8, or down where `lowered` is 1. Codes count 1/8."""
    words = []
    for j, word in enumerate(_entries(span, indices)):
        raised = ((word.view(I8) + 1).view(I32) << 3) + 0x02020202
        words.append(raised - lowered[j // 2] * 0x02020202)
    return Codes(words, [scale * 0.125 for scale in scales], top=18, zero=9)


# | d: 2 | q: 32 | h: 8 x 2 |
# Each byte of q indexes 8 weights. h has 4 x 3 more bits for them, a scale of 3 bits, and a sign.
# weight = d * (2 * scale + 1) * (grid + sign / 8)
def iq1_s(span: Span) -> Codes:
    """Decode a span of IQ1_S weights."""
    low, h = _bytes(span.field(I32, lambda g: 2 + 4 * g)), span.field(I16, lambda g: 34 + 2 * g)
    return _ternary(span, _extended(low, h, 3, 3), [h >> 15] * 4, [_odd(h >> 12 & 7, span.half(0))])


def _scattered_half(block: Value) -> Value:
    bits = fold((block + 48).load(I16[4]) >> 12 << [0, 4, 8, 12], or_)
    return block.function.value(FLOATS, bits.view(F16).to(F32))


# | q: 32 | h: 16 | s: 4 x 2 |
# A nibble of h has 3 more bits and a sign for a byte of q. Each s has 4 scales and a nibble of d.
# weight = d * (2 * scale + 1) * (grid + sign / 8)
def iq1_m(span: Span) -> Codes:
    """Decode a span of IQ1_M weights."""
    low, h = _bytes(span.field(I32, lambda g: 4 * g)), span.field(I16, lambda g: 32 + 2 * g)
    d = span.joined(_scattered_half)
    pair = span.field(I16, lambda g: 48 + g // 2 * 2) >> each(lambda g: g % 2 * 6)
    lowered = [h >> at & 1 for at in (3, 7, 11, 15)]
    scales = [_odd(pair >> at & 7, d) for at in (0, 3)]
    return _ternary(span, _extended(low, h, 3, 4), lowered, scales)
