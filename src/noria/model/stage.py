"""A pipeline stage: the blocks that one device runs, with their weights and KV pages."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from noria.base.progress import Advance
from noria.formats.blocks.ngram_embedding import NgramEmbeddingSpec
from noria.kernels.graphs import GRAPH_ROWS, MAX_GRAPHS, GraphCache
from noria.kernels.interface import Backend, Matrix, Rows
from noria.kernels.pages import pages_for
from noria.kernels.views import cached_slices
from noria.kvcache.page_tables import CachedSequence
from noria.kvcache.pages import KVPages, Pages
from noria.kvcache.states import RecurrentStates, States
from noria.model.blocks import IMPLEMENTATIONS
from noria.model.blocks.block import Block, BlockContext
from noria.model.ngram_lookup import NgramLookup
from noria.model.ops import Ops
from noria.model.passes import Chunk, PassBuilder, Segment
from noria.model.per_layer_table import PerLayerTable
from noria.moe.device_routing import DeviceRouting, Experts
from noria.moe.runner import ExpertRunner
from noria.moe.store import MoeWeightStore
from noria.planning.capacity import workspace
from noria.planning.layout import WeightGroup
from noria.planning.plan import Plan
from noria.streaming.store import WeightStore, as_matrix


class Pending(Protocol):
    """Activations that a remote stage is still computing."""

    def result(self) -> Tensor:
        """Wait for rows that another process computes."""


Activations: TypeAlias = Tensor | Pending
"""The residual stream of a pass, fp32 `[rows, row_width]`. Valid until its stage next runs."""
_Route: TypeAlias = Callable[[int], None]
"""Runs the blocks that lead up to a layer's choice of experts."""


class Report(NamedTuple):
    """What a stage moved in a pass."""

    traffic: Counter[str]
    """Since the last report."""
    is_streaming: bool
    """Whether it waited for the same weights whatever its rows, as one with experts never does."""
    arithmetic_seconds: float
    """If it streamed: the time of its blocks, without their waits for weights."""


class Stage(Protocol):
    """A pipeline stage. A pass is `begin`, a `run` for each range of its layers, and `report`."""

    @property
    def pages(self) -> Pages: ...

    @property
    def states(self) -> States: ...

    def begin(self, segments: Sequence[Segment]) -> None:
        """Start a pass over these rows. An earlier one need not have ended."""

    def run(self, layers: range, x: Activations, advance: Advance | None) -> Activations:
        """Run some layers, counted within this stage. `advance` hears of each block."""

    def report(self) -> Report:
        """End the pass."""

    def time_arithmetic(self, row_counts: Sequence[int]) -> list[float]:
        """This stage's share of `Transformer.time_arithmetic`."""

    def close(self) -> None:
        """Free the stage's memory and threads."""


