"""Kernels for experts. They read their work from a list of int64, so graphs can replay them.

For products, a worklist starts with a line for each tile of up to `TOKENS` rows of one expert:

    | gate | up | down | biases | results | where on the worklist its rows are listed | their count
| |

A tile with no rows is skipped. Those lists follow, and then the lines for `combine`:

    | row | address | weight as fp64 |
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.interface import SCALE_WORDS
from noria.kernels.triton.grids import staged_grid
from noria.kernels.triton.operands import emit, permute, read_plain
from noria.kernels.triton.products import many_rows_tile, one_row_tile
from noria.kernels.triton.tall import STRIP_WARPS, locate_rows, prefetch_turn, strip_sums
from noria.kernels.triton.words import Words, load_words, store_float

LINE, _SCALE_WORDS = constexpr(8), constexpr(SCALE_WORDS)
DOWN, BIASES, RESULTS, FIRST, COUNT = (constexpr(column) for column in range(2, 7))
_UNSPECIALISED = ["first_role", "gate_up", "ffn_dim", "outputs", "lut", "row_bytes", "groups"]


@triton.jit(do_not_specialize=["source", "target", "count"])
def copy_mapped(source: tensor, target: tensor, count: tensor, BLOCK: constexpr) -> None:
    """Copy from or to pinned RAM. A DMA copy would wait in line behind whole experts."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count, volatile=True), at < count)


