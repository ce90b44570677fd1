"""The shared expert of a mixture of experts."""

from collections.abc import Sequence

from torch import Tensor

from noria.formats.blocks.shared_expert import SharedExpertSpec
from noria.formats.families import SHARED_GATE
from noria.kernels.interface import Matrix
from noria.model.blocks.block import Block, BlockContext
from noria.model.passes import Chunk


class SharedExpertBlock(Block[SharedExpertSpec]):
    """A feed-forward network on the input that the `MoeBlock` before it has normed and kept."""

    def __init__(self, spec: SharedExpertSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        assert context.experts
        self._inputs = context.experts.routed[:, : spec.width]
        self._gate = context.ops.vectors.get(f"{context.prefix}{SHARED_GATE}.weight")

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        ops, size = self._ops, self.spec.intermediate_size
        inputs = self._inputs[chunk.first_row :][: len(x)]
        gate_up = ops.intermediate_rows(len(x), 2 * size)
        named = dict(zip(self._names, matrices[:2], strict=False))
        ops.project(ops.backend.operand(inputs), named, gate_up)
        if self._gate is not None:  # The output is linear in `up`, which is the narrower.
            ops.backend.gate_rows(gate_up[:, size:], inputs, self._gate)
        self._project_out(x, ops.backend.gated(gate_up, self.spec.activation), matrices[2])
