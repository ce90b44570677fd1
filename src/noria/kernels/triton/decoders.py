"""One decoder for each tensor type. Those of the types with a grid are in `grids.py`.

`decoder(row, group, lut)` decodes weights `32 * group` to `32 * group + 31` of the matrix row at
the address `row`; `lut` is the address of the type's `packed_codebook`. The types in
`tiles.TALL_TYPES` also take a `Spaced` address, and a grid in shared memory.
It returns `(codes, scales, mins)`:

    weight = (code - zero) * scale - min

`codes` is eight words of four unsigned bytes. `scales` has one entry for the group, or one for
each half of it; so has `mins`, unless it is empty. `zero` is in the type's row of `DECODERS`.
A float type has no scales, and its codes are the 32 weights themselves.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.formats.tensor_types import EXL2_ENTRY_BYTES
from noria.kernels.triton.blocks import (
    NIBBLES,
    ONES,
    PAIRS,
    SIGNS,
    Group,
    Spaced,
    half_at,
    locate,
    locate_spaced,
    scaled,
    short_at,
    spread_bits,
    spread_pairs,
    words_at,
)
from noria.kernels.triton.grids import iq1_m, iq1_s, iq2_s, iq2_xs, iq2_xxs, iq3_s, iq3_xxs
from noria.kernels.triton.words import (
    Words,
    blend,
    byte_of,
    funnel,
    half,
    load_byte,
    load_short,
    load_words,
    pick_bytes,
    window,
)

ENTRY_BYTES = constexpr(EXL2_ENTRY_BYTES)


@triton.jit
def f32(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of F32 weights."""
    words = load_words(row + group * 128, 32, 16)
    return [word.to(tl.float32, bitcast=True) for word in words], (), ()


