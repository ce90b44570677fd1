"""A draft model's trees as they grow on the device, where no step needs the host.

Every row that the draft has computed offers its likeliest next tokens as candidates. Each level
takes, for each tree, the most probable candidates not yet taken, from any depth, as the next rows.
Row 0 of a tree is its root; row `r` lies at index `r - 1` after it in the draft's KV cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.kernels.interface import PAGE_TOKENS, STATE_FIELDS, Rows
from noria.kernels.trees import CANDIDATES, IMPOSSIBLE, RUN_TOKENS, TreeKernels, TreeTensors
from noria.kvcache.page_tables import CachedSequence
from noria.model.passes import state_fields
from noria.planning.capacity import DRAFT_LEVELS, Capacity
from noria.sampling.logits import PENALTY_WINDOW
from noria.sampling.noise import gumbel_in_torch, position_keys
from noria.sampling.sampler import Sampler, penalised
from noria.speculative.tree import ROOT, TokenTree


class Root(NamedTuple):
    """Where a tree starts: at the last row of `sequence`."""

    sequence: CachedSequence
    sampler: Sampler
    temperature: float
    """At which the draft's logits are scored. See `AcceptanceStats`."""


class Candidates(NamedTuple):
    """One tree's candidates, on the host. A candidate's number is `row * CANDIDATES + rank`."""

    tokens: NDArray[np.int64]
    log_chances: NDArray[np.float32]
    sources: NDArray[np.int64]
    """For each row, the candidate that it was."""

    def likeliest(self, root: int, nodes: int) -> TokenTree:
        """The tree of the `nodes` most probable candidates."""
        tree, count = TokenTree(root), min(nodes, len(self.tokens))
        best = np.sort(np.argpartition(-self.log_chances, count - 1)[:count])
        sources, node_of = [-1, *self.sources[1:].tolist()], {-1: ROOT}
        chosen = (best.tolist(), self.tokens[best].tolist(), self.log_chances[best].tolist())
        for candidate, token, log_chance in zip(*chosen, strict=True):
            # A certain child ties with its parent, and the cut may fall between the two.
            parent = node_of.get(sources[candidate // CANDIDATES])
            if parent is not None and log_chance > IMPOSSIBLE:
                node_of[candidate] = tree.add(parent, token, math.exp(log_chance))
        return tree


class TreeBuilder:
    """Grows the trees of several requests together, in tensors whose addresses never change.

    `offer` and `take` can be captured in CUDA graphs, one for each count of trees and width.
    """

    def __init__(
        self, capacity: Capacity, vocabulary: int, device: torch.device, kernels: TreeKernels | None
    ) -> None:
        def numbers(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        trees, level, span = capacity.sequences, capacity.logit_rows, capacity.tree_rows
        self._vocabulary, self._span, rows = vocabulary, span, span + trees
        self._trees = 1
        self._counting = torch.arange(max(level, trees), device=device)
        # One entry for each row of all trees, which lie `_stride` apart.
        self._tokens = numbers(rows, CANDIDATES)
        self._log_chances, self._untaken = numbers(2, rows, CANDIDATES, dtype=torch.float32)
        self._sources, self._depths = numbers(2, rows)
        self._lineage = numbers(rows, span, dtype=torch.uint8)
        self._recent = numbers(rows, PENALTY_WINDOW)
        # One for each tree.
        self._noise_keys = numbers(trees, DRAFT_LEVELS + 1)
        self._settings = numbers(trees, 1, 4 + CANDIDATES, dtype=torch.float32)
        self._segments = numbers(trees, 4, dtype=torch.int32)
        self._states = numbers(trees, STATE_FIELDS, dtype=torch.int32)
        self._tables = numbers(trees, capacity.sequence_pages, dtype=torch.int32)
        self._next_row = numbers(1)
        # One for each row of the latest level.
        self._level_rows = numbers(level)
        self._level_log_chances = numbers(level, 1, dtype=torch.float32)
        self._run_maxima = numbers(level, math.ceil(vocabulary / RUN_TOKENS), dtype=torch.float32)
        self._ids, self._positions, self._owners = numbers(3, level, dtype=torch.int32)
        self._ancestry = numbers(level, span, dtype=torch.uint8)
        self._kernels = kernels
        self._state = TreeTensors(*(getattr(self, f"_{name}") for name in TreeTensors._fields))

    def room(self, trees: int) -> int:
        """The rows below its root that each of so many trees may have, in whole pages."""
        return self._span // trees // PAGE_TOKENS * PAGE_TOKENS

    def start(self, roots: Sequence[Root], width: int) -> None:
        """Begin a tree at each root. Its sequence must have pages for all of its rows."""
        trees = self._trees = len(roots)
        tables = np.zeros((trees, self._tables.shape[1]), np.int32)
        for table, root in zip(tables, roots, strict=True):
            table[: len(root.sequence.pages)] = root.sequence.pages
        segments = [(n * width, width, 0, root.sequence.length) for n, root in enumerate(roots)]
        samplers, firsts = [root.sampler for root in roots], np.arange(trees) * self._stride
        keys = [position_keys(each.seed, len(each.tokens), DRAFT_LEVELS + 1) for each in samplers]
        recent = [([-1] * PENALTY_WINDOW + s.tokens[-PENALTY_WINDOW:]) for s in samplers]
        for target, values in (
            (self._tables, tables),
            (self._segments, np.array(segments, np.int32)),
            (self._states, np.array([state_fields(r.sequence, 0, 0) for r in roots], np.int32)),
            (self._owners, np.arange(trees, dtype=np.int32).repeat(width)),
            (self._noise_keys, np.array(keys)),
            (self._settings, np.array([[_scoring(root)] for root in roots], np.float32)),
            (self._level_rows, firsts),
            (self._recent[:: self._stride], np.array([each[-PENALTY_WINDOW:] for each in recent])),
        ):
            target[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)
        self._lineage[:: self._stride] = 0
        self._depths[:: self._stride] = 0
        self._untaken.fill_(-math.inf)
        self._log_chances.fill_(-math.inf)
        self._next_row.fill_(1)
        self._level_log_chances.zero_()

    def offer(self, logits: Tensor) -> None:
        """Note the candidates of the level just computed, scored as the sampler would."""
        if self._kernels:
            self._kernels.offer(self._state, logits[:, : self._vocabulary], self._trees)
            return
        trees, rows = self._trees, self._level_rows[: len(logits)]
        settings = self._settings[:trees]
        temperature, floor, penalty, softness = settings[..., :4].split(1, -1)
        values, tokens = logits[:, : self._vocabulary].topk(CANDIDATES)
        is_recent = (tokens[:, :, None] == self._recent[rows][:, None, :]).any(2)
        by_tree = trees, -1, CANDIDATES
        values = values.view(by_tree)
        values = torch.where(is_recent.view(by_tree), penalised(values, penalty), values)
        # The target's filters are applied softly, since its logits are not quite these.
        values = values + (values - values[..., :1] - floor).clamp(max=0) - settings[..., 4:]
        keys = self._noise_keys[:trees].gather(1, self._depths[rows].view(trees, -1))
        noise = gumbel_in_torch(keys[..., None], tokens.view(by_tree))
        scores = ((values + temperature * noise) / softness).view(-1, CANDIDATES)
        # On a CPU, `log_softmax` would wake torch's threads for these few numbers.
        scores = (scores - scores.logsumexp(1, keepdim=True)).nan_to_num(IMPOSSIBLE, 0, IMPOSSIBLE)
        scores += self._level_log_chances[: len(logits)]
        self._tokens.index_copy_(0, rows, tokens)
        self._log_chances.index_copy_(0, rows, scores)
        self._untaken.index_copy_(0, rows, scores)

    def promise(self, width: int, nodes: int) -> float:
        """The chance that a tree's next level has beyond the cut for its best `nodes` candidates.

        That bounds the tokens which the level could add. This waits for the device.
        """
        chances = self._by_tree(self._log_chances)
        cut = chances.topk(min(nodes, chances.shape[1]), sorted=False).values.amin(1, True).exp()
        best = self._by_tree(self._untaken).topk(width, sorted=False).values.exp()
        return (best - cut).clamp(min=0).sum().item() / self._trees

    def take(self, width: int) -> None:
        """Make the best `width` candidates of each tree the rows of the next level."""
        if self._kernels:
            self._kernels.take(self._state, self._trees, self._stride, width)
        else:
            self._take_with_torch(width)
        self._next_row += width

    def level(self, width: int) -> tuple[Tensor, Rows]:
        """The tensors in which `take` describes its level to the draft model."""
        trees, count = self._trees, self._trees * width
        return self._ids[:count], Rows(
            self._positions[:count], self._owners[:count], self._segments[:trees],
            self._tables[:trees], self._ancestry[:count], longest=width,
            states=self._states[:trees], has_trees=True, has_chains=False,
        )  # fmt: skip

    def rows(self, count: int) -> Tensor:
        """The numbers, counted through all trees, of the latest level's `count` rows."""
        return self._level_rows[:count]

    def parents(self, count: int) -> Tensor:
        """As `rows`, for their parents."""
        rows = self._level_rows[:count]
        parents: Tensor = rows - rows % self._stride + self._sources[rows] // CANDIDATES
        return parents

    def latest(self, width: int) -> tuple[list[list[int]], list[list[int]]]:
        """For each tree, the parent rows and the tokens of the latest level. This waits too."""
        count = self._trees * width
        parents = self._sources[self._level_rows[:count]] // CANDIDATES
        both = torch.stack([parents, self._ids[:count]]).view(2, self._trees, width).tolist()
        return both[0], both[1]

    def finish(self, rows: int) -> list[Candidates]:
        """Copy the first `rows` rows of each tree to the host."""
        tokens, log_chances, sources = (
            self._by_tree(part)[:, : rows * part[0].numel()].to("cpu", copy=True).numpy()
            for part in (self._tokens, self._log_chances, self._sources)
        )
        return list(map(Candidates, tokens, log_chances, sources))

    @property
    def _stride(self) -> int:
        return self.room(self._trees) + 1

    def _take_with_torch(self, width: int) -> None:
        trees, count, untaken = self._trees, self._trees * width, self._by_tree(self._untaken)
        log_chances, taken = untaken.topk(width, sorted=False)
        untaken.scatter_(1, taken, -math.inf)
        firsts = self._counting[:trees, None] * self._stride
        own_rows = (self._next_row + self._counting[:width]).expand(trees, width)
        parents, rows = (firsts + taken // CANDIDATES).ravel(), (firsts + own_rows).ravel()
        tokens = self._by_tree(self._tokens).gather(1, taken).ravel()
        depths = self._depths[parents] + 1
        ancestry = self._ancestry[:count]
        torch.index_select(self._lineage, 0, parents, out=ancestry)
        ancestry.scatter_(1, own_rows.reshape(-1, 1) - 1, depths[:, None].byte())
        recent = torch.cat([self._recent[parents, 1:], tokens[:, None]], 1)
        self._lineage.index_copy_(0, rows, ancestry)
        self._depths.index_copy_(0, rows, depths)
        self._recent.index_copy_(0, rows, recent)
        self._sources.index_copy_(0, rows, taken.ravel())
        self._level_rows[:count] = rows
        self._level_log_chances[:count, 0] = log_chances.ravel()

        root_indices = self._segments[:trees, 3:] - 1
        self._ids[:count] = tokens
        self._positions[:count] = (root_indices + depths.view(trees, width)).ravel()
        self._segments[:trees, 2:3] = root_indices + self._next_row

    def _by_tree(self, per_row: Tensor) -> Tensor:
        return per_row[: self._trees * self._stride].view(self._trees, -1)


def _scoring(root: Root) -> list[float]:
    """The sampler's temperature, min-p and penalty, the draft's temperature, and soft top-k."""
    settings = root.sampler.settings
    kept = (settings.top_k or CANDIDATES) if settings.temp else CANDIDATES
    handicaps = [0.0 if rank < kept else 2.0 + 2 * settings.temp for rank in range(CANDIDATES)]
    floor = math.log(settings.min_p) if settings.min_p and settings.temp else IMPOSSIBLE
    return [settings.temp, floor, settings.repeat_penalty, root.temperature, *handicaps]
