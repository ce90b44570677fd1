"""A plan as people and programs read it."""

from typing import Any

from noria.base.ranges import range_names
from noria.base.units import format_size
from noria.formats.blocks.ngram_embedding import TABLE
from noria.planning.capacity import cache_bytes
from noria.planning.placement import Tier
from noria.planning.plan import Budget, Plan
from noria.planning.rates import Rates
from noria.planning.stages import SplitPlan

BAR_WIDTH = 32
_LABELS = {Tier.VRAM: "VRAM", Tier.RAM: "RAM", Tier.DISK: "disk"}


def _tiers(plan: Plan) -> list[Tier]:
    return list(Tier)[list(Tier).index(plan.placement.compute_tier) :]


def _drafter(plan: Plan) -> str:
    if plan.draft:
        return plan.draft.checkpoint.name
    return "ngram" if plan.capacity.tree_rows else "none"


def _devices(plan: Plan) -> str:
    names = [stage.device.name for stage in plan.stages if stage.layout.groups]
    return f"{len(names)} stages ({', '.join(names)})" if isinstance(plan, SplitPlan) else names[0]


def weight_places(plan: Plan) -> str:
    """How much of the weights each tier holds, in words."""
    homes = [
        (format_size(plan.weight_bytes(tier)), tier) for tier in Tier if plan.weight_bytes(tier)
    ]
    return ", ".join(f"{size} {'on' if t is Tier.DISK else 'in'} {_LABELS[t]}" for size, t in homes)


def summary(plan: Plan) -> str:
    """A plan in one line."""
    return (
        f"{plan.checkpoint.name} on {_devices(plan)}: {weight_places(plan)}; "
        f"context {plan.capacity.context:,}; draft {_drafter(plan)}"
    )


def picture(plan: Plan, budget: Budget) -> str:
    """A plan as bars, one for each tier of each stage."""
    total = sum(map(plan.weight_bytes, Tier))
    parts = [
        f"{plan.checkpoint.name}: {format_size(total)} on {_devices(plan)}, "
        f"context {plan.capacity.context:,}, draft {_drafter(plan)}"
    ]
    if not isinstance(plan, SplitPlan):
        return "\n\n".join([*parts, stage_picture(plan, budget)])
    number = 0
    for stage, site, layers in zip(plan.stages, plan.workers, plan.layers_of_stages, strict=True):
        place = f"{site.device.name} of {site.host}"
        if layers:
            number += 1
            title = f"stage {number}, on {place}: layers {_runs(layers)}"
            parts.append(f"{title}\n{stage_picture(stage, site.budget)}")
        else:
            size = format_size(stage.device_bytes)
            parts.append(f"the output matrix, the draft and their buffers, on {place}: {size}")
    return "\n\n".join(parts)


def _runs(layers: list[int]) -> str:
    names = range_names(layers)
    return ", ".join(names if len(names) < 6 else [*names[:3], "...", names[-1]])


def stage_picture(plan: Plan, budget: Budget) -> str:
    """One bar for each tier, as its share of the weights."""
    total, lines = sum(map(plan.weight_bytes, Tier)), []
    budgets = {Tier.VRAM: budget.vram, Tier.RAM: budget.ram}
    for tier in _tiers(plan):
        filled = round(BAR_WIDTH * plan.weight_bytes(tier) / total)
        size = format_size(plan.weight_bytes(tier))
        line = f"{_LABELS[tier]:<5}{'█' * filled:░<{BAR_WIDTH}} {size:>9}"
        if limit := budgets.get(tier):
            line += f" of a budget of {format_size(limit)}"
        lines.append(line)
    beside = [f"{name} {format_size(size)}" for name, size in _beside(plan).items() if size]
    lines += ["", f"beside the weights: {', '.join(beside)}"]
    streamed = [
        f"{format_size(plan.streamed_bytes(tier))} from {_LABELS[tier]}"
        for tier in _tiers(plan)[1:]
    ]
    if plan.layout.experts:
        hits = f"{_hit_rate(plan):.0%} cache hits"
        lines.append(
            f"each token moves: {', '.join(streamed)}; {hits}, if routing is as uneven as Granite's"
        )
    else:
        lines.append(f"each pass streams: {', '.join(streamed)}")
    for whose, owner in (("its", plan), ("its draft's", plan.draft)):
        if owner and (table := _table_bytes(owner)):
            kind = "per-layer embedding" if owner.checkpoint.config.per_layer_inputs else "n-gram"
            lines.append(f"{whose} {kind} table of {format_size(table)} also stays on disk")
    if _full_cache(plan) > plan.placement.cache_bytes:
        lines.append(f"the cache grows to {format_size(_full_cache(plan))}, as weights give way")
    return "\n".join(lines)


def _table_bytes(plan: Plan) -> int:
    tensors = plan.checkpoint.tensors
    return sum(info.size for name, info in tensors.items() if name.endswith(f".{TABLE}.weight"))


def _hit_rate(plan: Plan) -> float | None:
    chosen = plan.layout.expert_bytes * plan.layout.chosen_share(1)
    return max(1 - sum(map(plan.missed_bytes, Tier)) / chosen, 0) if chosen else None


def _full_cache(plan: Plan) -> int:
    capacity = plan.capacity
    return cache_bytes(plan.checkpoint.config, capacity.cache_types, capacity.cache_tokens)


def facts(plan: Plan) -> dict[str, Any]:
    """A plan as JSON."""
    return {
        "model": plan.checkpoint.name,
        "device": plan.device.name,
        "context": plan.capacity.context,
        "draft": _drafter(plan),
        **memory_facts(plan),
        "full_cache": _full_cache(plan),
        "table_on_disk": _table_bytes(plan),
        "hit_rate": _hit_rate(plan),
        "stages": [
            {"device": stage.device.name, "layers": layers, **memory_facts(stage)}
            for stage, layers in zip(plan.stages, plan.layers_of_stages, strict=True)
            if layers
        ],
    }


def memory_facts(plan: Plan) -> dict[str, dict[str, int]]:
    """The bytes of one stage's weights, of those that it streams, and of all else, as JSON."""
    return {
        "weights": {tier.value: plan.weight_bytes(tier) for tier in Tier},
        "streamed": {tier.value: plan.streamed_bytes(tier) for tier in (Tier.RAM, Tier.DISK)},
        "beside": _beside(plan),
    }


def _beside(plan: Plan) -> dict[str, int]:
    placement = plan.placement
    moving = {"ring": placement.ring_bytes, "staging": placement.staging_bytes}
    return {"cache": placement.cache_bytes, **plan.overheads, **moving}


def describe_rates(rates: Rates) -> str:
    """A machine's rates in one line."""
    speeds = {"link": rates.link, "disk": rates.disk, "RAM": rates.ram}
    speeds["VRAM"] = rates.memory if rates.link else None
    parts = [f"{name} {rate / 1e9:,.2f} GB/s" for name, rate in speeds.items() if rate]
    return ", ".join([*parts, f"{rates.flops / 1e12:,.2f} TFLOPS"])
