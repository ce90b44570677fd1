"""Which experts stay, with no memory behind them."""

import random

import pytest
import routing
from hypothesis import given
from hypothesis import strategies as st

from noria.moe.eviction import (
    HALF_LIFE,
    NOWHERE,
    ExpertUsage,
    SlotPool,
)

KEYS = 12


def held(pool):
    return sorted(key for key in range(KEYS) if pool.slot_of[key] != NOWHERE)


def filled(keys, usage):
    pool = SlotPool(len(keys), KEYS)
    priority = pool.priority(usage, [])
    assert pool.admit(keys, priority) == len(keys)
    return pool


@given(st.lists(st.tuples(st.sets(st.integers(0, KEYS - 1), max_size=3), st.integers(3, 6))))
def test_chosen_experts_all_get_a_slot_of_their_own_as_the_pool_changes_size(steps):
    usage, pool = ExpertUsage(KEYS), SlotPool(6, KEYS)
    for chosen, size in steps:
        usage.tick()
        pool.resize(size)
        usage.note(list(chosen), 1)
        priority = pool.priority(usage, list(chosen))
        absent = list(chosen - set(held(pool)))
        assert pool.admit(absent, priority) == len(absent)
        assert chosen <= set(held(pool))
        assert [pool.occupants[:size][pool.slot_of[key]] for key in held(pool)] == held(pool)


@pytest.mark.parametrize("age", [0, 4000])
def test_a_use_counts_half_after_a_half_life_however_old_the_cache(age):
    usage = ExpertUsage(2)
    for key, passes in ((0, age), (1, HALF_LIFE)):
        for _ in range(passes):
            usage.tick()
        usage.note([key], 1)
    assert usage.values[0] / usage.values[1] == pytest.approx(0.5)
    assert usage.values[1] < 1e31


def test_the_least_used_is_evicted_unless_it_is_guessed_or_the_new_one_is_used_less():
    usage = ExpertUsage(KEYS)
    usage.note([0, 1, 2], [1, 2, 3])
    pool = filled([0, 1, 2], usage)
    priority = pool.priority(usage, [])
    assert not pool.admit([5], priority, below=0.5)
    pool.protect(priority, [0])
    assert pool.admit([5], priority)
    assert held(pool) == [0, 2, 5]


def test_the_first_keys_get_such_slots_as_are_not_spared():
    usage = ExpertUsage(KEYS)
    pool = filled([0, 1, 2], usage)
    assert pool.admit([7, 6, 5, 4], pool.priority(usage, [1])) == 2
    assert held(pool) == [1, 6, 7]


def test_a_long_prompt_levels_the_layers_that_it_has_passed_before_it_takes_from_others():
    usage = ExpertUsage(KEYS)
    usage.note([0, 3, 4, 5, 7, 9, 10], [1, 9, 5, 7, 2, 3, 4])
    pool = filled([0, 3, 4, 5, 7, 9, 10], usage)
    priority = pool.priority(usage, [7])
    pool.favour_coming_layers(priority, layer=2, count=3)
    assert pool.occupants[priority.argsort(kind="stable")].tolist() == [4, 5, 0, 3, 9, 10, 7]


def test_ram_gives_up_what_is_safe_in_vram():
    usage = ExpertUsage(KEYS)
    usage.note([0, 1, 2], [9, 2, 1])
    vram, ram = filled([0, 1], usage), filled([0, 1, 2], usage)
    priority = ram.priority(usage, [])
    ram.discount_copies(priority, vram, usage)
    assert ram.admit([3], priority)
    assert held(ram) == [1, 2, 3]


def test_beside_the_disk_lasting_usage_outweighs_one_recent_use():
    usage = ExpertUsage(KEYS)
    for age in reversed(range(400)):
        usage.tick()
        usage.note([0, 1], [age > 200 and age % 10 == 0, age == 0])
    vram, ram = filled([0, 1], usage), filled([0, 1], usage)
    plain, in_ram, in_vram = (pool.priority(usage, []) for pool in (vram, ram, vram))
    ram.add_lasting_usage(in_ram, usage)
    vram.protect_sole_copies(in_vram, filled([1], usage), usage)
    victims = [vram.occupants[each.argmin()] for each in (plain, in_ram, in_vram)]
    assert victims == [0, 1, 1]


def test_skewed_routing_misses_less_than_lru_and_no_less_than_the_optimum():
    rng, odds = random.Random(0), [1 / rank for rank in range(1, 17)]
    trace = [
        sorted({16 * layer + number for number in rng.choices(range(16), odds, k=4)})
        for _ in range(300)
        for layer in range(8)
    ]
    ways = (routing.optimum, routing.ours, routing.least_recently_used)
    best, ours, plain = (misses(trace, 32) for misses in ways)
    assert best <= ours < 0.85 * plain
