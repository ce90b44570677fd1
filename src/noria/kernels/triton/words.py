"""Single machine instructions on 32-bit words, each with a plain twin for Triton's interpreter.

The product kernels give every thread whole groups of weights, and hold a group as a tuple of
words. Loading through these helpers keeps Triton from spreading a group over several threads.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr, tensor

INTERPRETED = constexpr(bool(triton.knobs.runtime.interpret))
Words: TypeAlias = "tuple[tensor, ...]"  # Triton takes an unquoted alias for a foreign function.


@triton.jit
def _load_vector(address: tensor, COUNT: constexpr) -> Words:
    if INTERPRETED:
        pointer = address.to(tl.pointer_type(tl.uint32))
        words = ()
        for i in tl.static_range(COUNT):
            words += (tl.load(pointer + i),)
    elif COUNT == 4:
        words = tl.inline_asm_elementwise(
            "ld.global.nc.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];",
            "=r,=r,=r,=r,l", [address], (tl.uint32, tl.uint32, tl.uint32, tl.uint32), True, 1,
        )  # fmt: skip
    elif COUNT == 2:
        words = tl.inline_asm_elementwise(
            "ld.global.nc.L2::256B.v2.b32 {$0, $1}, [$2];",
            "=r,=r,l", [address], (tl.uint32, tl.uint32), True, 1,
        )  # fmt: skip
    else:
        words = (
            tl.inline_asm_elementwise(
                "ld.global.nc.b32 $0, [$1];", "=r,l", [address], tl.uint32, True, 1
            ),
        )
    return words


@triton.jit
def _load_aligned(address: tensor, COUNT: constexpr, STEP: constexpr) -> Words:
    words = ()
    for i in tl.static_range(0, COUNT, STEP):
        words += _load_vector(address + 4 * i, STEP)
    return words


@triton.jit
def _load_if(address: tensor, is_needed: tensor) -> tensor:
    """A word, or anything where `is_needed` is 0. Lanes that stay out cause no bank conflicts."""
    if INTERPRETED:
        return tl.load(address.to(tl.pointer_type(tl.uint32)), is_needed != 0, 0xDEADBEEF)
    return tl.inline_asm_elementwise(
        "{ .reg .pred needs; setp.ne.b32 needs, $2, 0; @needs ld.global.nc.b32 $0, [$1]; }",
        "=r,l,r", [address, is_needed], tl.uint32, True, 1,
    )  # fmt: skip


@triton.jit
def window(low: tensor, high: tensor, bits: tensor) -> tensor:
    """The word that starts at bit `bits` of `high:low`, with zeros above those."""
    return (((high.to(tl.uint64) << 32) | low) >> bits).to(tl.uint32)


@triton.jit
def funnel(low: tensor, high: tensor, bits: tensor) -> tensor:
    """The word that starts at bit `bits % 32` of `high:low`."""
    if INTERPRETED:
        return window(low, high, bits & 31)
    return tl.inline_asm_elementwise(
        "shf.r.wrap.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, bits], tl.uint32, True, 1
    )


@triton.jit
def load_words(
    address: tensor, COUNT: constexpr, ALIGNMENT: constexpr, further: tensor = 0
) -> Words:
    """`COUNT` words from a multiple of `ALIGNMENT`, by the widest loads that this allows.

    `further` is added to the address. It is a multiple of 8, so it has no part in aligning words.
    """
    if ALIGNMENT >= 4:
        words = _load_aligned(address + further, COUNT, min(ALIGNMENT // 4, COUNT))
    else:
        bits = address.to(tl.uint32) * 8
        if COUNT >= 4:
            loaded = _load_aligned((address & -8) + further, COUNT + 2, 2)
            cover = ()
            for i in tl.static_range(COUNT + 1):
                cover += (tl.where((bits & 32) != 0, loaded[i + 1], loaded[i]),)
        else:
            start = (address & -4) + further
            cover = _load_aligned(start, COUNT, 1) + (_load_if(start + 4 * COUNT, bits & 31),)
        words = ()
        for i in tl.static_range(COUNT):
            words += (funnel(cover[i], cover[i + 1], bits),)
    return words


@triton.jit
def prefetch(address: tensor) -> None:
    """Ask for the memory at an address to be brought to the L2 cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [address], tl.uint32, False, 1
        )


