"""The router of a mixture of experts. `noria.moe` fetches and multiplies what it chooses."""

from collections.abc import Sequence

from torch import Tensor

from noria.formats.blocks.moe import MoeSpec
from noria.kernels.interface import Matrix
from noria.model.blocks.block import Block, BlockContext
from noria.model.passes import Chunk


class MoeBlock(Block[MoeSpec]):
    """A mixture of experts. `run` only routes a chunk, since experts take all rows together."""

    def __init__(self, spec: MoeSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        assert context.experts
        self._experts = context.experts
        routers = context.experts.routers_of_block(context.number)
        self._routers = [router.name.removesuffix(".weight") for router in routers]

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        """`matrices` are this block's router, and perhaps the next one's, to prefetch by."""
        ops = self._ops
        inputs, logits = self._experts.router_buffers(chunk.first_row, x.shape[0])
        if self.spec.is_hyper_connected:  # The experts add to zeros.
            ops.backend.scale(x, 1.0, inputs)
            ops.backend.scale(x, 0.0, x)
            operand = ops.backend.operand(inputs)
        else:
            operand = ops.normed(x, self._prefix + self.spec.norm, inputs)
        ops.project(operand, dict(zip(self._routers, matrices, strict=False)), logits)

    def rehearse(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        self.run(matrices, x, chunk)
        self.run([*matrices, *matrices], x, chunk)
        self._experts.rehearse(x)
