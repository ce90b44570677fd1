"""The paged cache of keys and values.

A pass writes a sequence's rows after its kept ones, a tree's side branches included. `keep` then
moves the chosen rows together, and the rest are forgotten.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from noria.kernels.pages import PAGE_TOKENS, PageLayout


@dataclass(eq=False)
class CachedSequence:
    pages: list[int] = field(default_factory=list)
    length: int = 0


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def common_prefix(first: ArrayLike, second: ArrayLike) -> int:
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


class Cache:
    def __init__(self, layout: PageLayout, layers: int, pages: int, device: torch.device) -> None:
        self.layout = layout
        shape = (pages, layers, layout.size_bytes // 2)
        self._memory = torch.empty(shape, dtype=torch.int16, device=device)
        self._planes = self._by_token(self._memory)
        self._users = [0] * pages
        self._free = list(reversed(range(pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    @property
    def page_bytes(self) -> int:
        return self._memory[0].nbytes

    def layer(self, index: int) -> Tensor:
        return self._memory[:, index].view(torch.float16)

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """A sequence with the same past. The two share pages until one of them writes."""
        pages = sequence.pages[: pages_for(sequence.length)]
        for page in pages:
            self._users[page] += 1
        return CachedSequence(pages, sequence.length)

    def shortfall(self, sequence: CachedSequence, rows: int) -> int:
        """The pages that `reserve` would lack."""
        new = max(pages_for(sequence.length + rows) - len(sequence.pages), 0)
        return max(new + self._shares_last_page(sequence) - len(self._free), 0)

    def reserve(self, sequence: CachedSequence, rows: int) -> None:
        """Give the sequence pages of its own for `rows` more rows."""
        if self._shares_last_page(sequence):
            partial = sequence.length // PAGE_TOKENS
            shared = sequence.pages[partial]
            sequence.pages[partial] = self._take()
            self._memory[sequence.pages[partial]] = self._memory[shared]
            self._users[shared] -= 1
        while len(sequence.pages) * PAGE_TOKENS < sequence.length + rows:
            sequence.pages.append(self._take())

    def keep(self, sequence: CachedSequence, rows: Sequence[int]) -> None:
        """Extend the sequence by these rows of its last pass, which must form a path."""
        moves = [
            (*self._place(sequence, row), *self._place(sequence, kept))
            for kept, row in enumerate(rows)
            if row != kept
        ]
        if moves:
            indices = torch.tensor(moves).to(self._memory.device)
            from_pages, from_slots, to_pages, to_slots = indices.T
            for planes in self._planes:
                planes[to_pages, :, :, to_slots] = planes[from_pages, :, :, from_slots]
        self.trim(sequence, sequence.length + len(rows))

    def trim(self, sequence: CachedSequence, length: int) -> None:
        """Forget everything from `length` on. Zero releases the sequence."""
        sequence.length = length
        while len(sequence.pages) > pages_for(length):
            page = sequence.pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)

    def export(self, sequence: CachedSequence) -> Iterator[Tensor]:
        """Copies in RAM of its pages, without whatever lies past its end."""
        for number in range(pages_for(sequence.length)):
            page = self._memory[sequence.pages[number]].to("cpu", copy=True)
            for planes in self._by_token(page):
                planes[:, :, sequence.length - number * PAGE_TOKENS :] = 0
            yield page

    def restore(self, sequence: CachedSequence, pages: Iterable[Tensor], length: int) -> None:
        """Fill an empty sequence, for which `length` rows are reserved, from `export`."""
        for target, page in zip(sequence.pages, pages, strict=False):
            self._memory[target].view(-1).copy_(page.view(-1))
        sequence.length = length

    def _by_token(self, pages: Tensor) -> list[Tensor]:
        """Views `[..., heads, PAGE_TOKENS, slot]`. Planes with slots of one size share a view."""
        views = []
        for slot_bytes, alike in groupby(self.layout.planes, lambda plane: plane.slot_bytes):
            planes = list(alike)
            shape = (len(planes) * self.layout.kv_heads, PAGE_TOKENS, slot_bytes // 2)
            run = pages.narrow(-1, planes[0].start // 2, math.prod(shape))
            views.append(run.view(*pages.shape[:-1], *shape))
        return views

    def _shares_last_page(self, sequence: CachedSequence) -> bool:
        partial = sequence.length // PAGE_TOKENS
        return partial < len(sequence.pages) and self._users[sequence.pages[partial]] > 1

    def _place(self, sequence: CachedSequence, row: int) -> tuple[int, int]:
        page, slot = divmod(sequence.length + row, PAGE_TOKENS)
        return sequence.pages[page], slot

    def _take(self) -> int:
        assert self._free, "the pass needs more cache than was planned"
        page = self._free.pop()
        self._users[page] = 1
        return page
