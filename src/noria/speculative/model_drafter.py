"""Drafting with a smaller model of the same vocabulary."""

import itertools
import time
import weakref
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from noria.base.options import Sampling
from noria.kernels.graphs import GraphCache
from noria.kernels.pages import PAGE_TOKENS
from noria.kvcache.page_tables import CachedSequence
from noria.model.passes import Segment
from noria.model.transformer import Transformer
from noria.planning.forecasts import pass_seconds
from noria.planning.plan import Plan
from noria.planning.rates import typical_rates
from noria.planning.trees import TreeShape
from noria.sampling.sampler import Sampler
from noria.speculative.acceptance import AcceptanceStats
from noria.speculative.constraints import DraftConstraints
from noria.speculative.draft_sequence import DraftSequence
from noria.speculative.drafter import DraftCost, Drafter, DraftRequest, Observation, TargetTimes
from noria.speculative.timings import Timings
from noria.speculative.tree import TokenTree
from noria.speculative.tree_builder import Root, TreeBuilder

TRIAL_TOKENS = 24
"""Where rows are not free, a draft that has never been right reads only this many."""
HOT_TEMPERATURE = 1.0
"""A request above this says little about a draft, so its misses are counted apart."""
_LEVELS_BETWEEN_WAITS = 3
_REWRITTEN_TOKENS = 16
"""The next turn may change a prompt's end, so a recurrent draft takes a snapshot before that."""


