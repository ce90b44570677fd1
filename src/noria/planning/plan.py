"""Count everything that a model needs, and fit it into a budget. Nothing is allocated here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from noria.base.errors import NoriaError
from noria.base.units import as_budget, format_size, round_up
from noria.formats.checkpoint import Checkpoint
from noria.kernels.devices import Device
from noria.kernels.interface import PAGE_TOKENS
from noria.kernels.pages import CacheTypes
from noria.planning.adapters import Adapters
from noria.planning.capacity import (
    DRAFT_LEVELS,
    Capacity,
    cache_bytes,
    chunk_rows,
    draft_width,
    limits,
    workspace,
)
from noria.planning.layout import Layout
from noria.planning.placement import (
    LEAST_STAGING,
    Placement,
    Tier,
    least_room,
    place,
    total_footprint,
)

DEFAULT_CONTEXTS = (8192, 4096, 2048, 1024, 512)
PREFIX_CACHES = 4
"""Past conversations get spare RAM up to this many times the size of the cache."""


class BudgetError(NoriaError):
    """The budget cannot hold what must be in memory."""


@dataclass(frozen=True)
class Budget:
    vram: int | None
    """None without a GPU."""
    ram: int

    @property
    def room(self) -> int:
        """Memory where the arithmetic happens."""
        return self.ram if self.vram is None else self.vram


@dataclass(frozen=True)
class Demand:
    """What the model will be asked to do."""

    context: int | None = None
    least_context: int = 0
    """A default context is raised to this."""
    tree_rows: int = 0
    sequences: int = 1
    contexts: int = 1
    """The cache, which all sequences share, holds this many full contexts."""
    cache_types: CacheTypes = field(default_factory=CacheTypes)
    """The target's. A draft's cache is always f16."""
    cache_folder: Path | None = None
    resident_layers: int | None = None
    adapters: Adapters = field(default_factory=Adapters)
    reader: str = "auto"
    cpu_experts: bool = True


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint
    layout: Layout
    device: Device
    capacity: Capacity
    placement: Placement
    overheads: Mapping[str, int]
    """What else lies where the arithmetic happens, by name."""
    adapters: Adapters = field(default_factory=Adapters)
    draft: "Plan | None" = None
    prefix_ram: int = 0
    """RAM for the keys and values of past conversations, taken only as they come."""
    cache_folder: Path | None = None

    def weight_bytes(self, tier: Tier) -> int:
        vectors = self.layout.vectors if tier is self.placement.home else ()
        return self.placement.bytes_in(tier, self.layout.matrices) + sum(v.size for v in vectors)

    def streamed_bytes(self, tier: Tier) -> int:
        """What one pass fetches from `tier`."""
        return self.placement.bytes_in(tier, self.placement.streamed(self.layout.layer_matrices))

    @property
    def is_resident(self) -> bool:
        return not self.placement.ring_bytes

    @property
    def is_bound_by_launches(self) -> bool:
        """A small pass then takes several times longer until its graph has been captured."""
        return self.is_resident and not self.device.is_synchronous

    @property
    def home_bytes(self) -> int:
        """All that is allocated where the arithmetic happens."""
        home, tiers = self.placement.home, self.placement.tiers
        resident = total_footprint(m for m in self.layout.matrices if tiers[m.name] is home)
        return resident + self.placement.ring_bytes + sum(self.overheads.values())

    @property
    def ram_bytes(self) -> int:
        if self.placement.home is Tier.RAM:
            return self.home_bytes
        in_ram = (m for m in self.layout.matrices if self.placement.tiers[m.name] is Tier.RAM)
        return total_footprint(in_ram) + self.placement.staging_bytes


def _overheads(checkpoint: Checkpoint, device: Device, capacity: Capacity) -> dict[str, int]:
    config = checkpoint.config
    vectors = sum(4 * info.shape[0] + 512 for info in Layout.of(checkpoint).vectors)
    buffers = 4 * sum(workspace(checkpoint, capacity))
    return {
        "cache": cache_bytes(config, capacity.cache_types, capacity.cache_tokens),
        "workspace": buffers + vectors + device.scratch_bytes(limits(config, capacity)),
    }


def _plan_draft(draft: Checkpoint, device: Device, target: Capacity) -> Plan:
    """A draft is wholly resident, embedding included, so that it needs nothing from the host."""
    tree_rows, rows = DRAFT_LEVELS * draft_width(target.tree_rows), min(device.chunk_rows, 128)
    capacity = Capacity(target.context, target.cache_tokens + tree_rows, rows, rows, tree_rows)
    layout = Layout.of(draft)
    home = Tier.RAM if device.name == "cpu" else Tier.VRAM
    tiers = dict.fromkeys((info.name for info in layout.matrices), home)
    placement = Placement(home, tiers, ring_bytes=0, staging_bytes=0)
    overheads = _overheads(draft, device, capacity) | {"tree": tree_rows * (tree_rows + 2048)}
    return Plan(draft, layout, device, capacity, placement, overheads)


def _contexts(checkpoint: Checkpoint, budget: Budget, demand: Demand) -> list[int]:
    """The context sizes to try, best first."""
    config = checkpoint.config
    if demand.context is not None:
        if demand.context > config.trained_context:
            raise NoriaError(
                f"a context of {demand.context:,} tokens is more than the "
                f"{config.trained_context:,} that {checkpoint.name} was trained for. Lower -c."
            )
        return [demand.context]
    # Past `long_after`, LongRoPE changes every position, and a budget must not change the text.
    switches = [layer.rope.long_after for layer in config.layers if layer.rope]
    least = demand.least_context
    most = min([config.trained_context, *(n for n in switches if n and n >= least)])
    share = budget.room // 4
    roomy = [n for n in DEFAULT_CONTEXTS if cache_bytes(config, demand.cache_types, n) <= share]
    least = round_up(least + demand.tree_rows, PAGE_TOKENS) if least else 0
    return [min(max(n, least), most) for n in roomy or DEFAULT_CONTEXTS[-1:]]


def make_plan(
    checkpoint: Checkpoint,
    device: Device,
    budget: Budget,
    demand: Demand,
    draft: Checkpoint | None = None,
) -> Plan:
    layout = Layout.of(checkpoint)
    host_room = None if budget.vram is None else budget.ram
    if host_room is not None and host_room < LEAST_STAGING:
        raise _too_small(checkpoint, "RAM", host_room, LEAST_STAGING, "")
    for context in _contexts(checkpoint, budget, demand):
        tokens = round_up(context, PAGE_TOKENS) * demand.contexts
        capacity = Capacity(
            context, tokens, tokens, min(tokens, chunk_rows(checkpoint.config, device.chunk_rows)),
            demand.tree_rows, demand.sequences, demand.adapters.rank, demand.cache_types,
        )  # fmt: skip
        overheads = _overheads(checkpoint, device, capacity)
        draft_plan = _plan_draft(draft, device, capacity) if draft else None
        if draft_plan:
            overheads["draft"] = draft_plan.home_bytes
        if demand.adapters.size:
            overheads["adapters"] = demand.adapters.size
        room = budget.room - sum(overheads.values())
        if room >= least_room(layout):
            placement = place(layout, room, host_room, demand.resident_layers)
            if draft_plan:
                staged = replace(draft_plan.placement, staging_bytes=placement.staging_bytes)
                draft_plan = replace(draft_plan, placement=staged)
            plan = Plan(
                checkpoint, layout, device, capacity, placement, overheads,
                demand.adapters, draft_plan, cache_folder=demand.cache_folder,
            )  # fmt: skip
            spare = min(budget.ram - plan.ram_bytes, PREFIX_CACHES * overheads["cache"])
            return replace(plan, prefix_ram=spare)
    least = sum(overheads.values()) + least_room(layout)
    detail = f" with a context of {context:,} tokens" + (f" and {draft.name}" if draft else "")
    raise _too_small(checkpoint, "RAM" if host_room is None else "VRAM", budget.room, least, detail)


def _too_small(
    checkpoint: Checkpoint, memory: str, has: int, least: int, detail: str
) -> NoriaError:
    return BudgetError(
        f"{format_size(has)} of {memory} is too little for {checkpoint.name}{detail}. "
        f"The least that works is --{memory.lower()} {as_budget(least)}."
    )
