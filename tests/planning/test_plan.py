import itertools
import re
from dataclasses import replace

import pytest
import shapes
from hypothesis import given, settings
from hypothesis import strategies as st

from noria import NoriaError
from noria.base.units import GIB, MIB, parse_size
from noria.formats.rope import Rope
from noria.kernels.devices import Cpu, Gpu
from noria.kernels.pages import CacheTypes
from noria.planning.arena import split_arena
from noria.planning.costs import offloading_seconds, shared_seconds
from noria.planning.forecasts import forecast, pass_seconds
from noria.planning.placement import Tier, total_footprint
from noria.planning.plan import Budget, BudgetError, Workload, make_plan
from noria.planning.rates import CARDS

LARGE, SMALL = shapes.checkpoint("llama-70b"), shapes.checkpoint("llama-1b")
GAMING_PC = Budget(23 * GIB, 48 * GIB)


def on_gpu(budget=GAMING_PC, draft=None, **workload):
    return make_plan(LARGE, Gpu(8), budget, Workload(**{"context": 4096} | workload), draft)


@settings(max_examples=60)
@given(st.integers(6 * GIB, 50 * GIB), st.integers(4 * MIB, 50 * GIB), st.booleans(), st.booleans())
def test_every_byte_has_one_place_within_the_budgets(room, ram, has_gpu, has_draft):
    budget, device = (Budget(room, ram), Gpu(8)) if has_gpu else (Budget(None, room), Cpu(8))
    plan = make_plan(LARGE, device, budget, Workload(tree_rows=64), SMALL if has_draft else None)
    placement, layout = plan.placement, plan.layout

    assert sum(map(plan.weight_bytes, Tier)) == sum(info.size for info in LARGE.tensors.values())
    assert plan.device_bytes <= room
    if has_gpu:
        in_ram = [info for info in layout.matrices if placement.tiers[info.name] is Tier.RAM]
        assert total_footprint(in_ram) + placement.staging_bytes <= ram
    else:
        assert not plan.weight_bytes(Tier.VRAM)
    streamed = [total_footprint(placement.streamed(group)) for group in layout.groups]
    assert max(streamed) <= placement.ring_bytes
    if not plan.is_resident:  # Nothing that is streamed would still have fitted.
        smallest = min(
            total_footprint([info]) for info in placement.streamed(layout.layer_matrices)
        )
        assert plan.device_bytes + smallest > room


def test_a_70b_in_24_gib_streams_at_most_20_5_gb():
    assert on_gpu().streamed_bytes(Tier.RAM) < 20.5e9


@pytest.mark.parametrize("tier", [Tier.RAM, Tier.DISK])
def test_each_tier_is_spread_over_the_whole_pass(tier):
    plan = on_gpu(Budget(23 * GIB, 13 * GIB))
    sizes = [plan.placement.bytes_in(tier, group) for group in plan.layout.groups]
    tenths = [sum(sizes[start : start + 16]) for start in range(0, 160, 16)]
    assert max(tenths) < 2 * min(tenths)


@pytest.mark.parametrize("device", [Gpu(8), Cpu(8)])
@pytest.mark.parametrize("context", [None, 4096])
def test_a_budget_too_small_names_the_least_that_works(device, context):
    def plan(room):
        budget = Budget(room, GIB) if isinstance(device, Gpu) else Budget(None, room)
        return make_plan(LARGE, device, budget, Workload(context))

    with pytest.raises(BudgetError, match="The least that works") as error:
        plan(100 * MIB)
    least = parse_size(re.search(r"ram (\S+)\.$", str(error.value))[1])
    assert plan(least).placement.ring_bytes
    with pytest.raises(BudgetError):
        plan(least - MIB)


def test_a_larger_budget_never_fails_where_a_smaller_one_works():
    def fits(room):
        try:
            return bool(make_plan(LARGE, Gpu(8), Budget(room, GIB), Workload()))
        except BudgetError:
            return False

    outcomes = [fits(room) for room in range(GIB, 6 * GIB, 100 * MIB)]
    assert [key for key, _ in itertools.groupby(outcomes)] == [False, True]


def test_the_default_context():
    assert on_gpu(context=None).capacity.context == 32_768
    assert on_gpu(Budget(4 * GIB, GIB), context=None).capacity.context == 4096
    assert 40_000 <= on_gpu(context=None, least_context=40_000).capacity.context < 40_100
    with pytest.raises(NoriaError, match="131,072"):
        on_gpu(context=200_000)


