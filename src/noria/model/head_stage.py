"""A draft head as a pipeline stage, which shares the ends of its target."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from noria.formats.heads.head import EMBEDDING, OUTPUT, OUTPUT_NORM, DraftHead
from noria.kernels.interface import Backend, Matrix
from noria.model.blocks.draft_heads import EagleAttentionBlock
from noria.model.ops import load_vector
from noria.model.passes import Chunk
from noria.model.stage import LocalStage
from noria.planning.plan import Plan
from noria.streaming.store import WeightStore


class HeadStage(LocalStage):
    """A draft head's only stage. Before a pass, the caller fills `hidden` for its rows."""

    def __init__(self, plan: Plan, backend: Backend[Any], weights: WeightStore) -> None:
        super().__init__(plan, backend, weights)
        assert isinstance(plan.checkpoint, DraftHead)
        self.checkpoint, self.hidden = plan.checkpoint, self._ops.branch
        self._target: LocalStage | None = None
        ids = self.checkpoint.token_ids
        self._token_ids = None if ids is None else torch.from_numpy(ids).to(self.device)
        self._own_logits = self._logits.new_empty(len(self._logits), 0 if ids is None else len(ids))

    def attach(self, target: LocalStage) -> None:
        """Take the borrowed tensors from the target's first stage, once that has been loaded."""
        self._target, checkpoint = target, target.plan.checkpoint
        norm = load_vector(checkpoint.tensors[OUTPUT_NORM], checkpoint.config)
        self._ops.vectors["target_norm.weight"] = norm.to(self.device)

    def features(self, states: Sequence[Tensor]) -> Tensor:
        """The head's input for a chunk of rows, from their outputs of its target layers."""
        out, first = self.hidden[: len(states[0])], self._blocks[0]
        if isinstance(first, EagleAttentionBlock):
            first.fuse(self.weights.residents(self.plan.layout.groups[0])[0], states, out)
        else:
            self._ops.norm(states[0], "target_norm", out)
        return out

    def next_features(self, rows: int) -> Tensor:
        """For the first rows of the last pass, the input of their children in a tree."""
        if not self.checkpoint.norms_output:
            return self._residual[:rows]
        self._ops.norm(self._residual[:rows], "output_norm", self.hidden[:rows])
        return self.hidden[:rows]

    def head(self, first_row: int, count: int) -> Tensor:
        owner = self._owner(OUTPUT)
        (matrix,) = owner.weights.residents(owner.plan.layout.ends[:1])
        return self._head(matrix, self._residual[first_row : first_row + count])

    def close(self) -> None:
        self._target = None
        super().close()

    def _owner(self, name: str) -> LocalStage:
        assert self._target
        return self._target if name in self.checkpoint.borrowed else self

    def _head(self, matrix: Matrix, x: Tensor) -> Tensor:
        """Tokens for which the head has no row are impossible."""
        if self._token_ids is None:
            return super()._head(matrix, x)
        own, logits = self._own_logits[: len(x)], self._logits[: len(x)]
        self._ops.project(self._ops.normed(x, "output_norm"), {"output": matrix}, own)
        return logits.fill_(-torch.inf).index_copy_(1, self._token_ids, own)

    def _embedding(self, chunk: Chunk) -> tuple[Matrix, Tensor]:
        """A level of a tree waits for the host, if that must fetch the rows."""
        owner = self._owner(EMBEDDING)
        if table := owner.weights.resident(owner.plan.layout.ends[1]):
            return table, chunk.ids
        return self._uploaded_embedding(owner, chunk.ids.tolist())
