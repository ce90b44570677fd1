"""Which tier holds each matrix: a pure function of sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from noria.base.units import MIB
from noria.formats.checkpoint import TensorInfo
from noria.planning.layout import ALIGNMENT, Layout, footprint

STAGING_SLOTS = 16
LEAST_STAGING = STAGING_SLOTS * MIB // 4
MOST_STAGING = STAGING_SLOTS * 16 * MIB
RING_DEPTH = 2
"""One group is multiplied while the next arrives."""


class Tier(StrEnum):
    VRAM = "vram"
    RAM = "ram"
    DISK = "disk"


@dataclass(frozen=True)
class Placement:
    home: Tier
    """Where the arithmetic happens. Matrices in any other tier are streamed."""
    tiers: Mapping[str, Tier]
    ring_bytes: int
    staging_bytes: int
    """Pinned RAM through which the disk reaches the GPU."""

    def bytes_in(self, tier: Tier, tensors: Iterable[TensorInfo]) -> int:
        return sum(info.size for info in tensors if self.tiers[info.name] is tier)

    def streamed(self, tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
        return [info for info in tensors if self.tiers[info.name] is not self.home]


def total_footprint(tensors: Iterable[TensorInfo]) -> int:
    return sum(map(footprint, tensors))


def least_room(layout: Layout) -> int:
    """The head, which is always resident, and a ring for one group."""
    return footprint(layout.head) + max(map(total_footprint, layout.groups))


def spread(tensors: Sequence[TensorInfo], room: int) -> set[str]:
    """As many of `tensors` as fit, taken evenly, so that transfers overlap the whole pass."""
    total, seen, used = total_footprint(tensors), 0, 0
    chosen: set[str] = set()
    for info in tensors:
        seen += footprint(info)
        if (used + footprint(info)) * total <= room * seen:
            chosen.add(info.name)
            used += footprint(info)
    for info in sorted(tensors, key=footprint, reverse=True):
        if info.name not in chosen and used + footprint(info) <= room:
            chosen.add(info.name)
            used += footprint(info)
    return chosen


def _split_room(layout: Layout, room: int, most_resident: int) -> tuple[set[str], int]:
    """The resident matrices and the ring that together fit `room`."""
    matrices = layout.layer_matrices
    if total_footprint(matrices) <= min(room, most_resident):
        return {info.name for info in matrices}, 0

    def beside(ring: int) -> tuple[set[str], int]:
        resident = spread(matrices, min(room - ring, most_resident))
        streamed = (
            [info for info in group if info.name not in resident] for group in layout.groups
        )
        return resident, max(map(total_footprint, streamed))

    # A smaller ring leaves more resident, which may in turn shrink the largest streamed group.
    ring = min(room, RING_DEPTH * max(map(total_footprint, layout.groups)))
    resident, largest = beside(ring)
    while (smaller := RING_DEPTH * largest) < ring:
        more, then_largest = beside(smaller)
        if then_largest > largest * 1.1:
            break
        ring, resident, largest = smaller, more, then_largest
    return resident, ring


def place(
    layout: Layout, room: int, host_room: int | None, resident_layers: int | None = None
) -> Placement:
    """Fill `room` where the arithmetic happens, then `host_room`; the rest stays on disk.

    `host_room` is None without a GPU. `room` is at least `least_room(layout)`.
    """
    assert room >= least_room(layout)
    home = Tier.RAM if host_room is None else Tier.VRAM
    matrices = layout.layer_matrices
    room -= footprint(layout.head)
    most_resident = room
    if resident_layers is not None:
        most_resident = total_footprint(matrices) * 2 * resident_layers // len(layout.groups)
    resident, ring_bytes = _split_room(layout, room, most_resident)
    streamed = [info for info in matrices if info.name not in resident]

    if host_room is None:
        staging_bytes, in_ram = 0, set()
        spare_ram = 0 if streamed else room - total_footprint(matrices)
    else:
        assert host_room >= LEAST_STAGING
        wanted = min(host_room // 4, total_footprint(matrices) // 4, MOST_STAGING)
        staging_bytes = max(wanted - wanted % (STAGING_SLOTS * ALIGNMENT), LEAST_STAGING)
        in_ram = spread(streamed, host_room - staging_bytes)
        spare_ram = host_room - staging_bytes - total_footprint(streamed)

    tiers = dict.fromkeys((info.name for info in layout.matrices), Tier.DISK)
    # A pass reads only a few rows of the embedding, so it is the last to get any memory.
    if footprint(layout.embedding) <= spare_ram:
        in_ram.add(layout.embedding.name)
    tiers |= dict.fromkeys(in_ram, Tier.RAM) | dict.fromkeys([*resident, layout.head.name], home)
    return Placement(home, tiers, ring_bytes, staging_bytes)
