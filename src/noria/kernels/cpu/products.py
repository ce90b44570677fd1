"""Kernels that multiply an operand by a matrix of any type. A unit is a tile of outputs.

`one_row` and `many_rows` keep eight running sums for each result, add to them span by span, and
fold them at the end. They differ only in the order in which they visit results, so they agree to
the bit. EXL2 lies the other way round in memory, and `by_columns` walks it for any number of rows.
"""

import ctypes
from collections.abc import Callable

from noria.formats.tensor_types import EXL2, TensorType
from noria.kernels.cpu.decoders import span_bytes, spans
from noria.kernels.cpu.decoders.exl2 import Exl2Group
from noria.kernels.cpu.decoders.weights import OneGroup, Repeated
from noria.kernels.cpu.jit.compiler import Compiler
from noria.kernels.cpu.jit.ir import ADDRESS, F32, I64, Function, Value
from noria.kernels.cpu.jit.vectors import FLOATS, LANES, fold, fold_each, prefetch, sweep
from noria.kernels.cpu.scratch import CODED_SPAN_BYTES, FLOAT_SPAN_BYTES, GROUP

TILE_OUTPUTS = 16
_TILE_COLUMNS = 128
"""EXL2's tile of outputs. Memory is then read in runs of 512 bytes."""
_AHEAD_GROUPS = 2
_TILE_ROWS = 32
"""A tile's sums and one span of its rows fit in 32 KiB of first-level cache together."""
_WIDE_TILE_ROWS = 48
"""The same for 48 KiB, which most processors with AVX512-VNNI have."""
_WIDE_OUTPUTS = 4
"""The decoded spans of this many outputs take half of AVX-512's registers."""
_AHEAD_BYTES = 3072
_ONE = ctypes.c_float(1)
NO_FACTOR = ctypes.addressof(_ONE)
"""A product's `factor` is the address of an expert's own scale, or else this one."""