class LocalStage:
    """A `Stage` in this process. The first one also has the embedding and the output head."""

    def __init__(self, plan: Plan, backend: Backend[Any], weights: WeightStore) -> None:
        self.plan, self.backend, self.weights = plan, backend, weights
        self.device = device = torch.device(plan.device.name)
        config, capacity = plan.checkpoint.config, plan.capacity
        sizes = workspace(plan.checkpoint, capacity)
        self.pages = KVPages(plan, weights)
        self._ops = ops = Ops(plan, backend, sizes)
        self.states = RecurrentStates(plan, backend, weights, ops.vectors)
        self._graphs = GraphCache(backend.capture, MAX_GRAPHS + 16 * len(plan.layout.experts))
        self._builder = PassBuilder(capacity, sizes, device, bool(config.state_shape))
        self._activations = torch.empty(sizes.residual, device=device).view(-1, config.row_width)
        self._residual, self._streams = self._activations.tensor_split([config.width], 1)
        self._first_streams = torch.zeros(self._streams.shape[1], device=device)
        """Hyper-connections start with empty streams, which each get all of the embedding."""
        self._first_streams[config.streams * config.width :] = 1
        self._logits = torch.empty(sizes.logits, device=device).view(-1, config.vocabulary_size)
        counting = torch.arange(capacity.chunk_rows, dtype=torch.int32, device=device)
        self._counting = cached_slices(counting)
        self._activation_rows = cached_slices(self._activations)
        self._residual_rows = cached_slices(self._residual)
        self._embedding_bytes = cached_slices(ops.intermediate.view(torch.uint8))
        self._chunks: list[Chunk] = []
        self._timed: list[tuple[Any, Any]] = []
        self.x = self._activations
        """The rows of the pass, as the blocks so far have left them."""
        self.experts: ExpertRunner | None = None
        self.device_routing: DeviceRouting | None = None
        if isinstance(weights, MoeWeightStore):
            cache = weights.experts
            self.experts = ExpertRunner(plan, backend, cache, ops.intermediate, ops.branch)
            if backend.device_router:
                self.device_routing = DeviceRouting(
                    plan, backend, self.experts, cache, self._graphs
                )
        self._ngrams: NgramLookup | None = None
        for number, block in enumerate(config.blocks):
            if isinstance(block.spec, NgramEmbeddingSpec):
                self._ngrams = NgramLookup(plan, number, ops, self.pages)
        inputs = config.per_layer_inputs
        self._per_layer = PerLayerTable(plan, inputs, ops) if inputs else None
        rare = self._streams, self._ngrams, self._per_layer
        shared = capacity.context, ops, self.pages, self.states, self.experts, *rare
        self._blocks = [
            IMPLEMENTATIONS[type(block.spec)](block.spec, BlockContext(n, block.prefix, *shared))
            for n, block in enumerate(config.blocks)
        ]

    def begin(self, segments: Sequence[Segment]) -> None:
        self._chunks, self._timed = self._builder.describe(segments), []
        self._ops.adapters.begin(segments)
        self.x = self._activation_rows(0, self._chunks[-1].first_row + len(self._chunks[-1].tokens))
        if self._ngrams:
            with self.plan.device.current():
                self._ngrams.fetch(segments, self._chunks)

    def embed(self) -> Tensor:
        """Start the residual stream from the tokens of the pass."""
        for chunk in self._chunks:
            work = partial(self._look_up, *self._embedding(chunk), self._rows_of(chunk))
            if len(self._chunks) == 1 and len(chunk.tokens) <= GRAPH_ROWS:
                self._graphs.run((len(chunk.tokens), chunk.ids.data_ptr()), work)
            else:
                work()
        if self._per_layer:
            self._per_layer.fetch(self._chunks)
        if self._ops.config.streams > 1:
            self._streams[: len(self.x)] = self._first_streams
        return self.x

    def receive(self, x: Activations) -> None:
        """Take over the residual stream from another stage."""
        if x is not self.x:
            self.x.copy_(x if isinstance(x, Tensor) else x.result())

    def run(self, layers: range, x: Activations, advance: Advance | None) -> Tensor:
        starts = self.plan.checkpoint.config.layer_starts
        blocks = range(starts[layers.start], starts[layers.stop])
        with self.plan.device.current():
            self.receive(x)
            first, *others = self._chunks
            is_small = not (others or advance) and len(first.tokens) <= GRAPH_ROWS
            is_graph, rows = is_small and not self.weights.is_streaming, first.rows
            shape = (len(first.tokens), rows.segments.shape[0], rows.longest, rows.has_trees)
            if self.experts:
                self._run_with_experts(blocks, self.experts, shape if is_graph else None, advance)
            elif is_graph:
                self._graphs.run((blocks, shape), partial(self._run_blocks, blocks, self._chunks))
            else:
                self._run_blocks(blocks, self._chunks, advance)
        return self.x

    def report(self) -> Report:
        traffic = self.weights.traffic.copy()
        self.weights.traffic.clear()
        is_streaming = self.weights.is_streaming and not self.experts
        return Report(traffic, is_streaming, self._timed_seconds())

    def time_arithmetic(self, row_counts: Sequence[int]) -> list[float]:
        """Only the first block of each kind is timed, on the first page of the KV cache."""
        kinds, totals = [type(block) for block in self._blocks], [0.0] * len(row_counts)
        self._activations[: max(row_counts)] = torch.arange(self._activations.shape[1]).sin()
        for kind, count in Counter(kinds).items():
            index = kinds.index(kind)
            with self.plan.device.current(), self.weights.group(index) as matrices:
                for at, rows in enumerate(row_counts):
                    self.begin([Segment(CachedSequence([0] * pages_for(rows)), [0] * rows)])
                    times = []
                    for _ in range(3):
                        self._run_block(index, matrices, self._chunks, is_timed=True)
                        times.append(self._timed_seconds())
                    totals[at] += count * min(times)
        self.weights.traffic.clear()
        return totals

    def forward_on_device(self, ids: Tensor, rows: Rows) -> None:
        """Run a small pass whose rows the device itself describes, in a wholly resident model."""
        tokens = ids.tolist() if self._per_layer else [0] * len(ids)  # Only the host reads a disk.
        self._chunks, self.x = [Chunk(0, tokens, ids, rows)], self._residual[: len(ids)]
        self.embed()
        blocks, shape = range(len(self._blocks)), (ids.data_ptr(), len(ids), rows.longest)
        if self.experts:
            self._run_with_experts(blocks, self.experts, shape, None)
        else:
            self._graphs.run(shape, partial(self._run_blocks, blocks, self._chunks))

    def head(self, first_row: int, count: int) -> Tensor:
        """The logits of some rows of the last pass."""
        (matrix,) = self.weights.residents(self.plan.layout.ends[:1])
        self._ops.adapters.first_row = first_row
        return self._head(matrix, self._residual[first_row : first_row + count])

    def head_of(self, rows: Sequence[int]) -> Tensor:
        """As `head`, for any rows of one segment, in their order there."""
        (matrix,) = self.weights.residents(self.plan.layout.ends[:1])
        self._ops.adapters.first_row = rows[0]
        chosen = torch.tensor(rows).to(self.device, non_blocking=True)
        return self._head(matrix, self._residual.index_select(0, chosen))

    def rehearse(self, row_counts: Sequence[int]) -> None:
        """Make each kind of call that passes of these sizes make, on stand-ins for the weights.

        Only for a back end that is listing its launches and not running them.
        """
        layout, stand_in = self.plan.layout, partial(as_matrix, data=self._ops.intermediate)
        kinds: dict[Hashable, tuple[WeightGroup, Block[Any]]] = {}
        for group, block in zip(layout.groups, self._blocks, strict=True):
            alike = tuple(a.scale == b.scale for a, b in itertools.pairwise(group))  # One launch
            kinds.setdefault((*(info.type for info in group), alike, block.spec), (group, block))
        most = self.plan.capacity.sequences
        for count, sequences in itertools.product(row_counts, (1, 2, 4, 8, 16, 32)):
            if sequences > min(most, count):
                continue
            lengths = [len(range(first, count, sequences)) for first in range(sequences)]
            (chunk,) = self._builder.describe([Segment(CachedSequence(), [0] * n) for n in lengths])
            x = self._rows_of(chunk)
            for group, block in kinds.values():
                if sequences == 1 or block.spec.kv_shape:  # No other block sees the segments.
                    block.rehearse(list(map(stand_in, group)), x, chunk)
            if layout.ends and sequences == 1:
                head, embedding = map(stand_in, layout.ends)
                self._look_up(embedding, chunk.ids, x)
                self._head(head, x[: len(self._logits)])

    def close(self) -> None:
        if self.device_routing:
            self.device_routing.close()
        self.weights.close()
        self.backend.close()
        if self.experts:
            self.experts.close()
        if self._ngrams:
            self._ngrams.close()
        if self._per_layer:
            self._per_layer.close()

    def _run_blocks(
        self, blocks: range, chunks: Sequence[Chunk], advance: Advance | None = None
    ) -> None:
        """Chunks are the inner loop, so that even a long prompt streams each weight once."""
        for index in blocks:
            with self.weights.group(index) as matrices:
                self._run_block(index, matrices, chunks, is_timed=self.weights.is_streaming)
            if advance:
                advance(1)

    def _run_with_experts(
        self, blocks: range, experts: ExpertRunner, shape: Hashable, advance: Advance | None
    ) -> None:
        """Where Python needs each router's choice, only what leads up to it is a graph."""
        first_layer = bisect_left(experts.blocks, blocks.start)
        layers = range(first_layer, bisect_left(experts.blocks, blocks.stop))
        x = self._residual_rows(0, self.x.shape[0])

        def first_block(layer: int) -> int:
            return experts.blocks[layer - 1] + 1 if layer > first_layer else blocks.start

        def up_to_choice(layer: int) -> None:
            index = experts.blocks[layer]
            self._run_blocks(range(first_block(layer), index), self._chunks, advance)
            routers = self.weights.residents(experts.routers_of_block(index))
            for chunk in self._chunks:
                self._blocks[index].run(routers, self._rows_of(chunk), chunk)
            experts.choose(layer, x.shape[0])

        def all_blocks(add_experts: Experts, route: _Route = up_to_choice) -> None:
            for layer in layers:
                route(layer)
                add_experts(layer)
                if advance:
                    advance(1)
            self._run_blocks(range(first_block(layers.stop), blocks.stop), self._chunks, advance)

        def replay_up_to_choice(layer: int) -> None:
            self._graphs.run((layer, blocks, shape), partial(up_to_choice, layer))

        routing, key = self.device_routing, shape and (blocks, shape)
        if not (layers and routing and routing.run(layers, x, key, all_blocks)):
            all_blocks(partial(experts.apply, x=x), replay_up_to_choice if shape else up_to_choice)

    def _run_block(
        self, index: int, matrices: Sequence[Matrix], chunks: Sequence[Chunk], *, is_timed: bool
    ) -> None:
        start = self.plan.device.timestamp() if is_timed else None
        for chunk in chunks:
            self._ops.adapters.first_row = chunk.first_row
            self._blocks[index].run(matrices, self._rows_of(chunk), chunk)
        if is_timed:
            self._timed.append((start, self.plan.device.timestamp()))

    def _timed_seconds(self) -> float:
        timed, self._timed = self._timed, []
        return sum(self.plan.device.seconds_between(*each) for each in timed)

    def _look_up(self, table: Matrix, ids: Tensor, x: Tensor) -> None:
        self.backend.lookup(table, ids, self._ops.config.embedding_scale, x)

    def _head(self, matrix: Matrix, x: Tensor) -> Tensor:
        ops, logits = self._ops, self._logits[: len(x)]
        normed = ops.normed(x, "output_norm") if ops.config.streams == 1 else ops.backend.operand(x)
        ops.project(normed, {"output": matrix}, logits, ops.config.logit_scale)
        if ops.config.logit_cap:
            ops.backend.soft_cap(logits, ops.config.logit_cap)
        return logits

    def _embedding(self, chunk: Chunk) -> tuple[Matrix, Tensor]:
        """A table on the device, and the rows of it that the chunk needs."""
        if table := self.weights.resident(self.plan.layout.ends[1]):
            return table, chunk.ids
        return self._uploaded_embedding(self, chunk.tokens)

    def _uploaded_embedding(self, owner: "LocalStage", tokens: list[int]) -> tuple[Matrix, Tensor]:
        """As `_embedding`, for a table that its owner holds in RAM or on disk."""
        info, count = owner.plan.layout.ends[1], len(tokens)
        rows = owner.weights.embedding_rows(tokens)
        data = self._embedding_bytes(0, rows.shape[0]).copy_(rows, non_blocking=True)
        return Matrix(data, info.type, count, info.shape[1], info.scale), self._counting(0, count)

    def _rows_of(self, chunk: Chunk) -> Tensor:
        return self._residual_rows(chunk.first_row, len(chunk.tokens))