@triton.jit
def load_byte(address: tensor) -> tensor:
    """One unsigned byte, widened to a word."""
    if INTERPRETED:
        return tl.load(address.to(tl.pointer_type(tl.uint8))).to(tl.uint32)
    return tl.inline_asm_elementwise(
        "ld.global.nc.u8 $0, [$1];", "=r,l", [address], tl.uint32, True, 1
    )


@triton.jit
def load_short(address: tensor) -> tensor:
    """One unsigned 16-bit number from an even address, widened to a word."""
    if INTERPRETED:
        return tl.load(address.to(tl.pointer_type(tl.uint16))).to(tl.uint32)
    return tl.inline_asm_elementwise(
        "ld.global.nc.u16 $0, [$1];", "=r,l", [address], tl.uint32, True, 1
    )


@triton.jit
def store_words(address: tensor, words: "Words") -> None:
    """Store four words at a multiple of 16."""
    if INTERPRETED:
        for i in tl.static_range(4):
            tl.store(address.to(tl.pointer_type(tl.uint32)) + i, words[i])
    else:
        tl.inline_asm_elementwise(
            "st.global.v4.b32 [$1], {$2, $3, $4, $5};",
            "=r,l,r,r,r,r", [address, words[0], words[1], words[2], words[3]], tl.int32, False, 1,
        )  # fmt: skip


@triton.jit
def store_float(address: tensor, value: tensor, stores: tensor, adds: tensor) -> None:
    """Store an fp32 where `stores` is true, added to the one there if `adds` is not 0.

    For `tl.store`, Triton would first move scattered values between warps, with barriers.
    """
    if INTERPRETED:
        pointer = address.to(tl.pointer_type(tl.float32))
        tl.store(pointer, value + tl.load(pointer, stores.to(tl.int32) * adds != 0, 0.0), stores)
    else:
        tl.inline_asm_elementwise(
            """{ .reg .pred stores, adds; .reg .f32 old;
                setp.ne.b32 stores, $3, 0; setp.ne.and.b32 adds, $4, 0, stores;
                mov.f32 old, 0.0; @adds ld.global.f32 old, [$1];
                add.f32 old, old, $2; @stores st.global.f32 [$1], old; }""",
            "=r,l,f,r,r", [address, value, stores.to(tl.int32), tl.cast(adds, tl.int32)],
            tl.int32, False, 1,
        )  # fmt: skip


