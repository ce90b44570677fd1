"""Page tables of the KV cache, as in vLLM's paged attention.

A pass writes a sequence's rows after its kept ones, a tree's side branches included. `keep` then
moves the chosen rows together, and the rest are forgotten.

Only the first pages are open. The memory of the others holds weights until it is asked for.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from noria.kernels.pages import PAGE_TOKENS, pages_for
from noria.kvcache.export import ExportThread
from noria.kvcache.pages import Pages
from noria.kvcache.state_pool import SequenceStates, StatePool

_LEAST_STRIDE = 8


@dataclass(eq=False)
class CachedSequence:
    """One sequence's page table, and how many of its tokens the KV cache holds."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    states: SequenceStates = field(default_factory=SequenceStates)
    """Only a recurrent model uses these."""


def common_prefix(first: ArrayLike, second: ArrayLike) -> int:
    """The number of tokens with which both start."""
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


class KVCache:
    """Page tables and reference counts of the KV cache. The tensors are in each stage's `Pages`."""

    def __init__(
        self,
        parts: Sequence[tuple[Pages, list[int]]],
        pages: int,
        block_bytes: Mapping[int, int],
        states: StatePool | None = None,
        export_bytes: int = 0,
    ) -> None:
        """Each part comes with its blocks. `block_bytes` has every block's share of a page.

        Pages go to RAM through a buffer of `export_bytes`, or of one page.
        """
        self.export_bytes = export_bytes
        self._export = ExportThread()
        self._parts, self._block_bytes = parts, block_bytes
        self.states = states
        """The recurrent state of each sequence, if the model has any."""
        self.page_bytes = sum(block_bytes.values())
        self._users = [0] * pages
        self._free: list[int] = []
        self._open = 0
        self._resize(0)
        self._asked = self._resting = self._open

    @property
    def used_pages(self) -> int:
        return self._open - len(self._free)

    def most_sequences(self, wanted: int) -> int:
        """How many of `wanted` sequences can run together, each with its own recurrent state."""
        return min(wanted, self.states.most_sequences) if self.states else wanted

    def resumable(self, sequence: CachedSequence, length: int) -> int:
        """How many of a sequence's first `length` tokens a fork would have."""
        pool = self.states
        return pool.resumable(sequence.states, sequence.length, length) if pool else length

    def fork(self, sequence: CachedSequence | None, length: int) -> CachedSequence:
        """A sequence with the same start. The two share pages until one of them writes.

        In a recurrent model it ends at the last snapshot within `length`.
        """
        states = SequenceStates()
        if sequence and self.states:
            length = self.resumable(sequence, length)
            states = self.states.fork(sequence.states, length)
        pages = sequence.pages[: pages_for(length)] if sequence else []
        for page in pages:
            self._users[page] += 1
        return CachedSequence(pages, length, states)

    def own_pages(self, sequence: CachedSequence) -> int:
        """How many of a sequence's pages no other shares."""
        return sum(self._users[page] == 1 for page in sequence.pages)

    def shortfall(self, sequence: CachedSequence, rows: int) -> int:
        """The pages by which `reserve` would have to grow the cache."""
        new = max(pages_for(sequence.length + rows) - len(sequence.pages), 0)
        return max(new + self._shares_last_page(sequence) - len(self._free), 0)

    def can_grow(self, pages: int) -> bool:
        """Whether the plan has room for this many more open pages."""
        return self._open + pages <= len(self._users)

    def smaller_size(self, needed: int) -> int | None:
        """The pages to shrink to, if that is worth moving weights for."""
        pages = self._with_headroom(needed)
        is_worth_it = pages == self._resting < self._asked or pages < 0.7 * self._asked
        return pages if is_worth_it else None

    def shrink(self, pages: int, sequences: Iterable[CachedSequence]) -> None:
        """Move the pages of `sequences`, which are all there are, below `pages`."""
        moved: dict[int, int] = {}
        for sequence in sequences:
            for at, page in enumerate(sequence.pages):
                if page >= pages:
                    if page not in moved:
                        moved[page] = self._copy_of(page)
                        self._users[moved[page]] = 0
                    self._users[moved[page]] += 1
                    self._users[page] -= 1
                    sequence.pages[at] = moved[page]
        assert not any(self._users[pages:])
        self._free, self._open = sorted(page for page in self._free if page < pages), pages
        self._resize(pages)

    def reserve(self, sequence: CachedSequence, rows: int) -> None:
        """Give the sequence pages of its own for `rows` more rows."""
        if lacking := self.shortfall(sequence, rows):
            self._resize(self._with_headroom(self._open + lacking))
        if self._shares_last_page(sequence):
            partial = sequence.length // PAGE_TOKENS
            shared = sequence.pages[partial]
            sequence.pages[partial] = self._copy_of(shared)
            self._users[shared] -= 1
        while len(sequence.pages) * PAGE_TOKENS < sequence.length + rows:
            sequence.pages.append(self._take())

    def begin_pass(self, segments: Iterable[tuple[CachedSequence, int, int]]) -> None:
        """Prepare recurrent state for a pass, given each sequence's rows of chain and of tree."""
        if self.states:
            self.states.begin_pass(
                [(s.states, s.length, chain, tree) for s, chain, tree in segments]
            )

    def keep(self, sequence: CachedSequence, rows: Sequence[int]) -> None:
        """Extend the sequence by these rows of its last pass, which must form a path.

        A recurrent model that keeps only a part of the chain goes back to its last snapshot.
        """
        moves = [
            (*self._place(sequence, row), *self._place(sequence, kept))
            for kept, row in enumerate(rows)
            if row != kept
        ]
        if moves:
            for part, _ in self._parts:
                part.move_rows(moves)
        length = sequence.length + len(rows)
        if self.states:
            length = self.states.keep(sequence.states, sequence.length, rows)
        self._trim_pages(sequence, length)

    def trim(self, sequence: CachedSequence, length: int) -> None:
        """Forget everything from `length` on. Zero releases the sequence.

        A recurrent model goes back to its last snapshot within `length`.
        """
        if self.states and (not length or length != sequence.length or sequence.states.is_ahead):
            length = self.states.rewind(sequence.states, length)
        self._trim_pages(sequence, length)

    def export(self, sequence: CachedSequence, *, waits: bool = True) -> Iterator[Tensor]:
        """Copies in RAM of a sequence's pages, without whatever lies past its end.

        Unless it `waits`, the last copies may be read only after `finish_export`. The cache's pages
        are free at once.
        """
        pages = sequence.pages[: pages_for(sequence.length)]
        step = max(self.export_bytes // self.page_bytes, 1)
        for first in range(0, len(pages), step):
            these, tokens = pages[first : first + step], sequence.length - first * PAGE_TOKENS
            shares: dict[int, Tensor] = {}
            self.finish_export()
            for part, blocks in self._parts:
                shares |= zip(blocks, part.read_pages(these, tokens, step), strict=True)
            in_order = [shares[block] for block in self._block_bytes]
            yield from self._export.concatenate(in_order, waits=waits or first + step < len(pages))

    def finish_export(self) -> None:
        """Wait until every copy that `export` has given is filled."""
        self._export.finish()

    def restore(self, sequence: CachedSequence, pages: Iterable[Tensor], length: int) -> None:
        """Fill an empty sequence, for which `length` rows are reserved, from `export`."""
        self.finish_export()
        for target, page in zip(sequence.pages, pages, strict=False):
            sizes = [size // 2 for size in self._block_bytes.values()]
            shares = dict(zip(self._block_bytes, page.split(sizes), strict=True))
            for part, blocks in self._parts:
                part.write_page(target, [shares[block] for block in blocks])
        sequence.length = length

    def _trim_pages(self, sequence: CachedSequence, length: int) -> None:
        sequence.length = length
        while len(sequence.pages) > pages_for(length):
            page = sequence.pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                heapq.heappush(self._free, page)

    def _shares_last_page(self, sequence: CachedSequence) -> bool:
        partial = sequence.length // PAGE_TOKENS
        return partial < len(sequence.pages) and self._users[sequence.pages[partial]] > 1

    def _place(self, sequence: CachedSequence, row: int) -> tuple[int, int]:
        page, slot = divmod(sequence.length + row, PAGE_TOKENS)
        return sequence.pages[page], slot

    def _with_headroom(self, pages: int) -> int:
        """Growing stops the ring, so it is done in strides."""
        return min(max(pages + max(pages // 8, _LEAST_STRIDE), self._resting), len(self._users))

    def _resize(self, pages: int) -> None:
        given = min(len(self._users), *(part.make_room(pages) for part, _ in self._parts))
        self._free += range(self._open, given)
        self._open, self._asked = given, pages

    def _copy_of(self, page: int) -> int:
        copy = self._take()
        for part, _ in self._parts:
            part.copy_page(page, copy)
        return copy

    def _take(self) -> int:
        assert self._free, "the pass needs more cache than was planned"
        page = heapq.heappop(self._free)
        self._users[page] = 1
        return page
