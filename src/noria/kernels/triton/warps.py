"""Instructions in which the 32 lanes of a warp work together, each with a plain twin.

Threads lie along a tensor's last axis, and tensors have four unless a function says otherwise.
A *quad* is four neighbouring lanes.

In a tensor-core step, each lane of quad `q` brings words from weight row `q` (`upper`), weight row
`q + 8` (`lower`) and token `q` (`x`). Lane `l` of that quad keeps four totals: those two rows, for
tokens `2 * l` and `2 * l + 1`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.triton.words import INTERPRETED, Words, half


@triton.jit
def from_lane(value: tensor, lane: tensor) -> tensor:
    """The `value` that this lane of the same quad holds."""
    if INTERPRETED:
        source = (tl.arange(0, value.shape[3]) & -4) + lane
        return tl.gather(value, source.broadcast_to(value.shape), 3)
    return tl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 0x1c1f, -1;",
        "=r,r,r", [value.to(tl.uint32, bitcast=True), lane], tl.uint32, False, 1,
    ).to(value.dtype, bitcast=True)  # fmt: skip


@triton.jit
def _across(value: tensor, BIT: constexpr) -> tensor:
    """The fp32 `[warps, 32]` that the lane holds whose number differs in this bit."""
    if INTERPRETED:
        return tl.gather(value, (tl.arange(0, 32)[None, :] ^ BIT).broadcast_to(value.shape), 1)
    return tl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;",
        "=r,r,n", [value, tl.full((), BIT, tl.uint32)], tl.float32, False, 1,
    )  # fmt: skip


@triton.jit
def sums_by_quad(totals: "Words", lane: tensor) -> tensor:
    """Sum up to eight fp32 `[warps, 32]` over each warp. Quad `q` gets the sum of `totals[q]`.

    Each exchange halves the number of totals, so there are 9 in all, and not 40.
    """
    for _ in tl.static_range(8 - len(totals)):
        totals += totals[:1]
    for step in tl.static_range(3):
        is_later, halved = (lane & (16 >> step)) != 0, ()
        for i in tl.static_range(4 >> step):
            first, second = totals[i], totals[i + (4 >> step)]
            received = _across(tl.where(is_later, first, second), 16 >> step)
            halved += (tl.where(is_later, second, first) + received,)
        totals = halved
    total = totals[0] + _across(totals[0], 2)
    return total + _across(total, 1)


@triton.jit
def _swap(first: tensor, second: tensor, lane: tensor, BIT: constexpr) -> Words:
    is_later = (lane & BIT) != 0
    received = from_lane(tl.where(is_later, first, second), lane ^ BIT)
    return tl.where(is_later, received, first), tl.where(is_later, second, received)


@triton.jit
def transposed(words: "Words", lane: tensor) -> Words:
    """Transpose within a quad: word `j` of the result is word `lane` of the quad's lane `j`."""
    a, b = _swap(words[0], words[1], lane, 1)
    c, d = _swap(words[2], words[3], lane, 1)
    a, c = _swap(a, c, lane, 2)
    b, d = _swap(b, d, lane, 2)
    return a, b, c, d


@triton.jit
def _plain_step(upper: "Words", lower: "Words", x: "Words", totals: "Words") -> Words:
    """Only the interpreter runs this."""
    sums = []
    for rows in (upper, lower):
        products = 0
        for a, b in zip(rows, x, strict=True):
            a = a.reshape(a.shape[0], 1, a.shape[2], a.shape[3] // 32, 8, 1, 4)
            b = b.reshape(1, b.shape[1], b.shape[2], b.shape[3] // 32, 1, 8, 4)
            if totals[0].dtype == tl.float32:
                products += half(a) * half(b) + half(a >> 16) * half(b >> 16)
            else:
                for shift in range(0, 32, 8):
                    products += (a >> shift).to(tl.int8).to(tl.int32) * (b >> shift).to(tl.int8)
        sums += tl.split(tl.sum(products, 6).reshape(*totals[0].shape, 2))
    return totals[0] + sums[0], totals[1] + sums[1], totals[2] + sums[2], totals[3] + sums[3]


@triton.jit
def fp16_step(upper: "Words", lower: "Words", x: "Words", totals: "Words") -> Words:
    """One fp16 tensor-core instruction, with two words from each lane."""
    if INTERPRETED:
        return _plain_step(upper, lower, x, totals)
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        (upper[0], lower[0], upper[1], lower[1]) + x + totals,
        (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
    )  # fmt: skip


@triton.jit
def int8_step(upper: "Words", lower: "Words", x: "Words", zero: tensor) -> Words:
    """One int8 tensor-core instruction, with one or two words a lane. `zero` shapes the result."""
    if INTERPRETED:
        return _plain_step(upper, lower, x, (zero, zero, zero, zero))
    if len(x) == 2:
        return tl.inline_asm_elementwise(
            "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
            "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $10, $10, $10};",
            "=r,=r,=r,=r,r,r,r,r,r,r,r", (upper[0], lower[0], upper[1], lower[1], x[0], x[1], zero),
            (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
        )  # fmt: skip
    return tl.inline_asm_elementwise(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{$0, $1, $2, $3}, {$4, $5}, {$6}, {$7, $7, $7, $7};",
        "=r,=r,=r,=r,r,r,r,r", (upper[0], lower[0], x[0], zero),
        (tl.int32, tl.int32, tl.int32, tl.int32), False, 1,
    )  # fmt: skip