@triton.jit
def gathered(
    worklist: tensor, x: tensor, stride: tensor, width: tensor,
    out: tensor, extra: tensor, row_scales: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """Make the operand from each tile's listed rows. A tile's last row fills what is left of it."""
    line = worklist + tl.program_id(0) // TOKENS * LINE
    count = tl.load(line + COUNT)
    if count == 0:
        return
    row = tl.load(
        worklist + tl.load(line + FIRST) + tl.minimum(tl.program_id(0) % TOKENS, count - 1)
    )
    emit(read_plain, (x + row * stride,), width, out, extra, row_scales, FORM, INT8, BLOCK)


@triton.jit(do_not_specialize=["role"])
def permuted(
    worklist: tensor, role: tensor, x: tensor, factors: tensor, width: tensor,
    out: tensor, extra: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr, TOKENS: constexpr,
) -> None:  # fmt: skip
    """Copy each tile's rows of the operand in the order of one of its expert's EXL2 matrices."""
    line = worklist + tl.program_id(0) // TOKENS * LINE
    if tl.load(line + COUNT) != 0:
        permute(tl.load(line + role), x, factors, width, out, extra, FORM, INT8, BLOCK)


@triton.jit
def _task(
    line: tensor, role: tensor, first_row: tensor, gate_up: tensor, ffn_dim: tensor,
    SCALED: constexpr,
) -> Words:  # fmt: skip
    """The matrix, its scale and biases, and where its products go: gate and up side by side."""
    floats: constexpr = tl.pointer_type(tl.float32)
    biases, scale = tl.load(line + BIASES).to(floats), 1.0
    if SCALED:
        scale = tl.load(biases + role)
        biases += _SCALE_WORDS
    in_scratch = gate_up + (first_row.to(tl.int64) * 2 + role) * ffn_dim * 4
    out = tl.where(role == DOWN, tl.load(line + RESULTS), in_scratch)
    return tl.load(line + role), scale, biases + role * ffn_dim, out.to(floats)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def one_row(
    worklist: tensor, first_role: tensor, gate_up: tl.int64, ffn_dim: tensor, outputs: tensor,
    lut: tl.int64, row_bytes: tensor, groups: tensor, shorts: tensor, factors: tensor,
    DECODE: constexpr, ZERO: constexpr, BIASED: constexpr, SCALED: constexpr,
    TILE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Multiply each tile's single row by one or two of its expert's matrices."""
    tile = tl.program_id(2)
    if tl.load(worklist + tile * LINE + COUNT) == 0:
        return
    role = first_role + tl.program_id(1)
    matrix, scale, biases, out = _task(worklist + tile * LINE, role, tile, gate_up, ffn_dim, SCALED)
    one_row_tile(
        matrix, outputs, tl.program_id(0) * TILE, lut, row_bytes, groups, out, scale, 0,
        shorts + tile * groups * 32, factors + tile * groups * 4, biases,
        DECODE, ZERO, BIASED, TILE, LANES,
    )  # fmt: skip


@triton.jit(do_not_specialize=_UNSPECIALISED[:5])
def tall_one_row(
    worklist: tensor, first_role: tensor, gate_up: tl.int64, ffn_dim: tensor, outputs: tensor,
    lut: tl.int64, shorts: tensor, factors: tensor,
    DECODE: constexpr, ZERO: constexpr, BIASED: constexpr, SCALED: constexpr,
    ROWS: constexpr, ROW_BYTES: constexpr, GROUPS: constexpr, PREFETCHES: constexpr,
    WARPS: constexpr,
) -> None:  # fmt: skip
    """As `one_row`, in the strips of `tall.py`. Each warp takes part in one strip."""
    tile = tl.program_id(2)
    if tl.load(worklist + tile * LINE + COUNT) == 0:
        return
    role = first_role + tl.program_id(1)
    matrix, scale, biases, out = _task(worklist + tile * LINE, role, tile, gate_up, ffn_dim, SCALED)
    lane, warp = tl.arange(0, 32)[None, :], tl.arange(0, WARPS)[:, None]
    first = (tl.program_id(0) * WARPS + warp) // STRIP_WARPS * STRIP_WARPS * ROWS
    top, rows, stores = locate_rows(matrix, outputs, first, warp, lane, ROWS, ROW_BYTES)
    prefetch_turn(top, 0, lane, ROWS, ROW_BYTES, GROUPS, PREFETCHES)
    sums = scale * strip_sums(
        top, top, lane, staged_grid(lut, lane, DECODE),
        shorts + tile * GROUPS * 32, factors + tile * GROUPS * 4,
        DECODE, ZERO, ROWS, ROW_BYTES, GROUPS, PREFETCHES,
    )  # fmt: skip
    if BIASED:
        bias = load_words(biases.to(tl.int64) + tl.where(stores, rows, 0) * 4, 1, 4)[0]
        sums += bias.to(tl.float32, bitcast=True)
    store_float(out.to(tl.int64) + rows * 4, sums, stores, 0)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def many_rows(
    worklist: tensor, first_role: tensor, gate_up: tl.int64, ffn_dim: tensor, outputs: tensor,
    lut: tl.int64, row_bytes: tensor, groups: tensor, octets: tensor, row_scales: tensor,
    DECODE: constexpr, ZERO: constexpr, BIASED: constexpr, SCALED: constexpr, INT8: constexpr,
    STRIPS: constexpr, OCTETS: constexpr, SPLITS: constexpr, WARPS: constexpr,
) -> None:  # fmt: skip
    """Multiply each tile's rows by one or two of its expert's matrices, on the tensor cores."""
    tile = tl.program_id(0)
    tokens = tl.load(worklist + tile * LINE + COUNT).to(tl.int32)
    if tokens == 0:
        return
    role = first_role + tl.program_id(2)
    matrix, scale, biases, out = _task(
        worklist + tile * LINE, role, tile * OCTETS * 8, gate_up, ffn_dim, SCALED
    )
    many_rows_tile(
        matrix, outputs, tl.program_id(1) * WARPS * STRIPS * 16, lut, row_bytes, groups,
        out, scale, 0, octets, row_scales, tl.where(role == DOWN, outputs, 2 * outputs), tokens,
        biases, DECODE, ZERO, BIASED, INT8, STRIPS, OCTETS, SPLITS, WARPS,
    )  # fmt: skip


@triton.jit
def combine(
    worklist: tensor, x: tensor, stride: tensor, width: tensor, USED: constexpr, BLOCK: constexpr
) -> None:
    """Add the experts' weighted results to their rows.

    A row's first line does the work of all its lines, at most `USED`. A row of -1 is none. All
    addends are asked for before any is added, since the CPU's come over the link.
    """
    line = worklist + tl.program_id(0) * 3
    row = tl.load(line)
    if (row < 0) | (row == tl.load(line - 3, tl.program_id(0) > 0, -1)):
        return
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    masks, addresses, weights, addends = (), (), (), ()
    for i in tl.static_range(USED):
        exists, at = tl.program_id(0) + i < tl.num_programs(0), line + 3 * i
        masks += (columns < tl.where(tl.load(at, exists, -1) == row, width, 0),)
        addresses += (tl.multiple_of(tl.load(at + 1, exists).to(tl.pointer_type(tl.float32)), 16),)
        weights += (tl.load(at + 2, exists).to(tl.float64, bitcast=True).to(tl.float32),)
    for i in tl.static_range(USED):
        addends += (tl.load(addresses[i] + columns, masks[i], volatile=True),)
    total = tl.load(x + row * stride + columns, masks[0])
    for i in tl.static_range(USED):
        total = tl.where(masks[i], total + weights[i] * addends[i], total)
    tl.store(x + row * stride + columns, total, masks[0])
