"""The experts of a layer: fetch those that its rows chose, and multiply those that are there."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from noria.formats.blocks.moe import MoeSpec
from noria.formats.checkpoint import TensorInfo
from noria.kernels.cpu.expert_batch import ExpertBatch
from noria.kernels.cpu.experts import NativeExperts
from noria.kernels.interface import (
    Addends,
    Backend,
    ExpertCall,
    ExpertJob,
    ExpertKind,
    Mailbox,
)
from noria.kernels.mailbox import REPLY, reply_words, request_words
from noria.kernels.views import cached_views
from noria.moe.biases import has_scales, read_biases, read_router_biases
from noria.moe.cache import ExpertCache
from noria.moe.eviction import LONG_PASS_SHARE, use_weight
from noria.moe.miss_policy import SMALL_EXPERT, MissPolicy
from noria.moe.routing import (
    Choices,
    Routing,
    Run,
    batches,
    choose,
    choose_by_sigmoid,
    route,
    stable_order,
)
from noria.planning.capacity import FEW_ROWS
from noria.planning.plan import Plan

if TYPE_CHECKING:
    from noria.kernels.cpu.backend import CpuBackend

_TIMED_BYTES = 200e6


class ExpertBuffers:
    """A back end, and the buffers in which it runs experts."""

    def __init__(
        self, backend: Backend[Any], gate_up: Tensor, results: Tensor, biases: Tensor | None
    ) -> None:
        self.backend, self.gate_up, self.buffers = backend, gate_up, (results, biases)
        self.results, self.result_bytes = results.data_ptr(), results[0].nbytes
        self.biases, self.bias_bytes = (
            (0, 0) if biases is None else (biases.data_ptr(), biases[0].nbytes)
        )


class _Views(NamedTuple):
    """The parts of the routing buffers that a pass of some size uses."""

    routed: Tensor
    host_rows: Tensor
    logits: Tensor
    choices: Tensor
    ranks: Tensor
    """Scratch, in place of the first router's logits."""
    for_host: Tensor
    """What the host routes by: choices if the device makes them, and in RAM if rows are few."""


