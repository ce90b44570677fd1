"""What all blocks share: how they leave the residual stream, and how they join it again."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from noria.formats.blocks.spec import BlockSpec
from noria.kernels.interface import Matrix
from noria.kvcache.pages import KVPages
from noria.kvcache.states import RecurrentStates
from noria.model.ngram_lookup import NgramLookup
from noria.model.ops import Ops
from noria.model.passes import Chunk
from noria.model.per_layer_table import PerLayerTable
from noria.moe.runner import ExpertRunner

Spec = TypeVar("Spec", bound=BlockSpec)


class BlockContext(NamedTuple):
    """A block's place in its stage, and what the stage lends it."""

    number: int
    """Its index in `Config.blocks`."""
    prefix: str
    """The start of its tensors' names."""
    context_size: int
    ops: Ops
    pages: KVPages
    states: RecurrentStates
    experts: ExpertRunner | None
    streams: Tensor | None = None
    """With hyper-connections: the residual streams of the pass's rows, and their shares."""
    ngrams: NgramLookup | None = None
    per_layer: PerLayerTable | None = None


def row_buffers(memory: Tensor, rows: int, widths: Sequence[int]) -> list[Tensor]:
    """Contiguous buffers of these widths, from the start of `memory`."""
    parts = memory[: rows * sum(widths)].split([rows * width for width in widths])
    return [part.view(rows, -1) for part in parts]


class Block(ABC, Generic[Spec]):
    """The arithmetic of one block. It holds no matrices, since those may be streamed."""

    def __init__(self, spec: Spec, context: BlockContext) -> None:
        self.spec, self._ops, self._prefix = spec, context.ops, context.prefix
        self._names = [context.prefix + role for role in spec.matrices]

    @abstractmethod
    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        """Add the block's output to `x`, the rows of `chunk`. `matrices` are the spec's."""

    def rehearse(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        """Make every kernel launch that such rows could need, so that it can be compiled."""
        self.run(matrices, x, chunk)

    def _input(self, x: Tensor) -> Any:
        """`x` as the operand of the block's first matrices."""
        if self.spec.is_hyper_connected:
            return self._ops.backend.operand(x)
        return self._ops.normed(x, self._prefix + self.spec.norm)

    def _project_in(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Norm `x`, and multiply it by the block's first matrices, with results side by side."""
        ops, width = self._ops, sum(matrix.outputs for matrix in matrices)
        out = ops.intermediate_rows(x.shape[0], width)
        named = dict(zip(self._names, matrices, strict=False))
        ops.project(self._input(x), named, out)
        return out

    def _project_out(self, x: Tensor, operand: Any, matrix: Matrix) -> None:
        """Multiply by the block's last matrix, and add the result to the residual stream."""
        ops, named = self._ops, {self._names[-1]: matrix}
        if not self.spec.post_norm:
            adds = not self.spec.is_hyper_connected
            ops.project(operand, named, x, ops.config.residual_scale, add=adds)
            return
        branch = ops.branch[: len(x)]
        ops.project(operand, named, branch)
        ops.norm(branch, self._prefix + self.spec.post_norm, branch)
        ops.backend.add(x, branch, ops.config.residual_scale)
