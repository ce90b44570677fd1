"""The loops that every decoder shares: one row, many rows, expansion to fp16, and lookup.

One launch multiplies by up to three matrices of one type, `a`, `b` and `c`, whose outputs lie
side by side. Addresses are plain integers, so that moving a weight never causes a compile.

EXL2's outputs lie side by side, so its `row_bytes` is 4. Its decoder reads the matrix's own table
where others read a codebook, and its operand is a copy in the matrix's order of inputs.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.triton.blocks import Group
from noria.kernels.triton.decoders import exl2, exl2_columns
from noria.kernels.triton.operands import BYTE_RUN, OCTET_RUN, RUN
from noria.kernels.triton.runs import as_halves, fp16_run, int8_run, load_run
from noria.kernels.triton.words import (
    Words,
    dot_bytes,
    load_words,
    pack_bfloats,
    store_words,
)

_UNSPECIALISED = ["a", "b", "c", "lut", "a_rows", "b_rows", "c_rows", "row_bytes", "groups", "add"]


@triton.jit
def choose_matrix(
    tile: tensor, a: tensor, b: tensor, c: tensor, a_rows: tensor, b_rows: tensor, c_rows: tensor,
    TILE: constexpr,
) -> Words:  # fmt: skip
    """A tile's matrix, its number of rows, the tile's first row, and the matrix's first column."""
    b_tile = tl.cdiv(a_rows, TILE)
    c_tile = b_tile + tl.cdiv(b_rows, TILE)
    in_a, in_b = tile < b_tile, tile < c_tile
    return (
        tl.where(in_a, a, tl.where(in_b, b, c)),
        tl.where(in_a, a_rows, tl.where(in_b, b_rows, c_rows)),
        (tile - tl.where(in_a, 0, tl.where(in_b, b_tile, c_tile))) * TILE,
        tl.where(in_a, 0, tl.where(in_b, a_rows, a_rows + b_rows)),
    )


@triton.jit
def _write(at: tensor, values: tensor, inside: tensor, add: tensor) -> None:
    tl.store(at, values + tl.load(at, inside.to(tl.int32) * add != 0, 0.0), inside)


@triton.jit
def load_shorts(
    shorts: tensor, factors: tensor, group: tensor, groups: tensor, is_inside: tensor
) -> tuple[Words, Words]:
    """A group of a single row's operand, and its factors. Past the row's end those are zero."""
    x, words = (), ()
    for quarter in tl.static_range(4):
        x += load_words(shorts.to(tl.int64) + group * 16, 4, 16, quarter * groups * 16)
    for pair in tl.static_range(2):
        words += load_words(factors.to(tl.int64) + group * 8, 2, 8, pair * groups * 8)
    return x, [tl.where(is_inside, word.to(tl.float32, bitcast=True), 0.0) for word in words]


