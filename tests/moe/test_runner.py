"""Routing, the division of missed experts, and what a pass reads."""

import errno
import os
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import synthetic
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import running, tiny
from support.links import BlockingLink

import noria
from noria.base.units import MIB
from noria.model.loading import load_transformer
from noria.moe import runner as moe_runner
from noria.moe.miss_policy import MissPolicy
from noria.moe.prefill_share import PrefillTimes
from noria.moe.routing import batches, choose, route
from noria.planning.placement import Tier
from noria.streaming.reader import Reader


@given(st.integers(1, 9), st.integers(1, 20), st.integers(0, 99))
def test_every_choice_is_routed_once_with_its_weight(with_experts, rows, most, seed):
    experts = running.plan_for(with_experts).checkpoint.config.experts
    logits = torch.randn(rows, 2, 8, generator=torch.Generator().manual_seed(seed))
    values, numbers = logits.topk(2)
    expected = torch.zeros(rows, 8).scatter(1, numbers[:, 0], 0.5 * values[:, 0].softmax(1))
    routing, weights = route(choose(logits, experts, 0.5), 16, 8), np.zeros((rows, 8))
    for batch in batches(routing.runs, most):
        assert sum(run.pairs for run in batch) <= most
        for key, first, pairs in batch:
            weights[routing.rows[first:][:pairs], key - 16] += routing.weights[first:][:pairs]
    assert weights == pytest.approx(expected.numpy(), rel=1e-5)
    assert sorted(routing.guesses) == (numbers[:, 1].unique() + 24).tolist()


@pytest.mark.parametrize(("cpu_rate", "count"), [(None, 0), (1e9, 0), (25e9, 4), (1e13, 8)])
def test_the_cpu_takes_what_it_would_finish_before_the_link(cpu_rate, count):
    misses = [(key, 1) for key in range(8)]
    assert len(MissPolicy(25e9, cpu_rate).divide(0.0, 100 * MIB, misses)) == count


@pytest.mark.parametrize(("between_shares", "count"), [(0, 4), (4, 3), (9, 1), (11, 0)])
def test_the_cpu_takes_what_it_ends_sooner_in_a_prompt_than_the_link_would(between_shares, count):
    """The CPU ends these after 1, 2, 3.5, 5.5 and 11 s. With each, the link takes 12 to 8."""
    times = PrefillTimes(1.0, first_row=1.0, further_row=0.5, between_shares=between_shares)
    assert times.share(np.array([1, 1, 2, 3, 10]), 1, 12) == count


def test_experts_of_many_rows_go_to_the_gpu():
    miss_policy = MissPolicy(25e9, cpu_rate=50e9, row_cost=0.5)
    assert miss_policy.divide(0.0, 100 * MIB, [(0, 9), (1, 1)]) == [1]


def test_guesses_are_fetched_only_while_the_link_is_idle():
    miss_policy = MissPolicy(25e9)
    miss_policy.divide(0.0, MIB, [])
    idle = miss_policy.room_ahead(MIB)
    miss_policy.note_moved(0.0, idle * MIB)
    assert (idle, miss_policy.room_ahead(MIB)) == (7, 0)


@pytest.mark.parametrize("rows", [1, 3, 200])
def test_a_cpu_reads_only_chosen_experts_and_each_once_a_pass(with_experts, rows, monkeypatch):
    chosen, read, read_around = [], [], Reader.read_around

    def noting(*arguments):
        routing = route(*arguments)
        chosen.extend(run.key for run in routing.runs)
        return routing

    def counting(reader, extent, window):
        read.append(extent.offset)
        read_around(reader, extent, window)

    plan = running.squeezed(running.plan_for(with_experts, device="cpu", ctx_size=256), 600_000)
    experts = [group for layer in plan.layout.experts for group in layer]
    owner = {info.extents[0].offset: key for key, group in enumerate(experts) for info in group}
    monkeypatch.setattr(moe_runner, "route", noting)
    monkeypatch.setattr(Reader, "read_around", counting)
    with closing(load_transformer(plan)) as model:
        running.chain_logits(model, range(rows))
    assert Counter(owner[at] for at in read if at in owner) == Counter(3 * chosen)
    assert len(set(chosen)) == len(chosen) > 0


def test_prompts_in_a_row_read_little_more_than_what_no_tier_can_hold(tmp_path):
    shape = synthetic.Shape(24, 256, 256, 2, 1, tied=False, vocabulary=512, experts=8, used=8)
    path = synthetic.write(tmp_path / "deep.gguf", shape, "Q4_0")
    plan = running.squeezed(running.plan_for(path, device="cpu", ctx_size=256), 8 * MIB, 6 * MIB)
    slots, size = plan.placement.experts, sum(info.size for info in plan.layout.experts[0][0])
    unheld = 24 * 8 - len(slots.device) - len(slots.host)
    with closing(load_transformer(plan, link=BlockingLink(delay=0))) as model:
        for first in range(0, 200, 40):
            model.traffic.clear()
            running.chain_logits(model, range(first, first + 40))
            read = model.traffic[Tier.DISK] / size
            assert unheld <= read <= unheld + 2 * 8  # A layer in each tier


def test_resident_experts_are_multiplied_together_however_little_ram_there_is(with_experts):
    plan = running.plan_for(with_experts, device="cpu", ctx_size=256)
    with closing(
        load_transformer(running.squeezed(plan, 99 * MIB, 0), link=BlockingLink())
    ) as model:
        backend, calls = model.lead.backend, []
        multiply = backend.experts
        backend.experts = lambda *arguments: (calls.append(len(arguments[2])), multiply(*arguments))
        running.chain_logits(model, range(30))
        assert model.lead.weights.experts.most_at_once(0) == 2
    assert len(list(filter(None, calls))) == len(plan.layout.experts)


@pytest.mark.parametrize("has_link", [False, True])
def test_a_failed_read_leaves_no_half_of_an_expert_behind(with_experts, has_link, monkeypatch):
    plan = running.plan_for(with_experts, device="cpu", ctx_size=256)
    experts = [group for layer in plan.layout.experts for group in layer]
    doomed, read = {group[2].extents[0].offset // 4096 for group in experts[16:]}, os.preadv

    def failing(file, into, at):
        if at // 4096 in doomed:
            raise OSError(errno.EIO, "Input/output error")
        return read(file, into, at)

    cached = running.squeezed(plan, 900_000, 500_000 if has_link else None)
    with closing(load_transformer(cached, link=BlockingLink() if has_link else None)) as model:
        with monkeypatch.context() as patch, pytest.raises(noria.NoriaError, match="Input/output"):
            patch.setattr(os, "preadv", failing)
            running.chain_logits(model, range(40))
        logits = running.chain_logits(model, range(40))
    assert torch.equal(logits, running.logits(with_experts, range(40), device="cpu", ctx_size=256))


@pytest.mark.parametrize("family", tiny.WITH_EXPERTS)
@pytest.mark.parametrize("nodes", [None, 24])
@pytest.mark.filterwarnings("ignore:.*does not predict")
def test_trees_and_a_small_cache_give_the_plain_tokens(family, nodes):
    def answer(**options):
        with noria.load(tiny.folder(family), device="cpu", ctx_size=256, **options) as model:
            return model.generate("ba de ki ba de", raw=True, max_tokens=30, seed=1)

    plain = answer(draft="none")
    drafted = answer(draft=tiny.folder(), draft_nodes=nodes, n_gpu_layers=1)
    assert drafted.token_ids == plain.token_ids
    assert plain.stats.expert_hits == plain.stats.expert_uses
    assert 0 < drafted.stats.expert_hits < drafted.stats.expert_uses
