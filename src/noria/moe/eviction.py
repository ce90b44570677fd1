"""The expert cache's eviction policy: least frequently used, with decay. No memory is involved.

An expert's key is `layer * experts in a layer + its number`.
"""

import math
from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

HALF_LIFE = 32
"""Passes after which a use counts half."""
PRIOR_PASSES = 8
"""What earlier runs have shown counts as this many passes, so a new subject soon outweighs it."""
LASTING_PASSES = 512
"""Lasting usage is a mean over up to this many passes. It is halved when it has so many.

The experts at the margin of RAM are used too seldom for recent passes to tell them apart.
"""
DISK_FACTOR = 8
"""In VRAM, an expert that RAM lacks also counts this many times its lasting usage."""
MOST_COUNTED_ROWS = 16
"""A long prompt adds usage as this many rows would, so that it does not erase the past."""
LONG_PASS_SHARE = 0.9
"""A pass is long if it is likely to choose more than this share of each layer's experts."""
USES, HITS = "expert_uses", "expert_hits"
"""Keys of the weights' `traffic`. A hit was resident, and had not just been prefetched."""
NOWHERE = -1
Priorities: TypeAlias = NDArray[np.float64]


def use_weight(rows: int) -> float:
    """What one row's choice counts for, in a pass of so many rows."""
    return min(MOST_COUNTED_ROWS / rows, 1.0)


class ExpertUsage:
    """How much each expert has been used, recent uses counting more."""

    def __init__(self, keys: int, half_life: float = HALF_LIFE) -> None:
        # An empty slot holds `NOWHERE`, which finds the last value: below any expert's usage.
        self.values = np.append(np.zeros(keys), -math.inf)
        self._growth, self.weight = 2 ** (1 / half_life), 1.0
        self.totals, self.passes = np.zeros(keys), 0
        """Since the start, with no decay."""
        self.lasting, self._lasting_passes = np.zeros(keys + 1), 0.0

    def assume(self, earlier: NDArray[np.float64], uses_per_pass: int) -> None:
        """Start from the proportions of `earlier` counts."""
        if earlier.any():
            self.values[:-1] = earlier * (PRIOR_PASSES * uses_per_pass / earlier.sum())
            self._lasting_passes = min(earlier.sum() / uses_per_pass, LASTING_PASSES / 2)
            self.lasting[:-1] = earlier * (self._lasting_passes * uses_per_pass / earlier.sum())

    @property
    def lasting_weight(self) -> float:
        """Times `lasting`, what `values` would be if its uses had come evenly."""
        remembered = 1 / math.log(self._growth)
        return self.weight * remembered / max(self._lasting_passes, remembered)

    def tick(self) -> None:
        """Begin a pass. New uses count for more, which spares old ones from being faded."""
        self.weight *= self._growth
        self.passes += 1
        self._lasting_passes += 1
        if self._lasting_passes > LASTING_PASSES:
            self.lasting /= 2
            self._lasting_passes /= 2
        if self.weight > 1e30:
            self.values /= self.weight
            self.weight = 1.0

    def note(self, keys: ArrayLike, uses: ArrayLike) -> None:
        """Count uses of experts whose keys are all different."""
        at, amounts = np.asarray(keys, np.int64), np.asarray(uses)
        self.values[at] += amounts * self.weight
        self.totals[at] += amounts
        self.lasting[at] += amounts

    def note_all(self, uses: NDArray[np.float32]) -> None:
        self.values[:-1] += uses.astype(np.float64) * self.weight
        self.totals += uses
        self.lasting[:-1] += uses


class SlotPool:
    """One tier's slots of one size. Only the first `open` may be used."""

    def __init__(self, slots: int, keys: int) -> None:
        self.open = slots
        self.occupants = np.full(slots, NOWHERE)
        self.slot_of = array("q", [NOWHERE]) * (keys + 1)
        """Python indexes an `array` quickly, and the native worker can share it."""
        self._slots = np.frombuffer(self.slot_of, np.int64)
        self.changes = 0
        """How often Python has changed the occupants. The native worker does not count."""

    def holds(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these experts have a slot."""
        return np.not_equal(self._slots[keys], NOWHERE)

    def priority(self, usage: ExpertUsage, spared: Sequence[int]) -> Priorities:
        """What would be lost by evicting each open slot. It is infinite for the `spared`."""
        priority: Priorities = usage.values[self.occupants[: self.open]]
        priority[self._held(spared)] = math.inf
        return priority

    def protect(self, priority: Priorities, keys: Sequence[int]) -> None:
        """Raise these experts' priority, so that they are evicted only if nothing else can be."""
        priority[self._held(keys)] += 1e200

    def admit(self, keys: Sequence[int], priority: Priorities, below: float = math.inf) -> int:
        """Give the first keys the slots of least priority `below` a bound, and say how many."""
        count = min(len(keys), len(priority))
        least = priority.argpartition(count - 1) if count != 1 else np.array([priority.argmin()])
        slots = least[:count][priority[least[:count]] < below]
        admitted = np.array(keys[: len(slots)], np.int64)
        self.changes += 1
        self._slots[self.occupants[slots]] = NOWHERE
        self._slots[admitted], self.occupants[slots], priority[slots] = slots, admitted, math.inf
        return len(slots)

    def forget(self, key: int) -> None:
        if (slot := self.slot_of[key]) != NOWHERE:
            self.changes += 1
            self.slot_of[key] = self.occupants[slot] = NOWHERE

    def resize(self, open: int) -> None:
        for key in self.occupants[open:].tolist():
            self.forget(key)
        self.open = open

    def favour_coming_layers(self, priority: Priorities, layer: int, count: int) -> None:
        """Set priorities for a long pass: past layers lose their least used, fullest first.

        That leaves them level, so the next such pass keeps the link busy one layer ahead.
        """
        layers = self.occupants[: self.open] // count
        order = np.lexsort((-priority, layers))
        layers = layers[order]
        rank = np.arange(len(layers)) - layers.searchsorted(layers)
        levelled = np.where(layers < layer, count, 2 * count) - rank
        priority[order] = np.where(np.isfinite(priority[order]), levelled, priority[order])

    def add_lasting_usage(self, priority: Priorities, usage: ExpertUsage) -> None:
        """Set the priorities of RAM beside a GPU."""
        priority += usage.lasting[self.occupants[: self.open]] * usage.lasting_weight

    def protect_sole_copies(
        self, priority: Priorities, outer: "SlotPool", usage: ExpertUsage
    ) -> None:
        """Let VRAM evict first what RAM has too."""
        keys = self.occupants[: self.open]
        priority += ~outer.holds(keys) * usage.lasting[keys] * (DISK_FACTOR * usage.lasting_weight)

    def discount_copies(self, priority: Priorities, inner: "SlotPool", usage: ExpertUsage) -> None:
        """Let RAM evict first what will stay in VRAM. The two then hold twice as much."""
        settled = usage.lasting[inner.occupants[: inner.open]]
        most_used = inner.occupants[np.argsort(settled)[inner.open // 8 + 1 :]]
        is_copy = np.isin(self.occupants, most_used[most_used != NOWHERE], kind="table")
        priority[is_copy & np.isfinite(priority)] = -1

    def _held(self, keys: Sequence[int]) -> NDArray[np.int64]:
        """The slots of those of these experts that have one."""
        slots = self._slots[np.array(keys, np.int64)]
        return slots.compress(slots != NOWHERE)