@triton.jit
def add_group(
    total: tensor, group: "Group", x: "Words", factor: "Words", ZERO: constexpr
) -> tensor:
    """`total` plus the product of a decoded group and its activations."""
    codes, scales, mins = group
    PARTS: constexpr = len(scales)
    if PARTS == 0:
        product = tl.zeros(codes[0].shape, tl.float32)
        for i in tl.static_range(32):
            product += codes[i] * (x[i // 2] >> (i % 2 * 16)).to(tl.int16).to(tl.float32)
        total += product * factor[0]
    for part in tl.static_range(PARTS):
        dot = tl.zeros(codes[0].shape, tl.int32)
        for i in tl.static_range(part * 8 // PARTS, (part + 1) * 8 // PARTS):
            dot = dot_bytes(codes[i], x[2 * i], x[2 * i + 1], dot)
        x_sum = factor[1 if PARTS == 1 else 2 + part]
        if ZERO:
            total += scales[part] * tl.fma(dot.to(tl.float32), factor[0], -ZERO * x_sum)
        else:
            total += scales[part] * (dot.to(tl.float32) * factor[0])
        if len(mins):
            total -= mins[part] * x_sum
    return total


@triton.jit
def one_row_tile(
    matrix: tensor, count: tensor, first: tensor, lut: tensor, row_bytes: tensor, groups: tensor,
    out: tensor, scale: tensor, add: tensor, shorts: tensor, factors: tensor, biases: tensor,
    DECODE: constexpr, ZERO: constexpr, BIASED: constexpr, TILE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """A tile of a matrix-vector product in integers. Each lane takes one group of every row."""
    lane = tl.arange(0, LANES)[None, :]
    if exl2 == DECODE:  # Neighbouring threads take neighbouring rows, which lie together.
        lut, lane = matrix, lane[:, :, None]
        rows = first + tl.arange(0, TILE // 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        addresses = matrix + rows.to(tl.int64)[:, None, :] * 4  # They are padded to 32.
        total = tl.zeros((TILE // 16, LANES, 16), tl.float32)
    else:
        rows = first + tl.arange(0, TILE)
        addresses = matrix + tl.minimum(rows, count - 1).to(tl.int64)[:, None] * row_bytes
        total = tl.zeros((TILE, LANES), tl.float32)
    for start in range(0, groups, LANES):
        group = tl.minimum(start + lane, groups - 1).to(tl.uint32)
        decoded = DECODE(addresses, group, lut)
        x, factor = load_shorts(shorts, factors, group, groups, start + lane < groups)
        total = add_group(total, decoded, x, factor, ZERO)
    sums = scale * tl.sum(total, 1)
    if BIASED:
        sums += tl.load(biases + rows, rows < count)
    _write(out + rows, sums, rows < count, add)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def one_row(
    a: tl.int64, b: tl.int64, c: tl.int64, a_rows: tensor, b_rows: tensor, c_rows: tensor,
    lut: tl.int64, row_bytes: tensor, groups: tensor, out: tensor, scale: tensor, add: tensor,
    shorts: tensor, factors: tensor,
    DECODE: constexpr, ZERO: constexpr, TILE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """The matrix-vector kernel, for up to three matrices."""
    tile = tl.program_id(0)
    matrix, count, first, column = choose_matrix(tile, a, b, c, a_rows, b_rows, c_rows, TILE)
    one_row_tile(
        matrix, count, first, lut, row_bytes, groups, out + column, scale, add, shorts, factors,
        out, DECODE, ZERO, False, TILE, LANES,
    )  # fmt: skip


@triton.jit
def many_rows_tile(
    matrix: tensor, count: tensor, first: tensor, lut: tensor, row_bytes: tensor, groups: tensor,
    out: tensor, scale: tensor, add: tensor, octets: tensor, row_scales: tensor,
    stride: tensor, tokens: tensor, biases: tensor,
    DECODE: constexpr, ZERO: constexpr, BIASED: constexpr, INT8: constexpr,
    STRIPS: constexpr, OCTETS: constexpr, SPLITS: constexpr, WARPS: constexpr,
) -> None:  # fmt: skip
    """A tile of a matrix-matrix product, decoded in registers straight into the tensor cores.

    A warp multiplies `STRIPS` x 16 weight rows by `OCTETS` x 8 tokens. `WARPS` warps take
    different rows, and `SPLITS` such sets take turns along the inputs, so `SPLITS` must divide the
    number of runs. The axes are `[strip, octet, split, thread]`, of which Triton spreads the last
    two over the threads. Axis 0 of the grid picks the octets, and `out` and `tokens` start there.
    """
    if exl2 == DECODE:
        lut = matrix
    thread = tl.arange(0, WARPS * 32)[None, None, None, :]
    split = tl.arange(0, SPLITS)[None, None, :, None]
    row = first + (thread // 32 * STRIPS + tl.arange(0, STRIPS)[:, None, None, None]) * 16
    row += thread % 32 // 4
    upper = matrix + tl.minimum(row, count - 1).to(tl.int64) * row_bytes
    lower = matrix + tl.minimum(row + 8, count - 1).to(tl.int64) * row_bytes
    octet = tl.arange(0, OCTETS)[None, :, None, None]
    runs = tl.cdiv(groups, 4)
    RUN_BYTES: constexpr = BYTE_RUN if INT8 else OCTET_RUN
    first_octet = tl.program_id(0) * OCTETS
    first_run = octets.to(tl.int64) + ((first_octet + octet) * runs + split) * RUN_BYTES
    zero = tl.zeros((STRIPS, OCTETS, SPLITS, WARPS * 32), tl.float32)
    totals = (zero, zero, zero, zero)
    x = load_run(first_run, thread % 32, INT8)
    for start in range(0, runs, SPLITS):
        # Past the end of a row its last group repeats, and meets the operand's zeros.
        group = tl.minimum((start + split) * 4 + thread % 4, groups - 1)
        above, below = DECODE(upper, group, lut), DECODE(lower, group, lut)
        if INT8:
            totals = int8_run(above, below, x, totals, thread % 4, ZERO)
        else:
            totals = fp16_run(above, below, x, totals, ZERO)
        # Loaded a turn early, or the assembler would wait for each piece in turn.
        next_start = tl.minimum(start + SPLITS, runs - SPLITS)
        x = load_run(first_run + next_start * RUN_BYTES, thread % 32, INT8)
    # Two tokens' scales, by a load that leaves the layout of the tensor cores' operands alone.
    pair = (first_octet + octet) * 8 + thread % 4 * 2
    words = load_words(row_scales.to(tl.int64) + pair * 8, 4, 16)
    token_scales = words[0].to(tl.float32, bitcast=True), words[2].to(tl.float32, bitcast=True)
    for i in tl.static_range(4):
        token, output = octet * 8 + thread % 4 * 2 + i % 2, row + i // 2 * 8
        sums = tl.sum(totals[i], 2, keep_dims=True) * token_scales[i % 2] * scale
        if BIASED:
            sums += tl.load(biases + output, output < count)
        inside = (token < tokens) & (output < count)
        _write(out + token * stride + output, sums, inside, add)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "stride", "tokens"])
def many_rows(
    a: tl.int64, b: tl.int64, c: tl.int64, a_rows: tensor, b_rows: tensor, c_rows: tensor,
    lut: tl.int64, row_bytes: tensor, groups: tensor, out: tensor, scale: tensor, add: tensor,
    octets: tensor, row_scales: tensor, stride: tensor, tokens: tensor,
    DECODE: constexpr, ZERO: constexpr, INT8: constexpr,
    STRIPS: constexpr, OCTETS: constexpr, SPLITS: constexpr, WARPS: constexpr,
) -> None:  # fmt: skip
    """The matrix-matrix kernel, for up to three matrices."""
    TILE: constexpr = WARPS * STRIPS * 16
    tile = tl.program_id(1)
    matrix, count, first, column = choose_matrix(tile, a, b, c, a_rows, b_rows, c_rows, TILE)
    token = tl.program_id(0) * OCTETS * 8
    many_rows_tile(
        matrix, count, first, lut, row_bytes, groups, out + token * stride + column, scale, add,
        octets, row_scales, stride, tokens - token, out,
        DECODE, ZERO, False, INT8, STRIPS, OCTETS, SPLITS, WARPS,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["matrix", "lut", "row_bytes", "groups", "count", "first", "runs", "out"]
)
def expand(
    matrix: tl.int64, lut: tl.int64, row_bytes: tensor, groups: tensor,
    count: tensor, first: tensor, runs: tensor, out: tl.int64,
    DECODE: constexpr, ZERO: constexpr, TILE: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Dequantise `runs` runs of `count` rows, from run `first`, to interleaved fp16 for cuBLAS."""
    lane = tl.minimum(tl.program_id(0) * LANES + tl.arange(0, LANES)[None, :], runs * 4 - 1)
    row = tl.minimum(tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], count - 1).to(tl.int64)
    group = tl.minimum(first * 4 + lane, groups - 1)
    pairs = as_halves(DECODE(matrix + row * row_bytes, group, lut), ZERO)
    at = out + (row * runs + lane // 4) * (RUN * 2) + lane % 4 * 16
    for quarter in tl.static_range(4):
        store_words(at + quarter * 64, pairs[4 * quarter : 4 * quarter + 4])


@triton.jit(do_not_specialize=["matrix", "lut", "row_bytes", "groups", "ids"])
def lookup(
    matrix: tl.int64, lut: tl.int64, row_bytes: tensor, groups: tensor, ids: tensor, scale: tensor,
    out: tensor, stride: tensor, DECODE: constexpr, ZERO: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """The embedding lookup kernel: decode the rows `ids` of a matrix to fp32 or bf16."""
    row = tl.program_id(0).to(tl.int64)
    lane = tl.program_id(1) * LANES + tl.arange(0, LANES)
    address = matrix + tl.load(ids + row).to(tl.int64) * row_bytes
    codes, scales, mins = DECODE(address, tl.minimum(lane, groups - 1), lut)
    values = ()
    for i in tl.static_range(32):
        if len(scales):
            value = ((codes[i // 4] >> (i % 4 * 8)) & 255).to(tl.float32) - ZERO
            value *= scales[i * len(scales) // 32]
        else:
            value = codes[i]
        if len(mins):
            value -= mins[i * len(mins) // 32]
        values += (scale * value,)
    if exl2 == DECODE:
        for i in tl.static_range(32):
            at = out + row * stride + exl2_columns(matrix, groups, lane * 32 + i)
            if out.dtype.element_ty == tl.bfloat16:
                bits = pack_bfloats(values[i], values[i]).to(tl.uint16)
                tl.store(at.to(tl.pointer_type(tl.uint16)), bits, lane < groups)
            else:
                tl.store(at, values[i], lane < groups)
    elif (
        out.dtype.element_ty == tl.bfloat16
    ):  # Training decodes whole matrices, so stores are wide.
        pairs = ()
        for i in tl.static_range(16):
            pairs += (pack_bfloats(values[2 * i], values[2 * i + 1]),)
        at = out.to(tl.int64) + (row * stride + tl.minimum(lane, groups - 1) * 32) * 2
        for quarter in tl.static_range(4):
            store_words(at + quarter * 16, pairs[4 * quarter : 4 * quarter + 4])
    else:
        for i in tl.static_range(32):
            tl.store(out + row * stride + lane * 32 + i, values[i], lane < groups)
