"""Passes in which the device does not wait for Python between its layers of experts.

For a small expert, Python takes longer to order it than the link takes to move it.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from noria.kernels.graphs import GraphCache, Work
from noria.kernels.interface import Backend, ExpertCall
from noria.moe.cache import ExpertCache
from noria.moe.eviction import LONG_PASS_SHARE, use_weight
from noria.moe.native_prefill import NativePrefill
from noria.moe.prefill import PrefillExperts
from noria.moe.prefill_share import PrefillShare
from noria.moe.runner import ExpertRunner
from noria.moe.worker import ExpertWorker
from noria.planning.capacity import FEW_ROWS
from noria.planning.plan import Plan

Experts = Callable[[int], None]
"""Adds the experts' results of a layer, whose rows have been routed."""


class DeviceRouting:
    """Runs a stage's MoE layers on a GPU: alone if all are resident, and else with the host."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend[Any],
        runner: ExpertRunner,
        cache: ExpertCache,
        graphs: GraphCache,
    ) -> None:
        assert backend.device_router
        self._plan, self._backend, self._router = plan, backend, backend.device_router
        self._runner = runner
        self._cache, self._graphs = cache, graphs
        self._fitting: dict[int, bool] = {}

    @cached_property
    def worker(self) -> ExpertWorker:
        """A resident model needs it only once a growing context has taken some slots."""
        runner = self._runner
        assert runner.miss_policy
        serving = runner.mailbox, runner.miss_policy, runner.native_experts()
        return ExpertWorker(self._plan.layout, self._cache, *serving)

    @cached_property
    def share(self) -> PrefillShare | None:
        parts = self._plan, self._backend, self._runner, self._cache
        return PrefillShare(*parts) if self._runner.cpu else None

    @cached_property
    def prefill(self) -> PrefillExperts:
        return PrefillExperts(self._plan, self._backend, self._runner, self._cache, self.share)

    @cached_property
    def native_prefill(self) -> NativePrefill:
        parts = self._plan, self._backend, self._runner, self._cache
        return NativePrefill(*parts, self.worker, self.share)

    def start(self) -> None:
        """Make what absent experts will need, so that no pass waits for a compiler."""
        if not self._cache.resident.holds_all():
            _ = self.share, self._cache.is_reachable and self.worker

    def run(
        self, layers: range, x: Tensor, shape: Hashable, blocks: Callable[[Experts], None]
    ) -> bool:
        """Run the `blocks` that hold `layers`, as a graph if they have a `shape`.

        Returns False, having run nothing, if a small pass needs `ExpertRunner.apply`.
        """
        cache, rows = self._cache, x.shape[0]
        cache.finish_moves()
        is_alone = cache.device_table.refresh()
        if not is_alone and rows > FEW_ROWS:
            self._prefill(layers, x, blocks)
            return True
        if not is_alone and not self._suits_worker(rows):
            return False
        if not layers.start:
            cache.begin_pass(is_long=False)
        if is_alone:
            with cache.device_table.counting(rows, len(layers)):
                self._replay(shape, layers, True, partial(blocks, partial(self._alone, x)))
        else:
            with self.worker.serving(len(layers), self._plan.device.synchronize):
                self._replay(shape, layers, False, partial(self._all_with_worker, x, blocks))
        return True

    def close(self) -> None:
        if worker := vars(self).pop("worker", None):
            worker.close()

    def _prefill(self, layers: range, x: Tensor, blocks: Callable[[Experts], None]) -> None:
        cache, layout = self._cache, self._plan.layout
        is_long = layout.chosen_share(len(x)) > LONG_PASS_SHARE
        if not layers.start:
            cache.begin_pass(is_long=is_long)
        has_room = cache.resident.fewest_open() >= len(layout.experts[0])
        is_native = has_room and cache.is_reachable and cache.host.holds_all()
        prefill = self.native_prefill if is_native else self.prefill
        with self.native_prefill.serving(is_long=is_long) if is_native else nullcontext():
            try:
                blocks(partial(prefill.apply, x=x))
            finally:  # Even after an error the CPU may be reading experts, and leading its threads.
                self._router.join()
                self._plan.device.synchronize()

    def _suits_worker(self, rows: int) -> bool:
        if not self._cache.is_reachable:
            return False
        if rows not in self._fitting:
            calls = (self._runner.expert_call(n, rows) for n in range(len(self._runner.blocks)))
            self._fitting[rows] = all(map(self._router.takes_one_batch, calls))
        return self._fitting[rows] and self.worker.can_serve(rows)

    def _replay(self, shape: Hashable, layers: range, is_alone: bool, work: Work) -> None:
        self._graphs.run((shape, layers, is_alone), work) if shape else work()

    def _counted(self, layer: int, rows: int, *, is_used: bool) -> ExpertCall:
        call = self._runner.expert_call(layer, rows, counts_uses=is_used)
        if rows > 1:
            self._router.count(call, use_weight(rows))
        return call

    def _alone(self, x: Tensor, layer: int) -> None:
        call = self._counted(layer, x.shape[0], is_used=True)
        self._router.run(call, self._cache.device_table.layer_slots[layer], x)

    def _all_with_worker(self, x: Tensor, blocks: Callable[[Experts], None]) -> None:
        def experts(layer: int) -> None:
            call = self._counted(layer, len(x), is_used=False)
            self._router.run_with_worker(call, self._runner.mailbox, layer, x)

        try:
            blocks(experts)
        finally:
            self._router.join()