def product_step(
    compiler: Compiler, kind: TensorType, is_one_row: bool, outputs: int
) -> tuple[Callable[..., bytes], int]:
    """What packs a step of the right kernel for a product, and its count of units."""
    if kind == EXL2:
        return compiler.kernel(by_columns, is_one_row).step, -(-outputs // _TILE_COLUMNS)
    write = one_row if is_one_row else many_rows
    return compiler.kernel(write, kind).step, -(-outputs // TILE_OUTPUTS)


class _Product:
    """The arguments that all product kernels take, and the writing of a result."""

    def __init__(self, f: Function, kind: TensorType) -> None:
        (
            self._weights, self.row_bytes, self.outputs, self.inputs, coded, floats, self.rows,
            self._out, self._stride, scale, factor, self._add,
        ) = f.arguments(
            weights=ADDRESS, row_bytes=I64, outputs=I64, inputs=I64, coded=ADDRESS, floats=ADDRESS,
            rows=I64, out=ADDRESS, stride=I64, scale=F32, factor=ADDRESS, add=I64,
        )  # fmt: skip
        self._scale = scale * factor.load(F32)
        self._form = (
            (floats, FLOAT_SPAN_BYTES) if kind.block_weights == 1 else (coded, CODED_SPAN_BYTES)
        )

    def weights(self, output: Value) -> Value:
        return self._weights + output * self.row_bytes

    def operand(self, span: Value, row: Value | int) -> Value:
        start, size = self._form
        return start + (span * self.rows + row) * size

    def finish(self, row: Value | int, output: Value, results: Value) -> None:
        at = self._out + (self._stride * row + output) * F32.bytes
        total = at.function.variable(results.type, results * self._scale)
        with at.function.when(self._add > 0):
            total.value += at.load(results.type)
        at.store(total.value)


def one_row(f: Function, kind: TensorType) -> None:
    """Write the matrix-vector kernel. It reads weights in order, since memory sets the pace."""
    product = _Product(f, kind)
    with f.range(f.first * TILE_OUTPUTS, (f.last * TILE_OUTPUTS).min(product.outputs)) as output:
        weights = product.weights(output)
        sums = f.variable(FLOATS, 0.0)
        for span, decode in spans(kind, product.inputs):
            prefetch(weights + span * span_bytes(kind) + _AHEAD_BYTES, span_bytes(kind))
            sums.value = decode(weights).accumulate(product.operand(span, 0), sums.value)
        product.finish(0, output, fold(sums.value))


def many_rows(f: Function, kind: TensorType) -> None:
    """Write the matrix-matrix kernel. It decodes a span once for a whole tile of rows.

    With AVX-512, the spans of several outputs lie side by side, two in a register, and share each
    load of the operand.
    """
    f.vector_bits = f.target.vector_bits
    abreast = 1 if f.vector_bits == 256 else _WIDE_OUTPUTS
    tile_rows = _TILE_ROWS if abreast == 1 else _WIDE_TILE_ROWS
    register, vector = F32[f.vector_bits // F32.bits], F32[abreast * LANES]
    product = _Product(f, kind)
    tile = f.stack(TILE_OUTPUTS * tile_rows * FLOATS.bytes)
    with f.range(f.first, f.last) as unit, f.range(0, product.rows, tile_rows) as first_row:
        first = unit * TILE_OUTPUTS
        outputs = (product.outputs - first).min(TILE_OUTPUTS)
        rows = (product.rows - first_row).min(tile_rows)

        def sums(output: Value, row: Value) -> Value:
            place = (output // abreast * rows + row) * abreast + output % abreast
            return tile + place * FLOATS.bytes

        with f.range(0, TILE_OUTPUTS // abreast * rows) as at:
            (tile + at * vector.bytes).store(f.value(vector, 0.0))
        next_tile = product.weights(first + TILE_OUTPUTS)
        # A last short span is taken one output at a time, which saves much of the compile time.
        for (span, decode), count in zip(spans(kind, product.inputs), (abreast, 1), strict=False):
            with f.range(0, outputs, count) as output:
                ahead = (span * TILE_OUTPUTS + output) * span_bytes(kind)
                prefetch(next_tile + ahead, count * span_bytes(kind))
                # The last output stands in for any that the matrix lacks.
                chosen = [output, *((output + n).min(outputs - 1) for n in range(1, count))]
                weights = decode(*(product.weights(first + each) for each in chosen))
                with f.range(0, rows) as row:
                    at, operand = sums(output, row), product.operand(span, first_row + row)
                    before = at.load(F32[count * LANES])
                    at.store(weights.accumulate(Repeated(operand, count), before))
        with f.range(0, rows) as row:
            for output, lanes in sweep(outputs, register.lanes):
                if lanes == 1:
                    results = fold(sums(output, row).load(FLOATS))
                else:
                    places = [sums(output + n, row) for n in range(0, lanes, lanes // LANES)]
                    results = fold_each([place.load(register) for place in places])
                product.finish(first_row + row, first + output, results)


def by_columns(f: Function, is_one_row: bool) -> None:
    """Write the kernel for EXL2. Each result has one running sum, in a lane beside its neighbours'.

    The operand must be in the matrix's order. Outputs are padded, so their vectors are whole.
    """
    product = _Product(f, EXL2)
    matrix, groups = product.weights(f.value(I64, 0)), product.inputs // GROUP
    tile = f.stack(_TILE_COLUMNS * _TILE_ROWS * F32.bytes)
    with f.range(f.first, f.last) as unit, f.range(0, product.rows, _TILE_ROWS) as first_row:
        first = unit * _TILE_COLUMNS
        outputs = (product.outputs - first).min(_TILE_COLUMNS)
        rows = 1 if is_one_row else (product.rows - first_row).min(_TILE_ROWS)

        def sums(output: Value, row: Value) -> Value:
            return tile + (output * rows + row * LANES) * F32.bytes

        with f.range(0, outputs, LANES) as output, f.range(0, rows) as row:
            sums(output, row).store(f.value(FLOATS, 0.0))
        with f.range(0, groups) as index:
            group = Exl2Group(matrix, index)
            ahead = Exl2Group(matrix, (index + _AHEAD_GROUPS).min(groups - 1))
            for bits, decode in group.decoders(LANES):
                with f.range(0, outputs, LANES) as output:
                    for word in range(bits):
                        prefetch(ahead.codes + (first + output) * 4 + ahead.stride * word, 1)
                    weights = decode(first + output)
                    with f.range(0, rows) as row:
                        span = product.operand(index // LANES, first_row + row)
                        at, operand = sums(output, row), OneGroup(span + index % LANES * 4)
                        at.store(weights.accumulate(operand, at.load(FLOATS)))
        with f.range(0, rows) as row:
            for output, lanes in sweep(outputs, LANES):
                at = sums(output // LANES * LANES, row) + output % LANES * F32.bytes
                product.finish(first_row + row, first + output, at.load(F32[lanes]))
