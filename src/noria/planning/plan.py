"""Count everything that a model needs, and fit it into a budget. Nothing is allocated here."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from noria.base.errors import NoriaError
from noria.base.units import as_budget, format_size, round_up
from noria.formats.blocks.attention import AttentionSpec
from noria.formats.checkpoint import Checkpoint, Extent, TensorInfo
from noria.formats.config import Config
from noria.formats.heads.head import DraftHead
from noria.formats.layer_subsets import renumbered, with_layers
from noria.kernels.devices import Device
from noria.kernels.interface import PAGE_TOKENS
from noria.kernels.pages import CacheTypes
from noria.planning.adapters import Adapters
from noria.planning.capacity import (
    DRAFT_LEVELS,
    LOGIT_ROWS,
    MOST_PASS_ROWS,
    SHARED_PASS_CHUNKS,
    Capacity,
    cache_bytes,
    chunk_rows,
    draft_width,
    expert_pairs,
    limits,
    recurrent_bytes,
    state_bytes,
    workspace,
)
from noria.planning.experts import Slots, least_slots, miss_rate, shares, slots_within
from noria.planning.heads import HEAD_TREE_ROWS, hidden_state_bytes, resident_matrices
from noria.planning.layout import ALIGNMENT, Layout
from noria.planning.placement import (
    LEAST_STAGING,
    CacheSizes,
    Placement,
    Tier,
    least_host_room,
    least_room,
    place,
    total_footprint,
)

DEFAULT_CONTEXTS = (32_768, 16_384, 8192, 4096, 2048, 1024, 512)
INITIAL_CACHE_TOKENS = 1024
"""The cache that displaces weights from the start."""
USUAL_TOKENS = 10_240
"""The KV cache that can be had without a wait: a prompt of 8,192 tokens, a tree, and headroom."""
DRAFT_CONTEXT = 8192
"""A draft's cache does not give its memory back, so a draft sees only the end of a longer text."""
DRAFT_SEQUENCES = 32
"""The most requests that a draft model serves at once."""
RECURRENT_TREE_GROUPS = 4
"""A tree takes longer in a recurrent block than its weights take to arrive, so the ring must hold
more. That costs nothing beside a draft, since the ring fills while the draft runs."""
PREFIX_CACHES = 4
"""Past conversations get spare RAM up to this many times the size of the full cache."""
LEAST_SNAPSHOTS, MOST_SNAPSHOTS_ON_DEVICE = 2, 8
"""The slots of recurrent state beyond those of running sequences."""
SNAPSHOTS_IN_RAM = 32
RECURRENT_DRAFT_ROWS = 512
"""A recurrent draft logs every row of its trees in every layer, so it grows no more than these."""


class BudgetError(NoriaError):
    """The budget cannot hold what must be in memory."""


@dataclass(frozen=True)
class Budget:
    """The bytes of VRAM and of RAM that a model may take."""

    vram: int | None
    """None without a GPU."""
    ram: int

    @property
    def room(self) -> int:
        """The memory that the device computes from."""
        return self.ram if self.vram is None else self.vram


@dataclass(frozen=True)
class Workload:
    """What the model will be asked to do."""

    context: int | None = None
    preferred_context: int | None = None
    """The context to take if it fits, in place of the default."""
    least_context: int = 0
    """A default context is raised to this."""
    tree_rows: int = 0
    sequences: int = 1
    extra_sequences: int = 0
    """This many more may share passes when they fit. No cache or workspace is planned for them."""
    contexts: int = 1
    """The cache, which all sequences share, holds at least this many full contexts."""
    pass_rows: int = MOST_PASS_ROWS
    cache_types: CacheTypes = field(default_factory=CacheTypes)
    """The target's. A draft's cache is always f16."""
    cache_folder: Path | None = None
    resident_layers: int | None = None
    adapters: Adapters = field(default_factory=Adapters)
    reader: str = "auto"
    mirrors: Mapping[Path, Extent] = field(default_factory=dict)
    """The second copy of each of the model's files, if the user has named one."""
    cpu_experts: bool = True
    rounds: int | None = None
    """Among stages: the layer ranges that each gets. By default the planner weighs that."""
    ring_groups: int = 1
    """The groups that a ring must hold while the device waits its turn."""


