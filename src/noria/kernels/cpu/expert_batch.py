"""A batch of experts with any counts of rows, which native code runs."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noria.base.units import round_up
from noria.formats.tensor_types import EXL2
from noria.kernels.cpu.experts import MARK, JobArguments, job_stages, mark
from noria.kernels.cpu.jit import scheduler
from noria.kernels.cpu.jit.compiler import STEP_BYTES, Compiler
from noria.kernels.cpu.jit.ir import ADDRESS, I64, SLOT_BYTES, Function, Value
from noria.kernels.cpu.jit.pool import Pool
from noria.kernels.cpu.jit.vectors import CACHE_LINE_BYTES
from noria.kernels.cpu.scratch import operand_row_bytes
from noria.kernels.interface import ExpertKind

if TYPE_CHECKING:
    from torch import Tensor

_FIELDS = JobArguments._fields
_ROWS = _FIELDS.index("rows")
_JOB_NUMBERS = 7
"""Those of an `ExpertJob`."""

_BETWEEN_BATCHES_S = 2e-3
"""A GPU's time for the rest of a layer. Waking the threads for each batch would be slower."""
_READING_ROWS = 6
"""Reading and decoding a matrix takes about as long as multiplying this many more rows by it."""
_UNITS_PER_ROW = 64
"""Fine enough that a share of a stage may be a single tile of a matrix."""


class _Program(NamedTuple):
    """The pool's steps for one kind of expert: `lay_out`, and an `across_jobs` for each stage."""

    steps: NDArray[np.int64]
    templates: NDArray[np.int64]
    """The marked steps that `steps` point to."""
    call: NDArray[np.int64]
    """The step of `scheduler.lead_to_end` for `steps`."""


