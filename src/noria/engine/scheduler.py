"""Continuous batching: each step drafts, verifies and accepts for all live requests at once."""

import time
from collections import Counter, deque
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from noria.base.errors import NoriaError, StageLostError
from noria.base.progress import Advance, Progress
from noria.engine.admission import Admission, page_needs
from noria.engine.pass_logits import PassLogits
from noria.engine.results import Stats, Status
from noria.engine.row_budget import share_rows
from noria.engine.state import RequestState
from noria.kernels.interface import PAGE_TOKENS
from noria.kernels.pages import pages_for
from noria.kvcache.prefix_cache import PrefixCache
from noria.model.passes import MAX_DEPTH, Segment
from noria.model.transformer import Transformer
from noria.moe.eviction import HITS, USES
from noria.planning.capacity import SHARED_PASS_CHUNKS
from noria.planning.placement import Tier
from noria.speculative.drafter import DraftRequest, Observation, ObservedSegment
from noria.speculative.expert_time import ExpertCounts
from noria.speculative.speculator import Speculator
from noria.speculative.tree import TokenTree, walk

LONG_PROMPT = 64
MOST_LOSSES = 3
"""Passes in a row that lose a stage, after which their requests fail."""


class ScheduledRows(NamedTuple):
    """A request's rows in a pass. The last of the chain is the root of its tree, if it has one."""

    request: RequestState
    segment: Segment
    tree: TokenTree | None

    @property
    def needed_rows(self) -> range:
        """The rows of the chain whose logits are needed: those to score, and the tree's root."""
        first = self.request.answer.next_position - self.segment.sequence.length
        return range(first, self.segment.chain_length)


