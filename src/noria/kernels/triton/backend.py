"""The `Backend` interface over the Triton kernels."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.base.units import round_up
from noria.formats.families import Activation
from noria.formats.tensor_types import EXL2
from noria.kernels.interface import (
    Addends,
    Attention,
    ExpertJob,
    ExpertKind,
    Limits,
    Matrix,
    Recurrence,
    Rows,
)
from noria.kernels.triton import (
    adapters,
    attention,
    decoders,
    delta_net,
    elementwise,
    experts,
    misses,
    operands,
    products,
    routing,
    tall,
    tiles,
    trees,
    worklists,
)
from noria.kernels.triton.buffers import OperandBuffers
from noria.kernels.triton.compiling import Launch, settle_cache_keys
from noria.kernels.triton.cublas import CublasProducts
from noria.kernels.triton.decoders import DECODERS
from noria.kernels.triton.grouped import GroupedProducts
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.qwen4 import TritonQwen4
from noria.kernels.triton.router import TritonRouter
from noria.kernels.triton.scratch import scratch_sizes
from noria.kernels.triton.tiles import Card, next_pow2
from noria.kernels.triton.trees import TritonTrees

_RUN: int = operands.RUN.value
_SHORTS, _ROWS, _OCTETS = operands.SHORTS.value, operands.ROWS.value, operands.OCTETS.value


class TritonOperand(NamedTuple):
    """An operand's shape and form, and the buffers that hold it."""

    rows: int
    width: int
    form: int
    has_int8: bool
    buffers: OperandBuffers


