"""Prompts whose experts are all in RAM. Python only queues their work, and never waits.

For each layer the device's queue calls `native/prefill.c`, which decides as `PrefillExperts` does.
"""

import ctypes
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noria.kernels.interface import Backend
from noria.kernels.mailbox import order_words, slots_start
from noria.moe.cache import ExpertCache
from noria.moe.native.library import worker_library
from noria.moe.prefill_share import PrefillShare
from noria.moe.runner import ExpertRunner
from noria.moe.worker import ExpertWorker
from noria.planning.plan import Plan


class NativePrefill:
    """Queues a layer's experts for the worker, the link, the device and the CPU."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend[Any],
        runner: ExpertRunner,
        cache: ExpertCache,
        worker: ExpertWorker,
        share: PrefillShare | None,
    ) -> None:
        assert backend.device_router
        self._router, self._device, self._runner = backend.device_router, plan.device, runner
        self._worker, self._share, count = worker, share, len(plan.layout.experts[0])
        self._counts = backend.shared(2 * count).view(torch.int32)
        self._host_orders = backend.shared(2 * order_words(count)).view(torch.int64)
        self._moves_left = backend.shared(2).view(torch.int64).zero_()
        # The last layer's moves ahead may still be read from the other copy.
        copies = cache.device_table.slots.new_zeros(2, order_words(count))
        self._orders = [(each, *each[slots_start(count) :].split(count)[:2]) for each in copies]
        layers = range(len(runner.kinds))
        self._calls = np.array([(worker.address, n, runner.routers(n) - 1) for n in layers])
        library = worker_library()
        self._order, self._multiply, self._end = (
            ctypes.cast(function, ctypes.c_void_p).value or 0
            for function in (library.order_layer, library.multiply_share, library.end_layer)
        )
        shared = worker.shared.prefill
        shared.counts, shared.orders = self._counts.data_ptr(), self._host_orders.data_ptr()
        shared.moves_left = self._moves_left.data_ptr()
        if share:
            batch, times = share.batch, share.times
            self._arguments = np.array([batch.argument(kind) for kind in runner.kinds])
            shared.multiply, shared.arguments = batch.function, self._arguments.ctypes.data
            shared.jobs, shared.job_count = (
                batch.jobs.ctypes.data,
                ctypes.addressof(batch.job_count),
            )
            shared.room, shared.results = len(share.results), share.results.data_ptr()
            shared.first_row, shared.further_row = times.first_row, times.further_row
            shared.factor, shared.between_shares = times.factor, times.between_shares

    def serving(self, *, is_long: bool) -> AbstractContextManager[None]:
        """Lend the cache to the worker for a pass, which must end by waiting for the device."""
        self._worker.shared.prefill.is_long = is_long
        return self._worker.serving(0, self._device.synchronize)

    def apply(self, layer: int, x: Tensor) -> None:
        """Add the experts' results to `x`, for the rows in the runner's `routed`."""
        router, share, call = self._router, self._share, self._runner.expert_call(layer, len(x))
        (orders, slots, firsts), argument = self._orders[layer % 2], self._calls[layer].ctypes.data
        router.count(call, 0.0)
        router.copy(call.counts.view(-1), self._counts)
        router.fork_to_host(self._order, argument)
        router.join_host()
        router.copy(self._host_orders, orders)
        if share:
            router.send_rows(call, firsts, share.inputs)
            router.fork_to_host(self._multiply, argument)
        looks_ahead = self._runner.routers(layer) > 1
        router.fetch(orders, looks_ahead=looks_ahead, moves_left=self._moves_left)
        router.run(call, slots, x)
        if share:
            router.join_host()
            router.fork_to_host(self._end, argument)
            router.add_rows(call, firsts, share.results, x)