class Scheduler:
    """Runs the passes that requests share. Any thread may append to `arrivals`; one runs steps."""

    def __init__(
        self,
        model: Transformer,
        speculator: Speculator | None,
        prefixes: PrefixCache,
        progress: Progress,
    ) -> None:
        self.arrivals: deque[RequestState] = deque()
        self.requests: list[RequestState] = []
        """Oldest first."""
        self.totals = Status()
        self._model, self._capacity = model, model.plan.capacity
        self._speculator, self._prefixes, self._progress = speculator, prefixes, progress
        self._admission = Admission(self._capacity, model.cache, prefixes)
        self._losses = 0

    def step(self) -> None:
        """Run one pass. Its failure fails all in it; one in a request's own tokens, only that."""
        try:
            if running := self._admit():
                self._run(running)
            self._losses = 0
        except BaseException as error:
            if isinstance(error, StageLostError) and self._start_again():
                return
            cause = error if isinstance(error, Exception) else NoriaError("it was interrupted.")
            self.totals.failed_passes += 1
            self.totals.last_failure = (
                str(cause) if isinstance(cause, NoriaError) else "see the log."
            )
            for request in [each for each in self.requests if each.sequence] or self.requests[:1]:
                self._finish(request, cause, is_sound=False)
            if cause is not error:
                raise

    def finish_all(self, error: Exception) -> None:
        """End every request, running or waiting, with this error."""
        for request in [*self._with_arrivals()]:
            self._finish(request, error)

    def _start_again(self) -> bool:
        """The kept tokens are the checkpoint: each request reads its own again, and goes on."""
        self._prefixes.forget_pages()
        self._losses += 1
        if self._losses == MOST_LOSSES:
            self._losses = 0
            return False
        for request in self.requests:
            self._release(request, is_sound=False)
        return True

    def _with_arrivals(self) -> list[RequestState]:
        while self.arrivals:
            self.requests.append(self.arrivals.popleft())
        return self.requests

    def _admit(self) -> list[RequestState]:
        for request in [each for each in self._with_arrivals() if each.is_cancelled]:
            self._finish(request, CancelledError())
        for request in self._admission.preempted(self.requests):
            self._release(request, is_sound=True)
        self._admission.admit(self.requests)
        return [request for request in self.requests if request.sequence]

    def _run(self, running: list[RequestState]) -> None:
        start, traffic = time.perf_counter(), self._model.traffic
        traffic.clear()
        needed = sum(page_needs(running))
        shares = self._schedule(running, self._capacity.pages - needed)
        segments = [share.segment for share in shares]
        drafted = time.perf_counter()

        needed += sum(pages_for(len(segment.parents)) for segment in segments)
        self._prefixes.shrink_if_idle(needed, [segment.sequence for segment in segments])
        for segment in segments:
            self._prefixes.reserve(segment.sequence, len(segment.tokens))
        ready = time.perf_counter()
        hidden_states = self._forward(shares)
        # A GPU is busy from here to the first draw, so what can wait until now costs no time.
        firsts = list(accumulate((len(segment.tokens) for segment in segments), initial=0))
        rows = firsts[-1]
        had_begun = [request.has_begun for request in running]
        placed = list(zip(shares, firsts, strict=False))
        roots = [first + row for share, first in placed for row in share.needed_rows]
        logits = PassLogits(self._model, roots, rows)
        observed = []
        for share, first in placed:
            try:
                observed.append(self._accept(share, logits, first))
            except Exception as error:
                self._finish(share.request, error, is_sound=False)
        self._model.plan.device.synchronize()
        checked = time.perf_counter()

        if self._speculator:
            experts = ExpertCounts(traffic[USES], traffic[USES] - traffic[HITS])
            observation = Observation(
                observed, self._model.head, hidden_states, self._model.is_streaming, experts
            )
            self._speculator.observe(
                observation, rows, checked - ready, self._model.arithmetic_seconds
            )
        end = time.perf_counter()
        for (request, segment, _), is_answering in zip(shares, had_begun, strict=True):
            stats = request.answer.stats
            _count(stats, traffic)
            if is_answering:
                stats.passes += 1
                stats.drafted_tokens += len(segment.parents)
                stats.pass_s += checked - drafted
                stats.draft_s += drafted - start + end - checked
            else:
                stats.prefill_s += end - start
            if request.answer.finish_reason and not request.is_over:
                self._finish(request)
        self.totals.passes += 1
        self.totals.failed_passes = 0
        self.totals.busy_s += end - start
        _count(self.totals, traffic)

    def _schedule(self, running: list[RequestState], spare_pages: int) -> list[ScheduledRows]:
        capacity, sequences = self._capacity, [each.sequence for each in running if each.sequence]
        unread = [request.unread for request in running]
        most = capacity.pass_rows
        if capacity.sequences > 1:
            most = min(most, SHARED_PASS_CHUNKS * capacity.chunk_rows)
        counts = share_rows(unread, most, min(capacity.chunk_rows + len(running), most))
        answering = [r for r, n in zip(running, unread, strict=True) if n == 1 and r.has_begun]
        trees = self._draft(answering, spare_pages, sum(counts))
        shares = []
        for request, sequence, count in zip(running, sequences, counts, strict=True):
            end = sequence.length + count
            tree = trees.get(request) or TokenTree(request.tokens[end - 1])
            tokens = request.tokens[sequence.length : end] + tree.tokens[1:]
            parents = [parent - 1 for parent in tree.parents[1:]]
            segment = Segment(sequence, tokens, parents, request.adapter)
            shares.append(
                ScheduledRows(request, segment, tree if end == len(request.tokens) else None)
            )
        return shares

    def _draft(
        self, answering: list[RequestState], spare_pages: int, rows: int
    ) -> dict[RequestState, TokenTree]:
        if not self._speculator or not answering:
            return {}
        # Trees lie in pages that no request needs yet.
        spare_pages //= len(answering)
        wanted = []
        for request in answering:
            end = min((request.pages + spare_pages) * PAGE_TOKENS, self._capacity.context)
            depth = min(request.answer.tokens_left - 1, MAX_DEPTH)
            wanted.append(DraftRequest(request.answer.sampler, end - len(request.tokens), depth))
        return dict(zip(answering, self._speculator.propose(wanted, rows), strict=True))

    def _forward(self, shares: list[ScheduledRows]) -> dict[int, Tensor]:
        """Run the target, and return the hidden states that drafters have asked for."""
        states: dict[int, Tensor] = {}

        def keep(layer: int, x: Tensor) -> None:
            states[layer] = x.clone()

        segments = [share.segment for share in shares]
        layers = self._speculator.hidden_layers if self._speculator else ()
        hooks = {layer: partial(keep, layer) for layer in layers}
        if (longest := max(each.chain_length for each in segments)) <= LONG_PROMPT:
            self._model.forward(segments, None, hooks)
            return states
        label, steps = f"Reading {longest:,} tokens", len(self._model.config.blocks)
        is_shown = self._capacity.sequences == 1
        with self._progress(label, steps, "steps") if is_shown else nullcontext() as bar:
            self._model.forward(segments, _prefill_tracker(shares, steps, bar), hooks)
        return states

    def _accept(self, share: ScheduledRows, logits: PassLogits, first_row: int) -> ObservedSegment:
        """Walk the request's tree with its own sampler, and keep the rows on that path."""
        request, segment, tree = share
        answer, root = request.answer, segment.chain_length - 1
        kept, had_begun = list(range(root if tree else root + 1)), request.has_begun
        unscored = share.needed_rows[: -1 if tree else None]
        while unscored:
            block = logits.from_row(first_row + unscored[0])[: len(unscored)]
            answer.score(block)
            unscored = unscored[len(block) :]
        if tree and not answer.finish_reason:
            steps = walk(tree, partial(logits.of_node, tree, first_row + root), answer.sampler)
            for node, token in steps:
                kept.append(root + node)
                answer.take(token)
                self.totals.generated_tokens += 1
                if answer.finish_reason:
                    break
            self.totals.decoding_steps += 1
        position = segment.sequence.length
        self._model.cache.keep(segment.sequence, kept)
        if request.has_begun and not had_begun:
            self.totals.prompt_tokens += len(answer.prompt)
            self.totals.cached_tokens += answer.stats.cached_tokens
        if event := answer.next_event():
            request.emit(event)
        return ObservedSegment(
            answer.sampler, first_row, position, segment.tokens, segment.parents, kept
        )

    def _release(self, request: RequestState, *, is_sound: bool) -> None:
        sequence, request.sequence = request.sequence, None
        request.ids = np.array(request.tokens, np.int32)
        if self._speculator:
            self._speculator.release(request.answer.sampler)
        if sequence and is_sound:
            self._prefixes.store(request.tokens, sequence, request.adapter)
        elif sequence:
            self._model.cache.trim(sequence, 0)

    def _finish(
        self, request: RequestState, error: Exception | None = None, *, is_sound: bool = True
    ) -> None:
        self.requests.remove(request)
        try:
            self._release(request, is_sound=is_sound)
        finally:
            request.finish(error)


def _prefill_tracker(shares: list[ScheduledRows], blocks: int, bar: Advance | None) -> Advance:
    """A callback for a pass's finished blocks, which moves each request's `read_estimate`."""
    for request, segment, _ in shares:
        request.read_estimate = segment.sequence.length

    def advance(done: int) -> None:
        for request, segment, _ in shares:
            request.read_estimate += segment.chain_length * done / blocks
        if bar:
            bar(done)

    return advance


def _count(counts: Stats | Status, traffic: Counter[str]) -> None:
    counts.bytes_from_ram += traffic[Tier.RAM]
    counts.bytes_from_disk += traffic[Tier.DISK]
    counts.expert_uses += traffic[USES]
    counts.expert_hits += traffic[HITS]