class TritonBackend:
    """The `Backend` for NVIDIA GPUs. In Triton's interpreter it also runs on the CPU."""

    def __init__(self, limits: Limits, device: torch.device, card: Card) -> None:
        settle_cache_keys(
            decoders, products, operands, attention, elementwise, experts, routing, delta_net
        )
        settle_cache_keys(tall, adapters, worklists, misses, trees)
        self._card, self._launch = card, Launcher(device)
        self.qwen4, self.tree_kernels = TritonQwen4(self._launch, card), TritonTrees(self._launch)
        sizes = scratch_sizes(limits)
        self._operand = torch.zeros(sizes.operand // 2, dtype=torch.float16, device=device)
        slab = torch.empty(sizes.slab // 2, dtype=torch.float16, device=device)
        self._extra = torch.zeros(sizes.extra // 4, device=device)
        self._permuted = torch.zeros(sizes.permuted // 2, dtype=torch.float16, device=device)
        self._parts = slab.view(torch.float32)
        self._log_weights = torch.empty(sizes.log_weights // 4, device=device)
        # Products read the scales of whole tiles, and each expert has a tile of its own.
        rows = max(round_up(limits.rows, 64), 4 * limits.expert_rows, 32 * limits.used_experts)
        self._row_scales = torch.zeros(rows, 2, device=device)
        self._cublas = CublasProducts(self._launch, slab, self._row_scales)
        self._grouped: GroupedProducts | None = None
        self.device_router: TritonRouter | None = None
        if limits.used_experts:
            buffers = (self._operand, self._extra, self._row_scales)
            self._grouped = GroupedProducts(limits, card, self._launch, buffers, self._permuted)
            self.device_router = TritonRouter(self._launch, self._grouped, limits.used_experts)

    def lookup(self, table: Matrix, ids: Tensor, scale: float, out: Tensor) -> None:
        self._launch(
            products.lookup, (len(ids), math.ceil(table.inputs / 32 / 64)),
            table.data.data_ptr(), *self._launch.matrix_layout(table), ids, scale * table.scale,
            out, out.stride(0), *DECODERS[table.type.name], 64, num_warps=2,
        )  # fmt: skip

    def operand(self, x: Tensor) -> TritonOperand:
        return self._prepare(operands.plain, (x, x.stride(0)), *x.shape)

    def normed(
        self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor | None = None
    ) -> TritonOperand:
        rows, width = x.shape
        whole = next_pow2(max(width, _RUN))
        source = (weight, epsilon, out, 0 if out is None else out.stride(0), x, x.stride(0))
        block = min(whole, 1024) if rows <= 64 else whole
        return self._prepare(operands.normed, source, rows, width, block, WHOLE=whole, num_warps=8)

    def weighted(self, x: Tensor, table: Tensor, choices: Tensor) -> TritonOperand:
        return self._prepare(adapters.weighted, (table, choices, x, x.stride(0)), *x.shape)

    def gated(self, gate_up: Tensor, activation: Activation) -> TritonOperand:
        rows, both = gate_up.shape
        source = (gate_up, gate_up.stride(0))
        return self._prepare(operands.gated, source, rows, both // 2, ACTIVATION=activation)

    def attended(
        self, qkv: Tensor, rows: Rows, layer: Attention, gates: Tensor | None = None
    ) -> TritonOperand:
        splits, head = self._attend_in_splits(qkv, rows, layer), layer.layout.head_dim
        source = (self._parts, self._log_weights, gates, 0 if gates is None else gates.stride(0))
        size = len(qkv), layer.heads * head, 1024 // splits
        return self._prepare(operands.merged, source, *size, SPLITS=splits, HEAD=head)

    def attend(self, qkv: Tensor, rows: Rows, layer: Attention) -> None:
        splits, head = self._attend_in_splits(qkv, rows, layer), layer.layout.head_dim
        self._launch(
            attention.merge_splits, (len(qkv), layer.heads, math.ceil(head / 128)),
            self._parts, self._log_weights, qkv, qkv.stride(0), splits, head, 128,
        )  # fmt: skip

    def multiply_heads(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        (heads, outputs, inputs), rows = weights.shape, 16 if len(x) <= 64 else 64
        self._launch(
            attention.multiply_heads, (math.ceil(len(x) / rows), outputs // 32, heads),
            x, *x.stride()[:2], weights, *weights.stride(), out, *out.stride()[:2], len(x),
            inputs, rows, 32,
        )  # fmt: skip

    def recurrent(self, x: Tensor, rows: Rows, recurrence: Recurrence, layer: int) -> TritonOperand:
        delta_net.launch_pass(self._launch, x, rows, recurrence, layer)
        shape = recurrence.shape
        weight = recurrence.constants[layer, shape.norm_start :]
        source = (x, x.stride(0), shape.result_start, shape.channels, weight, recurrence.epsilon)
        heads: dict[str, Any] = {"VALUE": shape.value_dim, "BY_SIGMOID": shape.gates_by_sigmoid}
        return self._prepare(delta_net.gated_norm, source, len(x), shape.values, **heads)

    def replay(self, recurrence: Recurrence, slot: int, log_row: int, depth: int) -> None:
        delta_net.launch_replay(self._launch, recurrence, slot, log_row, depth)

    def multiply(
        self,
        x: TritonOperand,
        matrices: Sequence[Matrix],
        out: Tensor,
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        column = 0
        for (kind, own, _), alike in itertools.groupby(matrices, partial(_launch_key, x)):
            together = list(alike)
            assert all(matrix.inputs == x.width for matrix in together)
            outputs = sum(matrix.outputs for matrix in together)
            target = out if outputs == out.shape[1] else out[:, column : column + outputs]
            ordered = self._in_order_of(together[0], x)
            if kind:
                self._decode_and_multiply(ordered, together, target, scale * own, add)
            else:
                self._cublas.multiply(ordered.buffers.values, together, target, scale * own, add)
            column += outputs

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, step: int = 1) -> None:
        width = len(weight)
        self._launch(
            elementwise.norm, (len(x), x.shape[1] // width // step),
            x, x.stride(0), weight, width, epsilon, out, out.stride(0), next_pow2(width), step,
        )  # fmt: skip

    def gate_rows(self, x: Tensor, inputs: Tensor, weight: Tensor) -> None:
        self._launch(
            elementwise.gate_rows, (len(x),), x, x.stride(0), x.shape[1],
            inputs, inputs.stride(0), len(weight), weight, next_pow2(max(len(weight), x.shape[1])),
        )  # fmt: skip

    def add(self, x: Tensor, other: Tensor, scale: float = 1.0) -> None:
        rows, width = x.shape
        self._launch(
            elementwise.add, (rows, math.ceil(width / 1024)),
            x, x.stride(0), other, other.stride(0) if other.ndim == 2 else 0, width, scale, 1024,
        )  # fmt: skip

    def scale(self, x: Tensor, factor: float, out: Tensor) -> None:
        self._for_each_row(elementwise.scale, x, factor, out, out.stride(0))

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
        self._for_each_row(elementwise.scale_by_position, x, positions, beta, period)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._for_each_row(elementwise.soft_cap, x, cap)

    def experts(
        self,
        x: Tensor,
        sources: NDArray[np.int64],
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        gate_up: Tensor,
        addends: Addends | None = None,
    ) -> None:
        assert self._grouped
        self._grouped.run(x, sources, jobs, kind, gate_up, addends)

    def shared(self, count: int) -> Tensor:
        return torch.empty(count, pin_memory=self._operand.is_cuda)

    def wait(self, copy: tuple[Tensor, Tensor] | None = None) -> None:
        assert self._grouped
        self._grouped.wait(copy)

    def capture(self, work: Callable[[], None], *, torch_ops: bool = False) -> Callable[[], None]:
        return self._launch.capture(work)

    def rehearse(self, work: Callable[[], None]) -> list[Launch]:
        """The launches that `work` would make. None of them runs."""
        return self._launch.rehearse(work)

    def close(self) -> None:
        self._grouped = self.device_router = None
        self._operand = self._extra = self._parts = self._permuted = torch.empty(0)
        self._cublas = CublasProducts(self._launch, self._parts, self._row_scales)

    def _attend_in_splits(self, qkv: Tensor, rows: Rows, layer: Attention) -> int:
        """Attend, and return the number of splits whose results are yet to be merged."""
        count, segments = len(qkv), len(rows.segments)
        kv_heads, head = layer.layout.kv_heads, layer.layout.head_dim
        shape, planes = (layer.heads, kv_heads, head), attention.plane_starts(layer.layout)
        sources = (qkv, qkv.stride(0), layer.cache, layer.cache.stride(0), rows.positions)
        paging = (rows.segments, rows.tables, rows.tables.stride(0))
        pairs, written = len(layer.frequencies), layer.written
        self._launch(
            attention.rotate_and_store,
            (count, math.ceil((layer.heads + 2 * written.kv_heads) / 8)),
            *sources, rows.owners, *paging, layer.frequencies if pairs else qkv, layer.magnitude,
            *(layer.norms or (None, None, 0.0)),
            layer.heads, written.kv_heads, head, *attention.plane_starts(written),
            pairs, layer.adjacent, 8, next_pow2(head // 2),
        )  # fmt: skip
        if layer.selected is not None:  # Each row has keys of its own, as if it were a segment.
            tile = tiles.attention(self._card, count, 1, count, *shape)
            head_tiles = math.ceil(layer.heads / kv_heads / tile.queries) * kv_heads
            self._launch(
                attention.attend_selected, (count, head_tiles, tile.splits),
                *sources[:4], rows.owners, *paging[1:], layer.selected, layer.selected.stride(0),
                layer.scale, self._parts, self._log_weights,
                *shape, *planes, max(next_pow2(head), 16), tile.queries, tile.keys,
                num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            return tile.splits
        tile = tiles.attention(self._card, count, rows.longest, segments, *shape)
        query_tiles = math.ceil(rows.longest * layer.heads / kv_heads / tile.queries)
        self._launch(
            attention.attend, (query_tiles, segments * kv_heads, tile.splits),
            *sources, *paging, rows.ancestry, rows.ancestry.stride(0), layer.scale, layer.sinks,
            self._parts, self._log_weights,
            *shape, *planes, max(next_pow2(head), 16), layer.window, tile.queries, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return tile.splits

    def _for_each_row(self, kernel: Any, x: Tensor, *more: Any) -> None:
        rows, width = x.shape
        self._launch(kernel, (rows, math.ceil(width / 1024)), x, x.stride(0), width, *more, 1024)

    def _prepare(
        self,
        kernel: Any,
        source: tuple[Any, ...],
        rows: int,
        width: int,
        block: int = 1024,
        **options: Any,
    ) -> TritonOperand:
        _, expands, int8 = self._card.method(rows)
        form, int8 = (_ROWS if expands else _OCTETS, int8) if rows > 1 else (_SHORTS, False)
        self._launch(
            kernel, (rows, math.ceil(round_up(width, _RUN) / block)),
            *source, width, self._operand, self._extra, self._row_scales, form, int8, block,
            **options,
        )  # fmt: skip
        return TritonOperand(rows, width, form, int8, OperandBuffers(self._operand, self._extra))

    def _in_order_of(self, matrix: Matrix, x: TritonOperand) -> TritonOperand:
        """`x` as the matrix takes it: for EXL2, a permuted copy."""
        if matrix.type != EXL2:
            return x
        if not len(self._permuted):
            raise ValueError("An EXL2 matrix needs `Limits.permutes_inputs`.")
        copy = OperandBuffers.within(self._permuted, is_int8=x.has_int8)
        block = 256 if x.rows <= 16 else 1024
        self._launch(
            operands.permuted, (x.rows, math.ceil(round_up(x.width, _RUN) / block)),
            matrix.data.data_ptr(), *x.buffers, x.width, None if x.has_int8 else copy.values,
            copy.extra, x.form, x.has_int8, block,
        )  # fmt: skip
        return x._replace(buffers=copy)

    def _decode_and_multiply(
        self, x: TritonOperand, matrices: Sequence[Matrix], out: Tensor, scale: float, add: bool
    ) -> None:
        kind, absent = matrices[0].type, [0] * (3 - len(matrices))
        counts = [matrix.outputs for matrix in matrices]
        abc = (*(matrix.data.data_ptr() for matrix in matrices), *absent, *counts, *absent)
        lut, *row = self._launch.matrix_layout(matrices[0])
        common = (*abc, lut, *row, out, scale, int(add))
        is_one_row, has_experts = x.form == _SHORTS, self._grouped is not None
        if is_one_row and (cut := tiles.tall(self._card, counts, x.width, kind, has_experts)):
            self._launch(
                tall.tall_one_row, (cut.programs,), *abc, lut, cut.strips, out, scale, int(add),
                *x.buffers, *DECODERS[kind.name], cut.rows, *row, cut.prefetches, cut.warps,
                num_warps=cut.warps, maxnreg=tiles.TALL_REGISTERS,
            )  # fmt: skip
            return
        if is_one_row:
            one = tiles.one_row(self._card, sum(counts), x.width, kind)
            self._launch(
                products.one_row, (sum(math.ceil(count / one.rows) for count in counts),),
                *common, *x.buffers, *DECODERS[kind.name], one.rows, one.lanes, num_warps=one.warps,
            )  # fmt: skip
            return
        int8 = _takes_int8(x, matrices[0])
        tile = tiles.many_rows(self._card, sum(counts), x.width, x.rows)
        row_tiles = sum(math.ceil(count / (16 * tile.strips * tile.warps)) for count in counts)
        self._launch(
            products.many_rows, (math.ceil(x.rows / (8 * tile.octets)), row_tiles),
            *common, x.buffers.extra if int8 else x.buffers.values, self._row_scales,
            out.stride(0), x.rows, *DECODERS[kind.name], int8, *tile,
            num_warps=tile.splits * tile.warps,
        )  # fmt: skip


def _launch_key(x: TritonOperand, matrix: Matrix) -> tuple[str | None, float, bytes | int]:
    """What matrices must have in common to be multiplied together. For cuBLAS the type is None."""
    is_expanded = x.form == _ROWS and not _takes_int8(x, matrix)
    order = id(matrix) if matrix.type == EXL2 and not matrix.order else matrix.order
    return None if is_expanded else matrix.type.name, matrix.scale, order


def _takes_int8(x: TritonOperand, matrix: Matrix) -> bool:
    return x.has_int8 and matrix.type.block_weights > 1