class ExpertRunner:
    """Runs the experts of one stage. Its layers are numbered among those that have experts."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend[Any],
        cache: ExpertCache,
        gate_up: Tensor,
        results: Tensor,
    ) -> None:
        config = plan.checkpoint.config
        assert config.experts
        self._plan, self._experts, self._cache = plan, config.experts, cache
        self.blocks = [n for n, (_, spec) in enumerate(config.blocks) if isinstance(spec, MoeSpec)]
        """For each of its layers, the index in `Config.blocks` of the block with the experts."""
        self._width, self._scale = config.width, config.residual_scale
        self.routed = gate_up.new_empty(plan.capacity.pass_rows, config.experts.routed_width)
        """For each row: its input to the experts, two routers' logits, and their choices."""
        inputs, rest = self.routed.tensor_split([config.width], 1)
        self.router_buffers = cached_views(
            lambda first, rows: (inputs[first : first + rows], rest[first : first + rows])
        )
        """Some rows of `routed`, as the experts' inputs and the columns after those."""
        self._host_rows = backend.shared(FEW_ROWS * config.experts.routed_width).view(FEW_ROWS, -1)
        self._router_biases = read_router_biases(plan, gate_up.device)
        self._biases = read_biases(plan)
        biases = None if self._biases is None else self._biases.to(gate_up.device)
        self._main = ExpertBuffers(backend, gate_up, results, biases)
        self.cpu: ExpertBuffers | None = None
        kind_for = functools.cache(ExpertKind)
        sizes, share = (config.width, config.experts.intermediate_size), plan.layout.chosen_share(1)
        has_biases = "ffn_up" in config.experts.biases
        shared = (*sizes, config.experts.activation, has_biases, share, has_scales(plan))
        self.kinds = [
            kind_for(tuple(i.type for i in layer[0]), *shared) for layer in plan.layout.experts
        ]
        self._views: dict[tuple[int, int], _Views] = {}
        self.miss_policy: MissPolicy | None = None
        """None where no link is involved."""
        self._guessed: list[int] = []
        self._deferred: Callable[[], None] | None = None

    def start(self, cpu: Backend[Any] | None) -> None:
        """Measure the link and the CPU, once the cache is loaded. `cpu` multiplies in RAM."""
        if link_rate := self._cache.time_link(self._main.gate_up.view(torch.uint8)):
            self.miss_policy = MissPolicy(link_rate)
        if cpu and self.miss_policy:
            gate_up = torch.empty(FEW_ROWS * 2 * self.kinds[0].intermediate_size)
            self.cpu = ExpertBuffers(cpu, gate_up, self.mailbox.results, self._biases)
            self._time_cpu(self.miss_policy)

    def routers(self, layer: int) -> int:
        """How many routers a layer runs: the next layer's too, where prefetching can pay."""
        return 2 if self._plan.placement.experts.host and layer + 1 < len(self.kinds) else 1

    def routers_of_block(self, block: int) -> list[TensorInfo]:
        """The router matrices that a mixture-of-experts block multiplies its rows by."""
        layer = self.blocks.index(block)
        return [self._plan.layout.groups[n][0] for n in self.blocks[layer:][: self.routers(layer)]]

    def choose(self, layer: int, rows: int) -> None:
        """Do top-k routing on the device, once `routed` has its logits. It can be captured."""
        if router := self._main.backend.device_router:
            views, normalised = self._views_of(rows, layer), self._experts.normalised
            if self._router_biases is None:
                router.choose(views.logits, views.choices, self._scale, normalised=normalised)
            else:
                biases, into = self._router_biases[layer:], views.choices
                router.choose_by_sigmoid(views.logits, biases, into, self._scale, self._experts)

    def expert_call(self, layer: int, rows: int, *, counts_uses: bool = False) -> ExpertCall:
        """A layer's experts, described for a device that lists their work itself."""
        table, views = self._cache.device_table, self._views_of(rows, layer)
        results, biases = self._main.buffers
        uses = table.layer_uses[layer] if counts_uses else table.ignored_uses
        return ExpertCall(
            views.routed, views.choices, views.ranks, self.kinds[layer],
            table.offsets[layer], table.counts, uses, self._main.gate_up, results,
            None if biases is None else biases[layer * self._experts.count :],
        )  # fmt: skip

    @functools.cached_property
    def mailbox(self) -> Mailbox:
        """The buffers through which the host takes part in a small pass."""
        shared, used = self._main.backend.shared, self._experts.used
        pairs = min(FEW_ROWS * used, self._plan.capacity.expert_pairs)
        reply, like = reply_words(self._experts.count, pairs), self._cache.device_table.slots
        size = REPLY + reply + request_words(FEW_ROWS, used, self._width)
        words, results = shared(2 * size).view(torch.int64), shared(pairs * self._width)
        return Mailbox(
            words.zero_(), words[REPLY + reply :], results.view(pairs, -1).zero_(),
            like.new_zeros(1), like.new_zeros(2, reply), self._plan.cpu_experts,
        )  # fmt: skip

    def native_experts(self) -> NativeExperts | None:
        """How native code multiplies the CPU's share, or None if the CPU does not help."""
        if not self.cpu:
            return None
        backend = cast("CpuBackend", self.cpu.backend)
        return backend.native_experts(self._host_rows, self.kinds, self.cpu.gate_up, self._biases)

    def expert_batch(self, x: Tensor) -> ExpertBatch:
        """How native code multiplies the CPU's share of a prompt, whose rows are in `x`."""
        assert self.cpu
        return cast("CpuBackend", self.cpu.backend).expert_batch(x, self.kinds)

    def apply(self, layer: int, x: Tensor) -> None:
        """Add the experts' results to `x`, for the rows in `routed`."""
        rows, count, cache = x.shape[0], self._experts.count, self._cache
        routed, host_rows, *_, for_host = self._views_of(rows, layer)
        deferred, self._deferred = self._deferred, None
        if deferred and layer:
            deferred()
        self._main.backend.wait((host_rows, routed) if rows <= FEW_ROWS else None)
        began = time.perf_counter()
        routing = route(self._choices(for_host, layer), layer * count, count)
        if not layer:
            cache.begin_pass(is_long=self._plan.layout.chosen_share(rows) > LONG_PASS_SHARE)
        weight = use_weight(rows)
        cache.note([run.key for run in routing.runs], [run.pairs * weight for run in routing.runs])
        most = cache.most_at_once(layer * count)
        if most < len(routing.runs) and not cache.absent([run.key for run in routing.runs]):
            most = len(routing.runs)
        for first in range(0, len(routing.runs), most):
            if first:
                self._main.backend.wait()
            wave = routing.runs[first : first + most]
            for_cpu = self._fetch(wave, routing, rows)
            is_reading = cache.is_reading
            is_waiting = is_reading or bool(self.miss_policy and self.miss_policy.has_time_to_wait)
            if self.miss_policy and first + most >= len(routing.runs):
                ahead = functools.partial(self._prefetch, wave, routing, rows, for_cpu)
                # Where Python sets the pace, this can wait until it would be idle anyway.
                if is_waiting or for_cpu or rows > FEW_ROWS:
                    ahead()
                else:
                    self._deferred = ahead
            for batch in batches(wave, self._plan.capacity.expert_pairs):
                self._multiply(layer, batch, routing, for_cpu, routed, x, is_waiting)
        if self.miss_policy and rows <= FEW_ROWS and not is_reading:
            self.miss_policy.note_layer_seconds(time.perf_counter() - began)

    def rehearse(self, x: Tensor) -> None:
        """Make every kind of launch once, in a dry run, so that the kernels are compiled."""
        router = self._main.backend.device_router
        assert router
        self.choose(0, len(x))
        one, job = np.zeros(1, np.int64), (0, 0, 0, 0, 0, 0, 1)
        for layer in {kind: layer for layer, kind in enumerate(self.kinds)}.values():
            call = self.expert_call(layer, len(x))
            router.count(call, 0.0)
            router.run(call, self._cache.device_table.layer_slots[layer], x)
            if len(x) == 1:  # Only Python's own list gathers a single row.
                self._main.backend.experts(call.x, one, [job], call.kind, call.gate_up)
        if len(x) <= FEW_ROWS and self._plan.placement.experts.host:
            router.run_with_worker(self.expert_call(0, len(x)), self.mailbox, 0, x)
            router.join()
        elif self._plan.placement.experts.host:
            places = self._cache.device_table.layer_slots[0]
            router.copy(places, places)
            router.copy(call.counts.view(-1), call.counts.view(-1))
            router.send_rows(call, places, self._host_rows)
            router.add_rows(call, places, self._host_rows, x)

    def _jobs(
        self, place: ExpertBuffers, runs: Sequence[Run], start: int, *, in_ram: bool = False
    ) -> list[ExpertJob]:
        """The work for these runs, whose results begin with that of the pair `start`."""
        matrices = self._cache.addresses([run.key for run in runs], in_ram=in_ram)
        return [
            (
                gate, up, down, place.biases + key * place.bias_bytes,
                place.results + (first - start) * place.result_bytes, first - start, pairs,
            )
            for (gate, up, down), (key, first, pairs) in zip(matrices, runs, strict=True)
        ]  # fmt: skip

    def close(self) -> None:
        if self.cpu:
            self.cpu.backend.close()

    def _fetch(self, wave: list[Run], routing: Routing, rows: int) -> list[int]:
        """Set absent experts moving, but for those that are left to the CPU."""
        cache, miss_policy, keys = self._cache, self.miss_policy, [run.key for run in wave]
        absent = cache.absent(keys)
        if not miss_policy:
            cache.request(absent, keys)
            return []
        size, in_ram = cache.size(keys[0]), set(filter(cache.is_in_ram, absent))
        are_few = rows <= FEW_ROWS and len(routing.rows) <= self._plan.capacity.expert_pairs
        misses = [(run.key, run.pairs) for run in wave if run.key in in_ram] if are_few else []
        for_cpu = miss_policy.divide(time.perf_counter(), size, misses)
        cache.request([key for key in absent if key not in for_cpu], keys, routing.guesses)
        return for_cpu

    def _prefetch(self, wave: list[Run], routing: Routing, rows: int, for_cpu: list[int]) -> None:
        cache, miss_policy, now = self._cache, self.miss_policy, time.perf_counter()
        assert miss_policy
        size, spared = cache.size(wave[0].key), [run.key for run in wave] + routing.guesses
        right = {run.key for run in routing.runs}.intersection(self._guessed)
        miss_policy.note_guesses(len(right), len(self._guessed))
        absent = cache.absent(routing.guesses)
        self._guessed = list(filter(cache.is_in_ram, absent))
        # After many rows' choices the link has long to itself, and nearly all will be needed. But
        # where the disk sets the pace, an early copy only takes the slot of one more expert.
        for_many = 0 if cache.is_reading else len(self._guessed)
        room = miss_policy.room_ahead(size) if rows <= FEW_ROWS else for_many
        miss_policy.note_moved(now, cache.prefetch(self._guessed[:room], spared))
        # A read waits long for its first byte, which matters where experts are small.
        if rows > FEW_ROWS or size < SMALL_EXPERT:
            cache.read_ahead(absent, spared)
        if for_cpu:  # These would otherwise never become resident, however much they were used.
            rising = for_cpu[: miss_policy.room_ahead(size)]
            miss_policy.note_moved(now, cache.prefetch(rising, spared, if_used_more=True))

    def _multiply(
        self,
        layer: int,
        batch: list[Run],
        routing: Routing,
        for_cpu: list[int],
        inputs: Tensor,
        x: Tensor,
        is_waiting: bool,
    ) -> None:
        start, end = batch[0].first, batch[-1].first + batch[-1].pairs
        main, kind, sources = self._main, self.kinds[layer], routing.rows[start:end]
        groups: tuple[list[Run], ...] = ([], [], [])
        for run in batch:
            is_late = not is_waiting or self._cache.is_underway(run.key)
            groups[2 if run.key in for_cpu else is_late].append(run)
        here, late, elsewhere = groups
        step = main.result_bytes
        addresses = np.arange(main.results, main.results + (end - start) * step, step)
        if here:
            main.backend.experts(inputs, sources, self._jobs(main, here, start), kind, main.gate_up)
        if elsewhere and (cpu := self.cpu) and self.miss_policy:
            began, jobs = time.perf_counter(), self._jobs(cpu, elsewhere, start, in_ram=True)
            cpu.backend.experts(self._host_rows, sources, jobs, kind, cpu.gate_up)
            self.miss_policy.note_cpu_seconds(time.perf_counter() - began)
            for run in elsewhere:
                addresses[run.first - start :][: run.pairs] += cpu.results - main.results
        weights = routing.weights[start:end]
        addends = Addends(x, sources, addresses, weights)
        if inputs.shape[0] > 1:
            order = stable_order(sources)
            addends = Addends(x, sources[order], addresses[order], weights[order])
        self._cache.wait_for([run.key for run in late])
        jobs = self._jobs(main, late, start) if late else []
        main.backend.experts(inputs, sources, jobs, kind, main.gate_up, addends)

    def _choices(self, found: Tensor, layer: int) -> Choices:
        if not self._main.backend.device_router:
            if self._router_biases is None:
                return choose(found, self._experts, self._scale)
            biases = self._router_biases.numpy()[layer : layer + found.shape[1]]
            return choose_by_sigmoid(found, biases, self._experts, self._scale)
        both = found.numpy(force=True)
        return Choices(both[:, :, 0].astype(np.int64), both[:, :, 1])

    def _views_of(self, rows: int, layer: int) -> _Views:
        routers, (count, used) = self.routers(layer), (self._experts.count, self._experts.used)
        if views := self._views.get((rows, routers)):
            return views

        def parts(whole: Tensor) -> tuple[Tensor, Tensor]:
            logits = whole[:, self._width :][:, : routers * count].unflatten(1, (routers, -1))
            choices = whole[:, -4 * used :].unflatten(1, (2, 2, used))[:, :routers]
            return logits, choices

        routed, host_rows = self.routed[:rows], self._host_rows[:rows]
        logits, choices = parts(host_rows if rows <= FEW_ROWS else routed)
        for_host = choices if self._main.backend.device_router else logits
        logits, choices = parts(routed)
        views = _Views(routed, host_rows, logits, choices, logits[:, 0], for_host)
        if len(self._views) > 4 * FEW_ROWS:  # Prompts come in every length.
            self._views.clear()
        self._views[rows, routers] = views
        return views

    def _time_cpu(self, miss_policy: MissPolicy) -> None:
        """On different experts each time, as a pass would, or they would be in its caches."""
        cpu, count = self.cpu, self._experts.count
        assert cpu
        in_ram = list(filter(self._cache.is_in_ram, range(len(self.kinds) * count)))
        self._host_rows.zero_()

        def rate(keys: list[int], rows: int) -> float:
            start = time.perf_counter()
            for key in keys:
                jobs, kind = (
                    self._jobs(cpu, [Run(key, 0, rows)], 0, in_ram=True),
                    self.kinds[key // count],
                )
                cpu.backend.experts(self._host_rows, np.arange(rows), jobs, kind, cpu.gate_up)
            return sum(map(self._cache.size, keys)) / (time.perf_counter() - start)

        if in_ram:
            each_kind = list({self.kinds[key // count]: key for key in in_ram}.values())
            timed = in_ram[: int(_TIMED_BYTES / self._cache.size(in_ram[0])) + 1]
            rate(each_kind, 1), rate(each_kind, 2)  # These compile.
            miss_policy.cpu_rate = rate(timed, 1)
            miss_policy.row_cost = max(miss_policy.cpu_rate / rate(timed, 2) - 1, 0.25)
