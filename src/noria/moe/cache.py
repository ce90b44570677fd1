"""A cache of experts over VRAM, RAM and disk. `eviction.py` decides what stays."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate, filterfalse

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from noria.base.errors import warn
from noria.base.progress import Advance
from noria.base.units import MIB
from noria.kernels.host_memory import allocate_host
from noria.moe.device_table import DeviceTable
from noria.moe.eviction import HITS, NOWHERE, USES, ExpertUsage, Priorities, SlotPool
from noria.moe.history import UsageHistory
from noria.moe.slots import ExpertLayout, TierSlots
from noria.planning.experts import count_within, slot_sizes
from noria.planning.layout import Layout
from noria.planning.placement import Placement, Tier, total_footprint
from noria.streaming.link import Event, Link
from noria.streaming.reader import Reader

READ_THREADS = 40
"""A small expert's matrices are a megabyte each, so a disk needs many at once."""
_PINNED_PIECE = 256 * MIB
_MARKED_TOGETHER, _MOST_MARKS = 128, 64
_TIMED_BYTES = 128 * MIB
_LOADED_TOGETHER = 512 * MIB


class ExpertCache:
    """Keeps the most used experts on the device and in RAM, and fetches the others on demand.

    All calls but `load` take the keys of one layer, and come from the thread that computes.

    A slot is given away without waiting for the arithmetic that reads it. So the caller names the
    experts to be `spared`, and waits for the device before it stops naming one that it has used.
    """

    def __init__(
        self,
        layout: Layout,
        placement: Placement,
        arena: Tensor,
        reader: Reader,
        link: Link | None,
        traffic: Counter[str],
    ) -> None:
        self.reader, self._link, self.traffic = reader, link, traffic
        slots, between = placement.experts, total_footprint(placement.evictable)
        self._count, self._slots = len(layout.experts[0]), slots
        self._shared_bytes = len(arena) - between
        """The room that the slots share with the KV cache."""
        self.stored = [ExpertLayout(group) for layer in layout.experts for group in layer]
        sizes = [size for size in slot_sizes(layout) for _ in range(self._count)]
        ends = (
            end + (between if number >= slots.kept else 0)
            for number, end in enumerate(accumulate(slots.device))
        )
        windows = [
            arena[len(arena) - end :][:size] for end, size in zip(ends, slots.device, strict=True)
        ]
        self.resident = TierSlots(windows, sizes)
        self._ram = allocate_host(sum(slots.host))
        self.host = TierSlots(self._ram.split(slots.host), sizes) if link else self.resident
        self.usage, self._history = ExpertUsage(len(sizes)), UsageHistory(layout)
        self.usage.assume(self._history.read(), layout.used_experts * len(layout.experts))
        shape = len(layout.experts), self._count, layout.used_experts
        tables = self.resident, self.stored, self.usage, traffic, shape, arena.device
        self.device_table = DeviceTable(*tables)
        self.uses_disk = bool(link) and len(slots.host) < len(sizes)
        """Whether RAM beside a GPU has too few slots for all experts."""
        self.is_reachable = False
        """Whether kernels can read the slots in RAM."""
        self._readers = ThreadPoolExecutor(READ_THREADS, "noria-read")
        self._unfinished: dict[int, list[Future[object]]] = {}
        """Experts that have a slot, and whose bytes are not yet on their last way to it."""
        self._copies: list[tuple[set[int], Event]] = []
        """In the link's order."""
        self._prefetched: set[int] = set()
        self._is_long, self._open = False, len(slots.device)
        self._first_resident, self._first_host = self._first_contents(len(layout.experts))

    @property
    def load_bytes(self) -> int:
        return sum(map(self.size, self._first_resident + self._first_host))

    def load(self, advance: Advance) -> None:
        if self._link and not all(map(self._link.pin, self._pieces_to_pin())):
            warn("not all of the experts' RAM could be pinned, so moving them is slower.")
        elif self._link:
            self.is_reachable = all(map(self._link.is_reachable, self._pieces_to_pin()))
        for keys, is_for_device in ((self._first_resident, True), (self._first_host, False)):
            for batch in self._batches(keys):
                self.request(batch, batch) if is_for_device else self._read(batch, keys)
                for key in batch:
                    self._finish(key)
                    advance(self.size(key))
        self._settle()
        self.traffic.clear()

    def begin_pass(self, *, is_long: bool) -> None:
        """Age the usage counts."""
        self.usage.tick()
        self._is_long = is_long
        if self._unfinished:  # The last pass failed, or guessed wrong.
            self._settle()

    def note(self, keys: Sequence[int], uses: ArrayLike) -> None:
        """Count a layer's choices."""
        self.usage.note(keys, uses)
        missed = self._prefetched.intersection(keys).union(self.absent(keys))
        self.traffic[USES] += len(keys)
        self.traffic[HITS] += len(keys) - len(missed)
        self._prefetched.clear()

    def absent(self, keys: Sequence[int]) -> list[int]:
        """Those of these experts that have no slot on the device."""
        return self.resident.absent(keys)

    def most_at_once(self, key: int) -> int:
        """How many experts of this one's size can be in use together."""
        return min(self.resident.pool(key).open, self.host.pool(key).open)

    def is_in_ram(self, key: int) -> bool:
        return self.host.pool(key).slot_of[key] != NOWHERE and key not in self._unfinished

    def are_resident(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these experts have a slot on the device."""
        return self.resident.pool(keys[0]).holds(keys)

    def are_in_ram(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        """`is_in_ram` for many experts."""
        held = self.host.pool(keys[0]).holds(keys)
        return held & ~np.isin(keys, list(self._unfinished)) if self._unfinished else held

    @property
    def is_reading(self) -> bool:
        return bool(self._unfinished)

    def is_underway(self, key: int) -> bool:
        """Whether an expert is still being read or copied."""
        return key in self._unfinished or any(key in sent for sent, _ in self._copies)

    def size(self, key: int) -> int:
        return self.stored[key].size

    def addresses(self, keys: Sequence[int], *, in_ram: bool) -> list[tuple[int, int, int]]:
        """The addresses of each expert's gate, up and down matrices."""
        starts = (self.host if in_ram else self.resident).addresses(keys)
        offsets = [self.stored[key].offsets for key in keys]
        return [(at + a, at + b, at + c) for at, (a, b, c) in zip(starts, offsets, strict=True)]

    def request(
        self, keys: Sequence[int], spared: Sequence[int], guesses: Sequence[int] = ()
    ) -> None:
        """Start to fetch absent experts, which are among `spared`. `guesses` go last."""
        if not keys:
            return
        in_ram = list(filter(self.is_in_ram, keys))
        if len(in_ram) < len(keys):
            self._read(self.host.absent(keys), spared)
        if self._link:
            pool, priority = self._priorities(self.resident, keys[0], spared)
            pool.protect(priority, guesses)
            for key in keys:
                self._unfinished.setdefault(key, [])
            pool.admit(keys, priority)
            self._send(in_ram)
            self.traffic[Tier.RAM] += len(in_ram) * self.size(keys[0])

    def prefetch(
        self, keys: Sequence[int], spared: Sequence[int], *, if_used_more: bool = False
    ) -> int:
        """Start to copy absent experts from RAM, while slots can be had. Returns the bytes."""
        if not keys:
            return 0
        pool, priority = self._priorities(self.resident, keys[0], spared)
        self._unfinished.update((key, []) for key in keys)
        if if_used_more:
            admitted = [key for key in keys if pool.admit([key], priority, self.usage.values[key])]
        else:
            admitted = list(keys[: pool.admit(keys, priority)])
        for key in set(keys).difference(admitted):
            del self._unfinished[key]
        self._send(admitted)
        self._prefetched.update(admitted)
        self.traffic[Tier.RAM] += (moved := len(admitted) * self.size(keys[0]))
        return moved

    def read_ahead(self, keys: Sequence[int], spared: Sequence[int]) -> None:
        """Start to read absent experts into RAM, if that leaves plenty for those to be chosen."""
        unread = self.host.absent(keys)
        if unread and 2 * (len(spared) + len(self._unfinished)) < self.host.pool(keys[0]).open:
            self._read(unread, spared)

    def wait_for(self, keys: Sequence[int]) -> None:
        """Make arithmetic that is queued after this wait until these experts have arrived."""
        for key in filter(self._unfinished.__contains__, keys):
            self._finish(key)
        needed = [at for at, (sent, _) in enumerate(self._copies) if not sent.isdisjoint(keys)]
        if self._link and needed:
            self._link.compute_after(self._copies[needed[-1]][1])
            del self._copies[: needed[-1] + 1]

    def finish_moves(self) -> None:
        """Let reads and copies come to rest, so that every slot holds what it is said to."""
        if self._unfinished or self._copies:
            self._settle()
        self._prefetched.clear()

    def time_link(self, scratch: Tensor) -> float | None:
        """Measure the link in bytes a second, with copies of an expert's size. None if none."""
        link, size = self._link, min(len(scratch), *self._slots.host[:1], _TIMED_BYTES)
        if not link:
            return None
        copies, best = min(_TIMED_BYTES // size, 32), math.inf
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(copies):
                link.copy(scratch[:size], self._ram[:size])
            link.copied().synchronize()
            best = min(best, time.perf_counter() - start)
        return copies * size / best

    def make_room(self, cache_bytes: int) -> int:
        """Close the slots that lie in the way, or open them again. Returns the cache's room."""
        count = count_within(self._slots.device, self._shared_bytes - cache_bytes)
        count = max(count, self._slots.kept)
        if count != self._open:
            self._settle()
            self.device_table.collect()
            self.resident.keep_open(count)
            self._open = count
            if self._link and count == len(self.stored):
                self._make_all_resident()
        return self._shared_bytes - sum(self._slots.device[:count])

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self.device_table.collect()
        self._history.add(self.usage.totals, self.usage.passes)

    def _make_all_resident(self) -> None:
        """Fetch every absent expert. One that is seldom chosen would keep the host in passes."""
        for batch in self._batches(key for key in range(len(self.stored)) if self.absent([key])):
            self.request(batch, batch)
            self.wait_for(batch)

    def _priorities(
        self, tier: TierSlots, key: int, spared: Sequence[int]
    ) -> tuple[SlotPool, Priorities]:
        pool = tier.pool(key)
        priority = pool.priority(self.usage, spared)
        if tier is not self.resident:
            pool.add_lasting_usage(priority, self.usage)
        elif self.uses_disk:
            pool.protect_sole_copies(priority, self.host.pool(key), self.usage)
        if self._is_long:
            pool.favour_coming_layers(priority, key // self._count, self._count)
        return pool, priority

    def _read(self, keys: Sequence[int], spared: Sequence[int]) -> None:
        if not keys:
            return
        is_tight = len(spared) + len(self._unfinished) > self.host.pool(keys[0]).open
        for key in self._unfinished.keys() - spared:  # Wrong guesses
            if is_tight or all(read.done() for read in self._unfinished[key]):
                self._finish(key)
        pool, priority = self._priorities(self.host, keys[0], [*spared, *self._unfinished])
        if self._link:
            pool.discount_copies(priority, self.resident.pool(keys[0]), self.usage)
            self._link.copied().synchronize()  # A copy may still be reading the slot.
        for key in keys:
            reads = self._unfinished[key] = []
            pool.admit([key], priority)
            for job in self.stored[key].reads(self.reader, self.host.memories([key])[0]):
                reads.append(self._readers.submit(job))
            self.traffic[Tier.DISK] += self.size(key)

    def _finish(self, key: int) -> None:
        """Wait for an expert's reads, and send it on if it has a slot on the device."""
        for read in self._unfinished[key]:
            read.result()
        self.stored[key].align(self.host.memories([key])[0])
        if self._link and not self.absent([key]):
            self._send([key])
        else:
            del self._unfinished[key]

    def _send(self, keys: Sequence[int]) -> None:
        """An event costs the host as much as a copy, so several copies share one."""
        assert self._link
        for first in range(0, len(keys), _MARKED_TOGETHER):
            these = keys[first : first + _MARKED_TOGETHER]
            self._link.copy_all(self.resident.memories(these), self.host.memories(these))
            self._copies.append((set(these), self._link.copied()))
            for key in these:
                del self._unfinished[key]
        if len(self._copies) > _MOST_MARKS:  # Guesses that nobody waited for
            (older, _), (newer, event) = self._copies[:2]
            self._copies[:2] = [(older | newer, event)]

    def _settle(self) -> None:
        """Let everything come to rest, and forget what did not arrive whole."""
        for key, reads in list(self._unfinished.items()):
            wait(reads)
            self.resident.pool(key).forget(key)
            self.host.pool(key).forget(key)
            del self._unfinished[key]
        if self._link:
            self._link.copy_after(self._link.computed())
            self._link.copied().synchronize()
        self._copies.clear()

    def _first_contents(self, layers: int) -> tuple[list[int], list[int]]:
        """The most used in earlier runs for the device, and for RAM what comes next.

        Each layer has an even share of the others. A CPU that cannot hold them all reads those
        only once a row has chosen them.
        """
        keys = [layer * self._count + n for n in range(self._count) for layer in range(layers)]
        uses = self.usage.values.tolist()
        keys.sort(key=lambda key: -uses[key])
        if not self._link and len(self._slots.device) < len(keys):
            return self.resident.fitting(filter(uses.__getitem__, keys)), []
        resident = self.resident.fitting(keys)
        return resident, self.host.fitting(filterfalse(set(resident).__contains__, keys))

    def _batches(self, keys: Iterable[int]) -> Iterable[list[int]]:
        """Keys of one size, few enough to be on their way together."""
        batches: dict[int, list[int]] = {}
        for key in sorted(keys):
            batch = batches.setdefault(id(self.resident.pool(key)), [])
            batch.append(key)
            if len(batch) >= min(self.most_at_once(key), _LOADED_TOGETHER / self.size(key)):
                yield batches.pop(id(self.resident.pool(key)))
        yield from batches.values()

    def _pieces_to_pin(self) -> Iterable[Tensor]:
        """A copy cannot span two pieces, so they are cut between slots."""
        start = 0
        for end in accumulate(self._slots.host):
            if end - start >= _PINNED_PIECE or end == len(self._ram):
                yield self._ram[start:end]
                start = end
