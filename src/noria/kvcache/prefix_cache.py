"""Prefix caching: the keys and values of past conversations, so that no prompt is read twice.

They stay in the cache's pages while those are not needed, then move to RAM, then to `--cache-dir`.
A recurrent model resumes a prefix only where it has a snapshot of its state. A prefix serves only
requests with the adapter that it was read with.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from noria.kernels.pages import pages_for
from noria.kvcache.page_tables import CachedSequence, KVCache, common_prefix
from noria.kvcache.prefix_files import DamagedError, OnDisk, PrefixFiles
from noria.kvcache.state_pool import SequenceStates, State, existing, nearest

MOST_ENTRIES = 256
"""In the cache, and again in RAM."""
SHRINK_DELAY = 16
"""Passes that need much less cache than there is, before weights take its memory back."""
LONG_SHRINK_DELAY = 256
"""The same, if a conversation would be lost by that."""
SNAPSHOTS_IN_FILE = 5
"""A recurrent model's file gets its first snapshot and its latest ones."""
_Entry = TypeVar("_Entry")


@dataclass(eq=False)
class Paged:
    """A prefix that is still in the KV cache's pages."""

    tokens: NDArray[np.int32]
    sequence: CachedSequence
    adapter: str | None

    @property
    def snapshots(self) -> dict[int, State]:
        return self.sequence.states.snapshots


@dataclass(eq=False)
class InRam:
    """A prefix whose pages have been copied to RAM."""

    tokens: NDArray[np.int32]
    pages: list[Tensor]
    snapshots: dict[int, State]
    adapter: str | None


def best_match(
    entries: Iterable[tuple[_Entry, NDArray[np.int32]]], wanted: NDArray[np.int32]
) -> tuple[_Entry | None, int]:
    """The first entry whose tokens share the longest start with `wanted`, and that length."""
    best, length = None, 0
    for entry, tokens in entries:
        may_be_longer = length < min(len(tokens), len(wanted)) and tokens[length] == wanted[length]
        if may_be_longer and (common := common_prefix(tokens, wanted)) > length:
            best, length = entry, common
    return best, length