class ExpertBatch:
    """Experts that each take a run of the rows `x`, with one barrier for each stage of them all.

    Once `jobs` and `job_count` are set, by `prepare` or by native code, any thread may call the
    native `void function(void *argument)` without the GIL. Nobody else may lead the pool, or set
    the jobs again, until that call returns.
    """

    def __init__(
        self, compiler: Compiler, pool: Pool, x: "Tensor", kinds: Sequence[ExpertKind]
    ) -> None:
        self._compiler, self._pool, self._x = compiler, pool, x
        pool.stay_awake(_BETWEEN_BATCHES_S)
        room, width = x.shape
        if any(kind.width != width for kind in kinds):
            raise ValueError(f"Rows of {width} do not suit all of these experts.")
        intermediate_size = max(kind.intermediate_size for kind in kinds)
        coded, floats = operand_row_bytes(max(width, intermediate_size))
        copies = 2 if any(EXL2 in kind.types for kind in kinds) else 1
        self._to_permuted = room * (coded + floats)
        gate_up = copies * self._to_permuted
        self._scratch = np.empty(gate_up + room * 8 * intermediate_size + CACHE_LINE_BYTES, "u1")
        start = round_up(self._scratch.ctypes.data, CACHE_LINE_BYTES)
        self._sources = np.arange(room, dtype=np.int64)
        # The fields of `JobArguments` after `rows`. Each is a buffer, and the bytes of a row in it.
        self._buffers = np.array(
            [
                (self._sources.ctypes.data, self._sources.itemsize),
                (start, coded),
                (start + room * coded, floats),
                (start + gate_up, 8 * intermediate_size),
            ]
        )
        self.jobs, self.job_count = np.zeros((room, _JOB_NUMBERS), np.int64), ctypes.c_int64()
        self._arguments = np.zeros((room, len(_FIELDS)), np.int64)
        self._rows_before = np.zeros(room + 1, np.int64)
        self._elapsed_ns = ctypes.c_int64()
        self._lead = compiler.kernel(scheduler.lead_to_end)
        self._programs = {kind: self._program(kind) for kind in set(kinds)}
        self.function: int = self._lead.address

    @property
    def seconds(self) -> float:
        """The wall time of the last run. It is zero from `prepare` until that run ends."""
        return self._elapsed_ns.value * 1e-9

    def argument(self, kind: ExpertKind) -> int:
        """What `function` takes for jobs of this kind."""
        return self._programs[kind].call.ctypes.data + 2 * SLOT_BYTES

    def prepare(self, jobs: NDArray[np.int64]) -> None:
        """Set the next run's jobs, each an `ExpertJob` for the rows `x[first : first + rows]`.

        No two jobs may share a row. The rows are not read until the run.
        """
        count, room = len(jobs), len(self._sources)
        first, rows = jobs[:, -2], jobs[:, -1]
        if (
            not 0 < count <= room
            or first.min() < 0
            or rows.min() < 1
            or (first + rows).max() > room
        ):
            raise ValueError(f"A batch needs one or more jobs, each with some of its {room} rows.")
        self.jobs[:count], self.job_count.value, self._elapsed_ns.value = jobs, count, 0

    def _program(self, kind: ExpertKind) -> _Program:
        job = JobArguments(*map(mark, range(len(_FIELDS))))
        if all(type != EXL2 and type.block_weights > 1 for type in kind.types):
            job = job._replace(floats=0)
        buffers = self._x.data_ptr(), self._x.stride(0), self._to_permuted
        one_row, many_rows = (
            [stage for stage in job_stages(self._compiler, kind, one, job, *buffers) if stage]
            for one in (True, False)
        )
        marked = [
            step(units) for a, b in zip(one_row, many_rows, strict=True) for units, step in a + b
        ]
        templates = np.frombuffer(b"".join(marked), np.int64)
        steps = np.zeros((1 + len(one_row), STEP_BYTES // SLOT_BYTES), np.int64)
        tables = {"jobs": self._arguments.ctypes.data, "rows_before": self._rows_before.ctypes.data}
        packed = self._compiler.kernel(lay_out).step(
            1, given=self.jobs.ctypes.data, count=ctypes.addressof(self.job_count),
            buffers=self._buffers.ctypes.data, stages=steps[1:].ctypes.data, length=len(one_row),
            **tables,
        )  # fmt: skip
        template = templates.ctypes.data
        for stage in one_row:
            overhead = 0 if stage[0][0] == job.rows else _READING_ROWS
            packed += self._compiler.kernel(across_jobs).step(
                0, overhead=overhead, templates=template, count=len(stage), **tables
            )
            template += 2 * len(stage) * STEP_BYTES
        steps.ravel()[:] = np.frombuffer(packed, np.int64)
        lead, state, next_step = self._pool.addresses
        call = self._lead.step(
            1, lead=lead, state=state, next_step=next_step, start=steps.ctypes.data,
            end=steps.ctypes.data + steps.nbytes, elapsed_ns=ctypes.addressof(self._elapsed_ns),
        )  # fmt: skip
        return _Program(steps, templates, np.frombuffer(call, np.int64))


def lay_out(f: Function) -> None:
    """Write the kernel that makes `JobArguments` of the `given` jobs, and sizes the `stages`."""
    given, count, buffers, stages, length, jobs, rows_before = f.arguments(
        given=ADDRESS, count=ADDRESS, buffers=ADDRESS, stages=ADDRESS, length=I64, jobs=ADDRESS,
        rows_before=ADDRESS,
    )  # fmt: skip
    total = f.variable(I64, 0)
    with f.range(0, count.load(I64)) as job:
        numbers = given + job * (_JOB_NUMBERS * I64.bytes)
        *places, first, rows = (numbers.item(I64, at) for at in range(_JOB_NUMBERS))
        own = [buffers.item(I64, at) + first * buffers.item(I64, at + 1) for at in range(0, 8, 2)]
        for at, number in enumerate([*places, rows, *own]):
            (jobs + (job * len(_FIELDS) + at) * I64.bytes).store(number)
        total.value += rows
        (rows_before + (job + 1) * I64.bytes).store(total.value)
    with f.range(0, length) as stage:
        step = stages + stage * STEP_BYTES  # Its units, and then its first argument
        cost = total.value + count.load(I64) * step.item(I64, 2)
        (step + SLOT_BYTES).store(cost * _UNITS_PER_ROW)


def across_jobs(f: Function) -> None:
    """Write the kernel that does one stage of all jobs. A unit is a fixed amount of their cost.

    Jobs lie end to end, each as long as its rows plus `overhead`. A share that covers some part of
    a job does the same part of its steps, and so reads one run of its weights. `templates` has
    `count` marked steps for a job of one row, and then as many for a job of more.
    """
    overhead, templates, count, jobs, rows_before = f.arguments(
        overhead=I64, templates=ADDRESS, count=I64, jobs=ADDRESS, rows_before=ADDRESS
    )
    step, next_job = f.stack(STEP_BYTES), f.variable(I64, 0)

    def start_of(job: Value) -> Value:
        return (rows_before.item(I64, job) + job * overhead) * _UNITS_PER_ROW

    with f.repeat() as walk:
        job = next_job.value
        start = start_of(job)
        walk.only_while(start < f.last)
        next_job.value = job + 1
        length = start_of(job + 1) - start
        with f.when(start + length > f.first), f.range(0, count) as member:
            numbers = jobs + job * (len(_FIELDS) * I64.bytes)
            which = (numbers.item(I64, _ROWS) > 1).select(member + count, member)
            _fill(step, templates + which * STEP_BYTES, numbers)
            first, last = (
                ((at - start) * count - member * length).max(0).min(length)
                * step.item(I64, 1)
                // length
                for at in (f.first, f.last)
            )
            with f.when(first < last):
                scheduler.run_units(step, first, last)


def _fill(step: Value, template: Value, numbers: Value) -> None:
    """Copy a step, with a job's numbers in place of its marks."""
    with step.function.range(0, STEP_BYTES, SLOT_BYTES) as at:
        slot = (template + at).load(I64)
        number = numbers.item(I64, (slot // MARK - 1).max(0))
        (step + at).store((slot < MARK).select(slot, number + slot % MARK))
