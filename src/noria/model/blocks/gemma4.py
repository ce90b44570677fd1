"""Gemma 4's attention, feed-forward network and experts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from noria.formats.blocks.gemma4 import (
    LAYER_SCALE,
    ROUTED_POST_NORM,
    SHARED_POST_NORM,
    Gemma4AttentionSpec,
    Gemma4FeedForwardSpec,
    Gemma4MoeSpec,
    Gemma4SharedExpertSpec,
    SharedKVAttentionSpec,
)
from noria.formats.families import ROUTER_NORM
from noria.kernels.interface import Matrix
from noria.model.blocks.attention import AttentionBlock
from noria.model.blocks.block import BlockContext
from noria.model.blocks.feed_forward import FeedForwardBlock
from noria.model.blocks.moe import MoeBlock
from noria.model.passes import Chunk


class Gemma4AttentionBlock(AttentionBlock):
    """Attention with a norm of the values, which may come from K's product."""

    def __init__(self, spec: Gemma4AttentionSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._ones = torch.ones(spec.head_dim, device=self._attention.cache.device)
        self._values_are_keys = spec.values_are_keys

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        ops, prefix, (*inputs, output) = self._ops, self._prefix, matrices
        qkv = ops.intermediate_rows(len(x), self.spec.intermediate_width)
        _, keys, values = qkv.split([inputs[0].outputs, *[inputs[1].outputs] * 2], 1)
        products = qkv[:, : sum(matrix.outputs for matrix in inputs)]
        named = dict(zip(self._names, inputs, strict=False))
        ops.project(ops.normed(x, prefix + self.spec.norm), named, products)
        source = keys if self._values_are_keys else values
        ops.backend.norm(source, self._ones, ops.config.norm_epsilon, values)
        self._project_out(x, ops.backend.attended(qkv, chunk.rows, self._attention), output)


class SharedKVAttentionBlock(AttentionBlock):
    """Attention over an earlier layer's share of the KV cache, to which it writes nothing."""

    def __init__(self, spec: SharedKVAttentionSpec, context: BlockContext) -> None:
        source = next(
            number
            for number, block in enumerate(context.ops.config.blocks)
            if block.layer == spec.source_layer and block.spec.kv_shape
        )
        super().__init__(spec, context._replace(number=source))
        self._attention = self._attention._replace(only_reads=True)

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        ops, (q, output) = self._ops, matrices
        queries = self._project_in(x, (q,))
        ops.norm(queries, self._prefix + "attn_q_norm", queries)
        self._project_out(x, ops.backend.attended(queries, chunk.rows, self._attention), output)


class Gemma4FeedForwardBlock(FeedForwardBlock):
    """A feed-forward network, and then the layer's scale if the layer ends with it."""

    def __init__(self, spec: Gemma4FeedForwardSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        scale = f"{context.prefix}{LAYER_SCALE}.weight"
        self._scale = float(context.ops.vectors[scale]) if spec.ends_layer else 1.0

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        super().run(matrices, x, chunk)
        if self._scale != 1:
            self._ops.backend.scale(x, self._scale, x)


class Gemma4MoeBlock(MoeBlock):
    """Routes a chunk, sets its residual stream aside, and leaves zeros for experts to add to."""

    def __init__(self, spec: Gemma4MoeSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        self._residual_columns = spec.residual_columns

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        ops, width = self._ops, self.spec.width
        routed = self._experts.routed[chunk.first_row :][: len(x)]
        ops.norm(x, self._prefix + self.spec.norm, routed[:, :width])
        routers = dict(zip(self._routers, matrices, strict=False))
        logits = routed[:, width:][:, : len(routers) * self.spec.count]
        ops.project(ops.normed(x, self._prefix + ROUTER_NORM), routers, logits, width**-0.5)
        ops.backend.scale(x, 1.0, routed[:, self._residual_columns])
        ops.backend.scale(x, 0.0, x)


class Gemma4SharedExpertBlock(Gemma4FeedForwardBlock):
    """Takes the routed experts' sum in `x`, adds its own result, and restores the residual."""

    def __init__(self, spec: Gemma4SharedExpertSpec, context: BlockContext) -> None:
        super().__init__(spec, context)
        moe = context.ops.config.experts
        assert context.experts and isinstance(moe, Gemma4MoeSpec)
        self._residual = context.experts.routed[:, moe.residual_columns]

    def run(self, matrices: Sequence[Matrix], x: Tensor, chunk: Chunk) -> None:
        ops, prefix, (gate, up, down) = self._ops, self._prefix, matrices
        residual, branch = self._residual[chunk.first_row :][: len(x)], ops.branch[: len(x)]
        gated = ops.backend.gated(self._project_in(residual, (gate, up)), self.spec.activation)
        ops.project(gated, {self._names[-1]: down}, branch)
        ops.norm(branch, prefix + SHARED_POST_NORM, branch)
        ops.norm(x, prefix + ROUTED_POST_NORM, x)
        ops.backend.add(x, branch)
        ops.norm(x, f"{prefix}{self.spec.post_norm}", x)
        ops.backend.add(x, residual)
        ops.backend.scale(x, self._scale, x)
