"""Decoders of the IQ1, IQ2 and IQ3 types, whose weights are entries of a grid.

`packed_codebook` stores each entry in the form that its decoder can use most directly: a word, or
16 bits that one or two instructions widen.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.codebooks import WIDENINGS
from noria.kernels.triton.blocks import (
    NIBBLES,
    ONES,
    Group,
    Spaced,
    byte_at,
    half_at,
    locate_spaced,
    scaled,
    short_at,
    spread_bits,
    spread_pairs,
    words_at,
)
from noria.kernels.triton.tables import Table, look_up, row_word, staged
from noria.kernels.triton.words import (
    Words,
    blend,
    byte_of,
    common_bits,
    count_ones,
    funnel,
    half,
    pick_bytes,
    window,
)

_SEVEN_APART = constexpr(0x00204081)
"""Times seven bits, this puts bits 0, 4, 1, 5, 2, 6 and 3 at the bottom of successive nibbles."""
_NINE_APART = constexpr(0x08040201)
"""Times a byte, this puts bits 3, 7, 2, 6, 1, 5, 0 and 4 at the top of successive nibbles."""
_WIDEN_IQ1, _WIDEN_IQ3_S = (constexpr(WIDENINGS[name].factor) for name in ("IQ1_S", "IQ3_S"))
_SIZES = constexpr(0x33333333)
"""The bits of each nibble that give an IQ2 weight's size. The next one is its sign."""


@triton.jit
def _two_shorts(block: "Spaced", place: tensor) -> Words:
    """Four bytes from an even place. That takes fewer instructions than aligning a word."""
    moved = block[0] + place, block[1]
    return short_at(moved, 0), short_at(moved, 2)


@triton.jit
def _short_entries(lut: "Table", low: "Words", high: tensor, ROW_BYTES: constexpr) -> Words:
    """Four entries. Their indices have a byte in `low`, a word or two shorts, and one in `high`."""
    first = pick_bytes(low[0], high, 0x5140)
    second = pick_bytes(low[len(low) - 1], high, 0x7362 if len(low) == 1 else 0x7160)
    return (
        look_up(lut, first, 0, ROW_BYTES, 2), look_up(lut, first, 1, ROW_BYTES, 2),
        look_up(lut, second, 0, ROW_BYTES, 2), look_up(lut, second, 1, ROW_BYTES, 2),
    )  # fmt: skip


@triton.jit
def _iq2_codes(nibbles: tensor, group: tensor) -> Words:
    """128 plus or minus 8, 25 or 43, for each of eight nibbles."""
    # The top byte is never picked. A constant would be moved into a register before every use.
    positive, negative = 0xAB9988 | (group << 24), 0x556778
    return pick_bytes(positive, negative, nibbles), pick_bytes(positive, negative, nibbles >> 16)


# | d | 8 x (4 grid indices | 4 x 7 signs, scale:4) |
@triton.jit
def iq2_xxs(row: "tensor | Spaced", group: tensor, lut: "Table") -> Group:
    """Decode a group of IQ2_XXS weights. Their signs are looked up in the grid's spare bits."""
    block, sub = locate_spaced(row, group, 66)
    # With these three words, and not the next three, a warp's four blocks use different L1 banks.
    before = block[0] + sub * 8
    cover, bits = words_at((before & -4, block[1]), 0, 3, 4), (before.to(tl.uint32) & 2) * 8 + 16
    indices, rest = window(cover[0], cover[1], bits), window(cover[1], cover[2], bits)
    codes = ()
    for i in tl.static_range(4):
        entry, signs = row_word(lut, indices, i, 4), row_word(lut, rest << i, i, 4)
        codes += _iq2_codes(blend(entry, signs, _SIZES), group)
    return codes, (scaled(half_at(block, 0), rest >> 28, None, 1 / 4, 1 / 8),), ()