@triton.jit
def half(word: tensor) -> tensor:
    """The fp16 in the low 16 bits."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_half(address: tensor) -> tensor:
    """One fp16 from an even address, as fp32. LLVM would first pack two of them into a word."""
    if INTERPRETED:
        return half(load_short(address))
    return tl.inline_asm_elementwise(
        "{ .reg .b16 h; ld.global.nc.b16 h, [$1]; cvt.f32.f16 $0, h; }",
        "=r,l", [address], tl.float32, True, 1,
    )  # fmt: skip


@triton.jit
def pick_bytes(low: tensor, high: tensor, selector: tensor) -> tensor:
    """Byte `i` of the result is the byte of `high:low` that nibble `i` of `selector` names.

    A nibble of 8 or more names the same bytes, but gives eight copies of that byte's top bit.
    """
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    selector = tl.cast(selector, tl.uint32)
    if INTERPRETED:
        both = (high.to(tl.uint64) << 32) | low
        picked = tl.zeros_like(low)
        for i in tl.static_range(4):
            nibble = selector >> (4 * i)
            byte = ((both >> ((nibble & 7) * 8)) & 255).to(tl.uint32)
            picked |= tl.where((nibble & 8) != 0, (byte >> 7) * 255, byte) << (8 * i)
        return picked
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
    )


@triton.jit
def byte_of(word: tensor, INDEX: constexpr) -> tensor:
    """One unsigned byte of a word."""
    if INTERPRETED:
        return (word >> (8 * INDEX)) & 255
    return pick_bytes(word, 0, 0x4440 + INDEX)


@triton.jit
def blend(chosen: tensor, other: tensor, mask: tensor) -> tensor:
    """The bits of `chosen` where `mask` has ones, and elsewhere those of `other`."""
    chosen, other = tl.cast(chosen, tl.uint32), tl.cast(other, tl.uint32)
    mask = tl.cast(mask, tl.uint32)
    if INTERPRETED:
        return other ^ ((chosen ^ other) & mask)
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0xE4;", "=r,r,r,r", [chosen, other, mask], tl.uint32, True, 1
    )


@triton.jit
def common_bits(first: tensor, second: tensor, MASK: constexpr) -> tensor:
    """`first & second & MASK`, which LLVM would split in two to move the mask elsewhere."""
    if INTERPRETED:
        return first & second & MASK
    return tl.inline_asm_elementwise(
        "lop3.b32 $0, $1, $2, $3, 0x80;",
        "=r,r,r,r", [first, second, tl.full((), MASK, tl.uint32)], tl.uint32, True, 1,
    )  # fmt: skip


@triton.jit
def count_ones(word: tensor) -> tensor:
    """The number of bits that are set."""
    if INTERPRETED:
        pairs = word - ((word >> 1) & 0x55555555)
        nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
        return (((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24
    return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [word], tl.uint32, True, 1)


@triton.jit
def dot_bytes(codes: tensor, first: tensor, second: tensor, total: tensor) -> tensor:
    """`total` plus four unsigned bytes times the four int16 in `first` and `second`."""
    if INTERPRETED:
        factors = (first, first >> 16, second, second >> 16)
        for i in tl.static_range(4):
            total += ((codes >> (8 * i)) & 255).to(tl.int32) * factors[i].to(tl.int16).to(tl.int32)
        return total
    return tl.inline_asm_elementwise(
        "{ .reg .b32 t; dp2a.lo.s32.u32 t, $2, $1, $4; dp2a.hi.s32.u32 $0, $3, $1, t; }",
        "=r,r,r,r,r", [codes, first, second, total], tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def weigh_bytes(word: tensor, weights: tensor, total: tensor) -> tensor:
    """`total` plus the products of the four unsigned bytes of `word` and of `weights`."""
    weights, total = tl.cast(weights, tl.uint32), tl.cast(total, tl.uint32)
    if INTERPRETED:
        for i in tl.static_range(4):
            total += byte_of(word, i) * byte_of(weights, i)
        return total
    return tl.inline_asm_elementwise(
        "dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", [word, weights, total], tl.uint32, True, 1
    )


@triton.jit
def pack_halves(low: tensor, high: tensor) -> tensor:
    """Two fp32 as two fp16 in one word."""
    if INTERPRETED:
        low_bits = low.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32)
        return low_bits | (high.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    return tl.inline_asm_elementwise(
        "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.uint32, True, 1
    )


@triton.jit
def pack_bfloats(low: tensor, high: tensor) -> tensor:
    """Two fp32 as two bf16 in one word, rounded to the nearest even."""
    if INTERPRETED:
        a, b = low.to(tl.uint32, bitcast=True), high.to(tl.uint32, bitcast=True)
        return ((a + 0x7FFF + (a >> 16 & 1)) >> 16) | ((b + 0x7FFF + (b >> 16 & 1)) >> 16 << 16)
    return tl.inline_asm_elementwise(
        "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.uint32, True, 1
    )


@triton.jit
def scale_bytes(codes: tensor, ZERO: constexpr, scale: tensor, offset: tensor) -> Words:
    """`(code - ZERO) * scale + offset` for four bytes, as two words of two fp16.

    `scale` and `offset` hold one fp16 twice.
    """
    if INTERPRETED:
        values = ()
        for i in tl.static_range(4):
            code = ((codes >> (8 * i)) & 255).to(tl.float32)
            values += ((code - ZERO) * half(scale) + half(offset),)
        return pack_halves(values[0], values[1]), pack_halves(values[2], values[3])
    # The fp16 with the bits 0x64nn is 1024 + nn, so no conversion instruction is needed.
    bias = tl.full(codes.shape, (0x6400 + ZERO) * 0x10001, tl.uint32)
    return tl.inline_asm_elementwise(
        """{ .reg .b32 a, b;
            prmt.b32 a, $2, 0x64646464, 0x4140; prmt.b32 b, $2, 0x64646464, 0x4342;
            sub.f16x2 a, a, $3; sub.f16x2 b, b, $3;
            fma.rn.f16x2 $0, a, $4, $5; fma.rn.f16x2 $1, b, $4, $5; }""",
        "=r,=r,r,r,r,r", [codes, bias, scale, offset], (tl.uint32, tl.uint32), True, 1,
    )  # fmt: skip
