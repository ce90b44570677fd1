"""The tensors of the paged KV cache, for the blocks of one pipeline stage."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from noria.base.ranges import consecutive_ranges
from noria.kernels.pages import PAGE_TOKENS, PageLayout
from noria.planning.capacity import page_layouts
from noria.planning.plan import Plan
from noria.streaming.store import WeightStore

Move: TypeAlias = tuple[int, int, int, int]
"""From a page and a slot in it, to a page and a slot."""


class Pages(Protocol):
    """One stage's share of every page, whether that stage is in this process or in another."""

    def make_room(self, pages: int) -> int:
        """Open at least this many pages and as few more as may be, and say how many are open."""

    def copy_page(self, source: int, target: int) -> None:
        """Overwrite one page with another."""

    def move_rows(self, moves: Sequence[Move]) -> None:
        """Move single tokens. All are read before any is written."""

    def read_pages(self, pages: Sequence[int], tokens: int, most: int) -> list[Tensor]:
        """A copy in RAM of each block's share of some pages, a row each, valid until the next call.

        After their first `tokens` they hold zeros. `most` pages is the same bound in every call.
        """

    def write_page(self, page: int, shares: Sequence[Tensor]) -> None:
        """Fill a page from a row of each share that `read_pages` gave."""


class KVPages:
    """The KV cache's pages on one device.

    They lie at the start of the weights' arena, so the cache can grow into evicted weights. Within
    a page, blocks with the same layout lie together, so that one copy moves a token of them all.
    """

    def __init__(self, plan: Plan, weights: WeightStore) -> None:
        self._device, self._weights = plan.device, weights
        self._layouts = page_layouts(plan.checkpoint.config, plan.capacity.cache_types)
        self._blocks: dict[PageLayout, list[int]] = {}
        for block, layout in self._layouts.items():
            self._blocks.setdefault(layout, []).append(block)
        shape = plan.capacity.pages, sum(each.size_bytes // 2 for each in self._layouts.values())
        self._memory = weights.arena[: 2 * math.prod(shape)].view(torch.int16).view(shape)
        self._planes = self._by_token(self._memory)
        self._shares = self._by_block(self._memory)
        self._in_ram = torch.empty(0, shape[1], dtype=torch.int16)
        """Touching new RAM takes longer than the copy into it, so `read_pages` reuses this."""

    def of_block(self, block: int) -> tuple[Tensor, PageLayout]:
        """One block's share of all pages, as the attention kernels take it."""
        return self._shares[block].view(torch.float16), self._layouts[block]

    def make_room(self, pages: int) -> int:
        page_bytes = self._memory[0].nbytes
        if not page_bytes:  # All of this stage's layers are recurrent.
            return len(self._memory)
        with self._device.current():
            return min(self._weights.make_room(pages * page_bytes) // page_bytes, len(self._memory))

    def copy_page(self, source: int, target: int) -> None:
        self._memory[target] = self._memory[source]

    def move_rows(self, moves: Sequence[Move]) -> None:
        from_pages, from_slots, to_pages, to_slots = torch.tensor(moves).to(self._memory.device).T
        for planes in self._planes:
            planes[to_pages, :, :, to_slots] = planes[from_pages, :, :, from_slots]

    def read_pages(self, pages: Sequence[int], tokens: int, most: int) -> list[Tensor]:
        if not len(self._in_ram):
            memory = self._weights.pinned_buffer(most * self._memory[0].nbytes)
            self._in_ram = memory.view(torch.int16).view(most, -1)
        content = self._in_ram[: len(pages)]
        runs = consecutive_ranges(pages)
        for target, run in zip(content.split([len(run) for run in runs]), runs, strict=True):
            target.copy_(self._memory[run.start : run.stop], non_blocking=True)
        self._device.synchronize()
        if (in_last := tokens - (len(pages) - 1) * PAGE_TOKENS) < PAGE_TOKENS:
            for planes in self._by_token(content[-1]):
                planes[:, :, in_last:] = 0
        shares = self._by_block(content)
        return [shares[block] for block in self._layouts]

    def write_page(self, page: int, shares: Sequence[Tensor]) -> None:
        given = dict(zip(self._layouts, shares, strict=True))
        self._memory[page].copy_(torch.cat([given[block] for block in self._shares]))

    def _by_layout(self, pages: Tensor) -> dict[PageLayout, Tensor]:
        """Views `[..., blocks, size]`."""
        views, start = {}, 0
        for layout, blocks in self._blocks.items():
            shape = len(blocks), layout.size_bytes // 2
            views[layout] = pages.narrow(-1, start, math.prod(shape)).unflatten(-1, shape)
            start += math.prod(shape)
        return views

    def _by_block(self, pages: Tensor) -> dict[int, Tensor]:
        return {
            block: share
            for layout, view in self._by_layout(pages).items()
            for block, share in zip(self._blocks[layout], view.unbind(-2), strict=True)
        }

    def _by_token(self, pages: Tensor) -> list[Tensor]:
        """Views `[..., blocks, heads, PAGE_TOKENS, slot]`. Planes of one slot size share a view."""
        views = []
        for layout, view in self._by_layout(pages).items():
            for slot_bytes, alike in groupby(layout.planes, lambda plane: plane.slot_bytes):
                planes = list(alike)
                shape = (len(planes) * layout.kv_heads, PAGE_TOKENS, slot_bytes // 2)
                run = view.narrow(-1, planes[0].start // 2, math.prod(shape))
                views.append(run.unflatten(-1, shape))
        return views
