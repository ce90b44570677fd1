"""The steps that take rows through experts."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from noria.formats.tensor_types import EXL2
from noria.kernels.cpu import elementwise, operands, products
from noria.kernels.cpu.jit import scheduler
from noria.kernels.cpu.jit.compiler import Compiler
from noria.kernels.cpu.scratch import operand_bytes, operand_row_bytes, widest_operand
from noria.kernels.interface import SCALE_WORDS, ExpertJob, ExpertKind, Limits

if TYPE_CHECKING:
    from torch import Tensor

MARK = 1 << 57
"""A template holds `(n + 1) * MARK + offset` where it needs its jobs' n-th number + `offset`."""
_NUMBERS, _MOST_TOGETHER = 6, 8
Step: TypeAlias = tuple[int, Callable[[int], bytes]]
"""Its count of units, and the step for any such count."""


class JobArguments(NamedTuple):
    """What differs between the jobs of one kind: addresses, and the count of rows."""

    gate: int
    up: int
    down: int
    biases: int
    out: int
    rows: int
    sources: int
    coded: int
    floats: int
    gate_up: int


class NativeExperts(NamedTuple):
    """What native code needs to multiply experts on the CPU, one row at a time."""

    pool: tuple[int, int, int]
    """As `Pool.addresses`"""
    templates: list[list[bytes]]
    """For each layer, the steps for one job, for two, and so on, with marks for their numbers."""
    rows: "Tensor"
    biases: "Tensor | None"
    owner: object
    """It keeps the compiled kernels and their scratch memory alive."""