class ModelDrafter(Drafter):
    """A draft model, which grows the trees of all requests in the same passes. It owns `model`."""

    follows_grammar = True
    _last_rows = 2
    """A sequence's unread tokens that share a pass with the other roots. Earlier ones go first."""
    _warm_up_prompts: Sequence[list[int]] = ([0], [1, 1])

    def __init__(self, model: Transformer, target: Plan) -> None:
        self.model, self.acceptance = model, AcceptanceStats()
        self._capacity, self._close = model.plan.capacity, weakref.finalize(self, model.close)
        self._size = model.plan.layout.bytes_per_pass / target.layout.bytes_per_pass
        self._reading_size = self._size
        """Its time for a long text, as a share of the target's."""
        vocabulary = min(model.config.vocabulary_size, target.checkpoint.config.vocabulary_size)
        self._builder = TreeBuilder(
            self._capacity, vocabulary, model.device, model.lead.backend.tree_kernels
        )
        self._constraints = DraftConstraints(self._capacity, vocabulary, model.device)
        self._hot_acceptance = AcceptanceStats()
        self._graphs = GraphCache(partial(model.lead.backend.capture, torch_ops=True))
        self._sequences: dict[Sampler, DraftSequence] = {}
        self._last: DraftSequence | None = None
        """The latest request to end, whose cache may serve the next turn of its conversation."""
        self._level_times, self._is_on_trial = Timings(), False

    @property
    def is_useless(self) -> bool:
        return self.acceptance.is_hopeless

    def warm_up(self, widths: Iterable[int]) -> None:
        """Capture the CUDA graphs for these widths, so that no answer or timing includes that."""
        for width, prompt in itertools.product(widths, self._warm_up_prompts):
            request = DraftRequest(self._stand_in(prompt), 1, 2)
            self.propose([request], TreeShape(1, 2, width))
            self.release(request.sampler)
        self._level_times = Timings()

    def cost(self, requests: Sequence[DraftRequest], target: TargetTimes) -> DraftCost:
        is_unproven = self.acceptance.is_unproven and self._hot_acceptance.is_unproven
        self._is_on_trial = is_unproven and not target.is_streamed
        sequences, plan = self._admit(requests), self.model.plan

        def level_seconds(width: int) -> float:
            rows = min(width * len(sequences), self._capacity.logit_rows)
            if self._level_times:
                return self._level_times(rows)
            if target.is_streamed:  # The target's time is then no guide to the draft's.
                return pass_seconds(plan, typical_rates(plan.device), rows)
            return self._size * target(rows)

        if not sequences:
            return DraftCost(lambda width: 0.0, miss_rate=1.0)
        backlog = sum(each.backlog for each in sequences if each.backlog > self._last_rows)
        miss_rate = sum(each.acceptance.miss_rate for each in sequences) / len(sequences)
        catch_up_seconds = self._reading_size * target(backlog) if backlog else 0
        return DraftCost(level_seconds, miss_rate, catch_up_seconds)

    def propose(self, requests: Sequence[DraftRequest], shape: TreeShape) -> list[TokenTree]:
        if sequences := self._admit(requests):
            shape = TreeShape(1, 1, 1) if self._is_on_trial else shape
            self._grow(sequences, shape)
        trees = []
        for sampler, nodes, _ in requests:
            sequence, root = self._sequences.get(sampler), sampler.tokens[-1]
            found = sequence and sequence.candidates
            trees.append(
                found.likeliest(root, min(nodes, shape.nodes)) if found else TokenTree(root)
            )
        return trees

    def observe(self, observation: Observation) -> None:
        for sequence in self._sequences.values():
            candidates, sequence.candidates = sequence.candidates, None
            if candidates:
                # The newest token is always read afresh, since the next tree needs its logits.
                path = sequence.verify(candidates)[: sequence.backlog - 1]
                self.model.cache.keep(sequence.cached, path)
            else:
                sequence.acceptance.fade()

    def release(self, sampler: Sampler) -> None:
        if sequence := self._sequences.pop(sampler, None):
            self.model.cache.trim(sequence.cached, 0 if self._sequences else sequence.cached.length)
            self._last = sequence
            sequence.acceptance.end_request()

    def close(self) -> None:
        if self._close.alive:
            self._close()
            del self.model, self._builder, self._constraints, self._graphs
            self._sequences, self._last = {}, None

    def _stand_in(self, prompt: list[int]) -> Sampler:
        """A request to warm up with."""
        return Sampler(Sampling(seed=0), prompt)

    def _new_sequence(self, sampler: Sampler, acceptance: AcceptanceStats) -> DraftSequence:
        return DraftSequence(sampler, CachedSequence(), acceptance)

    def _admit(self, requests: Sequence[DraftRequest]) -> list[DraftSequence]:
        """The sequences of the requests that there is room for. Each gets an even share."""
        capacity, cache, known = self._capacity, self.model.cache, self._sequences
        pages = (capacity.cache_tokens - capacity.tree_rows) // PAGE_TOKENS
        for sampler, *_ in requests:
            if sampler not in known and len(known) < min(capacity.sequences, pages):
                is_hot = sampler.settings.temp > HOT_TEMPERATURE
                acceptance = self._hot_acceptance if is_hot else self.acceptance
                new = known[sampler] = self._new_sequence(sampler, acceptance)
                if self._last:
                    cache.trim(self._last.cached, new.reusable(self._last))
                    new.cached, self._last = self._last.cached, None
                new.cached.states.wanted = [len(sampler.tokens) - _REWRITTEN_TOKENS]
        window = min(pages // max(len(known), 1) * PAGE_TOKENS, capacity.context)
        for sequence in known.values():
            if sequence.fit(min(window, TRIAL_TOKENS) if self._is_on_trial else window):
                cache.trim(sequence.cached, 0)
        admitted = (known[each.sampler] for each in requests if each.sampler in known)
        return [each for each in admitted if each.backlog]

    def _grow(self, sequences: Sequence[DraftSequence], shape: TreeShape) -> None:
        model, builder, trees = self.model, self._builder, len(sequences)
        width = min(shape.width, self._capacity.logit_rows // trees)
        most_levels = min(shape.levels, 1 + builder.room(trees) // width)
        self._catch_up(sequences)
        start = time.perf_counter()
        self._read_roots(sequences)
        for each in sequences:
            model.cache.reserve(each.cached, (most_levels - 1) * width)
        model.cache.begin_pass((each.cached, 0, builder.room(trees)) for each in sequences)
        builder.start(
            [Root(s.cached, s.sampler, s.acceptance.temperature) for s in sequences], width
        )
        is_constrained = self._constraints.start([each.sampler for each in sequences])

        def offer(logits: Tensor) -> None:
            if is_constrained:
                self._constraints.apply(logits)
            builder.offer(logits)

        self._graphs.run(
            ("offer", trees, 1, is_constrained), partial(offer, self._level_logits(trees))
        )
        levels, interval = 1, 1 if model.plan.device.is_synchronous else _LEVELS_BETWEEN_WAITS
        while levels < most_levels:
            may_stop = shape.least_chance and levels % interval == 0
            if may_stop and builder.promise(width, shape.nodes) < shape.least_chance:
                break
            self._graphs.run(("take", trees, width), partial(builder.take, width))
            latest = builder.latest(width) if self._constraints.has_grammar else None
            self._run_level(trees, width)
            logits = self._level_logits(trees * width)
            if latest:  # The host computes the masks while the device runs the draft.
                self._constraints.advance(*latest)
            self._graphs.run(("offer", trees, width, is_constrained), partial(offer, logits))
            levels += 1
        for each, found in zip(sequences, builder.finish(1 + (levels - 1) * width), strict=True):
            each.candidates = found
        self._level_times.record(trees * width, (time.perf_counter() - start) / levels)

    def _run_level(self, trees: int, width: int) -> None:
        """Run the draft on the rows that the builder has just taken."""
        self.model.lead.forward_on_device(*self._builder.level(width))

    def _level_logits(self, rows: int) -> Tensor:
        """The logits of the roots, or of the level that has just been run."""
        return self.model.head(0, rows)

    def _catch_up(self, sequences: Sequence[DraftSequence]) -> None:
        """Read long backlogs up to their last token, in passes that the sequences share."""
        behind = [each for each in sequences if each.backlog > self._last_rows]
        while behind := [each for each in behind if each.backlog > 1]:
            counts, room = {}, self._capacity.pass_rows
            for each in behind:
                if count := min(each.backlog - 1, room):
                    counts[each], room = count, room - count
            self._read(counts)
            self.model.plan.device.synchronize()

    def _read_roots(self, sequences: Sequence[DraftSequence]) -> None:
        """Read each sequence's last tokens, and bring the very last of each to the first rows."""
        counts = {each: each.backlog for each in sequences}
        self._read(counts)
        x, ends = self.model.lead.x, list(itertools.accumulate(counts.values()))
        if len(ends) < len(x):
            x[: len(ends)] = x[-1] if len(ends) == 1 else x[torch.tensor(ends) - 1]

    def _read(self, counts: dict[DraftSequence, int]) -> None:
        # Only padding can lie beyond the draft's vocabulary, and any token may stand in for it.
        last = self.model.config.vocabulary_size - 1
        segments = [
            Segment(s.cached, [min(token, last) for token in s.visible(s.cached.length)[:count]])
            for s, count in counts.items()
        ]
        self.model.forward(segments)
        for segment in segments:
            self.model.cache.keep(segment.sequence, range(len(segment.tokens)))
