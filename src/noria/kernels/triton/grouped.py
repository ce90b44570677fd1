"""Products with many experts in one launch: the host's side of `experts.py`."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.base.units import round_up
from noria.kernels.interface import Addends, ExpertJob, ExpertKind, Limits
from noria.kernels.replays import Replays
from noria.kernels.triton import experts, operands, tiles
from noria.kernels.triton.decoders import DECODERS
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.tiles import Card, power_above

_BOARDS, _GRAPHS = 16, 512
_LINE: int = experts.LINE.value
_RUN: int = operands.RUN.value
_BLOCK = 1024


class GroupedProducts:
    def __init__(
        self, limits: Limits, card: Card, launch: Launcher, operand: Tensor, extra: Tensor
    ) -> None:
        self._card, self._launch, self._operand, self._extra = card, launch, operand, extra
        self._most_tiles = max(limits.expert_rows // 8, limits.used_experts)
        self._least_tiles = power_above(limits.used_experts)
        size = max(
            self._most_tiles * _LINE + limits.expert_rows, 3 * power_above(limits.expert_rows) + 1
        )
        is_cuda = launch.device.type == "cuda"
        self._boards = torch.zeros(
            _BOARDS, round_up(size, 2), dtype=torch.int64, pin_memory=is_cuda
        ).unbind()
        self._writable = [board.numpy() for board in self._boards]
        self._board = torch.zeros_like(self._boards[0], device=launch.device, pin_memory=False)
        self._replays = Replays(launch.capture, _GRAPHS)
        self._posted = 0

    def wait(self, copy: tuple[Tensor, Tensor] | None = None) -> None:
        if copy:
            copy[0].copy_(copy[1])
        elif self._launch.device.type == "cuda":
            torch.cuda.current_stream(self._launch.device).synchronize()
        self._posted = 0

    def multiply(
        self,
        x: Tensor,
        sources: NDArray[np.int64],
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        wide: Tensor,
    ) -> None:
        tokens = tiles.expert_tokens(x.shape[0], kind.share)
        widest = round_up(max(kind.width, kind.hidden_width), _RUN)
        rows = min(wide.shape[0] // (2 * kind.hidden_width), self._operand.shape[0] // widest)
        most = min(rows // tokens, self._most_tiles)
        lines = np.array(jobs) if tokens == 1 else _in_tiles(jobs, tokens, kind.width)
        for start in range(0, len(lines), most):
            these, board = lines[start : start + most], self._next_board()
            count = min(max(power_above(len(these)), self._least_tiles), most)
            table = board[: count * _LINE].reshape(count, _LINE)
            table[: len(these), :7], table[len(these) :] = these, 0
            table[:, experts.FIRST.value] += table.size
            board[table.size : table.size + len(sources)] = sources
            size = min(table.size + power_above(len(sources)), len(board))
            key = (
                kind,
                tokens,
                self._method(x.shape[0], kind),
                x.data_ptr(),
                wide.data_ptr(),
                count,
            )
            self._post(key, size, partial(self._multiply, x, kind, wide, tokens, count))

    def combine(self, x: Tensor, addends: Addends) -> None:
        count, board = len(addends.rows), self._next_board()
        lines = power_above(count)
        board[3 * count : 3 * lines + 1 : 3] = -1
        board[0 : 3 * count : 3], board[1 : 3 * count : 3] = addends.rows, addends.addresses
        board[2 : 3 * count : 3].view(np.float64)[:] = addends.weights
        grid, width = (lines, math.ceil(x.shape[1] / _BLOCK)), x.shape[1]
        arguments = (self._board, x, x.stride(0), width, _BLOCK)
        self._post(
            x.data_ptr(), 3 * lines + 1, partial(self._launch, experts.combine, grid, *arguments)
        )

    def _next_board(self) -> NDArray[np.int64]:
        if self._posted == _BOARDS:
            self.wait()
        return self._writable[self._posted]

    def _post(self, key: Hashable, size: int, work: Callable[[], None]) -> None:
        """Run `work` on the first `size` numbers of the board just written."""
        board, grid = self._boards[self._posted], (math.ceil(size / _BLOCK),)

        def upload_and_work() -> None:
            self._launch(experts.upload, grid, board, self._board, size, _BLOCK)
            work()

        self._posted += 1
        if self._launch.is_rehearsing:
            upload_and_work()
        else:
            self._replays.run((key, size, self._posted), upload_and_work)

    def _method(self, rows: int, kind: ExpertKind) -> tuple[bool, bool]:
        """Whether experts take int8, and whether they have rows enough for the tallest tiles."""
        each = math.ceil(rows * kind.share)
        return rows > 1 and self._card.method(each).int8, each > 32

    def _multiply(self, x: Tensor, kind: ExpertKind, wide: Tensor, tokens: int, count: int) -> None:
        int8, is_tall = self._method(len(x), kind)
        form = (operands.SHORTS if tokens == 1 else operands.OCTETS).value
        woven, hidden = (self._operand, self._extra, form, int8, _BLOCK), kind.hidden_width

        def grid(width: int) -> tuple[int, int]:
            return count * tokens, math.ceil(round_up(width, _RUN) / _BLOCK)

        def product(roles: Sequence[int], outputs: int, inputs: int) -> None:
            type = kind.types[roles[0]]
            layout, decoder = self._launch.layout(type, inputs), DECODERS[type.name]
            common = (self._board, roles[0], wide.data_ptr(), hidden, outputs, *layout)
            if tokens == 1:
                one = tiles.one_row(self._card, 2 * outputs, inputs, layout[1])
                self._launch(
                    experts.one_row, (math.ceil(outputs / one.rows), len(roles), count),
                    *common, self._operand, self._extra, *decoder, kind.has_biases, *one,
                    num_warps=one.lanes // 32,
                )  # fmt: skip
                return
            as_int8 = int8 and type.block_weights > 1
            tile = tiles.expert_rows(inputs, tokens, is_tall=is_tall)
            row_tiles = math.ceil(outputs / (16 * tile.strips * tile.warps))
            self._launch(
                experts.many_rows, (count, row_tiles, len(roles)),
                *common, self._extra if as_int8 else self._operand, *decoder, kind.has_biases,
                as_int8, *tile, num_warps=tile.splits * tile.warps,
            )  # fmt: skip

        source = (self._board, x, x.stride(0), kind.width)
        self._launch(experts.gathered, grid(kind.width), *source, *woven, tokens)
        for _, roles in itertools.groupby((0, 1), kind.types.__getitem__):
            product(list(roles), hidden, kind.width)
        self._launch(
            operands.gated, grid(hidden), wide, 2 * hidden, hidden, *woven, kind.activation
        )
        product([2], kind.width, hidden)


def _in_tiles(jobs: Sequence[ExpertJob], tokens: int, width: int) -> NDArray[np.int64]:
    """The same work, as jobs of at most `tokens` rows."""
    whole = np.array(jobs)
    counts = -(-whole[:, -1] // tokens)
    lines = whole.repeat(counts, axis=0)
    skipped = (np.arange(len(lines)) - (counts.cumsum() - counts).repeat(counts)) * tokens
    lines[:, -3:] += skipped[:, None] * (4 * width, 1, -1)
    lines[:, -1] = np.minimum(lines[:, -1], tokens)
    return lines
