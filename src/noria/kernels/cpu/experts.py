"""The steps that take rows through experts, one expert after another."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from noria.kernels.cpu import elementwise, operands, products
from noria.kernels.cpu.jit.compiler import Compiler
from noria.kernels.interface import ExpertJob, ExpertKind

if TYPE_CHECKING:
    from torch import Tensor

_MARK = 1 << 60
"""A template holds `(n + 1) * _MARK + offset` where it needs a job's n-th number plus `offset`."""


class ExpertSteps:
    """Writing an expert's steps in Python would take a good part of the time that they run for.

    So they are written once for each kind and count of rows, and then only filled in.
    """

    def __init__(self, compiler: Compiler, coded: int, floats: int) -> None:
        self._kernel, self._scratch = compiler.kernel, {"coded": coded, "floats": floats}
        self._template = lru_cache(1024)(self._write)

    def steps(
        self,
        x: "Tensor",
        sources: NDArray[np.int64],
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        wide: "Tensor",
    ) -> bytes:
        listed = sources.ctypes.data
        buffers = x.data_ptr(), x.stride(0), wide.data_ptr()
        return b"".join(
            self._template(kind, count, *buffers)(*addresses, listed + 8 * first)
            for *addresses, first, count in jobs
        )

    def _write(
        self, kind: ExpertKind, rows: int, x: int, stride: int, wide: int
    ) -> Callable[..., bytes]:
        gate, up, down, biases, out, sources = (n * _MARK for n in range(1, 7))
        width, hidden, shared = kind.width, kind.hidden_width, {"rows": rows, **self._scratch}

        def product(role: int, weights: int, out: int, outputs: int, inputs: int) -> bytes:
            write = products.one_row if rows == 1 else products.many_rows
            return self._kernel(write, kind.types[role]).step(
                -(-outputs // products.TILE_OUTPUTS), weights=weights, outputs=outputs,
                inputs=inputs, row_bytes=kind.types[role].bytes_for(inputs), out=out,
                stride=outputs if role == 2 else 2 * outputs, scale=1.0, add=0, **shared,
            )  # fmt: skip

        def biased(out: int, columns: int, biases: int) -> list[bytes]:
            if not kind.has_biases:
                return []
            add = self._kernel(elementwise.add).step
            sizes = {"stride": columns, "width": columns, "other_stride": 0}
            return [add(rows, x=out, other=biases, scale=1.0, **sizes)]

        gathered = self._kernel(operands.gathered).step
        gated = self._kernel(operands.gated, kind.activation).step
        steps = [
            gathered(rows, x=x, stride=stride, width=width, sources=sources, **shared),
            product(0, gate, wide, hidden, width),
            product(1, up, wide + 4 * hidden, hidden, width),
            *biased(wide, 2 * hidden, biases),
            gated(rows, x=wide, stride=2 * hidden, width=hidden, **shared),
            product(2, down, out, width, hidden),
            *biased(out, width, biases + 8 * hidden),
        ]
        filled = memoryview(bytearray(b"".join(steps))).cast("q")
        gaps = [(at, *divmod(slot, _MARK)) for at, slot in enumerate(filled) if slot >= _MARK]

        def fill(*numbers: int) -> bytes:
            for at, which, offset in gaps:
                filled[at] = numbers[which - 1] + offset
            return filled.tobytes()

        return fill
