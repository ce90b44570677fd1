"""Predicted times, from a plan and a machine's rates."""

import math
from functools import lru_cache
from typing import NamedTuple

from noria.planning.capacity import FEW_ROWS
from noria.planning.placement import Tier
from noria.planning.plan import Plan
from noria.planning.rates import Rates

KERNEL_EFFICIENCY = 0.75
"""The share of a device's memory rate and arithmetic that kernels are taken to reach."""
BLOCK_SECONDS = 20e-6
"""The launches of one block."""
ROUTED_LAYER_COST = 3
"""On a CPU, Python routes each layer with experts."""
RESIDENT_LAYER_COST, WORKER_LAYER_COST = 1.2, 1.7
"""On a GPU such a layer has more kernels than a dense one, and may wait for the expert worker."""


def limit_seconds(plan: Plan, rates: Rates, rows: int) -> dict[str, float]:
    """What each resource alone would need for one pass, at its full rate."""
    from_disk, from_ram = (plan.streamed_bytes(tier, rows) for tier in (Tier.DISK, Tier.RAM))
    is_quantised = plan.layout.matrices[0].type.block_weights > 1
    flops = rates.flops * (plan.device.quantised_speedup if is_quantised else 1)
    return {
        "disk": from_disk / rates.disk,
        "link": (from_disk + from_ram) / rates.link if rates.link else 0.0,
        "memory": plan.layout.bytes_used(rows) / rates.memory,
        "arithmetic": 2 * plan.layout.weights_per_row * rows / flops,
    }


@lru_cache(256)
def shared_seconds(chosen: int, chance: float, by_link: float, by_cpu: float) -> float:
    """The mean time for a layer's misses, each of which goes whole to the link or to the CPU.

    Each of the `chosen` is missed with this `chance`. With few large experts, one side often idles.
    """
    log_miss, log_hit = (math.log(max(each, 1e-300)) for each in (chance, 1 - chance))
    seconds = log_ways = 0.0
    for missed in range(1, chosen + 1):
        even = missed * by_cpu / (by_link + by_cpu)
        divisions = math.floor(even), math.ceil(even)
        best = min(max(n * by_link, (missed - n) * by_cpu) for n in divisions)
        log_ways += math.log((chosen - missed + 1) / missed)
        seconds += best * math.exp(log_ways + missed * log_miss + (chosen - missed) * log_hit)
    return seconds


class Parts(NamedTuple):
    """Seconds of one stage's pass, in two parts that overlap."""

    ring: float
    rest: float


def pass_parts(plan: Plan, rates: Rates, rows: int) -> Parts:
    """The predicted seconds of a pass of `rows` rows, for streaming and for everything else."""
    limits = limit_seconds(plan, rates, rows)
    kernels = (limits["memory"] + limits["arithmetic"]) / KERNEL_EFFICIENCY
    launches = len(plan.layout.groups) * BLOCK_SECONDS
    if not plan.layout.experts or rows > FEW_ROWS:
        return Parts(max(limits["disk"], limits["link"]), kernels + launches)
    if plan.device.is_synchronous:
        launches *= ROUTED_LAYER_COST
    else:
        launches *= RESIDENT_LAYER_COST if plan.is_resident else WORKER_LAYER_COST
    # A layer's experts are known only as it begins, so little of their transfer is hidden.
    moving = limits["link"]
    if plan.cpu_experts and rates.link:  # The CPU takes a share of the experts that are in RAM.
        layers, missed = len(plan.layout.experts), plan.missed_bytes(Tier.RAM, rows)
        size = plan.layout.expert_bytes / (layers * len(plan.layout.experts[0]))
        chosen = round(plan.layout.chosen_share(rows) * len(plan.layout.experts[0]))
        chance = min(missed / (layers * chosen * size), 1)
        each_layer = shared_seconds(chosen, chance, size / rates.link, size / rates.ram)
        moving += layers * each_layer - missed / rates.link
    return Parts(0.0, limits["disk"] + moving + kernels + launches)


def offloading_seconds(plan: Plan, rates: Rates) -> float:
    """The seconds for a token if the CPU multiplied what does not fit the GPU where it lies."""
    from_disk = plan.streamed_bytes(Tier.DISK)
    overflow = from_disk + plan.streamed_bytes(Tier.RAM)
    resident = (plan.layout.bytes_per_pass - overflow) / rates.memory / KERNEL_EFFICIENCY
    return resident + overflow / rates.ram + from_disk / rates.disk
