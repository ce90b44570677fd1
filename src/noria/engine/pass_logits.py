"""The logits of a pass's rows, computed in blocks as they are asked for."""

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from noria.model.transformer import Transformer
from noria.planning.capacity import LOGIT_ROWS
from noria.speculative.tree import ROOT, TokenTree

WALKED_ROWS = 4
"""A walk visits few of a tree's rows, so their logits are computed on demand, in such blocks."""
WALKED_ROWS_ON_GPU = 15
"""There, reading the matrix is most of the cost. From 16 rows on they may be rounded to 8 bits."""


def head_rows(row: int, roots: Sequence[int], rows: int) -> int:
    """How many rows' logits to compute, from `row` on. Those of `roots` are sure to be needed."""
    near = roots[bisect_left(roots, row) : bisect_left(roots, row + LOGIT_ROWS)]
    span = near[-1] + 1 - row if near else 0
    return max(span if 2 * len(near) > span else 0, min(WALKED_ROWS, rows - row))


class PassLogits:
    """Keeps the latest block. Each result is valid until the next call."""

    def __init__(self, model: Transformer, roots: Sequence[int], rows: int) -> None:
        self._model, self._roots, self._rows = model, roots, rows
        self._held: Sequence[int] = ()
        self._block = Tensor()

    def from_row(self, row: int) -> Tensor:
        """The logits of a row, and of some rows that follow it."""
        if not (isinstance(self._held, range) and row in self._held):
            self._held = range(row, row + head_rows(row, self._roots, self._rows))
            self._block = self._model.head(row, len(self._held))
        return self._block[row - self._held[0] :]

    def of_node(self, tree: TokenTree, root_row: int, node: int) -> Tensor:
        """The logits of a node. Those of the likeliest nodes below it are computed with them."""
        if node == ROOT:
            return self.from_row(root_row)[0]
        if root_row + node not in self._held:
            most = WALKED_ROWS if self._model.plan.device.is_synchronous else WALKED_ROWS_ON_GPU
            self._held = [root_row + each for each in tree.subtree(node, most)]
            self._block = self._model.lead.head_of(self._held)
        return self._block[self._held.index(root_row + node)]
