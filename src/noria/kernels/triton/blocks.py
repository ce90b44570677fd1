"""What the decoders of all types share. `decoders.py` describes a decoder."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.triton.words import Words, blend, load_byte, load_half, load_short, load_words

Group: TypeAlias = "tuple[Words, Words, Words]"
Spaced: TypeAlias = "tuple[tensor, tensor]"
"""Addresses as one start, and distances from it that are multiples of 8.

Where a thread's rows lie at constant distances, it works out each place in a block only once.
"""
NIBBLES = constexpr(0x0F0F0F0F)
PAIRS = constexpr(0x03030303)
ONES = constexpr(0x01010101)
SIGNS = constexpr(0x80808080)


@triton.jit
def locate(row: tensor, group: tensor, BLOCK_BYTES: constexpr) -> Words:
    """The block of 256 weights that holds a group, and the group's number in it."""
    return row + (group >> 3) * BLOCK_BYTES, group & 7


@triton.jit
def locate_spaced(
    row: "tensor | Spaced", group: tensor, BLOCK_BYTES: constexpr
) -> tuple[Spaced, tensor]:
    """As `locate`, for the types that have tall tiles. The functions below read such a block."""
    if isinstance(row, tl.tensor):
        first, distances = row, 0
    else:
        first, distances = row
    block, sub = locate(first, group, BLOCK_BYTES)
    return (block, distances), sub


@triton.jit
def byte_at(block: "Spaced", place: tensor) -> tensor:
    """One unsigned byte of a block."""
    return load_byte(block[0] + place + block[1])


@triton.jit
def short_at(block: "Spaced", place: tensor) -> tensor:
    """Two bytes from an even place in a block."""
    return load_short(block[0] + place + block[1])


@triton.jit
def half_at(block: "Spaced", place: tensor) -> tensor:
    """An fp16 from an even place in a block, as fp32."""
    return load_half(block[0] + place + block[1])


@triton.jit
def words_at(block: "Spaced", place: tensor, COUNT: constexpr, ALIGNMENT: constexpr) -> Words:
    """Words of a block, from an address that is a multiple of `ALIGNMENT`."""
    return load_words(block[0] + place, COUNT, ALIGNMENT, block[1])


@triton.jit
def scaled(d: tensor, word: tensor, MASK: constexpr, STEP: constexpr, START: constexpr) -> tensor:
    """`d * ((word & MASK) * STEP + START)`. A `MASK` of None takes all of a small word.

    The fp32 with the bits 0x4B00nnnn is 2^23 + nnnn, so no conversion instruction is needed.
    """
    bits = blend(word, 0x4B000000, MASK) if MASK else word | 0x4B000000
    return d * (bits.to(tl.float32, bitcast=True) * STEP + (START - 2**23 * STEP))


@triton.jit
def spread_bits(bits: tensor) -> tensor:
    """The low four bits, each as the low bit of a byte."""
    return ((bits & 15) * 0x00204081) & ONES


@triton.jit
def spread_pairs(byte: tensor) -> tensor:
    """The four pairs of bits in a byte, each as the low bits of a byte."""
    twice = byte * 0x1001
    return (twice | (twice << 6)) & PAIRS
