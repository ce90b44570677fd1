"""Gated DeltaNet over each sequence's recurrent state."""

from collections.abc import Sequence

from torch import Tensor

from noria.formats.blocks.delta_net import DeltaNetSpec
from noria.kernels.interface import Matrix
from noria.model.blocks.block import Block, BlockContext
from noria.model.passes import Chunk


class DeltaNetBlock(Block[DeltaNetSpec]):
    """Gated DeltaNet. A chain advances its sequence's state, and a tree only reads that state."""

    def __init__(self, spec: DeltaNetSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._recurrence, self._layer = context.states.of_block(context.number)

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        backend, shape, width = self._ops.backend, self.spec.shape, self.spec.intermediate_width
        rows = self._ops.intermediate_rows(len(x), width)
        normed = self._input(x)
        # A launch takes three matrices of one type, so all but the first can often share one.
        cut = 1 if matrices[1].type == matrices[2].type != matrices[0].type else 2
        first, end = sum(each.outputs for each in matrices[:cut]), shape.result_start
        backend.multiply(normed, matrices[:cut], rows[:, :first])
        backend.multiply(normed, matrices[cut:4], rows[:, first:end])
        results = backend.recurrent(rows, chunk.rows, self._recurrence, self._layer)
        self._project_out(x, results, matrices[4])

    def rehearse(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        has_trees = self._recurrence.log.shape[1] > 1
        self.run(matrices, x, chunk._replace(rows=chunk.rows._replace(has_trees=has_trees)))
        if has_trees:
            self._ops.backend.replay(self._recurrence, 0, 0, 1)
