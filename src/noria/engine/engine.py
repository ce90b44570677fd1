"""The loop from prompt to tokens: draft a tree, check it in one pass, keep what held."""

import threading
import time
import weakref
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import lru_cache

from torch import Tensor

from noria.base.errors import NoriaError, warn
from noria.base.progress import Progress
from noria.decoding.model_drafter import ModelDrafter
from noria.decoding.speculator import Speculator
from noria.decoding.tree import TokenTree, walk
from noria.engine.answer import Answer
from noria.engine.bench import time_pass
from noria.engine.results import Completion
from noria.model.cache import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment
from noria.model.transformer import Transformer
from noria.planning.placement import Tier
from noria.planning.plan import Plan

LONG_PROMPT = 64
CAPTURED_AHEAD = 16
HEAD_ROWS = 4
"""A walk visits few of a tree's rows, so their logits are computed on demand, in such blocks."""


class Engine:
    def __init__(self, plan: Plan, fixed_nodes: int | None, progress: Progress) -> None:
        self.plan, self._progress = plan, progress
        self._answering, self._working = threading.Lock(), threading.Lock()
        self.speculator: Speculator | None = None
        self._draft: Transformer | None = None
        with ExitStack() as on_failure, plan.device.current():
            drafter = None
            if plan.draft:
                self._draft = load_transformer(plan.draft, progress)
                on_failure.callback(self._close_draft)
                drafter = ModelDrafter(self._draft, plan.checkpoint.config.vocabulary_size)
            self.model = on_failure.enter_context(closing(load_transformer(plan, progress)))
            if plan.capacity.tree_rows:
                self.speculator = Speculator(plan, drafter, fixed_nodes)
            if plan.is_bound_by_launches:
                self._capture_small_passes()
            on_failure.pop_all()
        self._is_open = True
        # Threads and pinned memory must end before the memory does, even if nobody closes this.
        for each in filter(None, (self.model, self._draft)):
            weakref.finalize(self, each.weights.close)

    def stream(self, answer: Answer) -> Generator[str, None, Completion]:
        """The text of each pass. Closing the generator abandons the answer."""
        if not self._answering.acquire(blocking=False):
            raise NoriaError("the model is still answering. Finish or close that stream first.")
        sequence = CachedSequence()
        try:
            while not answer.finish_reason:
                if text := self._advance(sequence, answer):
                    yield text
        finally:
            if self._is_open:
                self.model.cache.trim(sequence, 0)
            self._answering.release()
        return answer.completion()

    def close(self) -> None:
        with self._working:
            if self._is_open:
                self._is_open = False
                self._close_draft()
                self.speculator = None
                self.model.close()
                del self.model
                self.plan.device.release_memory()

    def _capture_small_passes(self) -> None:
        """In a short answer, capturing these would take back what small trees bring."""
        for rows in self.speculator.ladder if self.speculator else [1]:
            if rows <= min(CAPTURED_AHEAD, self.plan.capacity.context):
                time_pass(self.model, rows, depth=0, repeats=1)

    def _advance(self, sequence: CachedSequence, answer: Answer) -> str:
        with self._working, self.plan.device.current():
            if not self._is_open:
                raise NoriaError("the model was closed in the middle of this answer.")
            streamed = self.model.weights.streamed_bytes
            streamed.clear()
            text = (self._step if sequence.length else self._read_prompt)(sequence, answer)
            answer.stats.bytes_from_ram += streamed[Tier.RAM]
            answer.stats.bytes_from_disk += streamed[Tier.DISK]
            return text

    def _read_prompt(self, sequence: CachedSequence, answer: Answer) -> str:
        start, rows = time.perf_counter(), len(answer.prompt)
        segments = [Segment(sequence, answer.prompt)]
        if rows <= LONG_PROMPT:
            self.model.forward(segments)
        else:
            label = f"Reading {rows:,} tokens"
            with self._progress(label, len(self.plan.layout.groups), "steps") as advance:
                self.model.forward(segments, advance)
        text = answer.take(answer.sampler.draw(self.model.head(rows - 1, 1)[0]))
        self.model.cache.keep(sequence, range(rows))
        answer.stats.prefill_s = time.perf_counter() - start
        if self.speculator:
            self.speculator.begin(answer.sampler, rows, answer.stats.prefill_s)
        return text

    def _step(self, sequence: CachedSequence, answer: Answer) -> str:
        start = time.perf_counter()
        tree = TokenTree(answer.sampler.tokens[-1])
        if self.speculator:
            room = self.plan.capacity.context - sequence.length - 1
            tree = self.speculator.propose(room, answer.tokens_left)
        drafted = time.perf_counter()

        below_root = [parent - 1 for parent in tree.parents[1:]]
        self.model.forward([Segment(sequence, tree.tokens, below_root)])
        path, text = [], ""
        for node, token in walk(tree, self._logits_of(len(tree)), answer.sampler):
            path.append(node)
            text += answer.take(token)
            if answer.finish_reason:
                break
        self.model.cache.keep(sequence, path)
        checked = time.perf_counter()

        if self.speculator:
            self.speculator.learn(len(tree), checked - drafted)
            if self.speculator.has_hopeless_model:
                self._dismiss_draft(self.speculator)
        answer.stats.passes += 1
        answer.stats.drafted_tokens += len(tree) - 1
        answer.stats.pass_s += checked - drafted
        answer.stats.draft_s += drafted - start + time.perf_counter() - checked
        return text

    def _logits_of(self, rows: int) -> Callable[[int], Tensor]:
        @lru_cache(maxsize=1)
        def block(first: int) -> Tensor:
            return self.model.head(first, min(HEAD_ROWS, rows - first))

        return lambda row: block(row - row % HEAD_ROWS)[row % HEAD_ROWS]

    def _dismiss_draft(self, speculator: Speculator) -> None:
        """Stop using a useless draft, and give its memory to the weights that it displaced."""
        assert self.plan.draft
        warn(f"{self.plan.draft.checkpoint.name} does not predict this model, so it is not used.")
        speculator.model = None
        if not self.plan.is_resident:
            self._close_draft()
            self.plan.device.release_memory()
            self.model.weights.widen(self.plan.draft.home_bytes)

    def _close_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.close()
