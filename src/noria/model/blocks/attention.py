"""Grouped-query attention over the paged KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from noria.formats.blocks.attention import AttentionSpec
from noria.kernels.interface import Attention, Matrix
from noria.model.blocks.block import Block, BlockContext
from noria.model.passes import Chunk


class AttentionBlock(Block[AttentionSpec]):
    """Paged attention, in which a row of a tree sees its sequence and its own ancestors."""

    def __init__(self, spec: AttentionSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        rope, (cache, layout) = spec.rope, context.pages.of_block(context.number)
        frequencies = rope.frequencies_for(context.context_size) if rope else ()
        self._attention = Attention(
            cache=cache,
            layout=layout,
            heads=spec.heads,
            scale=spec.scale,
            window=spec.window or 0,
            frequencies=torch.tensor(frequencies, dtype=torch.float32, device=cache.device),
            adjacent=bool(rope and rope.adjacent),
            magnitude=rope.magnitude if rope else 1.0,
            sinks=context.ops.vectors.get(f"{context.prefix}attn_sinks.weight"),
        )
        is_plain = spec.kv_shape and not (
            spec.norms_span_heads or spec.query_scale or spec.is_gated
        )
        if spec.has_qk_norms and is_plain:  # The kernel that rotates the heads norms them too.
            q, k = (context.ops.vectors[f"{context.prefix}attn_{x}_norm.weight"] for x in "qk")
            norms = q, k, context.ops.config.norm_epsilon
            self._attention = self._attention._replace(norms=norms)

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        q, k, v, output = matrices
        if self.spec.is_gated:
            self._project_out(x, self._gated(x, q, k, v, chunk, self._attention), output)
            return
        qkv = self._project_in(x, (q, k, v))
        if self.spec.has_qk_norms and not self._attention.norms:
            queries, keys = qkv[:, : q.outputs], qkv[:, q.outputs : q.outputs + k.outputs]
            self._ops.norm(queries, self._prefix + "attn_q_norm", queries)
            self._ops.norm(keys, self._prefix + "attn_k_norm", keys)
        if scale := self.spec.query_scale:
            self._ops.backend.scale_by_position(qkv[:, : q.outputs], chunk.rows.positions, *scale)
        self._project_out(x, self._ops.backend.attended(qkv, chunk.rows, self._attention), output)

    def _gated(
        self, x: Tensor, q: Matrix, k: Matrix, v: Matrix, chunk: Chunk, attention: Attention
    ) -> Any:
        """Q's product goes last, and its norm moves the queries out from between their gates."""
        ops, prefix, size = self._ops, self._prefix, q.outputs // 2
        rows = ops.intermediate_rows(len(x), 3 * size + 2 * k.outputs)
        qkv, mixed = rows[:, : -q.outputs], rows[:, -q.outputs :]
        named = {prefix + "attn_k": k, prefix + "attn_v": v, prefix + "attn_q": q}
        ops.project(self._input(x), named, rows[:, size:])
        keys = qkv[:, size : size + k.outputs]
        ops.norm(mixed, prefix + "attn_q_norm", qkv[:, :size], step=2)
        ops.norm(keys, prefix + "attn_k_norm", keys)
        gates = mixed[:, self.spec.head_dim :]
        return ops.backend.attended(qkv, chunk.rows, attention, gates)
