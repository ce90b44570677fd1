"""LoRA adapters, kept on the device and applied beside the base's weights.

The factors of all adapters of a matrix are stacked along the rank, so they share two products.
Between those, each row keeps only the columns of the adapters that apply to it. A pass therefore
makes the same calls whichever adapters its rows have picked, and one CUDA graph serves them all.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noria.formats.tensor_types import TYPES
from noria.kernels.interface import SLACK_BYTES, Backend, Matrix
from noria.model.passes import Segment
from noria.planning.adapters import Adapters, Update, joint_rank, rank_columns


class Factors(NamedTuple):
    """Every adapter's update to one matrix, as `scale * b @ diag(weights[choice]) @ a`."""

    a: Matrix
    b: Matrix
    scale: float
    weights: Tensor | None
    """fp32 `[1 + named adapters, rank]`, or None if all rows get the same update."""


class LowRank:
    """The LoRA adapters of one stage, as fp16 matrices on its device."""

    def __init__(
        self, adapters: Adapters, scratch_size: int, pass_rows: int, device: torch.device
    ) -> None:
        self.first_row = 0
        """The row of the pass at which the rows of the next `apply` begin."""
        self._scratch = torch.empty(scratch_size, device=device)
        self._names = [None, *adapters.names]
        count = pass_rows if adapters.names else 0
        self._choices = torch.zeros(count, dtype=torch.int32, device=device)
        self._factors = {
            name.removesuffix(".weight"): _stack(updates, self._names, device)
            for name, updates in adapters.updates.items()
        }

    def begin(self, segments: Sequence[Segment]) -> None:
        """Upload the adapter that each row of a pass has picked."""
        if len(self._names) > 1:
            picked = np.array([self._names.index(each.adapter) for each in segments], np.int32)
            choices = torch.from_numpy(picked.repeat([len(each.tokens) for each in segments]))
            self._choices[: len(choices)].copy_(choices, non_blocking=True)

    def apply(
        self,
        backend: Backend[Any],
        operand: Any,
        matrices: Mapping[str, Matrix],
        out: Tensor,
        scale: float,
    ) -> None:
        """Add the updates to `out`, where the products with `matrices` lie side by side."""
        adapted = [self._factors[name] for name in matrices if name in self._factors]
        if not adapted:
            return
        ranks = [factors.a.outputs for factors in adapted]
        low = self._scratch[: len(out) * sum(ranks)].view(len(out), -1)
        backend.multiply(operand, [factors.a for factors in adapted], low)
        lows = iter(low.split(ranks, dim=1))
        outs = out.split([matrix.outputs for matrix in matrices.values()], dim=1)
        for name, target in zip(matrices, outs, strict=True):
            if factors := self._factors.get(name):
                narrow = self._operand(backend, next(lows), factors.weights)
                backend.multiply(narrow, [factors.b], target, scale=scale * factors.scale, add=True)

    def _operand(self, backend: Backend[Any], low: Tensor, weights: Tensor | None) -> Any:
        if weights is None:
            return backend.operand(low)
        return backend.weighted(low, weights, self._choices[self.first_row :])


def _stack(updates: Sequence[Update], names: Sequence[str | None], device: torch.device) -> Factors:
    rank, inputs, outputs = joint_rank(updates), updates[0].a.shape[1], len(updates[0].b_rows)
    a, b = np.zeros((rank, inputs), np.float32), np.zeros((outputs, rank), np.float32)
    weights = np.zeros((len(names), rank))
    for name, columns in rank_columns(updates).items():
        at = columns.start
        for update in (each for each in updates if each.adapter == name):
            own, at = slice(at, at + update.rank), at + update.rank
            a[own], b[:, own] = update.read()
            b[:, own] *= np.float32(update.scale)
        # Trained factors can be small enough to lose digits in fp16, so their size is kept apart.
        a_size = _power_of_two(np.linalg.norm(a[columns], axis=1).max())
        b_size = _power_of_two(np.abs(b[:, columns]).max())
        a[columns] /= a_size
        b[:, columns] /= b_size
        weights[slice(None) if name is None else names.index(name), columns] = a_size * b_size
    # A GPU's operand is rescaled if it is too large for fp16, but not if it is too small.
    scale = float(weights[weights > 0].min())
    table = None
    if any(each.adapter is not None for each in updates):
        table = torch.from_numpy((weights / scale).astype(np.float32)).to(device)
    return Factors(_in_fp16(a, device), _in_fp16(b, device), scale, table)


def _power_of_two(size: float) -> float:
    """One just above `size`. Scaling by it is exact, so no adapter changes another's rounding."""
    return 2.0 ** max(math.frexp(size)[1], -30)


def _in_fp16(values: NDArray[Any], device: torch.device) -> Matrix:
    data = np.pad(values.astype(np.float16).ravel().view(np.uint8), (0, SLACK_BYTES))
    return Matrix(torch.from_numpy(data).to(device), TYPES["F16"], *values.shape)
