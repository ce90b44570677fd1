"""Kernels that turn fp32 rows into the operand of the next product.

A thread decodes 32 weights that lie together, but memory is fastest when neighbouring threads
touch neighbouring bytes. A sum does not mind its order, so operands are interleaved to suit both.
`FORM` is one of:

- `SHORTS`, for rows that each meet their own matrix: int16 `[rows, 4, groups, 8]`, scaled in
  groups of 32. Beside it lie fp32 factors `[rows, 2, groups, 2]`: each group's scale and sum, and
  then the sums of its two halves.
- `ROWS`, for cuBLAS: fp16 `[rows, runs, 4, 4 groups, 8]`. A run is 128 inputs, and the last one is
  padded with zeros.
- `OCTETS`, for tensor cores: the same with eight rows interleaved,
  `[rows / 8, runs, 4, 8 rows, 4 groups, 8]`.

With `INT8` the rows are stored a second time, as bytes scaled in groups of 32. Each run of eight
rows is then: int8 `[2 pairs of groups, 8 rows, 4 lanes, 2 groups, 2 halves, 4]`, the fp32 scales
`[8 rows, 4 groups]`, and the fp16 means `[8 rows, 4 groups, 2 halves]`.

Real activations pass fp16's largest number. In the forms that use fp16, such a row is divided by a
power of two, and products multiply their results by it. `row_scales` has two words for each row:
that fp32 scale, which is 1 for any other row, and an int32 counter that is 0 between launches.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from noria.kernels.triton.decoders import exl2_columns
from noria.kernels.triton.words import Words

RUN = constexpr(128)
SHORTS, ROWS, OCTETS = constexpr(0), constexpr(1), constexpr(8)
OCTET_RUN = constexpr(2048)
BYTE_SCALES, BYTE_MEANS, BYTE_RUN = constexpr(1024), constexpr(1152), constexpr(1280)
FP16_MAX = constexpr(65504.0)
_OVERFLOWED = constexpr(1 << 16)
"""What a program adds to its row's counter, beside 1, if its columns do not fit in fp16."""


@triton.jit
def finite_size(values: tensor) -> tensor:
    """Absolute values, with 0 for those that are not finite. No scale would mend them."""
    return tl.where(tl.abs(values) < float("inf"), tl.abs(values), 0.0)


