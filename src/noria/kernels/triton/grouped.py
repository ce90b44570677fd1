"""Products with many experts in one launch: the host's side of `experts.py`."""

import itertools
import math
import struct
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.base.units import round_up
from noria.formats.tensor_types import EXL2
from noria.kernels.graphs import GraphCache
from noria.kernels.interface import Addends, ExpertJob, ExpertKind, Limits
from noria.kernels.triton import experts, operands, tiles
from noria.kernels.triton.buffers import OperandBuffers
from noria.kernels.triton.decoders import DECODERS
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.tiles import Card, next_pow2
from noria.kernels.views import cached_views

_WORKLISTS, _GRAPHS = 16, 512
_LINE: int = experts.LINE.value
_RUN: int = operands.RUN.value
_BLOCK = 1024


class _Shape(NamedTuple):
    """All that the launches for a worklist depend on."""

    kind: ExpertKind
    method: tuple[int, bool, bool]
    tiles: int
    listed: int
    """The room for `sources`, after the tiles."""
    summed: int
    """Lines for `combine`, after that."""


class GroupedProducts:
    """Grouped matrix products for MoE: writes worklists and launches the kernels for them."""

    def __init__(
        self,
        limits: Limits,
        card: Card,
        launch: Launcher,
        buffers: tuple[Tensor, ...],
        permuted: Tensor,
    ) -> None:
        self._card, self._launch, self._permuted = card, launch, permuted
        self._operand, self._extra, self._row_scales = self._buffers = buffers
        self._most_tiles = max(limits.expert_rows // 8, limits.used_experts)
        self._used = limits.used_experts
        size = self._most_tiles * _LINE + 4 * next_pow2(limits.expert_rows) + 6 * self._used + 4
        is_cuda = launch.device.type == "cuda"
        self._worklists = torch.zeros(
            _WORKLISTS, round_up(size, 2), dtype=torch.int64, pin_memory=is_cuda
        ).unbind()
        self._writable = [worklist.numpy() for worklist in self._worklists]
        size += 3 * max(limits.pass_rows, limits.rows) * self._used
        self.worklist = on_device = torch.zeros(size, dtype=torch.int64, device=launch.device)
        self._worklist_from = cached_views(lambda start: on_device[start:])
        self.operand = OperandBuffers(self._operand, self._extra)
        self._graphs = GraphCache(launch.capture, _GRAPHS)
        self._queued = 0

    def wait(self, copy: tuple[Tensor, Tensor] | None = None) -> None:
        """Do `Backend.wait`. Afterwards every worklist in RAM may be written again."""
        if copy:
            copy[0].copy_(copy[1])
        elif self._launch.device.type == "cuda":
            torch.cuda.current_stream(self._launch.device).synchronize()
        self._queued = 0

    def run(
        self,
        x: Tensor,
        sources: NDArray[np.int64],
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        gate_up: Tensor,
        addends: Addends | None,
    ) -> None:
        """Do `Backend.experts`."""
        method = self._method(x.shape[0], kind)
        tokens = method[0]
        parts: list[Sequence[ExpertJob] | NDArray[np.int64]] = [jobs]
        most = self._used
        if tokens > 1 and jobs:
            lines = _in_tiles(jobs, tokens, kind.width)
            most = self.most_tiles(kind, gate_up, tokens)
            parts = [lines[start : start + most] for start in range(0, len(lines), most)]
        listed = max(next_pow2(len(sources)), 2)
        for part in parts:
            if self._queued == _WORKLISTS:
                self.wait()
            worklist, last = self._writable[self._queued], addends if part is parts[-1] else None
            count = min(max(next_pow2(len(part)), self._used), most) if len(part) else 0
            _write_tiles(worklist, part, count, sources)
            summed = _write_addends(worklist[count * _LINE + listed :], last) if last else 0
            shape = _Shape(kind, method, count, listed, summed)
            work = partial(self._launch_all, self._worklists[self._queued], shape, x, gate_up, last)
            self._queued += 1
            if self._launch.is_rehearsing:
                work()
            else:
                places = x.data_ptr(), gate_up.data_ptr(), last and last.into.data_ptr()
                self._graphs.run((shape, places, self._queued), work)

    def _launch_all(
        self, worklist: Tensor, shape: _Shape, x: Tensor, gate_up: Tensor, addends: Addends | None
    ) -> None:
        start = shape.tiles * _LINE + shape.listed
        self.copy_mapped(worklist, self.worklist, start + 3 * shape.summed)
        if shape.tiles:
            self.gather(x, shape.kind, shape.tiles)
            self.multiply(len(x), gate_up, shape.kind, shape.tiles)
        if addends:
            self.combine(start, shape.summed, addends.into)

    def copy_mapped(self, source: Tensor, target: Tensor, count: int) -> None:
        """Copy the first `count` numbers of `source`, which is in pinned RAM."""
        grid = (math.ceil(count / _BLOCK),)
        self._launch(experts.copy_mapped, grid, source, target, count, _BLOCK)

    def tile_rows(self, rows: int, kind: ExpertKind) -> int:
        """The rows in each tile, in a call of `rows` rows."""
        return tiles.expert_tokens(rows, kind.share)

    def most_tiles(self, kind: ExpertKind, gate_up: Tensor, tokens: int) -> int:
        """How many tiles of `tokens` rows the scratch memory holds."""
        widest = round_up(max(kind.width, kind.intermediate_size), _RUN)
        rows = min(len(gate_up) // (2 * kind.intermediate_size), len(self._operand) // widest)
        return min(rows // tokens, self._most_tiles)

    def combine(self, start: int, lines: int, into: Tensor) -> None:
        """Add the results that `lines` lines of the worklist name, from `start`, to `into`."""
        grid, width = (lines, math.ceil(into.shape[1] / _BLOCK)), into.shape[1]
        listed, target = self._worklist_from(start), (into, into.stride(0), width)
        self._launch(experts.combine, grid, listed, *target, self._used, _BLOCK)

    def _method(self, rows: int, kind: ExpertKind) -> tuple[int, bool, bool]:
        """The rows in a tile, whether they are int8, and whether to take the tallest tiles."""
        each = math.ceil(rows * kind.share)
        int8 = rows > 1 and self._card.method(each).int8
        return self.tile_rows(rows, kind), int8, each > 32

    def gather(self, x: Tensor, kind: ExpertKind, count: int) -> None:
        """Make the operand from the rows of `x` that the worklist's first `count` tiles list."""
        tokens, int8, _ = self._method(x.shape[0], kind)
        self._launch(
            experts.gathered, _operand_grid(count * tokens, kind.width), self.worklist, x,
            x.stride(0), kind.width, *self._buffers, _form(tokens), int8, _BLOCK, tokens,
        )  # fmt: skip

    def multiply(self, rows: int, gate_up: Tensor, kind: ExpertKind, count: int) -> None:
        """Run the operand's first `count` tiles through their experts, in a call of `rows` rows."""
        tokens, int8, is_tall = self._method(rows, kind)
        form, grid = _form(tokens), partial(_operand_grid, count * tokens)
        operand, ffn_dim = (*self._buffers, form, int8, _BLOCK), kind.intermediate_size

        def product(roles: Sequence[int], outputs: int, inputs: int) -> None:
            type = kind.types[roles[0]]
            lut, *row = self._launch.layout(type, inputs)
            constants = (*DECODERS[type.name], kind.has_biases, kind.has_scales)
            task = (self.worklist, roles[0], gate_up.data_ptr(), ffn_dim, outputs)
            common = (*task, lut, *row)
            own = self.operand
            if type == EXL2:
                own = OperandBuffers.within(self._permuted, is_int8=int8)
                self._launch(
                    experts.permuted, grid(inputs), self.worklist, roles[0], self._operand,
                    self._extra, inputs, None if int8 else own.values, own.extra, form, int8,
                    _BLOCK, tokens,
                )  # fmt: skip
            chosen = [outputs] * len(roles) * self._used, inputs, type
            if tokens == 1 and (cut := tiles.tall(self._card, *chosen, has_experts=True)):
                programs = math.ceil(outputs / (cut.warps * cut.rows))
                self._launch(
                    experts.tall_one_row, (programs, len(roles), count), *task, lut, *own,
                    *constants, cut.rows, *row, cut.prefetches, cut.warps,
                    num_warps=cut.warps, maxnreg=tiles.TALL_REGISTERS,
                )  # fmt: skip
                return
            if tokens == 1:
                one = tiles.one_row(self._card, 2 * outputs, inputs, type)
                self._launch(
                    experts.one_row, (math.ceil(outputs / one.rows), len(roles), count),
                    *common, *own, *constants, one.rows, one.lanes, num_warps=one.warps,
                )  # fmt: skip
                return
            as_int8 = int8 and type.block_weights > 1
            tile = tiles.expert_rows(inputs, tokens, is_tall=is_tall)
            row_tiles = math.ceil(outputs / (16 * tile.strips * tile.warps))
            self._launch(
                experts.many_rows, (count, row_tiles, len(roles)),
                *common, own.extra if as_int8 else own.values, self._row_scales, *constants,
                as_int8, *tile, num_warps=tile.splits * tile.warps,
            )  # fmt: skip

        for _, roles in itertools.groupby((0, 1), kind.types.__getitem__):
            product(list(roles), ffn_dim, kind.width)
        self._launch(
            operands.gated, grid(ffn_dim), gate_up, 2 * ffn_dim, ffn_dim, *operand, kind.activation
        )
        product([2], kind.width, ffn_dim)


def _form(tokens: int) -> int:
    return int((operands.SHORTS if tokens == 1 else operands.OCTETS).value)


def _operand_grid(rows: int, width: int) -> tuple[int, int]:
    return rows, math.ceil(round_up(width, _RUN) / _BLOCK)


def _write_tiles(
    worklist: NDArray[np.int64],
    lines: Sequence[ExpertJob] | NDArray[np.int64],
    count: int,
    sources: NDArray[np.int64],
) -> None:
    end = count * _LINE
    if isinstance(lines, np.ndarray):
        table = worklist[:end].reshape(count, _LINE)
        table[: len(lines), :7], table[len(lines) :] = lines, 0
        table[:, experts.FIRST.value] += end
    else:  # For one row, numpy would take longer than the products.
        flat = [n for *places, first, rows in lines for n in (*places, first + end, rows, 0)]
        struct.pack_into(f"{len(flat)}q{8 * (end - len(flat))}x", worklist.data, 0, *flat)
    worklist[end : end + len(sources)] = sources


def _write_addends(worklist: NDArray[np.int64], addends: Addends) -> int:
    count = len(addends.rows)
    lines = next_pow2(count)
    worklist[3 * count : 3 * lines : 3] = -1
    worklist[0 : 3 * count : 3], worklist[1 : 3 * count : 3] = addends.rows, addends.addresses
    worklist[2 : 3 * count : 3].view(np.float64)[:] = addends.weights
    return lines


def _in_tiles(jobs: Sequence[ExpertJob], tokens: int, width: int) -> NDArray[np.int64]:
    """The same work, as jobs of at most `tokens` rows."""
    whole = np.array(jobs)
    counts = -(-whole[:, -1] // tokens)
    lines = whole.repeat(counts, axis=0)
    skipped = (np.arange(len(lines)) - (counts.cumsum() - counts).repeat(counts)) * tokens
    lines[:, -3:] += skipped[:, None] * (4 * width, 1, -1)
    lines[:, -1] = np.minimum(lines[:, -1], tokens)
    return lines
