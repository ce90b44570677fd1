"""Decide, pass by pass, what to draft: by measured costs and recent acceptance."""

import itertools
import time
from collections.abc import Iterator

from noria.decoding.drafter import Drafter
from noria.decoding.model_drafter import ModelDrafter
from noria.decoding.ngrams import NgramDrafter
from noria.decoding.sampler import Sampler
from noria.decoding.timings import Timings
from noria.decoding.tree import TokenTree
from noria.model.passes import MAX_DEPTH
from noria.planning.capacity import DRAFT_LEVELS, draft_width
from noria.planning.plan import Plan
from noria.planning.trees import ROW_LADDER, Shape, best_shape

FIXED_LEVELS = 24
"""The depth of a tree whose size the user has set."""
LEAST_GAIN = 1.08
"""A smaller promise is within the error of the measurements."""
HORIZON = 200
"""Tokens over which a rested draft must earn back the cost of catching up."""


class Speculator:
    def __init__(self, plan: Plan, model: ModelDrafter | None, fixed_nodes: int | None) -> None:
        self.model = model
        self._plan, self._fixed_nodes = plan, fixed_nodes
        self._ngrams = NgramDrafter()
        self._passes, self._levels = Timings(has_floor=not plan.is_resident), Timings()
        self._has_decoded = False
        is_coarse = plan.is_bound_by_launches
        self.ladder = [rows for rows in ROW_LADDER if not is_coarse or rows.bit_count() == 1]
        """The row counts that passes take, unless the user has set one."""
        if model and not plan.device.is_synchronous:
            sizes = [fixed_nodes] if fixed_nodes else [rows - 1 for rows in ROW_LADDER[1:]]
            model.warm_up({draft_width(nodes) for nodes in sizes})

    def begin(self, sampler: Sampler, prompt_rows: int, prompt_seconds: float) -> None:
        self._passes.record(prompt_rows, prompt_seconds)
        for drafter in self._drafters():
            drafter.begin(sampler)

    def propose(self, room: int, tokens_left: int) -> TokenTree:
        """A tree of at most `room` nodes below its root, for an answer with `tokens_left` to go."""
        most_levels = min(tokens_left - 1, MAX_DEPTH)
        most_nodes = min(room, self._most_nodes()) if most_levels else 0
        tree = self._ngrams.propose(Shape(most_nodes, most_levels))
        if self._fixed_nodes:
            if self.model and most_nodes:
                levels = min(FIXED_LEVELS, most_nodes, most_levels)
                tree.graft(self.model.propose(Shape(most_nodes, levels, draft_width(most_nodes))))
            return tree.likeliest(most_nodes)
        tokens_per_s = 1 / self._passes(1)
        if self.model and (choice := self._model_shape(self.model, most_nodes, most_levels)):
            shape, tokens_per_s = choice
            tree.graft(self._timed_proposal(self.model, shape))
            tree = tree.likeliest(most_nodes)
        return tree.likeliest(self._worthwhile_nodes(tree, tokens_per_s))

    def learn(self, rows: int, pass_seconds: float) -> None:
        self._has_decoded = True
        self._passes.record(rows, pass_seconds)
        for drafter in self._drafters():
            drafter.learn()

    @property
    def has_hopeless_model(self) -> bool:
        return bool(self.model and self.model.record.is_hopeless and not self._fixed_nodes)

    def _drafters(self) -> Iterator[Drafter]:
        yield self._ngrams
        if self.model:
            yield self.model

    def _most_nodes(self) -> int:
        if self._fixed_nodes:
            return self._fixed_nodes
        if not self._has_decoded:  # Only a streamed pass is sure to have time to spare.
            return 0 if self._plan.is_resident else min(self._plan.device.tree_rows // 8, 32) - 1
        return min(4 * self._passes.largest, self._plan.capacity.tree_rows) - 1

    def _worthwhile_nodes(self, tree: TokenTree, tokens_per_s: float) -> int:
        """How many nodes, likeliest first, promise more tokens than their time is worth."""
        gains = list(itertools.accumulate(tree.chances))
        sizes = [rows for rows in self.ladder if rows <= len(tree)]
        return max(sizes, key=lambda rows: gains[rows - 1] - tokens_per_s * self._passes(rows)) - 1

    def _model_shape(
        self, model: ModelDrafter, most_nodes: int, most_levels: int
    ) -> tuple[Shape, float] | None:
        """What to ask of the draft model and the speed that it promises, or None to let it rest."""
        size = model.model.plan.layout.bytes_per_pass / self._plan.layout.bytes_per_pass

        def level_seconds(width: int) -> float:
            return self._levels(width) if self._levels else size * self._passes(width)

        miss, plain = model.record.miss, self._passes(1)
        shape, rate = best_shape(self._passes, level_seconds, miss, most_nodes, most_levels)
        saved = min(most_levels, HORIZON) * (plain - 1 / rate)
        catching_up = size * self._passes(model.backlog) if model.backlog > 2 else 0.0
        if not shape.nodes or rate * plain < LEAST_GAIN or saved < catching_up:
            return None
        # Spare candidates cost nothing, and the tree is cut by their chances afterwards.
        nodes, levels, width, _ = shape
        if not self._plan.device.is_synchronous:
            return Shape(min(2 * nodes + 1, most_nodes), levels, width), rate
        row_seconds = self._passes(nodes + 2) - self._passes(nodes + 1)
        least_chance = rate * (level_seconds(width) + row_seconds) / (1 - miss)
        levels = min(2 * levels + 2, most_levels, DRAFT_LEVELS)
        return Shape(min(4 * nodes + 3, most_nodes), levels, width, least_chance), rate

    def _timed_proposal(self, model: ModelDrafter, shape: Shape) -> TokenTree:
        if model.backlog > 2:
            model.read(model.backlog - 1)
            self._plan.device.synchronize()
        start = time.perf_counter()
        tree = model.propose(shape)
        self._levels.record(shape.width, (time.perf_counter() - start) / model.levels_grown)
        return tree
