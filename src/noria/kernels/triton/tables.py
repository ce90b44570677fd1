"""Look-ups in a grid, which lies in VRAM or in a program's shared memory.

A grid is 256 rows of 4, 8 or 16 bytes. An index's low byte picks the row, and its other bits an
entry in it.

Shared memory has 32 banks, and a warp waits while its lanes take turns at one. There each row is
repeated across all banks, and lanes read different copies. Rows of 4, 8 and 16 bytes then take one,
two and about three turns. Triton has no word for shared memory, so its interpreter always reads
the original.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.triton.words import (
    INTERPRETED,
    byte_of,
    load_short,
    load_words,
    weigh_bytes,
)

Table: TypeAlias = "tensor | tuple[tensor, tensor]"
"""An address in VRAM, or one in shared memory together with each thread's lane."""
_ROWS, _ALL_BANKS = constexpr(256), constexpr(128)


@triton.jit
def _copy_to_shared(lut: tensor, ROW_BYTES: constexpr) -> tensor:
    start = tl.inline_asm_elementwise(
        "{ .shared .align 128 .b8 table[$1]; mov.u32 $0, table; }",
        "=r,n", [tl.full((), _ROWS * _ALL_BANKS, tl.uint32)], tl.uint32, False, 1,
    )  # fmt: skip
    row = tl.arange(0, _ROWS)
    words = load_words(lut + row * ROW_BYTES, ROW_BYTES // 4, ROW_BYTES)
    for _ in tl.static_range(8 // ROW_BYTES):
        words += words
    for piece in tl.static_range(8):  # Neighbouring threads start at different banks.
        tl.inline_asm_elementwise(
            "st.shared.v4.b32 [$1], {$2, $3, $4, $5};", "=r,r,r,r,r,r",
            (start + row * _ALL_BANKS + ((row & 7) ^ piece) * 16,) + words, tl.uint32, False, 1,
        )  # fmt: skip
    tl.debug_barrier()
    # Look-ups depend on this address, so no compiler can move them above the barrier.
    return tl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [start], tl.uint32, False, 1)


@triton.jit
def staged(lut: tensor, lane: tensor, ROW_BYTES: constexpr) -> Table:
    """The grid at `lut`, copied to shared memory. All threads must call this."""
    table = lut
    if not INTERPRETED:
        table = _copy_to_shared(lut, ROW_BYTES), lane
    return table


@triton.jit
def _shared_entry(
    table: "Table", indices: tensor, STRIDES: constexpr, COPY_BYTES: constexpr, BYTES: constexpr
) -> tensor:
    """One dot product extracts an index, scales it and adds the address of the lane's copy."""
    own_copy = table[0] + (table[1] * COPY_BYTES & (_ALL_BANKS - 1))
    return tl.inline_asm_elementwise(
        "ld.shared.b32 $0, [$1];" if BYTES == 4 else "ld.shared.u16 $0, [$1];",
        "=r,r", [weigh_bytes(indices, STRIDES, own_copy)], tl.uint32, True, 1,
    )  # fmt: skip


@triton.jit
def row_word(table: "Table", indices: tensor, BYTE: constexpr, ROW_BYTES: constexpr) -> tensor:
    """Any word of the row that one byte of `indices` names. Each lane reads its own bank."""
    if isinstance(table, tl.tensor):
        word = load_words(table + byte_of(indices, BYTE).to(tl.int64) * ROW_BYTES, 1, 4)[0]
    else:
        word = _shared_entry(table, indices, _ALL_BANKS << (8 * BYTE), 4, 4)
    return word


@triton.jit
def look_up(
    table: "Table", indices: tensor, HALF: constexpr, ROW_BYTES: constexpr, BYTES: constexpr
) -> tensor:
    """The entry of 2 or 4 `BYTES` that one half of `indices` names."""
    if isinstance(table, tl.tensor):
        number = weigh_bytes(indices, (ROW_BYTES // BYTES + 256) << (16 * HALF), 0)
        address = table + number.to(tl.int64) * BYTES
        entry = load_words(address, 1, 4)[0] if BYTES == 4 else load_short(address)
    else:
        STRIDES: constexpr = (_ALL_BANKS + 256 * BYTES) << (16 * HALF)
        entry = _shared_entry(table, indices, STRIDES, ROW_BYTES, BYTES)
    return entry