class LayerRange(NamedTuple):
    """Consecutive layers that one stage runs before the next stage takes over."""

    stage: int
    layers: range
    """Counted within that stage."""


@dataclass(frozen=True)
class Plan:
    """All that is decided before a model loads: its device, limits and placement of weights."""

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
    reader: str = "auto"
    cpu_experts: bool = False
    has_layer_limit: bool = False
    """Whether the user has capped the resident weights."""
    mirrors: Mapping[Path, Extent] = field(default_factory=dict)

    @property
    def stages(self) -> tuple["Plan", ...]:
        """The plan of each stage. One device is one stage, and `stages.py` plans for more."""
        return (self,)

    @cached_property
    def layer_ranges(self) -> tuple[LayerRange, ...]:
        return (LayerRange(0, range(len(self.checkpoint.config.layers))),)

    @property
    def layers_of_stages(self) -> list[list[int]]:
        """For each stage, its layers' numbers in the whole model."""
        owners = [stage for stage, layers in self.layer_ranges for _ in layers]
        numbers = range(len(self.stages))
        return [[layer for layer, owner in enumerate(owners) if owner == n] for n in numbers]

    def expert_bytes(self, tier: Tier) -> int:
        """The bytes of the experts whose nearest copy is in `tier`."""
        total, own = self.layout.expert_bytes, self.placement.compute_tier
        if not total:
            return 0
        on_device, in_ram = (round(total * s) for s in shares(self.layout, self.placement.experts))
        in_ram = min(in_ram, total - on_device)
        on_disk = total - on_device - in_ram
        return {Tier.DISK: on_disk, Tier.RAM: in_ram, own: on_device}.get(tier, 0)

    def weight_bytes(self, tier: Tier) -> int:
        vectors = self.layout.vectors if tier is self.placement.compute_tier else ()
        matrices = self.placement.bytes_in(tier, self.layout.matrices)
        return matrices + sum(v.size for v in vectors) + self.expert_bytes(tier)

    def streamed_bytes(self, tier: Tier, rows: int = 1) -> int:
        """What one pass fetches from `tier`. For experts, it is a forecast."""
        if tier is self.placement.compute_tier:
            return 0
        dense = self.placement.bytes_in(tier, self.layout.layer_matrices)
        return dense + self.missed_bytes(tier, rows)

    def missed_bytes(self, tier: Tier, rows: int = 1) -> int:
        """The bytes of experts that one pass is expected to fetch from an outer `tier`."""
        total = self.layout.expert_bytes
        if tier is self.placement.compute_tier or not self.expert_bytes(tier):
            return 0
        beyond = self.expert_bytes(Tier.DISK) if tier is Tier.RAM else 0
        outside = self.expert_bytes(tier) + beyond
        reach, passed = (miss_rate(self.layout, 1 - n / total, rows) for n in (outside, beyond))
        return math.ceil(total * self.layout.chosen_share(rows) * (reach - passed))

    @property
    def is_resident(self) -> bool:
        return not any(map(self.streamed_bytes, Tier))

    @property
    def has_free_rows(self) -> bool:
        """Whether a pass waits for the same streamed weights whatever its size."""
        return not self.layout.experts and any(each.placement.ring_bytes for each in self.stages)

    @property
    def is_bound_by_launches(self) -> bool:
        """Whether a small pass takes several times longer until its graphs are captured."""
        return not self.has_free_rows and not self.device.is_synchronous

    @property
    def device_bytes(self) -> int:
        """All that is allocated in the memory that the device computes from."""
        placement = self.placement
        resident = (
            m for m in self.layout.matrices if placement.tiers[m.name] is placement.compute_tier
        )
        fixed = total_footprint(resident) - total_footprint(placement.evictable)
        return fixed + placement.arena_bytes + sum(self.overheads.values())

    @property
    def ram_bytes(self) -> int:
        placement = self.placement
        if placement.compute_tier is Tier.RAM:
            return self.device_bytes
        in_ram = (m for m in self.layout.matrices if placement.tiers[m.name] is Tier.RAM)
        beside = placement.staging_bytes + placement.spill_bytes + sum(placement.experts.host)
        return total_footprint(in_ram) + beside