@triton.jit
def f16(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of F16 weights."""
    words = load_words(row + group * 64, 16, 16)
    values = ()
    for i in tl.static_range(16):
        values += (half(words[i]), half(words[i] >> 16))
    return values, (), ()


@triton.jit
def bf16(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of BF16 weights."""
    words = load_words(row + group * 64, 16, 16)
    bits = ()
    for i in tl.static_range(16):
        bits += (words[i] << 16, words[i] & 0xFFFF0000)
    return [word.to(tl.float32, bitcast=True) for word in bits], (), ()


@triton.jit
def _widened_e4m3(two: tensor) -> tensor:
    """From E4M3 in bytes 1 and 3, two fp16 of a 256th of their size. All ones stays NaN."""
    sizes = (two >> 1) & 0x3F803F80
    return (two & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000)


# | sign:1, exponent:4, mantissa:3 |
@triton.jit
def f8_e4m3(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of F8_E4M3 weights."""
    words = load_words(row + group * 32, 8, 16)
    values = ()
    for i in tl.static_range(8):
        even, odd = _widened_e4m3(words[i] << 8), _widened_e4m3(words[i])
        values += (half(even), half(odd), half(even >> 16), half(odd >> 16))
    return [value * 256 for value in values], (), ()


@triton.jit
def _split_nibbles(words: "Words") -> Words:
    return [word & NIBBLES for word in words] + [(word >> 4) & NIBBLES for word in words]


@triton.jit
def _with_fifth_bits(codes: "Words", bits: tensor) -> Words:
    whole = ()
    for i in tl.static_range(8):
        whole += (codes[i] | (spread_bits(bits >> (4 * i)) << 4),)
    return whole


# | d | a bit for each of 128 weights, set where it is positive |
@triton.jit
def q1_0(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q1_0 weights."""
    block = row + (group >> 2) * 18
    bits = load_words(block + 2 + (group & 3) * 4, 1, 2)[0]
    codes = ()
    for i in tl.static_range(8):
        codes += (spread_bits(bits >> (4 * i)) << 1,)
    return codes, (half(load_short(block)),), ()


# | d | two bits for each of 64 weights, in order |
@triton.jit
def q2_0(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q2_0 weights."""
    block = row + (group >> 1) * 18
    words = load_words(block + 2 + (group & 1) * 8, 2, 2)
    codes = ()
    for i in tl.static_range(8):
        codes += (spread_pairs(byte_of(words[i // 4], i % 4)),)
    return codes, (half(load_short(block)),), ()


# | d | 16 bytes: weights 0-15 in the low nibbles, 16-31 in the high |
@triton.jit
def q4_0(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q4_0 weights."""
    block = row + group * 18
    return _split_nibbles(load_words(block + 2, 4, 2)), (half(load_short(block)),), ()


# | d | m | nibbles as in Q4_0 |
@triton.jit
def q4_1(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q4_1 weights."""
    words = load_words(row + group * 20, 5, 4)
    return _split_nibbles(words[1:]), (half(words[0]),), (-half(words[0] >> 16),)


# | d | 32 fifth bits | nibbles as in Q4_0 |
@triton.jit
def q5_0(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q5_0 weights."""
    words = load_words(row + group * 22 + 2, 6, 2)
    codes = _with_fifth_bits(_split_nibbles(words[1:5]), words[0])
    return codes, (half(load_short(row + group * 22)),), ()


# | d | m | 32 fifth bits | nibbles as in Q4_0 |
@triton.jit
def q5_1(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q5_1 weights."""
    words = load_words(row + group * 24, 6, 8)
    codes = _with_fifth_bits(_split_nibbles(words[2:]), words[1])
    return codes, (half(words[0]),), (-half(words[0] >> 16),)


# | d | 32 signed bytes |
@triton.jit
def q8_0(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q8_0 weights."""
    block = row + group * 34
    return [word ^ SIGNS for word in load_words(block + 2, 8, 2)], (half(load_short(block)),), ()


# | 16 x (min:4, scale:4) | 2 x 32 bytes, each byte with 2 bits of four groups | d | dmin |
@triton.jit
def q2_k(row: "tensor | Spaced", group: tensor, lut: tensor) -> Group:
    """Decode a group of Q2_K weights."""
    block, sub = locate_spaced(row, group, 84)
    words = words_at(block, (sub >> 2) * 32 + 16, 8, 4)
    packed, factors = short_at(block, sub * 2), words_at(block, 80, 1, 4)[0]
    d, dmin = half(factors), half(factors >> 16)
    return (
        [(word >> ((sub & 3) * 2)) & PAIRS for word in words],
        (d * (packed & 15), d * ((packed >> 8) & 15)),
        (dmin * ((packed >> 4) & 15), dmin * (packed >> 12)),
    )


# | 32 bytes: third bit of each group | 64 bytes as in Q2_K |
# | 8 bytes: low nibbles of 16 scales | 4 bytes: their high pairs | d |
@triton.jit
def q3_k(row: "tensor | Spaced", group: tensor, lut: tensor) -> Group:
    """Decode a group of Q3_K weights."""
    block, sub = locate_spaced(row, group, 110)
    # Each third bit is first put above its pair. One shift then aligns the words and the codes.
    start, pair_bit = (block[0] & -8, block[1]), (sub & 3).to(tl.uint32) * 2
    high, low = words_at(start, 0, 10, 8), words_at(start, (sub >> 2) * 32 + 32, 10, 8)
    bits, pairs_mask = block[0].to(tl.uint32) * 8 + pair_bit, tl.cast(PAIRS, tl.uint32) << pair_bit
    joined, cover, codes = (), (), ()
    for i in tl.static_range(10):
        thirds = window(high[i - 1 if i else 0], high[i], sub + 30 - pair_bit)
        joined += (blend(low[i], thirds, pairs_mask),)
    for i in tl.static_range(9):
        cover += (tl.where((bits & 32) != 0, joined[i + 1], joined[i]),)
    for i in tl.static_range(8):
        codes += (funnel(cover[i], cover[i + 1], bits) & 0x07070707,)
    nibbles = short_at(block, (sub & 3) * 2 + 96) >> (sub & 4)
    pairs = short_at(block, (sub & 1) * 2 + 104) >> (sub & 6)
    both, d = blend(nibbles, pairs << 4, NIBBLES), half_at(block, 108)
    return codes, (scaled(d, both, 0x3F, 1.0, -32.0), scaled(d, both, 0x3F00, 1 / 256, -32.0)), ()


# | d | dmin | scales 0-3 | mins 0-3 | low nibbles of scales and mins 4-7 |
# The top two bits of the first eight of those bytes complete scales and mins 4-7.
@triton.jit
def _scale_and_min(block: tensor, sub: tensor) -> tuple[Words, Words]:
    factors, scales, mins, rest = load_words(block, 4, 16)
    scales = tl.where(sub < 4, scales, (rest & NIBBLES) | ((scales >> 2) & 0x30303030))
    mins = tl.where(sub < 4, mins, ((rest >> 4) & NIBBLES) | ((mins >> 2) & 0x30303030))
    shift = (sub & 3) * 8
    return (
        (half(factors) * ((scales >> shift) & 63),),
        (half(factors >> 16) * ((mins >> shift) & 63),),
    )


# | 16 bytes of scales | 4 x 32 bytes: an even group in the low nibbles, the next in the high |
@triton.jit
def q4_k(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q4_K weights."""
    block, sub = locate(row, group, 144)
    words = load_words(block + 16 + (sub >> 1) * 32, 8, 16)
    scales, mins = _scale_and_min(block, sub)
    return [(word >> ((sub & 1) * 4)) & NIBBLES for word in words], scales, mins


# | 16 bytes of scales | 32 bytes: fifth bit of each group | nibbles as in Q4_K |
@triton.jit
def q5_k(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q5_K weights."""
    block, sub = locate(row, group, 176)
    high, low = load_words(block + 16, 8, 16), load_words(block + 48 + (sub >> 1) * 32, 8, 16)
    codes = ()
    for i in tl.static_range(8):
        codes += (((low[i] >> ((sub & 1) * 4)) & NIBBLES) | (((high[i] >> sub) & ONES) << 4),)
    scales, mins = _scale_and_min(block, sub)
    return codes, scales, mins


# | 2 x 64 bytes: two groups in the low nibbles, the next two in the high |
# | 2 x 32 bytes: high pairs of four groups | 16 signed scales | d |
@triton.jit
def q6_k(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of Q6_K weights."""
    block, sub = locate(row, group, 210)
    low = load_words(block + (sub >> 2) * 64 + (sub & 1) * 32, 8, 2)
    high = load_words(block + 128 + (sub >> 2) * 32, 8, 2)
    codes = ()
    for i in tl.static_range(8):
        nibbles = (low[i] >> ((sub & 2) * 2)) & NIBBLES
        codes += (nibbles | (((high[i] >> ((sub & 3) * 2)) & PAIRS) << 4),)
    both, d = load_short(block + 192 + sub * 2), half(load_short(block + 208))
    return codes, (d * both.to(tl.int8), d * (both >> 8).to(tl.int8)), ()


@triton.jit
def _look_up_nibbles(words: "Words", lut: tensor, FIRST_SIGN: constexpr) -> Words:
    """As `_split_nibbles`, with each nibble replaced by its signed value, plus 128.

    The table holds sizes: eight of values with `FIRST_SIGN`, then eight with the other sign. All
    are under 128, so `pick_bytes` gives 0 for a nibble that belongs to the other eight.
    """
    table = load_words(lut + tl.zeros_like(words[0]), 4, 16)
    low, high = (), ()
    for i in tl.static_range(4):
        values = ()
        for shift in tl.static_range(0, 32, 16):
            first = pick_bytes(table[0], table[1], words[i] >> shift)
            second = pick_bytes(table[2], table[3], (words[i] ^ 0x88888888) >> shift)
            values += ((first - second if FIRST_SIGN > 0 else second - first) + SIGNS,)
        low += (pick_bytes(values[0], values[1], 0x6420),)
        high += (pick_bytes(values[0], values[1], 0x7531),)
    return low + high


# | d | nibbles as in Q4_0, which index the codebook |
@triton.jit
def iq4_nl(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of IQ4_NL weights."""
    block = row + group * 18
    return _look_up_nibbles(load_words(block + 2, 4, 2), lut, -1), (half(load_short(block)),), ()


# | d | high pairs of 8 scales | their low nibbles | 8 x nibbles as in IQ4_NL |
@triton.jit
def iq4_xs(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of IQ4_XS weights."""
    block, sub = locate(row, group, 136)
    first, nibbles = load_words(block, 2, 8)
    scale = ((nibbles >> (sub * 4)) & 15) | (((first >> (16 + sub * 2)) & 3) << 4)
    codes = _look_up_nibbles(load_words(block + 8 + sub * 16, 4, 8), lut, -1)
    return codes, (half(first) * (scale.to(tl.int32) - 32),), ()


# | exponent of a power of two | nibbles as in IQ4_NL; the codebook holds doubled values |
@triton.jit
def mxfp4(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of MXFP4 weights."""
    block = row + group * 17
    power = tl.maximum(load_byte(block) << 23, 0x00400000).to(tl.float32, bitcast=True)
    return _look_up_nibbles(load_words(block + 1, 4, 1), lut, 1), (power * 0.5,), ()


# | 4 unsigned E4M3 scales, of which NaN counts as 0 |
# | 4 x 8 bytes: 8 weights in the low nibbles, the next 8 in the high; the codebook is MXFP4's |
@triton.jit
def nvfp4(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of NVFP4 weights."""
    block = row + (group >> 1) * 36
    both = load_short(block + (group & 1) * 2)
    scales = [tl.where(s == 127, 0.0, half((s & 127) << 7) * 128) for s in (both & 255, both >> 8)]
    codes = _look_up_nibbles(load_words(block + 4 + (group & 1) * 16, 4, 4), lut, 1)
    return codes[:2] + codes[4:6] + codes[2:4] + codes[6:], scales, ()


@triton.jit
def _eight_codes(pair: tensor, shift: tensor, bits: tensor) -> Words:
    """Eight codes of any width from bit `shift` of a 64-bit number on, in bytes around 128."""
    twos = ()
    for i in tl.static_range(4):
        twos += ((pair >> (shift + 2 * i * bits)).to(tl.uint32),)
    even, lift = (0x00010001 << bits) - 0x00010001, 256 >> bits
    to_128 = SIGNS - (ONES << (bits - 1))
    codes = ()
    for i in tl.static_range(0, 4, 2):
        four = pick_bytes(twos[i], twos[i + 1], 0x5410)
        codes += (((four & even) | ((four * lift) & (even << 8))) + to_128,)
    return codes


# `EXL2` in `formats/tensor_types.py` has the layout. Eight codes take `bits` bytes, and lie within
# two words at any width. So there is no branch, and a warp's groups may differ in their widths.
@triton.jit
def exl2(row: tensor, group: tensor, lut: tensor) -> Group:
    """Decode a group of EXL2 weights, in the matrix's own order. `lut` is the matrix's address."""
    first, nibbles, factor, both = load_words(lut + group * ENTRY_BYTES, 4, 16)
    bits, stride = both & 15, (both >> 4) << 4
    codes = ()
    for i in tl.static_range(4):
        word = i * bits >> 2
        low = load_words(row + (first + word * stride), 1, 4)[0]
        high = load_words(row + (first + tl.minimum(word + 1, bits - 1) * stride), 1, 4)[0]
        codes += _eight_codes((high.to(tl.uint64) << 32) | low, (i * bits & 3) * 8, bits)
    nibble_bit = (row - lut).to(tl.uint32)  # An output takes 4 bytes of a row, and 4 bits here.
    root = ((load_byte(lut + (nibbles + (nibble_bit >> 3))) >> (nibble_bit & 4)) & 15) + 1
    scale = (root * root).to(tl.float32) * factor.to(tl.float32, bitcast=True)
    return codes, (scale.to(tl.float16).to(tl.float32),), ()


@triton.jit
def exl2_columns(matrix: tensor, groups: tensor, places: tensor) -> tensor:
    """The activations' columns at these places of an EXL2 matrix's order."""
    order = (matrix + groups * ENTRY_BYTES).to(tl.pointer_type(tl.uint16))
    return tl.load(order + places, places < groups * 32, 0).to(tl.int32)


class Decoder(NamedTuple):
    """A type's decoding function, and the code that stands for zero."""

    decode: Any
    zero: int = 0


DECODERS = {
    "F32": Decoder(f32),
    "F16": Decoder(f16),
    "BF16": Decoder(bf16),
    "F8_E4M3": Decoder(f8_e4m3),
    "Q1_0": Decoder(q1_0, 1),
    "Q2_0": Decoder(q2_0, 1),
    "Q4_0": Decoder(q4_0, 8),
    "Q4_1": Decoder(q4_1),
    "Q5_0": Decoder(q5_0, 16),
    "Q5_1": Decoder(q5_1),
    "Q8_0": Decoder(q8_0, 128),
    "Q2_K": Decoder(q2_k),
    "Q3_K": Decoder(q3_k, 4),
    "Q4_K": Decoder(q4_k),
    "Q5_K": Decoder(q5_k),
    "Q6_K": Decoder(q6_k, 32),
    "IQ4_NL": Decoder(iq4_nl, 128),
    "IQ4_XS": Decoder(iq4_xs, 128),
    "MXFP4": Decoder(mxfp4, 128),
    "NVFP4": Decoder(nvfp4, 128),
    "IQ2_XXS": Decoder(iq2_xxs, 128),
    "IQ2_XS": Decoder(iq2_xs, 128),
    "IQ2_S": Decoder(iq2_s, 128),
    "IQ3_XXS": Decoder(iq3_xxs, 128),
    "IQ3_S": Decoder(iq3_s, 15),
    "IQ1_S": Decoder(iq1_s, 9),
    "IQ1_M": Decoder(iq1_m, 9),
    "EXL2": Decoder(exl2, 128),
}
