"""One request's text as a draft model sees it."""

from dataclasses import dataclass

import numpy as np

from noria.kernels.trees import CANDIDATES
from noria.kvcache.page_tables import CachedSequence, common_prefix
from noria.sampling.sampler import Sampler
from noria.speculative.acceptance import AcceptanceStats
from noria.speculative.tree import ROOT
from noria.speculative.tree_builder import Candidates


@dataclass(eq=False)
class DraftSequence:
    """A request's tokens in the draft's KV cache, which may have room only for the last of them."""

    sampler: Sampler
    cached: CachedSequence
    acceptance: AcceptanceStats
    skipped: int = 0
    """The draft sees the first token, which models lean on, and then leaves out this many."""
    candidates: Candidates | None = None
    """Those of the tree that the target is checking."""

    @property
    def backlog(self) -> int:
        """The tokens that the draft has yet to read."""
        return len(self.sampler.tokens) - self.skipped - self.cached.length

    def visible(self, first: int) -> list[int]:
        """The tokens that the draft sees, from the index `first` of its cache on."""
        tokens = self.sampler.tokens
        return tokens[first + self.skipped :] if first else tokens[:1] + tokens[self.skipped + 1 :]

    def reusable(self, earlier: "DraftSequence") -> int:
        """How many rows of an ended request's cache this one can start with."""
        return common_prefix(earlier.visible(0)[: earlier.cached.length], self.sampler.tokens[:-1])

    def fit(self, window: int) -> bool:
        """See at most `window` tokens, and not far fewer. True if all must be read again."""
        count = len(self.sampler.tokens)
        seen = count - self.skipped
        if must_move := seen > window or (self.skipped > 0 and seen < window / 4):
            self.skipped = count - window * 3 // 4 if count > window else 0
        return must_move

    def verify(self, candidates: Candidates) -> list[int]:
        """Score a tree against the tokens drawn since. The result is its rows that came true."""
        row_of = {source: row for row, source in enumerate(candidates.sources.tolist()) if row}
        path, row = [], ROOT
        for token in self.visible(self.cached.length):
            offers = slice(row * CANDIDATES, (row + 1) * CANDIDATES)
            ranks = np.flatnonzero(candidates.tokens[offers] == token).tolist()
            self.acceptance.note(candidates.log_chances[offers], ranks[0] if ranks else None)
            if not ranks or offers.start + ranks[0] not in row_of:
                break
            row = row_of[offers.start + ranks[0]]
            path.append(row - 1)
        return path
