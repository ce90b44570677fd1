"""The memory of one tier of the experts' cache, and how an expert lies in a slot."""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from noria.moe.eviction import NOWHERE, SlotPool
from noria.planning.experts import window_bytes
from noria.planning.layout import ALIGNMENT, WeightGroup
from noria.streaming.reader import Reader

_KERNEL_ALIGNMENT = 16


class ExpertLayout:
    """Where an expert's matrices lie in a slot: alike in every tier, so one copy moves all."""

    def __init__(self, matrices: WeightGroup) -> None:
        self._matrices = matrices
        self._windows = [0, *accumulate(map(window_bytes, matrices[:-1]))]
        self._read_to = [
            window + info.extents[0].offset % ALIGNMENT
            for window, info in zip(self._windows, matrices, strict=True)
        ]
        self.offsets = [at - at % _KERNEL_ALIGNMENT for at in self._read_to]
        self.size = sum(info.size for info in matrices)

    def reads(self, reader: Reader, slot: Tensor) -> Iterator[Callable[[], object]]:
        """The independent reads that bring the expert from its files into `slot`."""
        for info, window in zip(self._matrices, self._windows, strict=True):
            yield from reader.jobs(info, slot[window:])

    def plain_reads(self, number_of: Callable[[Path], int]) -> list[tuple[int, ...]]:
        """The same reads as the native worker's `Read`, or none if one takes more than a read."""
        lines: list[tuple[int, ...]] = []
        for info, window in zip(self._matrices, self._windows, strict=True):
            extent, lead = info.extents[0], info.extents[0].offset % ALIGNMENT
            if info.derive or extent.patch or len(info.extents) > 1:
                return []
            lines.append(
                (number_of(extent.path), extent.offset - lead, lead + info.size, window, lead)
            )
        return lines

    def align(self, slot: Tensor) -> None:
        """Align the matrices after the reads, once. A GGUF's are aligned as they lie."""
        for info, read_to, offset in zip(self._matrices, self._read_to, self.offsets, strict=True):
            if read_to != offset:
                ctypes.memmove(slot.data_ptr() + offset, slot.data_ptr() + read_to, info.size)


class TierSlots:
    """One tier's slots, in one pool for each size. `sizes` has the slot size of every key."""

    def __init__(self, slots: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self._sizes, self._order = sizes, [len(slot) for slot in slots]
        self._slots: dict[int, list[Tensor]] = {size: [] for size in set(sizes)}
        for size, slot in zip(self._order, slots, strict=True):
            self._slots[size].append(slot)
        self._addresses = {
            size: [slot.data_ptr() for slot in each] for size, each in self._slots.items()
        }
        self._starts = {size: np.array(each, np.int64) for size, each in self._addresses.items()}
        self._pools = {size: SlotPool(len(each), len(sizes)) for size, each in self._slots.items()}

    def pool(self, key: int) -> SlotPool:
        return self._pools[self._sizes[key]]

    def absent(self, keys: Sequence[int]) -> list[int]:
        """Those of these keys, all of one size, that have no slot."""
        slot_of = self.pool(keys[0]).slot_of if keys else []
        return [key for key in keys if slot_of[key] == NOWHERE]

    def memories(self, keys: Sequence[int]) -> list[Tensor]:
        """The slots of these keys, which are all of one size."""
        slots, slot_of = self._slots[self._sizes[keys[0]]], self.pool(keys[0]).slot_of
        return [slots[slot_of[key]] for key in keys]

    def addresses(self, keys: Sequence[int]) -> list[int]:
        """The slot addresses of these keys, which are all of one size."""
        addresses, slot_of = self._addresses[self._sizes[keys[0]]], self.pool(keys[0]).slot_of
        return [addresses[slot_of[key]] for key in keys]

    def slot_bytes(self, key: int) -> int:
        return self._sizes[key]

    def fewest_open(self) -> int:
        """The open slots of the pool that has fewest."""
        return min(pool.open for pool in self._pools.values())

    def holds_all(self) -> bool:
        """Whether every expert has a slot."""
        held = sum(np.count_nonzero(pool.occupants != NOWHERE) for pool in self._pools.values())
        return held == len(self._sizes)

    def changes(self) -> int:
        """A count that rises whenever Python changes a slot's occupant."""
        return sum(pool.changes for pool in self._pools.values())

    def starts(self, key: int) -> NDArray[np.int64]:
        """The address of each slot in a key's pool."""
        return self._starts[self._sizes[key]]

    def all_addresses(self) -> NDArray[np.int64]:
        """The slot address of every key, or 0 for one that is absent."""
        addresses = np.zeros(len(self._sizes) + 1, np.int64)
        for size, pool in self._pools.items():
            addresses[pool.occupants] = self._starts[size]
        return addresses[:-1]

    def keep_open(self, count: int) -> None:
        """Use only the first `count` slots, and evict what the others hold."""
        counts = Counter(self._order[:count])
        for size, pool in self._pools.items():
            pool.resize(counts[size])

    def fitting(self, keys: Iterable[int]) -> list[int]:
        """The first of `keys` that have room together."""
        left, chosen = Counter(self._order), []
        for key in keys:
            left[self._sizes[key]] -= 1
            if left[self._sizes[key]] >= 0:
                chosen.append(key)
        return chosen
