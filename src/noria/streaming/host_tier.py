"""The matrices that wait in RAM, beside a GPU."""

from collections.abc import Iterable, Sequence
from contextlib import closing

import torch
from torch import Tensor

from noria.base.errors import warn
from noria.base.progress import Advance
from noria.base.units import format_size
from noria.formats.checkpoint import TensorInfo
from noria.kernels.host_memory import allocate_host
from noria.planning.layout import footprint
from noria.planning.placement import STAGING_SLOTS, total_footprint
from noria.streaming.link import Link
from noria.streaming.movers import IntoRam
from noria.streaming.reader import Reader
from noria.streaming.ring import arrivals


class HostEmbedding:
    """An embedding in RAM, of which each pass takes its own rows."""

    def __init__(self, data: Tensor, tokens: int) -> None:
        self._table = data.numpy().reshape(tokens, -1)
        self._row = torch.empty(self._table.shape[1], dtype=torch.uint8)
        self._row_bytes = self._row.numpy().data

    def rows(self, tokens: Sequence[int]) -> Tensor:
        """The bytes of these tokens' rows, in pageable memory. Valid until the next call."""
        if len(tokens) != 1:
            return torch.from_numpy(self._table.take(tokens, 0).ravel())
        # Making and freeing a tensor would release the GIL several times in each decoding step.
        self._row_bytes[:] = self._table[tokens[0]].data
        return self._row


class HostTier:
    """The offloaded matrices in RAM, and the pinned staging buffer for those on disk."""

    def __init__(self, link: Link, spill_bytes: int) -> None:
        self._link, self._spill_bytes = link, spill_bytes
        self.slots: Sequence[Tensor] = ()
        """Pinned. What is not pinned itself goes to the GPU through these."""
        self.pinned: dict[str, Tensor] = {}
        self.pageable: dict[str, Tensor] = {}
        self._spilled: dict[str, Tensor] = {}

    def __contains__(self, info: TensorInfo) -> bool:
        return info.name in self.pinned or info.name in self.pageable

    def stage(self, size: int) -> None:
        """Allocate and pin the staging buffer."""
        staging = allocate_host(size)
        self.slots = staging.chunk(STAGING_SLOTS)
        if not self._link.pin(staging):
            warn("no RAM could be pinned, so copies to the GPU are about ten times slower.")

    def load(
        self,
        tensors: Sequence[TensorInfo],
        unmoved: TensorInfo | None,
        reader: Reader,
        advance: Advance,
    ) -> None:
        """Read tensors into RAM. All but `unmoved` are pinned while the next are being read."""
        memory, unpinned = allocate_host(total_footprint(tensors)), 0
        with closing(IntoRam(reader)) as mover:
            for info, window, data in arrivals(mover, tensors, memory):
                if info is unmoved:
                    self.pageable[info.name] = data
                elif not unpinned and self._link.pin(window):
                    self.pinned[info.name] = data
                else:
                    self.pageable[info.name] = data
                    unpinned += info.size
                advance(info.size)
        if unpinned:
            warn(
                f"{format_size(unpinned)} of RAM could not be pinned (WSL2 allows about 1 GB), so "
                "it goes through a small pinned buffer. Passes may take up to twice as long."
            )

    def spill(self, evicted: Iterable[tuple[TensorInfo, Tensor]]) -> None:
        """Copy matrices out of VRAM, as far as there is room, unless RAM has them."""
        for info, data in evicted:
            if info not in self and footprint(info) <= self._spill_bytes:
                window = allocate_host(footprint(info))
                kept = self.pinned if self._link.pin(window) else self.pageable
                self._link.copy(window[: info.size], data)
                self._spilled[info.name], kept[info.name] = window, window[: info.size]
                self._spill_bytes -= len(window)
        self._link.copied().synchronize()

    def release(self, tensors: Iterable[TensorInfo]) -> None:
        """Free the RAM of spilled matrices that are back in VRAM."""
        for name in [info.name for info in tensors if info.name in self._spilled]:
            window = self._spilled.pop(name)
            self.pageable.pop(name, None)
            if self.pinned.pop(name, None) is not None:
                self._link.unpin(window)
            self._spill_bytes += len(window)
