"""Predicted times, from a plan and a machine's rates."""

from functools import cache, partial
from typing import NamedTuple

from noria.planning.capacity import FEW_ROWS
from noria.planning.placement import Tier
from noria.planning.plan import Plan
from noria.planning.rates import Rates
from noria.planning.trees import Shape, best_shape, expected_tokens

KERNEL_EFFICIENCY = 0.75
"""The share of a device's memory rate and arithmetic that kernels are taken to reach."""
LAYER_SECONDS = 40e-6
ROUTED_LAYER_COST = 3
"""A layer with experts waits for the host."""
CHOOSING_SECONDS = 400e-6
"""A draft level's selection of nodes."""


class Forecast(NamedTuple):
    shape: Shape
    tokens_per_pass: float
    tokens_per_s: float


def limit_seconds(plan: Plan, rates: Rates, rows: int) -> dict[str, float]:
    """What each resource alone would need for one pass, at its full rate."""
    from_disk, from_ram = (plan.streamed_bytes(tier, rows) for tier in (Tier.DISK, Tier.RAM))
    is_quantised = plan.layout.groups[0][0].type.block_weights > 1
    flops = rates.flops * (plan.device.quantised_speedup if is_quantised else 1)
    return {
        "disk": from_disk / rates.disk,
        "link": (from_disk + from_ram) / rates.link if rates.link else 0.0,
        "memory": plan.layout.bytes_used(rows) / rates.memory,
        "arithmetic": 2 * plan.layout.layer_weights * rows / flops,
    }


def pass_seconds(plan: Plan, rates: Rates, rows: int) -> float:
    limits = limit_seconds(plan, rates, rows)
    kernels = (limits["memory"] + limits["arithmetic"]) / KERNEL_EFFICIENCY
    launches = len(plan.checkpoint.config.layers) * LAYER_SECONDS
    if not plan.layout.experts or rows > FEW_ROWS:
        return max(limits["disk"], limits["link"], kernels + launches)
    # A layer's experts are known only as it begins, so little of their journey is hidden.
    moving = limits["link"]
    if plan.cpu_experts and moving:
        on_cpu = plan.streamed_bytes(Tier.RAM, rows) / rates.ram
        moving = moving * on_cpu / (moving + on_cpu)
    return limits["disk"] + moving + kernels + ROUTED_LAYER_COST * launches


def assumed_miss(target: Plan, draft: Plan) -> float:
    """How often a relative's first choice is wrong: one in five at a thirteenth of the size."""
    ratio = target.layout.layer_weights / draft.layout.layer_weights
    return min(0.2 * float((ratio / 13) ** 0.15), 0.5)


def forecast(plan: Plan, rates: Rates, miss: float | None = None) -> Forecast:
    """Decoding speed with the plan's draft model, if it has one."""
    draft = plan.draft
    if not draft:
        return Forecast(Shape(0), 1.0, 1 / pass_seconds(plan, rates, 1))
    miss = assumed_miss(plan, draft) if miss is None else miss
    shape, rate = best_shape(
        partial(pass_seconds, plan, rates),
        cache(lambda width: pass_seconds(draft, rates, width) + CHOOSING_SECONDS),
        miss,
        plan.capacity.tree_rows,
    )
    return Forecast(shape, expected_tokens(shape, miss), rate)


def offloading_seconds(plan: Plan, rates: Rates) -> float:
    """One token, if the CPU multiplied what does not fit the GPU where it lies."""
    from_disk = plan.streamed_bytes(Tier.DISK)
    overflow = from_disk + plan.streamed_bytes(Tier.RAM)
    resident = (plan.layout.bytes_per_pass - overflow) / rates.memory / KERNEL_EFFICIENCY
    return resident + overflow / rates.ram + from_disk / rates.disk
