"""A model with experts whose attention and shared experts do not fit either."""

import re
from contextlib import closing

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import running, tiny, tiny_recent, tiny_recurrent
from support.links import BlockingLink

import noria
from noria.base.units import KIB, MIB, parse_size
from noria.kvcache.page_tables import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment
from noria.planning.arena import split_arena
from noria.planning.capacity import cache_bytes
from noria.planning.experts import least_slots
from noria.planning.placement import (
    CacheSizes,
    Tier,
    least_host_room,
    least_room,
    place,
    total_footprint,
)


def passes(plan, link=None):
    with closing(load_transformer(plan, link=link)) as model:
        return torch.cat([running.chain_logits(model, range(n, 2 * n)) for n in (1, 7, 1, 90, 1)])


@pytest.mark.parametrize(
    ("maker", "family", "ram"),
    [
        (tiny, "mixtral", None),
        (tiny, "gptoss", 0),
        (tiny_recent, "glm4moe", 9 * MIB),
        (tiny_recent, "deepseek2", None),
        (tiny_recurrent, "qwen35moe", 100 * KIB),
    ],
)
def test_the_ring_and_the_expert_cache_give_the_resident_logits(maker, family, ram):
    plan = running.plan_for(maker.folder(family), device="cpu", ctx_size=256)
    streamed = running.squeezed(plan, 0, ram, streams_dense=True)
    assert streamed.placement.ring_bytes
    assert not streamed.has_free_rows
    link = None if ram is None else BlockingLink(delay=0.0002)
    assert torch.equal(passes(streamed, link), passes(plan))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("maker", "family", "ram"), [(tiny, "mixtral", 0), (tiny_recurrent, "qwen35moe", 64 * MIB)]
)
def test_the_ring_and_the_expert_cache_work_together_on_the_gpu(maker, family, ram):
    plan = running.plan_for(maker.folder(family), device="cuda", ctx_size=256, no_cpu_experts=True)
    streamed = running.squeezed(plan, 0, ram, streams_dense=True)
    assert streamed.placement.ring_bytes
    assert torch.equal(passes(streamed), passes(plan))


@pytest.mark.parametrize("ram", [None, 0, 9 * MIB])
def test_a_growing_cache_takes_expert_slots_and_then_dense_matrices(with_experts, ram):
    def story(model):
        sequence, logits, seen = CachedSequence(), [], []
        for _ in range(2):
            for _ in range(8):
                model.forward([Segment(sequence, range(sequence.length % 500, 700)[:120])])
                model.cache.keep(sequence, range(120))
                logits.append(running.all_logits(model, 8))
                seen.append(model.lead.weights.is_streaming)
            model.cache.trim(sequence, 0)
            model.cache.shrink(2, [])
        return torch.cat(logits), seen

    plan = running.plan_for(with_experts, device="cpu", ctx_size=1024)
    elastic = running.squeezed(plan, 200 * KIB, ram, elastic=True, streams_dense=True)
    slots = elastic.placement.experts
    assert len(slots.device) > slots.kept
    with closing(load_transformer(plan)) as model:
        expected, _ = story(model)
    link = None if ram is None else BlockingLink(delay=0.0002)
    with closing(load_transformer(elastic, link=link)) as model:
        logits, streamed = story(model)
    assert torch.equal(logits, expected)
    assert streamed[:8] == streamed[8:] == sorted(streamed[:8])
    assert set(streamed) == {False, True}


@settings(max_examples=60)
@given(st.integers(0, 2 * MIB), st.none() | st.integers(0, 9 * MIB), st.floats(0, 1))
def test_every_size_of_cache_fits_the_budgets(with_experts, spare, ram, part):
    plan = running.plan_for(with_experts, device="cpu", ctx_size=1024)
    layout, config, types = plan.layout, plan.checkpoint.config, plan.capacity.cache_types
    sizes = CacheSizes(cache_bytes(config, types, 64), cache_bytes(config, types, 1024))
    room = least_room(layout, sizes.most, streams_dense=True) + spare
    host_room = None if ram is None else least_host_room(layout) + ram
    placement = place(layout, room, host_room, sizes)

    def held(tier):
        return total_footprint(m for m in layout.matrices if placement.tiers[m.name] is tier)

    fixed = held(placement.compute_tier) - total_footprint(placement.evictable)
    assert fixed + placement.arena_bytes <= room
    assert not placement.streamed(layout.routers)
    assert len(placement.experts.device) >= len(least_slots(layout))
    if host_room:
        beside = placement.staging_bytes + placement.spill_bytes + sum(placement.experts.host)
        assert held(Tier.RAM) + beside <= host_room
        assert len(placement.experts.host) >= len(least_slots(layout))
    assert split_arena(layout, placement, int(part * sizes.most)).cache_bytes >= part * sizes.most


@pytest.mark.filterwarnings("ignore:.*does not predict")
def test_the_least_budget_answers_as_an_ample_one_does():
    def answer(**options):
        with noria.load(tiny_recent.folder("glm4moe"), device="cpu", ctx_size=256, **options) as m:
            return m.generate("ba de ki ba de", raw=True, max_tokens=20, seed=1).token_ids

    with pytest.raises(noria.NoriaError, match="The least that works") as error:
        answer(ram="1M")
    least = re.search(r"ram (\S+)\.$", str(error.value))[1]
    assert parse_size(least) > MIB
    assert answer(ram=least) == answer(draft="none")
