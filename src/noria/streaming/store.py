"""All of a model's matrices, handed out in the order of use."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from noria.base.errors import warn
from noria.base.progress import Advance
from noria.base.units import format_size
from noria.formats.checkpoint import TensorInfo
from noria.kernels.interface import Matrix
from noria.planning.layout import Layout, footprint
from noria.planning.placement import STAGING_SLOTS, Placement, Tier, spread, total_footprint
from noria.streaming.host_memory import allocate_host
from noria.streaming.link import Link
from noria.streaming.movers import IntoRam, Mover, OverLink
from noria.streaming.reader import READ_THREADS, Reader
from noria.streaming.ring import Ring


def as_matrix(info: TensorInfo, data: Tensor) -> Matrix:
    return Matrix(data, info.type, *info.shape)


class WeightStore:
    def __init__(self, layout: Layout, placement: Placement, link: Link | None) -> None:
        self.streamed_bytes: Counter[Tier] = Counter()
        """What passes have used from each tier so far."""
        self.placement = placement
        self._layout, self._link = layout, link
        self._reader = Reader(layout.matrices)
        self._row_readers = ThreadPoolExecutor(READ_THREADS, "noria-rows")
        self._resident: dict[str, Matrix] = {}
        self._pinned: dict[str, Tensor] = {}
        self._pageable: dict[str, Tensor] = {}
        self._slots: Sequence[Tensor] = ()
        self._ring_memory = torch.empty(0)
        self._ring: Ring | None = None
        self._upcoming: Iterator[int] = iter(())

    @property
    def load_bytes(self) -> int:
        return sum(info.size for info in self._in(Tier.VRAM) + self._in(Tier.RAM))

    def load(self, advance: Advance) -> None:
        """Read what lives in memory. An exception from `advance` abandons the work."""
        if self._link:
            staging = allocate_host(self.placement.staging_bytes)
            self._slots = staging.chunk(STAGING_SLOTS)
            if not self._link.pin(staging):
                warn("no RAM could be pinned, so copies to the GPU are about ten times slower.")
            self._load_ram(self._link, advance)
        self._make_resident(self._in(self.placement.home), advance)
        self._ring_memory = self._allocate(self.placement.ring_bytes)
        self._start_ring(0)

    def resident(self, info: TensorInfo) -> Matrix | None:
        return self._resident.get(info.name)

    @contextmanager
    def group(self, index: int) -> Iterator[list[Matrix]]:
        """A group's matrices, for arithmetic that is queued inside the `with` block."""
        group = self._layout.groups[index]
        if not self.placement.streamed(group):
            yield [self._resident[info.name] for info in group]
            return
        with self._restarting_on_failure():
            if next(self._upcoming, None) != index:  # The last pass was cut short.
                self._start_ring(index)
                next(self._upcoming)
            assert self._ring
            with self._ring.next_group() as arrived:
                for info in self.placement.streamed(group):
                    self.streamed_bytes[self.placement.tiers[info.name]] += info.size
                yield [self.resident(i) or as_matrix(i, arrived[i.name]) for i in group]

    def embedding_rows(self, tokens: Sequence[int]) -> Tensor:
        """The bytes of some rows of an embedding that is not resident, in RAM."""
        info = self._layout.embedding
        row_bytes = info.size // info.shape[0]
        if info.name in self._pageable:
            table = self._pageable[info.name].numpy().reshape(-1, row_bytes)
            return torch.from_numpy(table[list(tokens)].ravel())
        extents = [each for token in tokens for each in info.locate(token * row_bytes, row_bytes)]
        rows = torch.empty(len(tokens) * row_bytes, dtype=torch.uint8)
        targets = rows.split([extent.size for extent in extents])
        with self._restarting_on_failure():
            list(self._row_readers.map(self._reader.read, extents, targets))
        return rows

    def widen(self, room: int) -> None:
        """Make `room` more bytes of streamed matrices resident, those from disk first."""
        streamed = self.placement.streamed(self._layout.layer_matrices)
        from_disk = [info for info in streamed if self.placement.tiers[info.name] is Tier.DISK]
        chosen = spread(from_disk or streamed, room)
        self._stop_ring()
        self._make_resident([info for info in streamed if info.name in chosen], lambda _: None)
        tiers = {**self.placement.tiers, **dict.fromkeys(chosen, self.placement.home)}
        self.placement = replace(self.placement, tiers=tiers)

    def close(self) -> None:
        self._stop_ring()
        self._row_readers.shutdown()
        if self._link:
            self._link.close()
        self._reader.close()
        self._resident, self._pinned, self._pageable, self._slots = {}, {}, {}, ()
        self._ring_memory = torch.empty(0)

    def _in(self, tier: Tier) -> list[TensorInfo]:
        return [info for info in self._layout.matrices if self.placement.tiers[info.name] is tier]

    def _allocate(self, size: int) -> Tensor:
        return self._link.allocate(size) if self._link else allocate_host(size)

    def _mover(self, tensors: Sequence[TensorInfo], *, repeat: bool) -> Mover:
        if not self._link:
            return IntoRam(self._reader)
        staged = [info for info in tensors if info.name not in self._pinned]
        order = itertools.cycle(staged) if repeat else iter(staged)
        return OverLink(self._reader, self._link, self._slots, order, self._pinned, self._pageable)

    def _make_resident(self, tensors: Sequence[TensorInfo], advance: Advance) -> None:
        memory = self._allocate(total_footprint(tensors))
        with closing(self._mover(tensors, repeat=False)) as mover:
            for info, _, data in _arrivals(mover, tensors, memory):
                self._resident[info.name] = as_matrix(info, data)
                advance(info.size)

    def _load_ram(self, link: Link, advance: Advance) -> None:
        """Each tensor is pinned by itself, while the next ones are being read."""
        tensors, unpinned = self._in(Tier.RAM), 0
        memory = allocate_host(total_footprint(tensors))
        with closing(IntoRam(self._reader)) as mover:
            for info, window, data in _arrivals(mover, tensors, memory):
                if info is self._layout.embedding:
                    self._pageable[info.name] = data
                elif not unpinned and link.pin(window):
                    self._pinned[info.name] = data
                else:
                    self._pageable[info.name] = data
                    unpinned += info.size
                advance(info.size)
        if unpinned:
            warn(
                f"{format_size(unpinned)} of RAM could not be pinned (WSL2 allows about 1 GB), so "
                "it goes through a small pinned buffer. Passes may take up to twice as long."
            )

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
            mover = self._mover(list(itertools.chain(*groups.values())), repeat=True)
            self._ring = Ring(self._ring_memory, list(groups.values()), mover)
            self._upcoming = itertools.cycle(groups)

    def _stop_ring(self) -> None:
        ring, self._ring, self._upcoming = self._ring, None, iter(())
        if ring:
            ring.close()


def _arrivals(
    mover: Mover, tensors: Sequence[TensorInfo], memory: Tensor
) -> Iterator[tuple[TensorInfo, Tensor, Tensor]]:
    """Each tensor with its window and its bytes, once there; the next few are already moving."""
    moving = []
    windows = memory.split([footprint(info) for info in tensors])
    for info, window in zip(tensors, windows, strict=True):
        moving.append((info, window, mover.move(info, window), mover.arrival()))
        while len(moving) > (0 if info is tensors[-1] else 16):
            *arrived, wait = moving.pop(0)
            wait()
            yield tuple(arrived)  # type: ignore[misc]