class ExpertSteps:
    """Builds the thread pool's steps for experts, from cached templates.

    Writing an expert's steps in Python would take a good part of the time that they run for. So
    they are written once for each kind and count of rows, and then only filled in. Experts of one
    row go through each step as a batch, since a small one would not keep the threads busy.
    """

    def __init__(self, compiler: Compiler, limits: Limits, coded: int, floats: int) -> None:
        self._kernel, self._coded, self._floats = compiler.kernel, coded, floats
        self._compiler, self._to_permuted = compiler, sum(operand_bytes(limits))
        self._row_bytes = operand_row_bytes(widest_operand(limits))
        self._most = min(limits.rows, _MOST_TOGETHER)
        self._template = lru_cache(1024)(self._write)

    def steps(
        self,
        x: "Tensor",
        sources: NDArray[np.int64],
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        gate_up: "Tensor",
    ) -> bytes:
        listed, buffers = sources.ctypes.data, (x.data_ptr(), x.stride(0), gate_up.data_ptr())
        return b"".join(
            self._template(kind, batch[0][-1], len(batch), *buffers)(
                [n for *addresses, first, _ in batch for n in (*addresses, listed + 8 * first)]
            )
            for batch in _batches(jobs, self._most_jobs(kind, gate_up))
        )

    def templates(self, x: "Tensor", kind: ExpertKind, gate_up: "Tensor") -> list[bytes]:
        """A layer's `NativeExperts.templates`."""
        buffers = x.data_ptr(), x.stride(0), gate_up.data_ptr()
        counts = range(1, self._most_jobs(kind, gate_up) + 1)
        return [self._marked(kind, 1, jobs, *buffers) for jobs in counts]

    def _most_jobs(self, kind: ExpertKind, gate_up: "Tensor") -> int:
        return min(self._most, gate_up.numel() // (2 * kind.intermediate_size))

    def _marked(
        self, kind: ExpertKind, rows: int, jobs: int, x: int, stride: int, gate_up: int
    ) -> bytes:
        steps, each = [], [self._one(kind, rows, job, x, stride, gate_up) for job in range(jobs)]
        together = self._kernel(scheduler.together).step
        for stage in zip(*each, strict=True):
            alike = [step for of_one_job in stage for step in of_one_job]
            if len(alike) > 1:
                steps.append(together(len(alike) * alike[0][0], each=alike[0][0]))
            steps += [step(0 if len(alike) > 1 else units) for units, step in alike]
        return b"".join(steps)

    def _write(self, *shape: Any) -> Callable[[Sequence[int]], bytes]:
        filled = memoryview(bytearray(self._marked(*shape))).cast("q")
        gaps = [(at, *divmod(slot, MARK)) for at, slot in enumerate(filled) if slot >= MARK]

        def fill(numbers: Sequence[int]) -> bytes:
            for at, which, offset in gaps:
                filled[at] = numbers[which - 1] + offset
            return filled.tobytes()

        return fill

    def _one(
        self, kind: ExpertKind, rows: int, job: int, x: int, stride: int, gate_up: int
    ) -> list[list[Step]]:
        """A job's stages. It has a row of the scratch to itself."""
        gate, up, down, biases, out, sources = (mark(job * _NUMBERS + n) for n in range(_NUMBERS))
        coded, floats = self._row_bytes
        arguments = JobArguments(
            gate, up, down, biases, out, rows, sources, self._coded + job * coded,
            self._floats + job * floats, gate_up + job * 8 * kind.intermediate_size,
        )  # fmt: skip
        return job_stages(self._compiler, kind, rows == 1, arguments, x, stride, self._to_permuted)


def mark(number: int) -> int:
    """What stands in a template for that number of its jobs."""
    return (number + 1) * MARK


def job_stages(
    compiler: Compiler,
    kind: ExpertKind,
    is_one_row: bool,
    job: JobArguments,
    x: int,
    stride: int,
    to_permuted: int,
) -> list[list[Step]]:
    """The stages that take rows of `x` through one expert. A stage's steps are independent."""
    gate, up, down, scales, out, rows, sources, coded, floats, gate_up = job
    biases = scales + 4 * SCALE_WORDS * kind.has_scales
    width, ffn_dim = kind.width, kind.intermediate_size
    own = {"rows": rows, "coded": coded, "floats": floats}
    permuted = own | {"coded": coded + to_permuted, "floats": floats + to_permuted}

    def product(role: int, weights: int, out: int, outputs: int, inputs: int) -> Step:
        type = kind.types[role]
        step, units = products.product_step(compiler, type, is_one_row, outputs)
        return units, partial(
            step, weights=weights, outputs=outputs, inputs=inputs, out=out,
            row_bytes=type.row_step(inputs), stride=outputs if role == 2 else 2 * outputs,
            scale=1.0, add=0, **(permuted if type == EXL2 else own),
            factor=scales + 4 * role if kind.has_scales else products.NO_FACTOR,
        )  # fmt: skip

    def permuting(role: int, matrix: int, inputs: int) -> list[Step]:
        if kind.types[role] != EXL2:
            return []
        step, source = compiler.kernel(operands.permuted).step, {"x": own["floats"], "stride": 0}
        return [(rows, partial(step, width=inputs, matrix=matrix, **source, **permuted))]

    def biased(out: int, columns: int, biases: int) -> list[Step]:
        if not kind.has_biases:
            return []
        add = compiler.kernel(elementwise.add).step
        sizes = {"stride": columns, "width": columns, "other_stride": 0}
        return [(rows, partial(add, x=out, other=biases, scale=1.0, **sizes))]

    gathered = compiler.kernel(operands.gathered).step
    gated = compiler.kernel(operands.gated, kind.activation).step
    return [
        [(rows, partial(gathered, x=x, stride=stride, width=width, sources=sources, **own))],
        permuting(0, gate, width),
        [
            product(0, gate, gate_up, ffn_dim, width),
            product(1, up, gate_up + 4 * ffn_dim, ffn_dim, width),
        ],
        biased(gate_up, 2 * ffn_dim, biases),
        [(rows, partial(gated, x=gate_up, stride=2 * ffn_dim, width=ffn_dim, **own))],
        permuting(2, down, ffn_dim),
        [product(2, down, out, width, ffn_dim)],
        biased(out, width, biases + 8 * ffn_dim),
    ]


def _batches(jobs: Sequence[ExpertJob], most: int) -> Iterator[list[ExpertJob]]:
    for rows, alike in groupby(jobs, lambda job: job[-1]):
        run, size = list(alike), most if rows == 1 else 1
        yield from (run[first : first + size] for first in range(0, len(run), size))
