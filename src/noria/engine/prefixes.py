"""Keys and values of past conversations, so that no prompt is read twice.

They stay in the cache's pages while those are not needed, then move to RAM, then to `--cache-dir`.
"""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from noria.engine.prefix_files import DamagedError, OnDisk, PrefixFiles
from noria.model.cache import Cache, CachedSequence, common_prefix, pages_for

MOST_ENTRIES = 256
"""In the cache, and again in RAM."""


@dataclass(eq=False)
class Paged:
    tokens: NDArray[np.int32]
    sequence: CachedSequence


@dataclass(eq=False)
class InRam:
    tokens: NDArray[np.int32]
    pages: list[Tensor]


class Prefixes:
    """Each list has the least recently used entry first."""

    def __init__(self, cache: Cache, ram_bytes: int, files: PrefixFiles | None) -> None:
        self._cache, self._ram_pages, self._files = cache, ram_bytes // cache.page_bytes, files
        self._paged: list[Paged] = []
        self._in_ram: list[InRam] = []

    def resume(
        self, tokens: Sequence[int], live: Iterable[tuple[Sequence[int], CachedSequence]] = ()
    ) -> CachedSequence:
        """A new sequence that holds the longest known start of `tokens`."""
        wanted = np.array(tokens, np.int32)
        paged = [*self._paged, *(Paged(np.array(t[: s.length], np.int32), s) for t, s in live)]
        # Of two that are equally long, the nearer wins.
        on_disk = self._files.entries if self._files else []
        entries: list[Paged | InRam | OnDisk] = [*reversed(paged), *self._in_ram, *on_disk]
        best = max(entries, key=lambda entry: common_prefix(entry.tokens, wanted), default=None)
        length = common_prefix(best.tokens, wanted) if best else 0
        if not best or not length:
            return CachedSequence()
        if isinstance(best, Paged):
            if best in self._paged:
                self._paged.remove(best)
                self._paged.append(best)
            sequence = self._cache.fork(best.sequence)
            self._cache.trim(sequence, length)
            return sequence
        try:
            return self._restore(best.pages if isinstance(best, InRam) else best.pages(), length)
        except DamagedError:
            assert self._files and not isinstance(best, InRam)
            self._files.drop(best)
            return self.resume(tokens, live)

    def store(self, tokens: Sequence[int], sequence: CachedSequence) -> None:
        """Take over a sequence that holds the start of `tokens`."""
        self._cache.trim(sequence, sequence.length)
        entry = Paged(np.array(tokens[: sequence.length], np.int32), sequence)
        for other in [each for each in self._paged if _starts(entry.tokens, each.tokens)]:
            self._paged.remove(other)
            self._cache.trim(other.sequence, 0)
        self._in_ram = [each for each in self._in_ram if not _starts(entry.tokens, each.tokens)]
        if sequence.length:
            self._paged.append(entry)
        if len(self._paged) > MOST_ENTRIES:
            self._evict()

    def reserve(self, sequence: CachedSequence, rows: int) -> None:
        """As `Cache.reserve`, at the cost of the entries that were used longest ago."""
        while self._paged and self._cache.shortfall(sequence, rows):
            self._evict()
        self._cache.reserve(sequence, rows)

    def close(self) -> None:
        """Write what is in memory to `--cache-dir`."""
        for entry in self._in_ram:
            self._write(entry.tokens, entry.pages)
        for paged in self._paged:
            self._write(paged.tokens, self._cache.export(paged.sequence))
        self._paged, self._in_ram = [], []

    def _restore(self, pages: Iterable[Tensor], length: int) -> CachedSequence:
        sequence = CachedSequence()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._cache.trim, sequence, 0)
            self.reserve(sequence, length)
            self._cache.restore(sequence, pages, length)
            on_failure.pop_all()
        return sequence

    def _evict(self) -> None:
        entry = self._paged.pop(0)
        try:
            pages, count = self._cache.export(entry.sequence), pages_for(len(entry.tokens))
            if count > self._ram_pages:
                self._write(entry.tokens, pages)
                return
            while len(self._in_ram) >= MOST_ENTRIES or self._pages_in_ram + count > self._ram_pages:
                oldest = self._in_ram.pop(0)
                self._write(oldest.tokens, oldest.pages)
            self._in_ram.append(InRam(entry.tokens, list(pages)))
        finally:
            self._cache.trim(entry.sequence, 0)

    @property
    def _pages_in_ram(self) -> int:
        return sum(len(entry.pages) for entry in self._in_ram)

    def _write(self, tokens: NDArray[np.int32], pages: Iterable[Tensor]) -> None:
        if self._files:
            self._files.write(tokens, pages)


def _starts(tokens: NDArray[np.int32], start: NDArray[np.int32]) -> bool:
    return common_prefix(tokens, start) == len(start)
