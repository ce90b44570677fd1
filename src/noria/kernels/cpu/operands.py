"""Kernels that turn fp32 rows into the operand of the next products. A unit is a row.

An operand is kept in two forms, each as `[span, row]`. Float weights read spans of 64 floats.
Quantised weights read spans of 8 groups of 32 int8 codes, in which lane `g` of each vector belongs
to group `g`:

    8 vectors   vector j holds the codes 4j .. 4j+3 of each group
    1 vector    scales
    3 vectors   sums of codes: of the whole group, its first half and its second half

The last span is padded with zeros. The float form is left out if its address is zero.
"""

import math
from collections.abc import Callable

from noria.formats.families import Activation
from noria.formats.tensor_types import EXL2_ENTRY_BYTES
from noria.kernels.cpu.elementwise import inverse_rms
from noria.kernels.cpu.jit.ir import ADDRESS, F32, I8, I16, I32, I64, Function, Type, Value
from noria.kernels.cpu.jit.vectors import (
    FLOATS,
    LANES,
    ROUNDER,
    WORDS,
    dot,
    exp,
    fma,
    fold,
    transposed_words,
)
from noria.kernels.cpu.scratch import (
    CODED_SPAN,
    CODED_SPAN_BYTES,
    FLOAT_SPAN,
    FLOAT_SPAN_BYTES,
    GROUP,
)

SCALES, SUMS, HALF_SUMS = 8, 9, (10, 11)
"""Places in a coded span, counted in vectors."""

_GROUP = F32[GROUP]


class _Rows:
    """The arguments that these kernels share, and the writing of one row."""

    def __init__(self, f: Function, **more: Type) -> None:
        self._x, self._stride, self.width, self._rows, self._coded, self._floats, *self.more = (
            f.arguments(
                x=ADDRESS, stride=I64, width=I64, rows=I64, coded=ADDRESS, floats=ADDRESS, **more
            )
        )

    def source(self, row: Value) -> Value:
        return self._x + row * self._stride * F32.bytes

    def float_at(self, row: Value, column: Value) -> Value:
        """Where `x`, if it is an operand's float form, has a row's column."""
        span = self._x + (column // FLOAT_SPAN * self._rows + row) * FLOAT_SPAN_BYTES
        return span + column % FLOAT_SPAN * F32.bytes

    def write(self, row: Value, group_at: Callable[[Value], Value]) -> None:
        """`group_at(offset)` gives the 32 values that start that many bytes into the row."""
        f = row.function
        codes = f.stack(CODED_SPAN)
        with f.range(0, self.width, CODED_SPAN) as first:
            span = self._coded + (first // CODED_SPAN * self._rows + row) * CODED_SPAN_BYTES
            with f.range(0, LANES) as group:
                column = first + group * GROUP
                values = f.variable(_GROUP, 0.0)
                with f.when(column < self.width):
                    values.value = group_at(column * F32.bytes)
                with f.when(self._floats.differs(Value(f, ADDRESS, "null"))):
                    offset = (column // FLOAT_SPAN * self._rows + row) * FLOAT_SPAN_BYTES
                    (self._floats + offset + column % FLOAT_SPAN * F32.bytes).store(values.value)
                scale, rounded = quantise(values.value)
                (span + SCALES * FLOATS.bytes + group * F32.bytes).store(scale)
                (codes + group * GROUP).store(rounded)
            _arrange(codes, span)


def quantise(values: Value) -> tuple[Value, Value]:
    """Quantise a vector of floats to one scale and int8 codes."""
    # Compared as integers, NaN and infinity are the largest, so they end up in the scale.
    largest = fold(values.view(I32) & 0x7FFFFFFF, Value.max).view(F32)
    factor = values.function.value(F32, 127.0) / largest.max(1e-35)
    return largest / 127.0, fma(values, factor, ROUNDER).view(I32).to(I8)


def _arrange(codes: Value, span: Value) -> None:
    ones = span.function.value(WORDS, 0x01010101)
    sums = []
    for half, place in enumerate(HALF_SUMS):
        words = transposed_words([codes + group * GROUP + 16 * half for group in range(LANES)])
        for at, word in enumerate(words, 4 * half):
            (span + at * WORDS.bytes).store(word)
        sums.append(dot([ones] * 4, words, top=1).to(F32))
        (span + place * FLOATS.bytes).store(sums[half])
    (span + SUMS * FLOATS.bytes).store(sums[0] + sums[1])


def plain(f: Function) -> None:
    """Write the kernel that makes an operand of rows as they are."""
    rows = _Rows(f)
    with f.range(f.first, f.last) as row:
        x = rows.source(row)
        rows.write(row, lambda at: (x + at).load(_GROUP))


def gathered(f: Function) -> None:
    """Write the kernel that makes an operand of the rows listed in `sources`."""
    rows = _Rows(f, sources=ADDRESS)
    with f.range(f.first, f.last) as row:
        x = rows.source(rows.more[0].item(I64, row))
        rows.write(row, lambda at: (x + at).load(_GROUP))


def input_order(matrix: Value, inputs: Value) -> Value:
    """The address of the uint16 that give the column of each of an EXL2 matrix's inputs."""
    return matrix + inputs // GROUP * EXL2_ENTRY_BYTES


def permuted(f: Function) -> None:
    """Write the kernel that makes an operand in an EXL2 matrix's order, from another's floats."""
    rows = _Rows(f, matrix=ADDRESS)
    order, group = input_order(rows.more[0], rows.width), f.stack(_GROUP.bytes)
    with f.range(f.first, f.last) as row:

        def gather(at: Value) -> Value:
            with f.range(0, GROUP) as i:
                column = order.item(I16, at // F32.bytes + i).to(I64, signed=False)
                (group + i * F32.bytes).store(rows.float_at(row, column).load(F32))
            return group.load(_GROUP)

        rows.write(row, gather)


def normed(f: Function) -> None:
    """Write the kernel that makes an operand of RMS-normed rows."""
    rows = _Rows(f, weight=ADDRESS, epsilon=F32)
    weight, epsilon = rows.more
    with f.range(f.first, f.last) as row:
        x = rows.source(row)
        factor = inverse_rms(x, rows.width, epsilon)
        rows.write(row, lambda at: (x + at).load(_GROUP) * factor * (weight + at).load(_GROUP))


def gated(f: Function, activation: Activation) -> None:
    """Write the kernel that makes an operand of `activation(gate) * up`."""
    rows = _Rows(f)
    with f.range(f.first, f.last) as row:
        gate = rows.source(row)
        up = gate + rows.width * F32.bytes
        rows.write(
            row, lambda at: _gate((gate + at).load(_GROUP), (up + at).load(_GROUP), activation)
        )


def _gate(x: Value, up: Value, activation: Activation) -> Value:
    """All are `x * sigmoid(z) * up`, since `(1 + tanh(u)) / 2` is `sigmoid(2u)`."""
    z = x
    if activation == "gelu_tanh":
        z = fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi)
    if activation == "clamped_swiglu":  # Written so that NaN passes.
        limit = x.function.value(_GROUP, 7.0)
        x = (x > 7.0).select(limit, x)
        up = (up > 7.0).select(limit, (up < -7.0).select(limit * -1.0, up)) + 1.0
        z = x * 1.702
    return x / (exp(z * -1.0) + 1.0) * up
