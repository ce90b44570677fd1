"""The `Chooser` interface over the kernels of `routing.py`."""

from torch import Tensor

from noria.base.units import round_up
from noria.kernels.interface import Errand
from noria.kernels.triton import experts, routing
from noria.kernels.triton.grouped import GroupedProducts
from noria.kernels.triton.launcher import Launcher
from noria.kernels.triton.tiles import power_above

_PAGE_WORDS = 512
"""A slot is a whole number of pages."""


class TritonChooser:
    def __init__(self, launch: Launcher, products: GroupedProducts) -> None:
        self._launch, self._products = launch, products

    def choose(self, logits: Tensor, out: Tensor, scale: float, *, normalised: bool) -> None:
        (rows, routers, count), used = logits.shape, out.shape[-1]
        self._launch(
            routing.choose, (rows, routers), logits, out, logits.stride(0), scale, count, used,
            normalised, power_above(count), power_above(used), num_warps=1,
        )  # fmt: skip

    def apply(self, x: Tensor, choices: Tensor, errand: Errand, into: Tensor) -> None:
        first_key, kind, (entries, offsets, spares, slot_bytes), fetches, wide, results, _ = errand
        rows, used, board = len(x), choices.shape[-1], self._products.board
        listed = rows * used * experts.LINE.value
        summed = listed + round_up(rows, 2)
        moves = board[summed + round_up(3 * rows * used + 1, 2) :]
        biases = errand.biases
        self._launch(
            routing.post, (rows,), board, choices, choices.stride(0), first_key, len(offsets),
            entries, offsets, spares, moves,
            *((0, 0) if biases is None else (biases.data_ptr(), biases[0].nbytes)),
            results.data_ptr(), results[0].nbytes, listed, summed,
            used, power_above(used), fetches, num_warps=1,
        )  # fmt: skip
        if fetches:
            grid = (slot_bytes // 8 // _PAGE_WORDS, used)
            self._launch(routing.pull, grid, moves, _PAGE_WORDS, num_warps=1)
        self._products.multiply(x, wide, kind, rows * used)
        self._products.combine(summed, rows * used, into)
