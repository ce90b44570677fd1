"""Prompts on a GPU that the native worker cannot serve, as when some experts are on disk.

The device groups the rows. The host sees only how many chose each expert, and keeps the link a
layer ahead. Many experts have few rows even in a long prompt, and the CPU takes those. It runs as
a branch of the device's queue, so Python launches the next layer meanwhile.
"""

import time
from typing import Any

import numpy as np
from torch import Tensor

from noria.kernels.interface import Backend, ExpertCall
from noria.moe.cache import ExpertCache
from noria.moe.eviction import use_weight
from noria.moe.prefill_share import Numbers, PrefillShare
from noria.moe.runner import ExpertRunner
from noria.planning.plan import Plan


class PrefillExperts:
    """Fetches a layer's experts, and has the device and the CPU multiply them."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend[Any],
        runner: ExpertRunner,
        cache: ExpertCache,
        share: PrefillShare | None,
    ) -> None:
        assert backend.device_router
        self._backend, self._router = backend, backend.device_router
        self._device, self._runner, self._cache = plan.device, runner, cache
        self._count = count = len(plan.layout.experts[0])
        self._counts = backend.shared(2 * count).view(cache.device_table.counts.dtype).view(2, -1)
        self._slots, self._firsts = cache.device_table.slots.new_zeros(2, count)
        """For each expert: its slot or 0, and its first row in the CPU's share or -1."""
        places = backend.shared(4 * count).view(self._slots.dtype).view(2, count)
        self._host_slots, self._host_firsts = places
        self._share = share
        self._prefetched = 0
        self._last_layer_ended: Any = None

    def apply(self, layer: int, x: Tensor) -> None:
        """Add the experts' results to `x`, for the rows in the runner's `routed`."""
        cache, call = self._cache, self._runner.expert_call(layer, len(x))
        self._router.count(call, 0.0)
        routed = self._device.timestamp()
        self._backend.wait((self._counts, call.counts))
        woken, counts = time.perf_counter(), self._counts.numpy().astype(np.int64)
        chosen, chosen_rows = self._tally(layer, counts[0])
        guessed, guessed_rows = self._tally(
            layer + 1, counts[1] * (self._runner.routers(layer) - 1)
        )
        cache.note(chosen.tolist(), chosen_rows * use_weight(len(x)))
        most = len(chosen) if cache.are_resident(chosen).all() else cache.most_at_once(chosen[0])
        for first in range(0, len(chosen), most):
            if first:
                self._backend.wait()
            wave, rows = chosen[first : first + most], chosen_rows[first : first + most]
            for_link, for_cpu = self._divide(wave, rows, self._prefetched)
            if len(for_cpu):
                self._start_cpu(call, wave[for_cpu], rows[for_cpu])
            started, spared = time.perf_counter(), wave.tolist()
            cache.request(wave[for_link].tolist(), spared, guessed.tolist())
            if first + most >= len(chosen):
                self._prefetch(guessed, guessed_rows, spared)
            if len(for_cpu) < len(wave):
                pairs = int(np.delete(rows, for_cpu).sum())
                self._multiply_on_device(call, np.delete(wave, for_cpu), pairs, x)
            if len(for_cpu) and self._share:
                self._router.join_host()
                self._router.add_rows(call, self._firsts, self._share.results, x)
        ended, self._last_layer_ended = self._last_layer_ended, self._device.timestamp()
        if self._share and layer and ended and most >= len(chosen):
            on_device = self._device.seconds_between(ended, routed)
            self._share.times.note_wait(on_device + started - woken)

    def _tally(self, layer: int, counts: Numbers) -> tuple[Numbers, Numbers]:
        """The keys of the experts that have rows, and those rows."""
        (numbers,) = counts.nonzero()
        return numbers + layer * self._count, counts[numbers]

    def _divide(self, keys: Numbers, rows: Numbers, moving: int) -> tuple[Numbers, Numbers]:
        """The places among `keys` of the absent experts: those for the link, and the CPU's."""
        (absent,) = np.nonzero(~self._cache.are_resident(keys))
        if not (self._share and len(absent)):
            return absent, absent[:0]
        taken = self._share.choose(keys[absent], rows[absent], moving)
        return np.delete(absent, taken), absent[taken]

    def _start_cpu(self, call: ExpertCall, keys: Numbers, rows: Numbers) -> None:
        """Have the device send these experts' rows to the CPU, and then set that to work."""
        assert self._share
        firsts = self._host_firsts.numpy()
        firsts[:] = -1
        firsts[keys % self._count] = self._share.prepare(keys, rows)
        self._router.copy(self._host_firsts, self._firsts)
        self._router.send_rows(call, self._firsts, self._share.inputs)
        self._router.fork_to_host(self._share.batch.function, self._share.batch.argument(call.kind))

    def _multiply_on_device(self, call: ExpertCall, keys: Numbers, pairs: int, x: Tensor) -> None:
        """Tell the device where these experts will be, and have it multiply them once they are."""
        listed, slots = keys.tolist(), self._host_slots.numpy()
        slots[:] = 0
        slots[keys % self._count] = self._cache.resident.addresses(listed)
        self._router.copy(self._host_slots, self._slots)
        self._cache.wait_for(listed)
        self._router.run(call, self._slots, x, (len(keys), pairs))

    def _prefetch(self, guessed: Numbers, rows: Numbers, wave: list[int]) -> None:
        """Nearly all guesses will be needed, and the link has long to itself."""
        self._prefetched = 0
        if not len(guessed):
            return
        cache, spared = self._cache, wave + guessed.tolist()
        order = np.argsort(-rows, kind="stable")
        guessed, rows = guessed[order], rows[order]
        wanted = guessed[self._divide(guessed, rows, 0)[0]]
        # Where the disk sets the pace, an early copy only takes the slot of one more expert.
        if len(wanted) and not cache.is_reading:
            moved = cache.prefetch(wanted[cache.are_in_ram(wanted)].tolist(), spared)
            self._prefetched = moved // cache.size(guessed[0])
        cache.read_ahead(wanted.tolist(), spared)
