"""The forward pass: `embed`, the layers, `head`. One function serves every family and device."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noria.base.progress import Advance
from noria.formats.checkpoint import TensorInfo
from noria.formats.config import Layer
from noria.formats.reading import read_vector
from noria.kernels.interface import Attention, Backend, Matrix, Rows
from noria.kernels.replays import MOST_KEPT, Replays
from noria.model.adapters import LowRank
from noria.model.cache import Cache, CachedSequence
from noria.model.mixture import Mixture
from noria.model.passes import Chunk, Describer, Segment
from noria.planning.capacity import LOGIT_ROWS, page_layout, workspace
from noria.planning.plan import Plan
from noria.streaming.store import WeightStore, as_matrix

REPLAYED_ROWS = 64
"""Beyond this, launching kernels one by one no longer holds the device up."""


class Transformer:
    def __init__(self, plan: Plan, backend: Backend[Any], weights: WeightStore) -> None:
        self.plan, self.backend, self.weights = plan, backend, weights
        self.config = config = plan.checkpoint.config
        self.device = device = torch.device(plan.device.name)
        page = page_layout(config, plan.capacity.cache_types)
        pages = weights.arena[: plan.capacity.pages * len(config.layers) * page.size_bytes]
        self.cache = Cache(page, len(config.layers), pages, weights.make_room)
        self._replays = Replays(backend.capture, MOST_KEPT + 16 * len(plan.layout.experts))
        sizes = workspace(plan.checkpoint, plan.capacity)
        self._adapters = LowRank(plan.adapters, sizes.low_rank, device)
        self._describer = Describer(plan.capacity, sizes, device)
        self._residual = torch.empty(sizes.residual, device=device).view(-1, config.width)
        self._wide = torch.empty(sizes.wide, device=device)
        self._branch = torch.empty(sizes.branch, device=device).view(-1, config.width)
        self._logits = torch.empty(sizes.logits, device=device).view(LOGIT_ROWS, -1)
        self._counting = torch.arange(plan.capacity.chunk_rows, dtype=torch.int32, device=device)
        vectors = (info for info in plan.layout.vectors if len(info.shape) == 1)
        self._vectors = {info.name: self._load_vector(info) for info in vectors}
        self._attention = [self._attention_of(*each) for each in enumerate(config.layers)]
        self.mixture: Mixture | None = None
        if weights.experts:
            self.mixture = Mixture(plan, backend, weights.experts, self._wide, self._branch)

    def forward(self, segments: Sequence[Segment], advance: Advance | None = None) -> None:
        """Run a pass. Its rows are numbered through all segments; `head` gives their logits.

        Nothing joins a sequence until `cache.keep` says so. `advance` hears of each half layer.
        """
        for segment in segments:
            self.cache.reserve(segment.sequence, len(segment.tokens))
        chunks = self._describer.describe(segments)
        first = chunks[0]
        is_small = len(chunks) == 1 and len(first.tokens) <= REPLAYED_ROWS and not advance
        shape = (len(first.tokens), len(first.rows.segments), first.rows.longest)
        if is_small and not self.weights.is_streaming and not self.mixture:
            self._replays.run(shape, partial(self._run_chunk, *self._embedding(first), first.rows))
            return
        for chunk in chunks:
            self._embed(*self._embedding(chunk), self._rows_of(chunk))
        if self.mixture:
            self._mixed_layers(self.mixture, chunks, shape if is_small else None, advance)
        else:
            self._layers([(self._rows_of(chunk), chunk.rows) for chunk in chunks], advance)

    def forward_on_device(self, ids: Tensor, rows: Rows) -> None:
        """A small pass that the device itself describes, for a wholly resident model."""
        table = self.weights.resident(self.plan.layout.embedding)
        assert table
        self._replays.run((ids.data_ptr(), len(ids)), partial(self._run_chunk, table, ids, rows))

    def head(self, first_row: int, count: int) -> Tensor:
        """Logits of up to `LOGIT_ROWS` rows of the last pass, valid until the next call."""
        matrix = self.weights.resident(self.plan.layout.head)
        assert matrix
        return self._head(matrix, self._residual[first_row : first_row + count])

    def residual(self, rows: int) -> Tensor:
        """The first rows of the pass, as the layers so far have left them."""
        return self._residual[:rows]

    def rehearse(self, row_counts: Sequence[int]) -> None:
        """Make each kind of call that passes of these sizes make, on stand-ins for the weights.

        Only for a back end that is listing its launches and not running them.
        """
        layout, stand_in = self.plan.layout, partial(as_matrix, data=self._wide)
        kinds = {
            (tuple(info.type for info in group), self.config.layers[index // 2]): index
            for index, group in enumerate(layout.groups)
        }
        for count in row_counts:
            (chunk,) = self._describer.describe([Segment(CachedSequence(), [0] * count)])
            x = self._rows_of(chunk)
            self._embed(stand_in(layout.embedding), chunk.ids, x)
            for index in kinds.values():
                matrices = list(map(stand_in, layout.groups[index]))
                if self.mixture and index % 2:
                    self._route(index // 2, matrices * 2, x, self.mixture.routed[:count])
                    self.mixture.rehearse(x)
                else:
                    self._half_layer(index)(matrices, x, chunk.rows)
            self._head(stand_in(layout.head), x[:LOGIT_ROWS])

    def close(self) -> None:
        self.weights.close()
        self.backend.close()
        if self.mixture:
            self.mixture.close()

    def _run_chunk(self, table: Matrix, ids: Tensor, rows: Rows) -> None:
        x = self._residual[: len(ids)]
        self._embed(table, ids, x)
        self._layers([(x, rows)], None)

    def _embedding(self, chunk: Chunk) -> tuple[Matrix, Tensor]:
        """A table on the device, and the rows of it that the chunk needs."""
        info, count = self.plan.layout.embedding, len(chunk.tokens)
        if table := self.weights.resident(info):
            return table, chunk.ids
        rows = self.weights.embedding_rows(chunk.tokens)
        data = self._wide.view(torch.uint8)[: len(rows)].copy_(rows, non_blocking=True)
        return Matrix(data, info.type, count, self.config.width), self._counting[:count]

    def _embed(self, table: Matrix, ids: Tensor, x: Tensor) -> None:
        self.backend.lookup(table, ids, self.config.embedding_scale, x)

    def _layers(self, chunks: Sequence[tuple[Tensor, Rows]], advance: Advance | None) -> None:
        """Chunks are the inner loop, so that even a long prompt streams each weight once."""
        for index in range(len(self.plan.layout.groups)):
            half_layer = self._half_layer(index)
            with self.weights.group(index) as matrices:
                for x, rows in chunks:
                    half_layer(matrices, x, rows)
            if advance:
                advance(1)

    def _mixed_layers(
        self, mixture: Mixture, chunks: Sequence[Chunk], shape: Hashable, advance: Advance | None
    ) -> None:
        """The host needs each layer's choice of experts, so only what leads to it is replayed."""

        def up_to_choice(layer: int) -> None:
            first = 2 * layer
            groups = self.plan.layout.groups[first : first + 2 * mixture.routers(layer)]
            attention, *routers = (self.weights.residents(g) for g in (groups[0], *groups[1::2]))
            for chunk in chunks:
                x = self._rows_of(chunk)
                self._attend(layer, attention, x, chunk.rows)
                routed = mixture.routed[chunk.first_row :][: len(x)]
                self._route(layer, [router for (router,) in routers], x, routed)

        x = self._residual[: chunks[-1].first_row + len(chunks[-1].tokens)]
        for layer in range(len(self.config.layers)):
            if shape:
                self._replays.run((layer, shape), partial(up_to_choice, layer))
            else:
                up_to_choice(layer)
            if advance:
                advance(1)
            mixture.apply(layer, x)
            if advance:
                advance(1)

    def _route(self, layer: int, routers: list[Matrix], x: Tensor, routed: Tensor) -> None:
        inputs, logits = routed[:, : x.shape[1]], routed[:, x.shape[1] :]
        weight = self._vectors[f"blk.{layer}.ffn_norm.weight"]
        self.backend.norm(x, weight, self.config.norm_epsilon, inputs)
        named = {f"blk.{at}.ffn_gate_inp": each for at, each in enumerate(routers, layer)}
        self._project(self.backend.operand(inputs), named, logits)

    def _half_layer(self, index: int) -> Callable[[list[Matrix], Tensor, Rows], None]:
        return partial(self._feed_forward if index % 2 else self._attend, index // 2)

    def _attend(self, layer: int, matrices: list[Matrix], x: Tensor, rows: Rows) -> None:
        q, k, v, output = matrices
        block = f"blk.{layer}."
        inputs = {block + "attn_q": q, block + "attn_k": k, block + "attn_v": v}
        qkv = self._widen(x, block + "attn_norm", inputs)
        if block + "attn_q_norm.weight" in self._vectors:
            self._norm(qkv[:, : q.outputs], block + "attn_q_norm")
            self._norm(qkv[:, q.outputs : q.outputs + k.outputs], block + "attn_k_norm")
        attended = self.backend.attended(qkv, rows, self._attention[layer])
        self._join(x, attended, {block + "attn_output": output}, block + "post_attention_norm")

    def _feed_forward(self, layer: int, matrices: list[Matrix], x: Tensor, rows: Rows) -> None:
        gate, up, down = matrices
        block = f"blk.{layer}."
        gate_up = self._widen(
            x, block + "ffn_norm", {block + "ffn_gate": gate, block + "ffn_up": up}
        )
        gated = self.backend.gated(gate_up, self.config.activation)
        self._join(x, gated, {block + "ffn_down": down}, block + "post_ffw_norm")

    def _head(self, matrix: Matrix, x: Tensor) -> Tensor:
        logits = self._logits[: len(x)]
        self._project(
            self._normed(x, "output_norm"), {"output": matrix}, logits, self.config.logit_scale
        )
        return logits

    def _widen(self, x: Tensor, norm: str, matrices: dict[str, Matrix]) -> Tensor:
        """Leave the residual stream: norm it, and multiply."""
        width = sum(matrix.outputs for matrix in matrices.values())
        out = self._wide[: len(x) * width].view(-1, width)
        self._project(self._normed(x, norm), matrices, out)
        return out

    def _join(self, x: Tensor, operand: Any, matrices: dict[str, Matrix], post_norm: str) -> None:
        """Multiply, and add the result to the residual stream."""
        if post_norm + ".weight" not in self._vectors:
            self._project(operand, matrices, x, self.config.residual_scale, add=True)
            return
        branch = self._branch[: len(x)]
        self._project(operand, matrices, branch)
        self._norm(branch, post_norm)
        self.backend.add(x, branch, self.config.residual_scale)

    def _project(
        self,
        operand: Any,
        matrices: dict[str, Matrix],
        out: Tensor,
        scale: float = 1.0,
        *,
        add: bool = False,
    ) -> None:
        self.backend.multiply(operand, list(matrices.values()), out, scale=scale, add=add)
        self._adapters.apply(self.backend, operand, matrices, out, scale)
        column = 0
        for name, matrix in matrices.items():
            if (bias := self._vectors.get(name + ".bias")) is not None:
                self.backend.add(out[:, column : column + matrix.outputs], bias, scale)
            column += matrix.outputs

    def _normed(self, x: Tensor, norm: str) -> Any:
        return self.backend.normed(x, self._vectors[norm + ".weight"], self.config.norm_epsilon)

    def _norm(self, x: Tensor, norm: str) -> None:
        self.backend.norm(x, self._vectors[norm + ".weight"], self.config.norm_epsilon, x)

    def _rows_of(self, chunk: Chunk) -> Tensor:
        return self._residual[chunk.first_row : chunk.first_row + len(chunk.tokens)]

    def _load_vector(self, info: TensorInfo) -> Tensor:
        offset = self.config.norm_offset if info.name.endswith("norm.weight") else 0.0
        return torch.from_numpy(read_vector(info) + np.float32(offset)).to(self.device)

    def _attention_of(self, index: int, layer: Layer) -> Attention:
        rope = layer.rope
        frequencies = rope.frequencies_for(self.plan.capacity.context) if rope else ()
        return Attention(
            cache=self.cache.layer(index),
            layout=self.cache.layout,
            heads=self.config.heads,
            scale=self.config.attention_scale,
            window=layer.window or 0,
            frequencies=torch.tensor(frequencies, dtype=torch.float32, device=self.device),
            adjacent=bool(rope and rope.adjacent),
            magnitude=rope.magnitude if rope else 1.0,
            sinks=self._vectors.get(f"blk.{index}.attn_sinks.weight"),
        )
