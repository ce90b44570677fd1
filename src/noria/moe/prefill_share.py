"""The CPU's share of a prompt's experts: those with few rows, while the link moves the others."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from noria.base.units import MIB
from noria.kernels.interface import Backend
from noria.moe.cache import ExpertCache
from noria.moe.miss_policy import PREFILL_WEIGHT, nudged
from noria.moe.runner import ExpertRunner
from noria.planning.plan import Plan

Numbers = NDArray[np.int64]
_ROW_BYTES = 16 * MIB
"""Of the pinned buffers for the share's inputs, and for its results."""
_TIMED_BYTES, _TIMED_ROWS = 100e6, 16


@dataclass
class PrefillTimes:
    """What a layer of a prompt costs the link and the CPU. A pure policy over estimated times."""

    link_rate: float
    first_row: float
    """The CPU's seconds for each byte of an expert that has one row."""
    further_row: float
    factor: float = 1.0
    """The CPU's measured time in passes, over the time that those two predict."""
    between_shares: float = 1e-3
    """The seconds for which the CPU must wait in each layer: for attention, and for Python."""

    def cpu_seconds(self, rows: Numbers, size: int) -> NDArray[np.float64]:
        """For each expert of these rows."""
        return self.factor * size * (self.first_row + self.further_row * (rows - 1))

    def share(self, rows: Numbers, size: int, absent: int) -> int:
        """How many experts of these `rows` the CPU takes, while the link moves other `absent`."""
        by_cpu = self.between_shares + self.cpu_seconds(rows, size).cumsum()
        by_link = (absent - np.arange(len(rows))) * (size / self.link_rate)
        return int(np.count_nonzero(by_cpu < by_link))

    def note_wait(self, seconds: float) -> None:
        """Learn from the time between two of the CPU's shares."""
        ratio = seconds / self.between_shares
        self.between_shares = nudged(self.between_shares, ratio, PREFILL_WEIGHT)


class PrefillShare:
    """Chooses the CPU's experts in a layer, and prepares them as a batch for native code."""

    def __init__(
        self, plan: Plan, backend: Backend[Any], runner: ExpertRunner, cache: ExpertCache
    ) -> None:
        assert runner.cpu and runner.miss_policy
        self._runner, self._cache, self._biases = runner, cache, runner.cpu
        self._count, width = len(plan.layout.experts[0]), plan.checkpoint.config.width
        room = min(_ROW_BYTES // (4 * width), plan.capacity.pass_rows * plan.layout.used_experts)
        self.inputs, self.results = (backend.shared(room * width).view(room, -1) for _ in range(2))
        self.batch = runner.expert_batch(self.inputs)
        self._offsets = np.array([each.offsets for each in cache.stored])
        self._expected = 0.0
        self.times = PrefillTimes(runner.miss_policy.link_rate, *self._measure())

    def choose(self, absent: Numbers, rows: Numbers, moving: int) -> Numbers:
        """The places in `absent` of the CPU's experts. The link is also `moving` some others."""
        order = rows.argsort(kind="stable")
        order = order[self._cache.are_in_ram(absent[order])]
        order = order[rows[order].cumsum() <= len(self.inputs)]
        size = self._cache.size(int(absent[0]))
        return order[: self.times.share(rows[order], size, len(absent) + moving)]

    def prepare(self, keys: Numbers, rows: Numbers) -> Numbers:
        """Make these experts the batch, and return the first row of each in `inputs`."""
        if self._expected and (measured := self.batch.seconds):
            self.times.factor = nudged(self.times.factor, measured / self._expected, PREFILL_WEIGHT)
        size = self._cache.size(int(keys[0]))
        self._expected = float(self.times.cpu_seconds(rows, size).sum())
        return self._prepare(keys, rows)

    def _prepare(self, keys: Numbers, rows: Numbers) -> Numbers:
        firsts: Numbers = rows.cumsum() - rows
        jobs = np.empty((len(keys), 7), np.int64)
        slots = np.array(self._cache.host.addresses(keys.tolist()))
        jobs[:, :3] = slots[:, None] + self._offsets[keys]
        jobs[:, 3] = self._biases.biases + keys * self._biases.bias_bytes
        jobs[:, 4] = self.results.data_ptr() + firsts * 4 * self.results.stride(0)
        jobs[:, 5], jobs[:, 6] = firsts, rows
        self.batch.prepare(jobs)
        return firsts

    def _measure(self) -> tuple[float, float]:
        """`PrefillTimes.first_row` and `further_row`, on experts that are in no CPU cache."""
        layers = np.arange(len(self._offsets)).reshape(-1, self._count)
        in_ram = [keys[self._cache.are_in_ram(keys)] for keys in layers]
        in_ram = [keys for keys in in_ram if len(keys)]
        if not in_ram:
            return 1.0, 1.0
        self.inputs.zero_()
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.batch.function)
        many, seconds = min(_TIMED_ROWS, len(self.inputs)), []
        for turn, rows in enumerate([1, many] * 3):
            keys = in_ram[turn % len(in_ram)]
            size = self._cache.size(int(keys[0]))
            keys = keys[: min(int(_TIMED_BYTES / size) + 1, len(self.inputs) // many)]
            self._prepare(keys, np.full(len(keys), rows))
            run(self.batch.argument(self._runner.kinds[keys[0] // self._count]))
            seconds.append(self.batch.seconds / (len(keys) * size))
        first = min(seconds[::2])
        return first, max(min(seconds[1::2]) - first, first) / max(many - 1, 1)
