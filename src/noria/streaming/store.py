"""All of a model's matrices, handed out in the order of use."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from noria.base.progress import Advance
from noria.base.units import round_up
from noria.formats.checkpoint import Extent, TensorInfo
from noria.kernels.host_memory import allocate_host
from noria.kernels.interface import Matrix
from noria.planning.arena import ArenaSplit, split_arena
from noria.planning.layout import ALIGNMENT, Layout
from noria.planning.placement import Placement, Tier, spread, total_footprint
from noria.streaming.direct_storage import DirectStorage
from noria.streaming.host_tier import HostEmbedding, HostTier
from noria.streaming.link import Link
from noria.streaming.movers import IntoRam, Mover, OverLink
from noria.streaming.reader import READ_THREADS, Reader
from noria.streaming.ring import Ring, arrivals
from noria.streaming.storage_probe import open_storage


def as_matrix(info: TensorInfo, data: Tensor) -> Matrix:
    """A tensor's bytes with its type and shape, as kernels take them."""
    return Matrix(data, info.type, info.shape[0], info.shape[1], info.scale, info.order)


class WeightStore:
    """Holds a stage's resident matrices, and streams the offloaded ones through the ring."""

    def __init__(
        self,
        layout: Layout,
        placement: Placement,
        link: Link | None,
        reader: str = "auto",
        mirrors: Mapping[Path, Extent] | None = None,
    ) -> None:
        self.traffic: Counter[str] = Counter()
        """The bytes that passes have taken from each `Tier`, and `ExpertCache`'s counts."""
        self.placement = self._initial = placement
        self._layout, self._link = layout, link
        self.arena = self._allocate(placement.arena_bytes)
        """The cache lies at its start, as far as `make_room` allows."""
        self._split = ArenaSplit(0, placement.cache_bytes, placement.ring_bytes)
        experts = (info for layer in layout.experts for group in layer for info in group)
        self._reader = Reader(
            [*layout.matrices, *experts], direct=reader != "buffered", mirrors=mirrors
        )
        self._row_readers = ThreadPoolExecutor(READ_THREADS, "noria-rows")
        spare_ram = placement.spill_bytes - total_footprint(placement.backed)
        self._host = HostTier(link, spare_ram) if link else None
        self._resident: dict[str, Matrix] = {}
        self._embedding_in_ram: HostEmbedding | None = None
        self._reader_choice = reader
        self._storage: DirectStorage | None = None
        self._ring: Ring | None = None
        self._upcoming: Iterator[int] = iter(())

    @property
    def load_bytes(self) -> int:
        tensors = (*self._in(Tier.VRAM), *self._in(Tier.RAM), *self.placement.backed)
        return sum(info.size for info in tensors)

    @property
    def is_streaming(self) -> bool:
        return bool(self._split.ring_bytes)

    def load(self, advance: Advance) -> None:
        """Read what lives in memory. An exception from `advance` abandons the work."""
        if self._host:
            self._host.stage(self.placement.staging_bytes)
        if self._reader_choice == "gds" or self._is_streamed_from_disk:
            self._storage = open_storage(
                self._reader_choice, self._layout.matrices, self._link, self._mover
            )
        if self._host:
            in_ram = [*self._in(Tier.RAM), *self.placement.backed]
            embedding = self._layout.own_embedding
            self._host.load(in_ram, embedding, self._reader, advance)
            if embedding and embedding in self._host:
                table = self._host.pageable[embedding.name]
                self._embedding_in_ram = HostEmbedding(table, embedding.shape[0])
        evictable = {info.name for info in self.placement.evictable}
        fixed = [
            info for info in self._in(self.placement.compute_tier) if info.name not in evictable
        ]
        self._make_resident(fixed, self._allocate(total_footprint(fixed)), advance)
        self._restore(0, len(evictable), advance)
        self._start_ring(0)

    def resident(self, info: TensorInfo) -> Matrix | None:
        return self._resident.get(info.name)

    def residents(self, group: Sequence[TensorInfo]) -> list[Matrix]:
        return [self._resident[info.name] for info in group]

    @contextmanager
    def group(self, index: int) -> Iterator[list[Matrix]]:
        """A group's matrices, for arithmetic that is queued inside the `with` block."""
        group = self._layout.groups[index]
        if not self.placement.streamed(group):
            yield self.residents(group)
            return
        with self._restarting_on_failure():
            if next(self._upcoming, None) != index:  # The last pass was cut short.
                self._start_ring(index)
                next(self._upcoming)
            assert self._ring
            with self._ring.next_group() as arrived:
                for info in self.placement.streamed(group):
                    self.traffic[self.placement.tiers[info.name]] += info.size
                yield [self.resident(i) or as_matrix(i, arrived[i.name]) for i in group]

    def embedding_rows(self, tokens: Sequence[int]) -> Tensor:
        """The bytes of some rows of an embedding that is not resident, until the next call."""
        if self._embedding_in_ram:
            return self._embedding_in_ram.rows(tokens)
        info = self._layout.ends[1]
        row_bytes = info.size // info.shape[0]
        extents = [each for token in tokens for each in info.locate(token * row_bytes, row_bytes)]
        rows = torch.empty(len(tokens) * row_bytes, dtype=torch.uint8)
        targets = rows.split([extent.size for extent in extents])
        with self._restarting_on_failure():
            list(self._row_readers.map(self._reader.read, extents, targets))
        return rows

    def pinned_buffer(self, size: int) -> Tensor:
        """RAM that a GPU copies to at the link's full rate, unless the driver refuses to pin it."""
        memory = allocate_host(round_up(size, ALIGNMENT))
        if self._link:
            self._link.pin(memory)
        return memory[:size]

    def make_room(self, cache_bytes: int) -> int:
        """Evict or bring back weights, and return what the cache then has: at least this.

        The caller has left all beyond `cache_bytes`, also if this fails. A matrix always returns
        to the same address, so captured graphs stay valid.
        """
        old, new = self._split, split_arena(self._layout, self._initial, cache_bytes)
        if new != old:
            self._stop_ring()
            if self._link:
                self._link.copy_after(self._link.computed())
            evictable = self._initial.evictable
            leaving = evictable[old.evicted : new.evicted]
            if self._host:
                self._host.spill((info, self._resident[info.name].data) for info in leaving)
            self._restore(new.evicted, old.evicted, lambda _: None)
            self._settle(new)
        return new.cache_bytes

    def widen(self, room: int) -> None:
        """Make `room` more bytes of streamed matrices resident, those from disk first."""
        initial = self._initial
        streamed = initial.streamed(self._layout.layer_matrices)
        from_disk = [info for info in streamed if initial.tiers[info.name] is Tier.DISK]
        names = spread(from_disk or streamed, room)
        chosen = [info for info in streamed if info.name in names]
        self._stop_ring()
        self._make_resident(chosen, self._allocate(total_footprint(chosen)), lambda _: None)
        self._initial = replace(
            initial, tiers={**initial.tiers, **dict.fromkeys(names, initial.compute_tier)}
        )
        self._settle(self._split)

    def close(self) -> None:
        self._stop_ring()
        self._row_readers.shutdown()
        if self._storage:
            self._storage.close()
        if self._link:
            self._link.close()
        self._reader.close()
        self._resident, self._host, self.arena = {}, None, torch.empty(0)
        self._embedding_in_ram = None

    @property
    def _is_streamed_from_disk(self) -> bool:
        return bool(self.placement.bytes_in(Tier.DISK, self._layout.layer_matrices))

    def _in(self, tier: Tier) -> list[TensorInfo]:
        return [info for info in self._layout.matrices if self.placement.tiers[info.name] is tier]

    def _allocate(self, size: int) -> Tensor:
        return self._link.allocate(size) if self._link else allocate_host(size)

    def _mover(self, tensors: Sequence[TensorInfo], ring: Tensor | None = None) -> Mover:
        """For moving `tensors` once, or into a `ring` over and over."""
        link, host, storage = self._link, self._host, self._storage
        if not link or not host:
            return IntoRam(self._reader)
        direct = storage.takes(info for info in tensors if info not in host) if storage else set()
        staged = [i for i in tensors if i.name not in host.pinned and i.name not in direct]
        order = iter(staged) if ring is None else itertools.cycle(staged)
        mover = OverLink(self._reader, link, host.slots, order, host.pinned, host.pageable)
        return storage.mover(direct, mover, ring) if storage and direct else mover

    def _make_resident(
        self, tensors: Sequence[TensorInfo], memory: Tensor, advance: Advance
    ) -> None:
        arrived = {}
        with closing(self._mover(tensors)) as mover:
            for info, _, data in arrivals(mover, tensors, memory):
                arrived[info.name] = as_matrix(info, data)
                advance(info.size)
        self._resident |= arrived

    def _restore(self, first: int, last: int, advance: Advance) -> None:
        """Load some of the evictable matrices into their places at the end of the arena."""
        tensors = self._initial.evictable[first:last]
        end = len(self.arena) - self._initial.experts.kept_bytes
        start = end - total_footprint(self._initial.evictable[first:])
        if tensors:
            memory = self.arena[start : start + total_footprint(tensors)]
            self._make_resident(tensors, memory, advance)

    def _settle(self, new: ArenaSplit) -> None:
        initial, host = self._initial, self._host
        away = {
            info.name: Tier.RAM if host and info in host else Tier.DISK
            for info in initial.evictable[: new.evicted]
        }
        self.placement, self._split = replace(initial, tiers={**initial.tiers, **away}), new
        self._resident = {name: each for name, each in self._resident.items() if name not in away}
        if host:
            host.release(initial.evictable[new.evicted :])

    @contextmanager
    def _restarting_on_failure(self) -> Iterator[None]:
        """The ring may have read ahead into the same fault. The next pass must not inherit it."""
        try:
            yield
        except BaseException:
            self._stop_ring()
            raise

    def _start_ring(self, first: int) -> None:
        self._stop_ring()
        count, streamed = len(self._layout.groups), self.placement.streamed
        groups = {
            i % count: streamed(self._layout.groups[i % count]) for i in range(first, first + count)
        }
        groups = {index: group for index, group in groups.items() if group}
        if groups:
            _, start, size = self._split
            memory = self.arena[start : start + size]
            mover = self._mover(list(itertools.chain(*groups.values())), memory)
            self._ring = Ring(memory, list(groups.values()), mover)
            self._upcoming = itertools.cycle(groups)

    def _stop_ring(self) -> None:
        ring, self._ring, self._upcoming = self._ring, None, iter(())
        if ring:
            ring.close()
