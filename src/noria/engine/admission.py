"""Which requests hold the cache in the next pass, and what each takes over from another."""

from collections.abc import Iterator, Sequence

import numpy as np

from noria.engine.row_budget import admitted
from noria.engine.snapshots import NEAR, snapshot_positions
from noria.engine.state import RequestState
from noria.kernels.pages import PAGE_TOKENS
from noria.kvcache.page_tables import KVCache
from noria.kvcache.prefix_cache import PrefixCache, best_match
from noria.planning.capacity import Capacity


def page_needs(running: Sequence[RequestState]) -> Iterator[int]:
    """The pages that each request needs. A full page that several share counts for the oldest."""
    if len(running) == 1:  # The sets below grow with the context.
        yield running[0].pages
        return
    seen: set[int] = set()
    for request in running:
        assert request.sequence
        full = set(request.sequence.pages[: request.sequence.length // PAGE_TOKENS])
        yield request.pages - len(full & seen)
        seen |= full


class Admission:
    """Decides which requests run, and preempts the youngest when the KV cache is full."""

    def __init__(self, capacity: Capacity, cache: KVCache, prefixes: PrefixCache) -> None:
        self._capacity, self._cache, self._prefixes = capacity, cache, prefixes
        most = min(capacity.sequences + capacity.extra_sequences, capacity.pass_rows)
        self._most = cache.most_sequences(most)

    def preempted(self, requests: Sequence[RequestState]) -> list[RequestState]:
        """The running requests that no longer fit the KV cache."""
        running = [request for request in requests if request.sequence]
        if sum(request.pages for request in running) <= self._capacity.pages:
            return []
        return running[admitted(list(page_needs(running)), self._capacity.pages) :]

    def admit(self, requests: Sequence[RequestState]) -> None:
        """Give sequences to those that wait, oldest first, while there is room."""
        running = [request for request in requests if request.sequence]
        if len(running) in (len(requests), self._most):
            return
        room = self._capacity.pages - sum(page_needs(running))
        unread = sum(request.unread for request in running)
        for request in (each for each in requests if not each.sequence):
            if len(running) == self._most:
                return
            wanted = request.ids[: request.answer.next_position]
            alike = ((each, each.ids) for each in running if each.adapter == request.adapter)
            leader, common = best_match(alike, wanted)
            source = leader.sequence if leader else None
            ready = min(common, source.length) if source else 0
            # Another is about to read the same start. Waiting pays once rows stop being free.
            is_crowded = unread + len(wanted) > self._capacity.chunk_rows // 8
            if common - ready >= PAGE_TOKENS and is_crowded:
                assert source
                if not any(common - NEAR < at <= common for at in source.states.wanted):
                    source.states.wanted.insert(0, common)
                continue
            ready = self._cache.resumable(source, ready) if source else 0
            shared = ready // PAGE_TOKENS
            if request.pages - shared > room:
                return
            has_room = request.pages <= room
            known = self._prefixes.resume(wanted, ready, request.adapter) if has_room else None
            request.sequence = known or self._cache.fork(source, ready)
            if self._cache.states:
                stored = self._prefixes.longest_match(wanted, request.adapter)
                self._plan_snapshots(request, max(common, stored))
            if not request.has_begun:
                request.answer.stats.cached_tokens = request.sequence.length
            running.append(request)
            room, unread = room - request.pages + (0 if known else shared), unread + request.unread

    def _plan_snapshots(self, request: RequestState, shared: int) -> None:
        """A message ends with a token that would end an answer."""
        assert request.sequence
        ids = request.ids[: len(request.answer.prompt)]
        ends = np.flatnonzero(np.isin(ids, list(request.answer.end_tokens))) + 1
        request.sequence.states.wanted = snapshot_positions(
            len(ids), ends.tolist(), request.sequence.length, shared
        )
