"""A plan as people and programs read it."""

from typing import Any

from noria.base.units import format_size
from noria.planning.placement import Tier
from noria.planning.plan import Budget, Plan
from noria.planning.rates import Rates

BAR_WIDTH = 32
_LABELS = {Tier.VRAM: "VRAM", Tier.RAM: "RAM", Tier.DISK: "disk"}


def _tiers(plan: Plan) -> list[Tier]:
    return list(Tier)[list(Tier).index(plan.placement.home) :]


def _drafter(plan: Plan) -> str:
    if plan.draft:
        return plan.draft.checkpoint.name
    return "ngram" if plan.capacity.tree_rows else "none"


def summary(plan: Plan) -> str:
    homes = [
        (format_size(plan.weight_bytes(tier)), tier) for tier in Tier if plan.weight_bytes(tier)
    ]
    places = ", ".join(
        f"{size} {'on' if t is Tier.DISK else 'in'} {_LABELS[t]}" for size, t in homes
    )
    return (
        f"{plan.checkpoint.name} on {plan.device.name}: {places}; "
        f"context {plan.capacity.context:,}; draft {_drafter(plan)}"
    )


def picture(plan: Plan, budget: Budget) -> str:
    """One bar for each tier, as its share of the weights."""
    total = sum(map(plan.weight_bytes, Tier))
    lines = [
        f"{plan.checkpoint.name}: {format_size(total)} on {plan.device.name}, "
        f"context {plan.capacity.context:,}, draft {_drafter(plan)}",
        "",
    ]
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
    return "\n".join([*lines, f"each pass streams: {', '.join(streamed)}"])


def facts(plan: Plan) -> dict[str, Any]:
    return {
        "model": plan.checkpoint.name,
        "device": plan.device.name,
        "context": plan.capacity.context,
        "draft": _drafter(plan),
        "weights": {tier.value: plan.weight_bytes(tier) for tier in Tier},
        "streamed": {tier.value: plan.streamed_bytes(tier) for tier in (Tier.RAM, Tier.DISK)},
        "beside": _beside(plan),
    }


def _beside(plan: Plan) -> dict[str, int]:
    placement = plan.placement
    moving = {"ring": placement.ring_bytes, "staging": placement.staging_bytes}
    return {"cache": placement.cache_bytes, **plan.overheads, **moving}


def describe_rates(rates: Rates) -> str:
    speeds = {"link": rates.link, "disk": rates.disk, "RAM": rates.ram}
    speeds["VRAM"] = rates.memory if rates.link else None
    parts = [f"{name} {rate / 1e9:,.2f} GB/s" for name, rate in speeds.items() if rate]
    return ", ".join([*parts, f"{rates.flops / 1e12:,.2f} TFLOPS"])