class PrefixCache:
    """Stored prefixes in three tiers, each of which evicts its least recently used one first."""

    def __init__(
        self, cache: KVCache, ram_bytes: int, files: Mapping[str | None, PrefixFiles]
    ) -> None:
        """`files` are those of `--cache-dir` by adapter, or empty."""
        ram_bytes = max(ram_bytes - cache.export_bytes, 0)
        if pool := cache.states:  # Snapshots get half of the RAM.
            states = ram_bytes // 2 // pool.state_bytes
            pool.use_ram(states, is_buffered=cache.export_bytes > 0)
            ram_bytes -= states * pool.state_bytes
        self._cache, self._ram_pages, self._files = cache, ram_bytes // cache.page_bytes, files
        self._paged: list[Paged] = []
        self._in_ram: list[InRam] = []
        self._oversized_for = 0

    def resume(
        self, wanted: NDArray[np.int32], known: int, adapter: str | None
    ) -> CachedSequence | None:
        """A new sequence with the longest stored start of `wanted`, if that is beyond `known`."""
        find = self._best_snapshot if self._cache.states else self._best
        best, length = find(wanted, adapter)
        if not best or length <= known:
            return None
        if isinstance(best, Paged):
            self._paged.remove(best)
            self._paged.append(best)
            return self._cache.fork(best.sequence, length)
        try:
            return self._restore(best, length)
        except DamagedError:
            assert not isinstance(best, InRam)
            self._files[adapter].drop(best)
            return self.resume(wanted, known, adapter)

    def longest_match(self, wanted: NDArray[np.int32], adapter: str | None) -> int:
        """The most tokens with which both `wanted` and a stored prefix start."""
        return self._best(wanted, adapter)[1]

    def store(self, tokens: Sequence[int], sequence: CachedSequence, adapter: str | None) -> None:
        """Take over a sequence that holds the start of `tokens`."""
        self._cache.trim(sequence, sequence.length)
        entry = Paged(np.array(tokens[: sequence.length], np.int32), sequence, adapter)
        if pool := self._cache.states:
            pool.park(sequence.states, sequence.length)
            earlier: list[Paged | InRam] = [*self._in_ram, *self._paged]
            for each in (each for each in earlier if _extends(entry, each)):
                sequence.states.snapshots = existing(each.snapshots) | existing(entry.snapshots)
        for other in [each for each in self._paged if _extends(entry, each)]:
            self._paged.remove(other)
            self._cache.trim(other.sequence, 0)
        self._in_ram = [each for each in self._in_ram if not _extends(entry, each)]
        if sequence.length:
            self._paged.append(entry)
        if len(self._paged) > MOST_ENTRIES:
            self._evict(self._paged[0])

    def reserve(self, sequence: CachedSequence, rows: int) -> None:
        """As `KVCache.reserve`, at the cost of old entries before that of weights."""
        while lacking := self._cache.shortfall(sequence, rows):
            must = not self._cache.can_grow(lacking)
            entry = next((e for e in self._paged if must or not self._is_worth_weights(e)), None)
            if not entry:
                break
            self._evict(entry)
        self._cache.reserve(sequence, rows)

    def shrink_if_idle(self, needed: int, live: Iterable[CachedSequence]) -> None:
        """Give weights memory that has long been spare. `live` sequences need `needed` pages."""
        pages = self._cache.smaller_size(needed)
        if not pages:
            self._oversized_for = 0
            return
        self._oversized_for += 1
        delay = SHRINK_DELAY if all(map(self._can_move, self._paged[-2:])) else LONG_SHRINK_DELAY
        if self._oversized_for > delay:
            while self._paged and self._cache.used_pages > pages:
                self._evict(self._paged[0])
            self._cache.shrink(pages, [*live, *(entry.sequence for entry in self._paged)])

    def forget_pages(self) -> None:
        """Drop the prefixes in the KV cache, whose contents have been lost."""
        while self._paged:
            self._cache.trim(self._paged.pop().sequence, 0)

    def close(self) -> None:
        """Write what is in memory to `--cache-dir`."""
        for entry in self._in_ram:
            self._write(entry, entry.pages)
        for paged in self._paged:
            self._write(paged, self._cache.export(paged.sequence))
        self._paged, self._in_ram = [], []

    def _entries(self, adapter: str | None) -> list[Paged | InRam | OnDisk]:
        """The nearest first, since that wins among equals."""
        in_memory: list[Paged | InRam] = [*reversed(self._paged), *self._in_ram]
        on_disk = self._files[adapter].entries if self._files else []
        return [*(each for each in in_memory if each.adapter == adapter), *on_disk]

    def _best(
        self, wanted: NDArray[np.int32], adapter: str | None
    ) -> tuple[Paged | InRam | OnDisk | None, int]:
        return best_match(((entry, entry.tokens) for entry in self._entries(adapter)), wanted)

    def _best_snapshot(
        self, wanted: NDArray[np.int32], adapter: str | None
    ) -> tuple[Paged | InRam | OnDisk | None, int]:
        def usable(entry: Paged | InRam | OnDisk) -> int:
            held = entry.positions if isinstance(entry, OnDisk) else existing(entry.snapshots)
            return nearest(held, common_prefix(entry.tokens, wanted))

        best = max(self._entries(adapter), key=usable, default=None)
        return best, usable(best) if best else 0

    def _restore(self, entry: InRam | OnDisk, length: int) -> CachedSequence:
        sequence, pool = CachedSequence(), self._cache.states
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._cache.trim, sequence, 0)
            if pool and isinstance(entry, InRam):
                sequence.states = pool.fork(SequenceStates(None, entry.snapshots), length)
            elif pool and isinstance(entry, OnDisk):
                read = {length: pool.snapshot_of(entry.state(length))}
                sequence.states = pool.fork(SequenceStates(None, read), length)
            self.reserve(sequence, length)
            pages = entry.pages if isinstance(entry, InRam) else entry.pages()
            self._cache.restore(sequence, pages, length)
            on_failure.pop_all()
        return sequence

    def _can_move(self, entry: Paged) -> bool:
        return bool(self._files) or len(entry.sequence.pages) <= self._ram_pages

    def _is_worth_weights(self, entry: Paged) -> bool:
        """Evicting it would free little, or would lose one of the latest conversations."""
        is_shared = 2 * self._cache.own_pages(entry.sequence) < len(entry.sequence.pages)
        return is_shared or (entry in self._paged[-2:] and not self._can_move(entry))

    def _evict(self, entry: Paged) -> None:
        self._paged.remove(entry)
        try:
            count = pages_for(len(entry.tokens))
            if count > self._ram_pages:
                self._write(entry, self._cache.export(entry.sequence))
                return
            while len(self._in_ram) >= MOST_ENTRIES or self._pages_in_ram + count > self._ram_pages:
                oldest = self._in_ram.pop(0)
                self._write(oldest, oldest.pages)
            pages = list(self._cache.export(entry.sequence, waits=False))
            snapshots = existing(entry.snapshots)
            self._in_ram.append(InRam(entry.tokens, pages, snapshots, entry.adapter))
        finally:
            self._cache.trim(entry.sequence, 0)

    @property
    def _pages_in_ram(self) -> int:
        return sum(len(entry.pages) for entry in self._in_ram)

    def _write(self, entry: Paged | InRam, pages: Iterable[Tensor]) -> None:
        if not (files := self._files.get(entry.adapter)):
            return
        self._cache.finish_export()
        if not (pool := self._cache.states):
            files.write(entry.tokens, pages)
        elif held := sorted(existing(entry.snapshots)):
            positions = sorted({held[0], *held[1 - SNAPSHOTS_IN_FILE :]})
            states = (pool.read(entry.snapshots[position]) for position in positions)
            files.write(entry.tokens, pages, positions, states)


def _extends(entry: Paged, other: Paged | InRam) -> bool:
    is_alike = entry.adapter == other.adapter
    return is_alike and common_prefix(entry.tokens, other.tokens) == len(other.tokens)
