"""A cache of experts over VRAM, RAM and disk. `shelves.py` decides what stays."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate, filterfalse, islice

from numpy.typing import ArrayLike
from torch import Tensor

from noria.base.errors import warn
from noria.base.progress import Advance
from noria.base.units import MIB
from noria.kernels.host_memory import allocate_host
from noria.planning.experts import Slots, count_within, slot_sizes
from noria.planning.layout import Layout
from noria.planning.placement import Tier
from noria.streaming.expert_slots import SlotRow, Stored
from noria.streaming.link import Event, Link
from noria.streaming.reader import READ_THREADS, Reader
from noria.streaming.shelves import NOWHERE, Heat, Worth, discount_copies, favour_later_layers

USES, HITS = "expert_uses", "expert_hits"
"""Keys of `traffic`. A hit was where the arithmetic happens, and was not just fetched ahead."""
_PINNED_PIECE = 256 * MIB
_TIMED_BYTES = 128 * MIB
_LOADED_TOGETHER = 512 * MIB


class ExpertCache:
    """All calls but `load` take the keys of one layer, and come from the thread that computes.

    A slot is given away without waiting for the arithmetic that reads it. So the caller names the
    experts to be `spared`, and waits for the device before it stops naming one that it has used.
    """

    def __init__(
        self,
        layout: Layout,
        slots: Slots,
        arena: Tensor,
        reader: Reader,
        link: Link | None,
        traffic: Counter[str],
    ) -> None:
        self._reader, self._link, self._traffic = reader, link, traffic
        self._count, self._slots, self._arena_bytes = len(layout.experts[0]), slots, len(arena)
        self._stored = [Stored(group) for layer in layout.experts for group in layer]
        sizes = [size for size in slot_sizes(layout) for _ in range(self._count)]
        ends = accumulate(slots.home)
        homes = [
            arena[len(arena) - end :][:size] for end, size in zip(ends, slots.home, strict=True)
        ]
        self._home = SlotRow(homes, sizes)
        self._ram = allocate_host(sum(slots.host))
        self._host = SlotRow(self._ram.split(slots.host), sizes) if link else self._home
        self._heat = Heat(len(sizes))
        self._readers = ThreadPoolExecutor(READ_THREADS, "noria-read")
        self._unfinished: dict[int, list[Future[object]]] = {}
        """Experts that have a slot, and whose bytes are not yet on their last way to it."""
        self._copies: dict[int, Event] = {}
        """In the link's order."""
        self._fetched_ahead: set[int] = set()
        self._is_long, self._open = False, len(slots.home)
        self.link_rate: float | None = None
        """Measured while loading."""
        self._first_home, self._first_host = self._first_contents(len(layout.experts))

    @property
    def load_bytes(self) -> int:
        return sum(map(self.size, self._first_home + self._first_host))

    def load(self, advance: Advance) -> None:
        if self._link and not all(map(self._link.pin, self._pieces_to_pin())):
            warn("not all of the experts' RAM could be pinned, so moving them is slower.")
        if self._link:
            self.link_rate = _time_link(self._link, self._home.first_slot, self._host.first_slot)
        for keys, is_for_home in ((self._first_home, True), (self._first_host, False)):
            for batch in self._batches(keys):
                self.request(batch, batch) if is_for_home else self._read(batch, keys)
                for key in batch:
                    self._finish(key)
                    advance(self.size(key))
        self._settle()
        self._traffic.clear()

    def begin_pass(self, *, is_long: bool) -> None:
        """A long pass uses most experts of every layer."""
        self._heat.tick()
        self._is_long = is_long
        if self._unfinished:  # The last pass failed.
            self._settle()

    def note(self, keys: Sequence[int], uses: ArrayLike) -> None:
        """Count a layer's choices."""
        self._heat.note(keys, uses)
        absent = self.absent(keys)
        self._traffic[USES] += len(keys)
        self._traffic[HITS] += len(keys) - len(self._fetched_ahead.intersection(keys).union(absent))
        self._fetched_ahead.clear()

    def absent(self, keys: Sequence[int]) -> list[int]:
        slot_of = self._home.shelf(keys[0]).slot_of
        return [key for key in keys if slot_of[key] == NOWHERE]

    def most_at_once(self, key: int) -> int:
        return min(self._home.shelf(key).open, self._host.shelf(key).open)

    def is_in_ram(self, key: int) -> bool:
        return self._host.shelf(key).slot_of[key] != NOWHERE

    def is_underway(self, key: int) -> bool:
        return key in self._copies or key in self._unfinished

    def size(self, key: int) -> int:
        return self._stored[key].size

    def addresses(self, key: int, *, in_ram: bool = False) -> tuple[int, int, int]:
        """Of its gate, up and down."""
        start = (self._host if in_ram else self._home).memory(key).data_ptr()
        gate, up, down = self._stored[key].offsets
        return start + gate, start + up, start + down

    def request(
        self, keys: Sequence[int], spared: Sequence[int], guesses: Sequence[int] = ()
    ) -> None:
        """Start to bring home absent experts, which are among `spared`. `guesses` go last."""
        if not keys:
            return
        from_disk = [key for key in keys if not self.is_in_ram(key)]
        self._read(from_disk, spared)
        if self._link:
            shelf, worth = self._home.shelf(keys[0]), self._worth(self._home, keys[0], spared)
            shelf.cherish(worth, guesses)
            for key in keys:
                reads = self._unfinished.setdefault(key, [])
                shelf.admit(key, worth)
                if not reads:
                    self._traffic[Tier.RAM] += self.size(key)
                    self._finish(key)

    def fetch_ahead(
        self, keys: Sequence[int], spared: Sequence[int], *, if_hotter: bool = False
    ) -> int:
        """Start to copy absent experts from RAM, while slots can be had. Returns the bytes."""
        if not keys:
            return 0
        shelf, worth = self._home.shelf(keys[0]), self._worth(self._home, keys[0], spared)
        moved = 0
        for key in keys:
            if worth.min() >= (self._heat.values[key] if if_hotter else float("inf")):
                continue
            self._unfinished[key] = []
            shelf.admit(key, worth)
            self._finish(key)
            self._fetched_ahead.add(key)
            moved += self.size(key)
        self._traffic[Tier.RAM] += moved
        return moved

    def wait_for(self, keys: Sequence[int]) -> None:
        """Arithmetic that is queued after this finds them at home."""
        for key in keys:
            self._finish(key)
        wanted, copies = set(keys), list(self._copies)
        last = next((at for at in reversed(range(len(copies))) if copies[at] in wanted), None)
        if self._link and last is not None:
            self._link.compute_after(self._copies[copies[last]])
            self._copies = dict(islice(self._copies.items(), last + 1, None))

    def make_room(self, cache_bytes: int) -> int:
        """Close the slots that lie in the way, or open them again. Returns the cache's room."""
        count = count_within(self._slots.home, self._arena_bytes - cache_bytes)
        if count != self._open:
            self._settle()
            self._home.keep_open(count)
            self._open = count
        return self._arena_bytes - sum(self._slots.home[:count])

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)

    def _worth(self, row: SlotRow, key: int, spared: Sequence[int]) -> Worth:
        shelf = row.shelf(key)
        worth = shelf.worth(self._heat, spared)
        if self._is_long:
            favour_later_layers(worth, shelf, key - key % self._count)
        return worth

    def _read(self, keys: Sequence[int], spared: Sequence[int]) -> None:
        if not keys:
            return
        shelf, worth = self._host.shelf(keys[0]), self._worth(self._host, keys[0], spared)
        if self._link:
            discount_copies(worth, shelf, self._home.shelf(keys[0]), self._heat)
            self._link.copied().synchronize()  # A copy may still be reading the slot.
        for key in keys:
            reads = self._unfinished[key] = []
            shelf.admit(key, worth)
            for job in self._stored[key].reads(self._reader, self._host.memory(key)):
                reads.append(self._readers.submit(job))
            self._traffic[Tier.DISK] += self.size(key)

    def _finish(self, key: int) -> None:
        if key not in self._unfinished:
            return
        for read in self._unfinished[key]:
            read.result()
        if self._unfinished[key]:
            self._stored[key].align(self._host.memory(key))
        if self._link and not self.absent([key]):
            self._link.copy(self._home.memory(key), self._host.memory(key))
            self._copies.pop(key, None)
            self._copies[key] = self._link.copied()
        del self._unfinished[key]

    def _settle(self) -> None:
        """Let everything come to rest, and forget what did not arrive whole."""
        for key, reads in list(self._unfinished.items()):
            wait(reads)
            self._home.shelf(key).forget(key)
            self._host.shelf(key).forget(key)
            del self._unfinished[key]
        if self._link:
            self._link.copy_after(self._link.computed())
            self._link.copied().synchronize()
        self._copies.clear()

    def _first_contents(self, layers: int) -> tuple[list[int], list[int]]:
        """An even share of each layer for home, and for RAM what comes next.

        On a CPU that cannot hold them all, experts are read only once a row has chosen them.
        """
        keys = [layer * self._count + n for n in range(self._count) for layer in range(layers)]
        if not self._link:
            return keys if len(self._slots.home) == len(keys) else [], []
        home = self._home.fitting(keys)
        return home, self._host.fitting(filterfalse(set(home).__contains__, keys))

    def _batches(self, keys: Iterable[int]) -> Iterable[list[int]]:
        """Keys of one size, few enough to be on their way together."""
        batches: dict[int, list[int]] = {}
        for key in sorted(keys):
            batch = batches.setdefault(id(self._home.shelf(key)), [])
            batch.append(key)
            if len(batch) >= min(self.most_at_once(key), _LOADED_TOGETHER / self.size(key)):
                yield batches.pop(id(self._home.shelf(key)))
        yield from batches.values()

    def _pieces_to_pin(self) -> Iterable[Tensor]:
        """A copy cannot span two pieces, so they are cut between slots."""
        start = 0
        for end in accumulate(self._slots.host):
            if end - start >= _PINNED_PIECE or end == len(self._ram):
                yield self._ram[start:end]
                start = end


def _time_link(link: Link, target: Tensor, source: Tensor) -> float:
    def seconds(copies: int) -> float:
        start = time.perf_counter()
        for _ in range(copies):
            link.copy(target, source)
        link.copied().synchronize()
        return time.perf_counter() - start

    copies = min(_TIMED_BYTES // len(source) + 1, 32)
    return copies * len(source) / min(seconds(copies), seconds(copies))