def _overheads(
    checkpoint: Checkpoint, layout: Layout, device: Device, capacity: Capacity
) -> dict[str, int]:
    vectors = sum(4 * math.prod(info.shape) + 512 for info in layout.vectors)
    buffers = 4 * sum(workspace(checkpoint, capacity))
    scratch = device.scratch_bytes(limits(checkpoint.config, capacity))
    state = recurrent_bytes(checkpoint.config, capacity)
    return {"workspace": buffers + vectors + scratch} | ({"state": state} if state else {})


def _state_slots(config: Config, room: int, workload: Workload) -> list[int]:
    """The counts of slots of recurrent state to try, best first."""
    if not (size := state_bytes(config)):
        return [0]
    running = min(workload.sequences, max(room // 8 // size, 1))
    snapshots = min(max(room // 64 // size, LEAST_SNAPSHOTS), MOST_SNAPSHOTS_ON_DEVICE)
    return [running + snapshots, 1 + LEAST_SNAPSHOTS]


def _fixed_placement(
    device: Device, layout: Layout, resident: Iterable[TensorInfo], cache: int
) -> Placement:
    """A placement with no ring, in which all but the `resident` matrices stay on disk."""
    tier, staging = (Tier.RAM, 0) if device.name == "cpu" else (Tier.VRAM, LEAST_STAGING)
    tiers = {info.name: Tier.DISK for info in layout.matrices} | {i.name: tier for i in resident}
    return Placement(tier, tiers, 0, staging, cache, cache)


def _plan_draft(draft: Checkpoint, device: Device, target: Capacity, workload: Workload) -> Plan:
    """A draft is wholly resident, experts included. So is the embedding, unless it is a head's."""
    head = draft if isinstance(draft, DraftHead) else None
    sequences, rows = min(target.sequences, DRAFT_SEQUENCES), min(device.chunk_rows, 512)
    if target.states:
        sequences = min(sequences, target.states - 1)
    # Trees that grow together get twice the rows of one alone, and at least a page each.
    tree_rows = DRAFT_LEVELS * draft_width(target.tree_rows) * min(sequences, 2)
    if draft.config.state_shape:
        tree_rows = min(tree_rows, RECURRENT_DRAFT_ROWS)
    tokens = min(target.cache_tokens, DRAFT_CONTEXT)
    context = min(target.context, tokens)
    if head:
        tree_rows = min(tree_rows, HEAD_TREE_ROWS)
        context = min(context, head.config.trained_context)
    tree_rows = max(tree_rows, sequences * PAGE_TOKENS)
    capacity = Capacity(
        context, tokens + tree_rows, rows, rows, tree_rows, sequences,
        expert_pairs=expert_pairs(draft.config, rows, is_synchronous=device.is_synchronous),
        logit_rows=4 * LOGIT_ROWS if sequences > 1 else LOGIT_ROWS,
        states=sequences + 1 if draft.config.state_shape else 0,
        permutes_inputs=draft.has_exl2,
    )  # fmt: skip
    layout = Layout.of(draft)
    cache = round_up(cache_bytes(draft.config, CacheTypes(), capacity.cache_tokens), ALIGNMENT)
    resident = resident_matrices(head, layout) if head else layout.matrices
    placement = _fixed_placement(device, layout, resident, cache)
    if layout.experts:  # Beside a GPU they arrive through a few slots in RAM.
        staged = tuple(least_slots(layout)) if placement.staging_bytes else ()
        slots = Slots(slots_within(layout, sys.maxsize), staged)
        placement = replace(placement, experts=slots, arena_bytes=cache + sum(slots.device))
    overheads = _overheads(draft, layout, device, capacity)
    if head:
        overheads["hidden states"] = hidden_state_bytes(head, capacity, target)
    masks = draft.config.vocabulary_size * (4 * sequences + 3 * capacity.logit_rows)
    overheads["tree"] = tree_rows * (tree_rows + 2048) + masks
    return Plan(draft, layout, device, capacity, placement, overheads, reader=workload.reader)


def plan_ends(
    checkpoint: Checkpoint,
    device: Device,
    workload: Workload,
    draft: Checkpoint | None,
    capacity: Capacity | None = None,
) -> Plan:
    """The plan of a first stage with no layers: only the embedding, the head and the draft.

    Without a `capacity`, it is for the largest that `workload` allows.
    """
    part, config = with_layers(checkpoint, []), checkpoint.config
    if not capacity:
        context = workload.context or max(DEFAULT_CONTEXTS[0], workload.least_context)
        capacity = _capacity(checkpoint, device, workload, min(context, config.trained_context), 0)
    layout = Layout.of(part)
    placement = _fixed_placement(device, layout, layout.ends[:1], 0)
    adapters = replace(workload.adapters, updates=renumbered(workload.adapters.updates, []))
    overheads = _overheads(part, layout, device, capacity) | {"adapters": adapters.size}
    draft_plan = _plan_draft(draft, device, capacity, workload) if draft else None
    overheads["draft"] = draft_plan.device_bytes if draft_plan else 0
    return Plan(part, layout, device, capacity, placement, overheads, adapters, draft_plan)


def _capacity(
    checkpoint: Checkpoint, device: Device, workload: Workload, context: int, spare_tokens: int
) -> Capacity:
    """Many sequences get more cache than one, as far as `spare_tokens`."""
    config = checkpoint.config
    tokens = round_up(context, PAGE_TOKENS) * workload.contexts
    for_all = max(tokens, round_up(context, PAGE_TOKENS) * workload.sequences)
    chunk = min(for_all, chunk_rows(config, device.chunk_rows))
    rows = min(max(tokens, min(for_all, SHARED_PASS_CHUNKS * chunk)), workload.pass_rows)
    return Capacity(
        context, max(tokens, min(for_all, spare_tokens)), rows, chunk,
        workload.tree_rows, workload.sequences, workload.adapters.rank, workload.cache_types,
        expert_pairs(config, chunk, is_synchronous=device.is_synchronous),
        extra_sequences=workload.extra_sequences, permutes_inputs=checkpoint.has_exl2,
    )  # fmt: skip


def _contexts(checkpoint: Checkpoint, most_bytes: int, workload: Workload) -> list[int]:
    """The context sizes to try, best first."""
    config = checkpoint.config
    if workload.context is not None:
        if workload.context > config.trained_context:
            raise NoriaError(
                f"a context of {workload.context:,} tokens is more than the "
                f"{config.trained_context:,} that {checkpoint.name} was trained for. Lower -c."
            )
        return [workload.context]
    # Past `long_after`, LongRoPE changes every position, and a budget must not change the text.
    switches = [each.rope.long_after for each in config.specs(AttentionSpec) if each.rope]
    least = workload.least_context
    most = min([config.trained_context, *(n for n in switches if n and n >= least)])
    types = workload.cache_types
    roomy = [n for n in DEFAULT_CONTEXTS if cache_bytes(config, types, n) <= most_bytes]
    least = round_up(least + workload.tree_rows, PAGE_TOKENS) if least else 0
    return [min(max(n, least), most) for n in roomy or DEFAULT_CONTEXTS[-1:]]


def make_plan(
    checkpoint: Checkpoint,
    device: Device,
    budget: Budget,
    workload: Workload,
    draft: Checkpoint | None = None,
) -> Plan:
    """Fit a model and its draft into a budget on one device, or raise `BudgetError`."""
    layout, config = Layout.of(checkpoint), checkpoint.config
    host_room = None if budget.vram is None else budget.ram
    if host_room is not None and host_room < least_host_room(layout):
        raise _too_small(checkpoint, "RAM", host_room, least_host_room(layout), "")
    # What is derived as it is read would be far too slow to stream, so it never gives way.
    has_derived = any(info.derive for info in layout.layer_matrices)
    share = budget.room // (8 if has_derived and not layout.experts else 2)
    bytes_for = partial(cache_bytes, config, workload.cache_types)
    slots = _state_slots(config, budget.room, workload)
    # A model with experts takes a smaller default context before it streams its dense matrices.
    modes = [False, True] if layout.experts else [True]
    contexts = _contexts(checkpoint, share, workload)
    for streams_dense, context, states in product(modes, contexts, slots):
        room_for = partial(least_room, layout, streams_dense=streams_dense)
        tokens = round_up(context, PAGE_TOKENS) * workload.contexts
        capacity = _capacity(checkpoint, device, workload, context, _tokens(share, bytes_for))
        capacity = replace(capacity, states=states)
        overheads = _overheads(checkpoint, layout, device, capacity)
        draft_plan = _plan_draft(draft, device, capacity, workload) if draft else None
        if draft_plan:
            overheads["draft"] = draft_plan.device_bytes
        if workload.adapters.size:
            overheads["adapters"] = workload.adapters.size
        room = budget.room - sum(overheads.values())
        if room < room_for(bytes_for(tokens)):
            continue
        most = min(capacity.cache_tokens, _tokens(room - room_for(ALIGNMENT), bytes_for))
        most = max(most, tokens)
        resting = most if has_derived and streams_dense else min(INITIAL_CACHE_TOKENS, most)
        sizes = CacheSizes(bytes_for(resting), bytes_for(most), bytes_for(min(USUAL_TOKENS, most)))
        is_uneven = draft_plan and config.state_shape
        groups = (
            max(workload.ring_groups, RECURRENT_TREE_GROUPS) if is_uneven else workload.ring_groups
        )
        placement = place(layout, room, host_room, sizes, workload.resident_layers, groups)
        if not placement.ring_bytes and not layout.experts:
            # Waiting for room is quicker than streaming a model that was resident.
            most = max(min(most, _tokens(placement.cache_bytes, bytes_for)), tokens)
        if draft_plan:
            staged = replace(draft_plan.placement, staging_bytes=placement.staging_bytes)
            draft_plan = replace(draft_plan, placement=staged)
        plan = Plan(
            checkpoint, layout, device, replace(capacity, cache_tokens=most), placement, overheads,
            workload.adapters, draft_plan, 0, workload.cache_folder, workload.reader,
            cpu_experts=workload.cpu_experts and bool(placement.experts.host),
            has_layer_limit=workload.resident_layers is not None, mirrors=workload.mirrors,
        )  # fmt: skip
        wanted = PREFIX_CACHES * bytes_for(most) + SNAPSHOTS_IN_RAM * state_bytes(config)
        return replace(plan, prefix_ram=min(budget.ram - plan.ram_bytes, wanted))
    least = sum(overheads.values()) + min(
        least_room(layout, bytes_for(tokens), streams_dense=each) for each in modes
    )
    detail = f" with a context of {context:,} tokens" + (f" and {draft.name}" if draft else "")
    raise _too_small(checkpoint, "RAM" if host_room is None else "VRAM", budget.room, least, detail)


def _tokens(size: int, bytes_for: Callable[[int], int]) -> int:
    """What the whole pages in `size` bytes hold. A stage without attention has empty pages."""
    page_bytes = bytes_for(PAGE_TOKENS)
    return size // page_bytes * PAGE_TOKENS if page_bytes else sys.maxsize


def _too_small(
    checkpoint: Checkpoint, memory: str, has: int, least: int, detail: str
) -> NoriaError:
    return BudgetError(
        f"{format_size(has)} of {memory} is too little for {checkpoint.name}{detail}. "
        f"The least that works is --{memory.lower()} {as_budget(least)}."
    )
