"""The first blocks of draft heads. Each finds the rows' hidden states in `Ops.branch`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from noria.formats.blocks.draft_heads import HIDDEN_NORM, EagleAttentionSpec, MtpInputSpec
from noria.formats.families import QKV
from noria.kernels.interface import Matrix
from noria.model.blocks.attention import AttentionBlock
from noria.model.blocks.block import Block
from noria.model.ops import Ops
from noria.model.passes import Chunk


def _joined(ops: Ops, x: Tensor, prefix: str, norm: str) -> Tensor:
    """The normed embeddings beside the normed hidden states, at the start of the workspace."""
    rows, width = x.shape
    both = ops.intermediate_rows(rows, 2 * width)
    ops.norm(x, prefix + norm, both[:, :width])
    ops.norm(ops.branch[:rows], prefix + HIDDEN_NORM, both[:, width:])
    return both


class MtpInputBlock(Block[MtpInputSpec]):
    """The start of an MTP layer. It replaces the residual stream, and does not add to it."""

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        both = _joined(self._ops, x, self._prefix, self.spec.norm)
        self._ops.project(self._ops.backend.operand(both), {self._names[0]: matrices[0]}, x)


class EagleAttentionBlock(AttentionBlock):
    """EAGLE-3's first attention. The hidden states replace the embeddings in the stream."""

    spec: EagleAttentionSpec

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        super().run(matrices[1:], x, chunk)

    def rehearse(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        self.run(matrices, x, chunk)
        self.fuse(matrices[0], [x.new_zeros(len(x), self.spec.fc_inputs)], x)

    def fuse(self, fc: Matrix, states: Sequence[Tensor], out: Tensor) -> None:
        """Make the head's hidden states of the target's, which come from several layers."""
        ops, column = self._ops, 0
        joined = ops.intermediate_rows(len(out), fc.inputs)
        torch.cat(list(states), 1, out=joined)
        for role, width in self.spec.fc_norms.items():
            part, column = joined[:, column : column + width], column + width
            ops.norm(part, self._prefix + role, part)
        ops.project(ops.backend.operand(joined), {self._names[0]: fc}, out)

    def _project_in(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        ops, (rows, width) = self._ops, x.shape
        both = _joined(ops, x, self._prefix, self.spec.norm)
        ops.backend.scale(both[:, width:] if self.spec.norms_residual else ops.branch[:rows], 1, x)
        size = rows * sum(matrix.outputs for matrix in matrices)
        out = ops.intermediate[both.numel() :][:size].view(rows, -1)
        named = {self._prefix + role: each for role, each in zip(QKV, matrices, strict=True)}
        ops.project(ops.backend.operand(both), named, out)
        return out
