"""The matrix-vector product of large matrices in the types that cost most to decode.

Those are bound by instructions and by L1, so each thread applies its part of the operand to several
rows. A *strip* is `4 * ROWS` rows of one matrix, and each of four warps takes every fourth. A
warp's rows thus lie a multiple of 8 bytes apart. The kernel is compiled for their length, so they
share their alignment and their address arithmetic. Tensors are `[warp, lane]`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.triton import tiles
from noria.kernels.triton.grids import even_pairs_first, iq2_s, staged_grid
from noria.kernels.triton.products import add_group, choose_matrix, load_shorts
from noria.kernels.triton.tables import Table
from noria.kernels.triton.warps import sums_by_quad
from noria.kernels.triton.words import Words, prefetch, store_float

STRIP_WARPS = constexpr(tiles.STRIP_WARPS)


@triton.jit
def locate_rows(
    matrix: tensor, count: tensor, first: tensor, warp: tensor, lane: tensor,
    ROWS: constexpr, ROW_BYTES: constexpr,
) -> Words:  # fmt: skip
    """The address of a warp's top row, the row whose product each lane gets, and if it stores it.

    The last strip moves up to end with its matrix, so no load needs a bound.
    """
    top = tl.minimum(first, count - STRIP_WARPS * ROWS) + warp % STRIP_WARPS
    rows = top + lane // 4 * STRIP_WARPS
    stores = (lane % 4 == 0) & (lane < 4 * ROWS) & (rows >= first)
    return matrix + top.to(tl.int64) * ROW_BYTES, rows, stores


@triton.jit
def prefetch_turn(
    top: tensor, turn: tensor, lane: tensor,
    ROWS: constexpr, ROW_BYTES: constexpr, GROUPS: constexpr, PREFETCHES: constexpr,
) -> None:  # fmt: skip
    """Ask for one turn's bytes of each of a warp's rows, at `PREFETCHES` places in each."""
    TURN_BYTES: constexpr = min(32, GROUPS) * ROW_BYTES // GROUPS
    place = tl.minimum(lane, ROWS * PREFETCHES - 1)
    along = (place % PREFETCHES + 1) * TURN_BYTES // PREFETCHES - 1
    if GROUPS % 32:
        along = tl.minimum(along, ROW_BYTES - 1 - turn * TURN_BYTES)
    prefetch(top + turn * TURN_BYTES + (place // PREFETCHES * (STRIP_WARPS * ROW_BYTES) + along))


@triton.jit
def strip_sums(
    top: tensor, next_top: tensor, lane: tensor, table: "Table", shorts: tensor, factors: tensor,
    DECODE: constexpr, ZERO: constexpr,
    ROWS: constexpr, ROW_BYTES: constexpr, GROUPS: constexpr, PREFETCHES: constexpr,
) -> tensor:  # fmt: skip
    """The products of a warp's rows, one in each quad. In each turn, a lane takes one group."""
    TURNS: constexpr = (GROUPS + 31) // 32
    totals = ()
    for _ in tl.static_range(ROWS):
        totals += (tl.zeros((top.shape[0], 32), tl.float32),)
    for turn in tl.range(0, TURNS, loop_unroll_factor=1):
        is_inside = (turn * 32 + lane < GROUPS) | (GROUPS % 32 == 0)
        group = tl.where(is_inside, turn * 32 + lane, GROUPS - 1).to(tl.uint32)
        goes_on = turn + 1 < TURNS
        prefetch_turn(
            tl.where(goes_on, top, next_top), tl.where(goes_on, turn + 1, 0), lane,
            ROWS, ROW_BYTES, GROUPS, PREFETCHES,
        )  # fmt: skip
        x, factor = load_shorts(shorts, factors, group, GROUPS, is_inside)
        added = ()
        for i in tl.static_range(ROWS):
            row = top, i * STRIP_WARPS * ROW_BYTES
            if iq2_s == DECODE:
                decoded, ordered = iq2_s(row, group, table, False), even_pairs_first(x)
            else:
                decoded, ordered = DECODE(row, group, table), x
            added += (add_group(totals[i], decoded, ordered, factor, ZERO),)
        totals = added
    return sums_by_quad(totals, lane)


@triton.jit
def _locate_strip(
    strip: tensor, strips: tensor, matrices: "Words", warp: tensor, lane: tensor,
    ROWS: constexpr, ROW_BYTES: constexpr,
) -> Words:  # fmt: skip
    """As `locate_rows`, with columns of the result. A warp past the last strip stores nothing."""
    a, b, c, a_rows, b_rows, c_rows = matrices
    matrix, count, first, column = choose_matrix(
        tl.minimum(strip, strips - 1), a, b, c, a_rows, b_rows, c_rows, STRIP_WARPS * ROWS
    )
    top, rows, stores = locate_rows(matrix, count, first, warp, lane, ROWS, ROW_BYTES)
    return top, column + rows, stores & (strip < strips)


@triton.jit(do_not_specialize=["a", "b", "c", "lut", "a_rows", "b_rows", "c_rows", "strips", "add"])
def tall_one_row(
    a: tl.int64, b: tl.int64, c: tl.int64, a_rows: tensor, b_rows: tensor, c_rows: tensor,
    lut: tl.int64, strips: tensor, out: tensor, scale: tensor, add: tensor,
    shorts: tensor, factors: tensor, DECODE: constexpr, ZERO: constexpr,
    ROWS: constexpr, ROW_BYTES: constexpr, GROUPS: constexpr, PREFETCHES: constexpr,
    WARPS: constexpr,
) -> None:  # fmt: skip
    """A persistent kernel for up to three matrices: each program copies its grid only once."""
    lane, warp = tl.arange(0, 32)[None, :], tl.arange(0, WARPS)[:, None]
    AT_ONCE: constexpr = WARPS // STRIP_WARPS
    begin, step = tl.program_id(0) * AT_ONCE, tl.num_programs(0) * AT_ONCE
    matrices, strip = (a, b, c, a_rows, b_rows, c_rows), begin + warp // STRIP_WARPS
    top, columns, stores = _locate_strip(strip, strips, matrices, warp, lane, ROWS, ROW_BYTES)
    table = staged_grid(lut, lane, DECODE)
    for _ in range(begin, strips, step):
        strip += step
        following = _locate_strip(strip, strips, matrices, warp, lane, ROWS, ROW_BYTES)
        sums = strip_sums(
            top, following[0], lane, table, shorts, factors,
            DECODE, ZERO, ROWS, ROW_BYTES, GROUPS, PREFETCHES,
        )  # fmt: skip
        store_float(out.to(tl.int64) + columns * 4, scale * sums, stores, add)
        top, columns, stores = following
