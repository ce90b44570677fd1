"""The worker's orders for a prompt, with numpy in the place of the GPU's kernels."""

import ctypes
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import synthetic
import torch
from support import running
from support.links import BlockingLink

from noria.kernels import mailbox as fields
from noria.model.loading import load_transformer
from noria.moe.eviction import HITS, USES
from noria.moe.native_prefill import NativePrefill
from noria.moe.prefill_share import PrefillShare
from noria.moe.worker import ExpertWorker
from noria.planning.placement import Tier

LAYERS, COUNT, USED, WIDTH, SLOT = 8, 32, 4, 64, 6 * 4096


class Router:
    """It does moves ahead as late as it may, and checks each expert that it is told to use."""

    def __init__(self, runner, cache):
        self.runner, self.cache, self.ahead, self.by_cpu = runner, cache, [], []
        self.share_left = 0.2

    def count(self, call, weight):
        routers = self.choices[self.layer :][:2]
        call.counts[: len(routers)] = torch.tensor(
            np.array([np.bincount(each.ravel(), minlength=COUNT) for each in routers])
        )
        self.rows = call.counts[0].tolist()

    def copy(self, source, target):
        target.copy_(source)

    def fork_to_host(self, function, argument):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)

    def send_rows(self, call, firsts, inputs):
        self.inputs = inputs.normal_()

    def fetch(self, orders, looks_ahead, moves_left):
        assert orders[fields.CLAIMED] == 0
        now, ahead = orders[[fields.MOVES_NOW, fields.MOVES_AHEAD]].tolist()
        moves = orders[fields.MOVES : fields.slots_start(COUNT)].view(-1, 3).tolist()
        self.ahead += moves[:now]
        self.join()
        self.ahead = moves[now : now + ahead * looks_ahead]
        moves_left[0] = int(self.share_left * len(self.ahead))

    def run(self, call, slots, x):
        self.left = [n for n in range(COUNT) if self.rows[n] and not slots[n]]
        for number in (n for n in range(COUNT) if self.rows[n] and slots[n]):
            (in_ram,) = self.cache.host.addresses([self.layer * COUNT + number])
            assert ctypes.string_at(int(slots[number]), SLOT) == ctypes.string_at(in_ram, SLOT)
        assert self.runner.cpu or not self.left

    def add_rows(self, call, firsts, results, x):
        assert (firsts >= 0).nonzero().ravel().tolist() == self.left
        for number in self.left:
            first, rows, cpu = int(firsts[number]), self.rows[number], self.runner.cpu
            (matrices,) = self.cache.addresses([self.layer * COUNT + number], in_ram=True)
            expected, gate_up = torch.empty(rows, WIDTH), torch.empty(2 * WIDTH)
            jobs = [(*matrices, 0, expected[n].data_ptr(), first + n, 1) for n in range(rows)]
            cpu.backend.experts(self.inputs, np.arange(first + rows), jobs, call.kind, gate_up)
            assert torch.equal(results[first : first + rows], expected)
        self.by_cpu.append([self.rows[number] for number in self.left])

    def join(self):
        for source, target, size in self.ahead:
            ctypes.memmove(target, source, size)
        self.ahead = []

    def join_host(self):
        pass


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    shape = synthetic.Shape(LAYERS, WIDTH, WIDTH, 1, 1, False, 512, experts=COUNT, used=USED)
    return synthetic.write(tmp_path_factory.mktemp("native_prefill") / "m.gguf", shape, "Q4_0")


@contextmanager
def prompts(path, slots, *, cpu):
    """A function that runs a prompt of so many rows, the router, and the worker's settings."""
    plan = running.squeezed(running.plan_for(path, device="cpu", ctx_size=128), slots * SLOT, 2**24)
    plan, rng = replace(plan, cpu_experts=cpu), np.random.default_rng(slots)
    with closing(load_transformer(plan, link=BlockingLink(delay=0))) as model:
        runner, cache, backend = model.lead.experts, model.lead.weights.experts, model.lead.backend
        router = backend.device_router = Router(runner, cache)
        share = PrefillShare(plan, backend, runner, cache) if cpu else None
        serving = runner.mailbox, runner.miss_policy, runner.native_experts()
        with closing(ExpertWorker(plan.layout, cache, *serving)) as worker:
            prefill = NativePrefill(plan, backend, runner, cache, worker, share)
            prefill._host_orders.fill_(99)  # Pinned RAM may hold anything at first.

            def prompt(rows, *, guesses_well=True, layers=LAYERS):
                merits = rng.gumbel(size=(LAYERS, rows, COUNT)) - np.log(np.arange(1, COUNT + 1))
                router.choices = np.argsort(-merits)[..., :USED]
                cache.traffic.clear()
                with prefill.serving(is_long=rows > 40):
                    for router.layer in range(LAYERS):
                        if not guesses_well:
                            router.choices[router.layer] = (
                                router.choices[router.layer] + 5
                            ) % COUNT
                        prefill.apply(router.layer, torch.empty(rows, WIDTH))
                        if router.layer == layers:
                            router.ahead = []
                            raise KeyboardInterrupt
                return cache.traffic

            yield prompt, router, worker.shared


@pytest.mark.parametrize("cpu", [False, True])
@pytest.mark.parametrize("slots", [COUNT, 100])
def test_every_chosen_expert_is_whole_on_the_device_or_multiplied_by_the_cpu(path, slots, cpu):
    with prompts(path, slots, cpu=cpu) as (prompt, router, shared):
        for turn, rows in enumerate([100, 3, 20, 100, 60, 9]):
            shared.link_rate = 10.0 ** (9 - turn)
            traffic = prompt(rows, guesses_well=turn % 2 == 0)
            assert 0 <= traffic[HITS] < traffic[USES]
    assert any(router.by_cpu) == cpu


def test_the_cpu_takes_those_with_fewest_rows_as_far_as_it_is_sooner(path):
    with prompts(path, 100, cpu=True) as (prompt, router, shared):
        counts = []
        for link_rate in (1e12, 1.0, 1e-3):
            times, router.by_cpu, shared.link_rate = shared.prefill, [], link_rate
            times.first_row, times.further_row, times.factor = 0.5, 0.1, 1.0
            prompt(100)
            counts.append(router.by_cpu[0])
    none, some, most = counts
    assert not none
    assert 0 < len(some) < len(most)
    assert np.mean(some) < np.mean(most)


def test_the_cpu_takes_more_while_the_link_lags_and_less_while_it_is_idle(path):
    counts = []
    for share_left in (0, 0.4, 1):
        with prompts(path, 2 * COUNT, cpu=True) as (prompt, router, shared):
            router.share_left = share_left
            times, shared.link_rate = shared.prefill, 1.0
            times.first_row, times.further_row, times.between_shares = 1.0, 0.01, 1e-3
            prompt(100)
            counts.append(sum(map(len, router.by_cpu)))
    assert counts[0] < counts[1] < counts[2]


def test_long_prompts_move_little_more_than_what_vram_cannot_hold(path):
    with prompts(path, 100, cpu=False) as (prompt, router, _):
        unheld = LAYERS * COUNT - len(router.cache.resident.starts(0))
        for _ in range(4):
            assert prompt(120)[Tier.RAM] / router.cache.size(0) <= unheld + 2 * COUNT


def test_an_interrupted_prompt_leaves_no_slot_that_was_never_filled(path):
    with prompts(path, 100, cpu=False) as (prompt, _, _):
        with pytest.raises(KeyboardInterrupt):
            prompt(100, layers=2)
        prompt(100)