@triton.jit
def fp16_scale(largest: tensor) -> tensor:
    """1 if a number of this size fits in fp16, or else a power of two that brings it under 2^15."""
    power = (largest.to(tl.int32, bitcast=True) & 0x7F800000) - (14 << 23)
    return tl.where(largest > FP16_MAX, power.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _quantised(groups: tensor, at: tensor, LARGEST: constexpr) -> Words:
    """Whole numbers, each group's scale, and what each half of a group sums to."""
    scale = tl.max(tl.abs(groups), 1, keep_dims=True) / LARGEST
    rounded = tl.floor(groups / tl.maximum(scale, 1e-30) + 0.5)
    low = tl.sum(tl.where(at < 16, rounded, 0.0), 1, keep_dims=True) * scale
    high = tl.sum(tl.where(at < 16, 0.0, rounded), 1, keep_dims=True) * scale
    # A value that is not finite makes these sums NaN, and through the scale the product.
    return rounded, scale + 0.0 * (low + high), low, high


@triton.jit
def _store(
    values: tensor, first: tensor, width: tensor, out: tensor, extra: tensor,
    FORM: constexpr, INT8: constexpr,
) -> None:  # fmt: skip
    """Store the columns from `first` of this program's row; those past `width` must be zero."""
    GROUPS: constexpr = values.shape[0] // 32
    values = values.reshape(GROUPS, 32)
    group, at = first // 32 + tl.arange(0, GROUPS)[:, None], tl.arange(0, 32)[None, :]
    row, runs = tl.program_id(0), tl.cdiv(width, RUN)
    inside = group < runs * 4
    if FORM == SHORTS:
        rounded, scale, low, high = _quantised(values, at, 32767.0)
        inside = group * 32 < width
        out, extra = out + row * width, extra + row * (width // 8)
        shorts = rounded.to(tl.int16).to(tl.float16, bitcast=True)
        tl.store(out + (at // 8 * (width // 32) + group) * 8 + at % 8, shorts, inside)
        tl.store(extra + group * 2, scale, inside)
        tl.store(extra + group * 2 + 1, low + high, inside)
        tl.store(extra + width // 16 + group * 2, low, inside)
        tl.store(extra + width // 16 + group * 2 + 1, high, inside)
    elif out is not None:
        quarter = (row // FORM * runs + group // 4) * 4 + at // 8
        offset = ((quarter * FORM + row % FORM) * 4 + group % 4) * 8 + at % 8
        tl.store(out + offset, values.to(tl.float16), inside)
    if INT8:
        rounded, scale, low, high = _quantised(values, at, 127.0)
        run = extra.to(tl.pointer_type(tl.int8)) + (row // 8 * runs + group // 4) * BYTE_RUN
        lane = group % 4 // 2 * 32 + row % 8 * 4 + at % 16 // 4
        tl.store(
            run + lane * 16 + group % 2 * 8 + at // 16 * 4 + at % 4, rounded.to(tl.int8), inside
        )
        slot = run + (row % 8 * 4 + group % 4) * 4
        tl.store((slot + BYTE_SCALES).to(tl.pointer_type(tl.float32)), scale, inside)
        means = (slot + BYTE_MEANS).to(tl.pointer_type(tl.float16))
        tl.store(means, (low / 16).to(tl.float16), inside)
        tl.store(means + 1, (high / 16).to(tl.float16), inside)


@triton.jit
def emit(
    READ: constexpr, source: "Words", width: tensor,
    out: tensor, extra: tensor, row_scales: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Store this program's `BLOCK` columns of its row, which `READ(columns, width, *source)` gives.

    Several programs share a row, and none knows its largest number. So each stores its columns
    unscaled, and the last to finish stores the whole row again if any of them overflowed.
    """
    first, within = tl.program_id(1) * BLOCK, tl.arange(0, BLOCK)
    values = READ(first + within, width, *source)
    _store(values, first, width, out, extra, FORM, INT8)
    if FORM != SHORTS:
        own = row_scales + 2 * tl.program_id(0)
        counter = (own + 1).to(tl.pointer_type(tl.int32))
        step = tl.where(tl.max(finite_size(values), 0) > FP16_MAX, _OVERFLOWED + 1, 1)
        tl.debug_barrier()  # The stores of all threads come before the count.
        count = tl.atomic_add(counter, step, sem="acq_rel") + step
        if count % _OVERFLOWED == tl.num_programs(1):
            scale = tl.full((), 1.0, tl.float32)
            if count > _OVERFLOWED:
                end, sizes = tl.num_programs(1) * BLOCK, tl.zeros((BLOCK,), tl.float32)
                for start in range(0, end, BLOCK):
                    sizes = tl.maximum(sizes, finite_size(READ(start + within, width, *source)))
                scale = fp16_scale(tl.max(sizes, 0))
                for start in range(0, end, BLOCK):
                    scaled = READ(start + within, width, *source) * (1.0 / scale)
                    _store(scaled, start, width, out, extra, FORM, INT8)
            tl.store(own, scale)
            tl.store(counter, 0)


@triton.jit
def read_plain(columns: tensor, width: tensor, row: tensor) -> tensor:
    """Columns of the fp32 row at this address, with zeros past its end."""
    return tl.load(row + columns, columns < width, 0.0)


@triton.jit
def plain(
    x: tensor, stride: tensor, width: tensor, out: tensor, extra: tensor, row_scales: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Make an operand of rows as they are."""
    row = x + tl.program_id(0) * stride
    emit(read_plain, (row,), width, out, extra, row_scales, FORM, INT8, BLOCK)


@triton.jit
def normed(
    weight: tensor, epsilon: tensor, copy: tensor, copy_stride: tensor,
    x: tensor, stride: tensor, width: tensor, out: tensor, extra: tensor, row_scales: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr, WHOLE: constexpr,
) -> None:  # fmt: skip
    """Make an operand of RMS-normed rows. Each program reads its whole row, and stores a part."""
    row, every = x + tl.program_id(0) * stride, tl.arange(0, WHOLE)
    first = tl.program_id(1) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    values = read_plain(columns, width, row) * read_plain(columns, width, weight)
    whole = read_plain(every, width, row)
    factor = tl.rsqrt(tl.sum(whole * whole) / width + epsilon)
    if copy is not None:
        tl.store(copy + tl.program_id(0) * copy_stride + columns, values * factor, columns < width)
    if FORM != SHORTS:
        weighted = values if BLOCK == WHOLE else whole * read_plain(every, width, weight)
        scale = fp16_scale(tl.max(finite_size(weighted)) * factor)
        tl.store(row_scales + 2 * tl.program_id(0), scale)
        factor *= 1.0 / scale
    _store(values * factor, first, width, out, extra, FORM, INT8)


@triton.jit
def _read_gated(columns: tensor, width: tensor, row: tensor, ACTIVATION: constexpr) -> tensor:
    gate, up = read_plain(columns, width, row), read_plain(columns, width, row + width)
    argument = gate
    if ACTIVATION == "gelu_tanh":
        # (1 + tanh(z)) / 2 is sigmoid(2z), and 1.5957... is 2 * sqrt(2 / pi).
        argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    if ACTIVATION == "clamped_swiglu":  # Written so that NaN passes.
        gate = tl.where(gate > 7, 7.0, gate)
        up = tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
        argument = 1.702 * gate
    return gate * tl.sigmoid(argument) * up


@triton.jit
def gated(
    x: tensor, stride: tensor, width: tensor, out: tensor, extra: tensor, row_scales: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr, ACTIVATION: constexpr,
) -> None:  # fmt: skip
    """Make an operand of `activation(gate) * up`."""
    row = x + tl.program_id(0) * stride
    emit(_read_gated, (row, ACTIVATION), width, out, extra, row_scales, FORM, INT8, BLOCK)


@triton.jit
def _read_merged(
    columns: tensor, width: tensor, parts: tensor, log_weights: tensor, gates: tensor,
    gate_stride: tensor,
    SPLITS: constexpr, HEAD: constexpr,
) -> tensor:  # fmt: skip
    at = columns[None, :]
    part = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS)[:, None]
    values = tl.load(parts + part * width + at, at < width, 0.0)
    if SPLITS > 1:
        logs = tl.load(log_weights + part * (width // HEAD) + at // HEAD, at < width, 0.0)
        weights = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
        values = tl.sum(values * weights, 0) / tl.sum(weights, 0)
    values = values.reshape(columns.shape[0])
    if gates is not None:
        own = gates + tl.program_id(0) * gate_stride + columns + columns // HEAD * HEAD
        values *= tl.sigmoid(tl.load(own, columns < width, 0.0))
    return values


@triton.jit
def merged(
    parts: tensor, log_weights: tensor, gates: tensor, gate_stride: tensor, width: tensor,
    out: tensor, extra: tensor, row_scales: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr, SPLITS: constexpr, HEAD: constexpr,
) -> None:  # fmt: skip
    """Join the attention results of the pieces into which the context was split."""
    emit(
        _read_merged, (parts, log_weights, gates, gate_stride, SPLITS, HEAD), width,
        out, extra, row_scales, FORM, INT8, BLOCK,
    )  # fmt: skip


@triton.jit
def permute(
    matrix: tensor, x: tensor, factors: tensor, width: tensor, out: tensor, extra: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Copy this program's part of an operand in an EXL2 matrix's order. Row scales stay valid.

    With `INT8` only the bytes are stored, and `out` is None.
    """
    row, first = tl.program_id(0), tl.program_id(1) * BLOCK
    places = first + tl.arange(0, BLOCK)
    columns = exl2_columns(matrix, width // 32, places)
    group, at = columns // 32, columns % 32
    if FORM == SHORTS:
        shorts = tl.load(x + row * width + (at // 8 * (width // 32) + group) * 8 + at % 8)
        scales = tl.load(factors + row * (width // 8) + group * 2)
        values = shorts.to(tl.int16, bitcast=True).to(tl.float32) * scales
    else:
        quarter = (row // FORM * tl.cdiv(width, RUN) + group // 4) * 4 + at // 8
        values = tl.load(x + ((quarter * FORM + row % FORM) * 4 + group % 4) * 8 + at % 8)
    values = tl.where(places < width, values.to(tl.float32), 0.0)
    _store(values, first, width, out, extra, FORM, INT8)


@triton.jit(do_not_specialize=["matrix"])
def permuted(
    matrix: tl.int64, x: tensor, factors: tensor, width: tensor, out: tensor, extra: tensor,
    FORM: constexpr, INT8: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Make an operand of another one, in the order of the EXL2 matrix at this address."""
    permute(matrix, x, factors, width, out, extra, FORM, INT8, BLOCK)


@triton.jit(do_not_specialize=["stride", "width", "undo"])
def rescale(
    x: tensor, stride: tensor, width: tensor, row_scales: tensor, undo: tensor, BLOCK: constexpr
) -> None:
    """Multiply or divide fp32 rows by the operand's scales, which cuBLAS cannot apply."""
    scale = tl.load(row_scales + 2 * tl.program_id(0))
    if scale != 1.0:
        factor, row = tl.where(undo != 0, 1.0 / scale, scale), x + tl.program_id(0) * stride
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            tl.store(row + columns, read_plain(columns, width, row) * factor, columns < width)