# | d | 32 x (grid index:9, signs:7) | 16 x scale:4 |
@triton.jit
def iq2_xs(row: "tensor | Spaced", group: tensor, lut: "Table") -> Group:
    """Decode a group of IQ2_XS weights. Their signs are looked up in the grid's spare bits."""
    block, sub = locate_spaced(row, group, 74)
    words = words_at(block, sub * 8 + 2, 2, 2)
    codes = ()
    for i in tl.static_range(4):
        entry = look_up(lut, words[i // 2] & 0x01FF01FF, i % 2, 8, 4)
        signs = row_word(lut, words[i // 2], 1 + i % 2 * 2, 8)
        codes += _iq2_codes(blend(entry, signs, _SIZES), group)
    d, both = half_at(block, 0), byte_at(block, sub + 66)
    return codes, (scaled(d, both, 15, 1 / 4, 1 / 8), scaled(d, both, 240, 1 / 64, 1 / 8)), ()


# | d | 32 grid indices | 256 signs | 32 x two more index bits | 16 x scale:4 |
@triton.jit
def iq2_s(row: "tensor | Spaced", group: tensor, lut: "Table", IN_ORDER: constexpr = True) -> Group:
    """Decode a group of IQ2_S weights. Unless `IN_ORDER`, they come as in `even_pairs_first`."""
    block, sub = locate_spaced(row, group, 82)
    low, signs = _two_shorts(block, sub * 4 + 2), _two_shorts(block, sub * 4 + 34)
    entries = _short_entries(lut, low, spread_pairs(byte_at(block, sub + 66)), 8)
    codes, pair_signs = (), 0x44400400 | (sub & 3)  # Not a constant, as in `_iq2_codes`.
    for i in tl.static_range(2):
        sizes = entries[2 * i] + entries[2 * i + 1] * 0x10000
        even = blend(sizes, pick_bytes(pair_signs, 0, signs[i] & 0x3333), _SIZES)
        odd = blend(sizes >> 2, pick_bytes(pair_signs, 0, signs[i] >> 2 & 0x3333), _SIZES)
        if IN_ORDER:
            even, odd = pick_bytes(even, odd, 0x5140), pick_bytes(even, odd, 0x7362)
        codes += _iq2_codes(even, group) + _iq2_codes(odd, group)
    d, both = half_at(block, 0), byte_at(block, sub + 74)
    return codes, (scaled(d, both, 15, 1 / 4, 1 / 8), scaled(d, both, 240, 1 / 64, 1 / 8)), ()


@triton.jit
def even_pairs_first(pairs: "Words") -> Words:
    """A group's 16 pairs, with the even ones of each half before its odd ones. This is free."""
    reordered = ()
    for i in tl.static_range(16):
        reordered += (pairs[i // 8 * 8 + i % 4 * 2 + i // 4 % 2],)
    return reordered


# | d | 64 grid indices | 8 x (4 x 7 signs, scale:4) |
@triton.jit
def iq3_xxs(row: "tensor | Spaced", group: tensor, lut: "Table") -> Group:
    """Decode a group of IQ3_XXS weights. An eighth sign makes the number of negatives even."""
    block, sub = locate_spaced(row, group, 98)
    low, halves = words_at(block, sub * 8 + 2, 2, 2), _two_shorts(block, sub * 4 + 66)
    rest = pick_bytes(halves[0], halves[1], 0x5410)
    codes = ()
    for i in tl.static_range(8):
        seven = (rest >> (i // 2 * 7)) & 127
        if i % 2 == 0:
            signs = seven * (_SEVEN_APART << 7)
        else:
            signs = funnel(
                seven * (_SEVEN_APART << 4), count_ones(seven), tl.full((), 1, tl.uint32)
            )
        entry = row_word(lut, low[i // 4], i % 4, 4)
        codes += (entry - 2 * common_bits(entry, pick_bytes(signs, 0, 0xBA98), 0x7F7F7F7F),)
    return codes, (scaled(half_at(block, 0), rest >> 28, None, 1 / 2, 1 / 4),), ()


# | d | 64 grid indices | their ninth bits | 256 signs | 8 x scale:4 |
@triton.jit
def iq3_s(row: "tensor | Spaced", group: tensor, lut: "Table") -> Group:
    """Decode a group of IQ3_S weights. Codes are even, so flipping four bits negates a weight."""
    block, sub = locate_spaced(row, group, 110)
    low, signs = words_at(block, sub * 8 + 2, 2, 2), _two_shorts(block, sub * 4 + 74)
    high = byte_at(block, sub + 66)
    entries = _short_entries(lut, low[:1], spread_bits(high), 4)
    entries += _short_entries(lut, low[1:], spread_bits(high >> 4), 4)
    codes = ()
    for i in tl.static_range(8):
        tops = byte_of(signs[i // 4], i // 2 % 2) * (_NINE_APART << (4 - i % 2 * 4))
        codes += (((entries[i] * _WIDEN_IQ3_S) ^ pick_bytes(tops, 0, 0x89AB)) & 0x1E1E1E1E,)
    scale = byte_at(block, (sub >> 1) + 106) >> ((sub & 1) * 4)
    return codes, (scaled(half_at(block, 0), scale, 15, 2.0, 1.0),), ()


@triton.jit
def _shifted_ternary(entry: tensor, step: tensor) -> Words:
    """Eight of -1, 0 and 1, moved by an eighth; in eighths, plus 9. `step` is 2 for upwards."""
    return (entry * _WIDEN_IQ1 & 0x18181818) | step, (entry * (_WIDEN_IQ1 >> 2) & 0x18181818) | step


# | d | 32 grid indices | 8 x (4 x three more index bits, scale:3, direction:1) |
@triton.jit
def iq1_s(row: "tensor | Spaced", group: tensor, lut: "Table") -> Group:
    """Decode a group of IQ1_S weights."""
    block, sub = locate_spaced(row, group, 50)
    low, rest = _two_shorts(block, sub * 4 + 2), short_at(block, sub * 2 + 34)
    halves = pick_bytes(rest, rest >> 6, 0x5410)
    entries = _short_entries(lut, low, blend(halves, halves << 5, 0x00FF00FF) & 0x07070707, 16)
    step = ~pick_bytes(rest, 0, 0x9999) & (2 * ONES)
    codes = ()
    for i in tl.static_range(4):
        codes += _shifted_ternary(entries[i], step)
    return codes, (scaled(half_at(block, 0), rest, 0x7000, 1 / 16384, 1 / 8),), ()


# | 32 grid indices | 32 x (three more index bits, direction:1) |
# | 4 x (4 x scale:3, a nibble of d) |
@triton.jit
def iq1_m(row: "tensor | Spaced", group: tensor, lut: "Table") -> Group:
    """Decode a group of IQ1_M weights."""
    block, sub = locate_spaced(row, group, 56)
    low, rest = words_at(block, sub * 4, 1, 4), short_at(block, sub * 2 + 32)
    nibbles = pick_bytes(rest, rest >> 4, 0x5140)
    entries = _short_entries(lut, low, nibbles & 0x07070707, 16)
    codes, steps = (), blend(0, 2 * ONES, nibbles >> 2)
    for i in tl.static_range(4):
        codes += _shifted_ternary(entries[i], pick_bytes(steps, 0, 0x1111 * i))
    a, b = words_at(block, 48, 2, 8)
    tops = pick_bytes(a, b, 0x7531)
    d = half(pick_bytes(blend(tops >> 4, tops >> 8, NIBBLES), 0, 0x20))
    both = pick_bytes(a, b, (sub >> 1) * 0x22 + 0x10) >> ((sub & 1) * 6)
    return codes, (scaled(d, both, 7, 1 / 4, 1 / 8), scaled(d, both, 56, 1 / 32, 1 / 8)), ()


@triton.jit
def staged_grid(lut: tensor, lane: tensor, DECODE: constexpr) -> Table:
    """What `DECODE` should take for `lut`: its grid in shared memory, if it has one."""
    if iq2_xxs == DECODE or iq3_xxs == DECODE or iq3_s == DECODE:
        table = staged(lut, lane, 4)
    elif iq2_xs == DECODE or iq2_s == DECODE:
        table = staged(lut, lane, 8)
    elif iq1_s == DECODE or iq1_m == DECODE:
        table = staged(lut, lane, 16)
    else:
        table = lut
    return table
