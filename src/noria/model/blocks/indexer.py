"""Sparse attention: the index keys, and attention over the keys that the indexer selects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from noria.formats.blocks.indexer import IndexKeysSpec, SparseAttentionSpec
from noria.formats.blocks.spec import LINEAGE_WIDTH
from noria.kernels.interface import Indexer, Matrix
from noria.model.blocks.attention import AttentionBlock
from noria.model.blocks.block import Block, BlockContext, row_buffers
from noria.model.passes import Chunk


class IndexKeysBlock(Block[IndexKeysSpec]):
    """Caches each row's index key, or that of the group which the row completes."""

    def __init__(self, spec: IndexKeysSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._cache = context.pages.of_block(context.number)[0]
        self._gain = context.ops.vectors[f"{context.prefix}{spec.norm}.weight"]
        frequencies = self._gain.new_tensor(spec.rope.frequencies_for(context.context_size))
        self._indexer = Indexer(spec.indexer, frequencies, spec.rope.magnitude)

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        ops, kernels = self._ops, self._ops.backend.qwen4
        widths = self.spec.indexer.head_dim, LINEAGE_WIDTH
        keys, lineages = row_buffers(ops.intermediate, len(x), widths)
        ops.project(ops.backend.operand(x), {self._names[0]: matrices[0]}, keys)
        records = kernels.trace(self._cache, chunk.rows, lineages)
        kernels.store_index_keys(keys, self._gain, ops.config.norm_epsilon, self._indexer, records)


class SparseAttentionBlock(AttentionBlock):
    """Gated attention, by the index keys of the block before it."""

    spec: SparseAttentionSpec

    def __init__(self, spec: SparseAttentionSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._index_keys = context.pages.of_block(context.number - 1)[0]
        attention = self._attention
        self._indexer = Indexer(spec.indexer, attention.frequencies, attention.magnitude)
        self._groups = max(context.context_size // spec.indexer.ratio, 1)

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        q, k, v, index_q, output = matrices
        attention = self._attention._replace(selected=self._select(index_q, x, chunk))
        self._project_out(x, self._gated(x, q, k, v, chunk, attention), output)

    def _select(self, index_q: Matrix, x: Tensor, chunk: Chunk) -> Tensor:
        """In a long context, the scores have room for only some of the rows at a time."""
        ops, kernels, room = self._ops, self._ops.backend.qwen4, self.spec.scores_size(len(x))
        queries, lineages, selected = row_buffers(
            ops.intermediate[room:], len(x), self.spec.buffer_widths
        )
        selected = selected.view(torch.int32)
        ops.project(ops.backend.operand(x), {self._prefix + "indexer.q_proj": index_q}, queries)
        ops.norm(queries, self._prefix + "indexer.q_norm", queries)
        records, most = kernels.trace(self._index_keys, chunk.rows, lineages), room // self._groups
        scores = ops.intermediate_rows(most, self._groups)
        for first in range(0, len(x), most):
            some = slice(first, first + most)
            own = records._replace(lineages=records.lineages[some])
            kernels.select_keys(queries[some], self._indexer, own, scores, selected[some])
        return selected