def test_a_default_context_stays_below_the_switch_of_longrope():
    attention, feed_forward = shapes.checkpoint("llama-1b").config.layers[0]
    rope = Rope((1.0,), False, long_frequencies=(0.1,), long_after=4096)
    layer = replace(attention, rope=rope), feed_forward
    model = shapes.checkpoint("llama-1b", layers=(layer,) * 16)
    for needed, context in ((0, 4096), (4000, 4096), (5000, 32_768)):
        plan = make_plan(model, Gpu(8), GAMING_PC, Workload(least_context=needed, tree_rows=512))
        assert plan.capacity.context == context


def test_a_q8_0_cache_takes_8_5_bits_a_value_and_leaves_the_draft_alone():
    types = CacheTypes("q8_0", "q8_0")
    plain, mixed, small = (
        on_gpu(draft=SMALL, tree_rows=64, cache_types=each, context=1024)
        for each in (CacheTypes(), CacheTypes(values="q8_0"), types)
    )
    values = 1024 * 80 * 2 * 8 * 128
    bits = [8 * plan.placement.cache_bytes / values for plan in (plain, mixed, small)]
    assert bits == [16, 12.25, 8.5]
    assert small.overheads["draft"] == plain.overheads["draft"]
    assert small.streamed_bytes(Tier.RAM) < plain.streamed_bytes(Tier.RAM) - 0.1e9
    assert on_gpu(Budget(4 * GIB, GIB), context=None, cache_types=types).capacity.context == 8192


def test_a_short_chat_hardly_pays_for_a_long_context():
    short, long = (on_gpu(draft=SMALL, tree_rows=512, context=n) for n in (8192, 32_768))
    assert long.streamed_bytes(Tier.RAM) < 1.002 * short.streamed_bytes(Tier.RAM)


@settings(max_examples=40)
@given(st.integers(13 * GIB, 56 * GIB), st.floats(0, 1))
def test_any_size_of_cache_fits_beside_what_stays(room, part):
    plan = on_gpu(Budget(room, 48 * GIB), context=32_768)
    placement, wanted = plan.placement, int(part * 32_768 * 80 * 4096)
    evicted, cache_bytes, ring_bytes = split_arena(plan.layout, placement, wanted)
    assert cache_bytes >= wanted
    staying = total_footprint(placement.evictable[evicted:])
    assert cache_bytes + ring_bytes + staying == placement.arena_bytes
    assert not evicted or cache_bytes < wanted + 0.2e9
    layers = [int(info.name.split(".")[1]) for info in placement.evictable[:evicted]]
    assert evicted < 32 or {layer // 20 for layer in layers} == {0, 1, 2, 3}


def test_many_sequences_get_more_cache_unless_that_would_stream_a_resident_model():
    assert on_gpu(sequences=256).capacity.cache_tokens > 32_768
    tight = make_plan(SMALL, Gpu(8), Budget(2 * GIB, GIB), Workload(4096, sequences=256))
    assert tight.is_resident
    assert 4096 <= tight.capacity.cache_tokens <= tight.placement.cache_bytes / 32_768


def test_a_cap_on_resident_layers():
    resident = on_gpu(resident_layers=20).placement.bytes_in(
        Tier.VRAM, on_gpu().layout.layer_matrices
    )
    assert resident == pytest.approx(41.07e9 / 4, rel=0.01)


def test_a_draft_displaces_its_weights_and_cache():
    extra = on_gpu(draft=SMALL, tree_rows=256).streamed_bytes(Tier.RAM) - on_gpu().streamed_bytes(
        Tier.RAM
    )
    assert 0.80e9 + 0.13e9 < extra < 1.5e9


def test_forecasts_follow_the_card():
    plain, drafting = on_gpu(), on_gpu(draft=SMALL, tree_rows=512)
    slow, fast = CARDS["rtx3090"].rates, CARDS["rtx4090"].rates
    assert pass_seconds(plain, slow, 1) == pytest.approx(plain.streamed_bytes(Tier.RAM) / 25e9)
    assert offloading_seconds(plain, slow) < pass_seconds(plain, slow, 1)
    assert forecast(drafting, slow).shape.nodes < forecast(drafting, fast).shape.nodes
    assert forecast(drafting, slow).tokens_per_s > 5 * forecast(plain, slow).tokens_per_s
    assert forecast(drafting, slow, miss=1.0).shape.nodes == 0


@pytest.mark.parametrize(
    ("chosen", "chance", "seconds"),
    [(2, 0.5, 0.5 * 1 + 0.25 * 2), (3, 1.0, 2), (8, 0.0, 0), (6000, 0.5, 2000)],
)
def test_few_large_misses_divide_unevenly_between_the_link_and_the_cpu(chosen, chance, seconds):
    """The link takes 2 s for each and the CPU 1 s, so many take two thirds of a second each."""
    assert shared_seconds(chosen, chance, 2.0, 1.0) == pytest.approx(seconds, rel=1e-3)
