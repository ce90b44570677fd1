"""The scale, and the offset, with which a group of weights rounds best.

A group is a column of a `[weights, groups]` tensor, so every sum runs across whole rows.
Stretching a group's range exactly over the levels is seldom best. Each search rounds with several
stretches near that one, fits a scale to each result by least squares, and keeps the best fit.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class Groups:
    """Groups of weights, to be rounded to the whole numbers from `lowest` to `highest`."""

    def __init__(self, weights: Tensor, size: int, lowest: int, highest: int) -> None:
        self.x = weights.reshape(-1, size).T.contiguous()
        self.lowest, self.highest = lowest, highest
        # A model suffers more from an error in a large weight than plain squares would say.
        self.importance = self.x.abs() + self.x.square().mean(0).sqrt()

    def levels(self, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        """The nearest `q` in `scale * q + offset`."""
        x = self.x if offset is None else self.x - offset
        return (x * ratio(1, scale)).round_().clamp_(self.lowest, self.highest)

    def error(self, scale: Tensor, offset: Tensor | None = None) -> Tensor:
        miss = self.levels(scale, offset).mul_(scale).sub_(self.x)
        if offset is not None:
            miss += offset
        return miss.square_().mul_(self.importance).sum(0)

    def best_scale(self, stretches: Sequence[float]) -> Tensor:
        """For levels around zero. The largest weight goes to the low end, which has one more."""
        peak = signed_peak(self.x, 0)

        def fit(stretch: float) -> tuple[Tensor, Tensor]:
            q = self.levels(peak / (self.lowest - stretch))
            weighted = q * self.importance
            qq, qx = q.mul_(weighted).sum(0), weighted.mul_(self.x).sum(0)
            scale = ratio(qx, qq)
            return -scale * qx, scale

        return least(map(fit, stretches))[0]

    def best_line(self, stretches: Sequence[float], top_offset: float) -> list[Tensor]:
        """Scale and offset for levels from zero up, with no offset above `top_offset`."""
        low = self.x.amin(0).clamp(max=top_offset)
        span = self.x.amax(0) - low
        total, x_sum = self.importance.sum(0), (self.importance * self.x).sum(0)

        def fit(stretch: float) -> tuple[Tensor, Tensor, Tensor]:
            q = self.levels(span / (self.highest + stretch), low)
            weighted = q * self.importance
            q_sum, qq, qx = weighted.sum(0), q.mul_(weighted).sum(0), weighted.mul_(self.x).sum(0)
            q_mean, x_mean = ratio(q_sum, total), ratio(x_sum, total)
            slope = ratio(qx - q_sum * x_mean, qq - q_sum * q_mean)
            offset = (x_mean - slope * q_mean).clamp(max=top_offset)
            scale = ratio(qx - offset * q_sum, qq)
            # The weighted squared error, less the part that no choice changes.
            loss = offset * (offset * total - 2 * x_sum) - scale * scale * qq
            return loss, scale, offset

        return least(map(fit, stretches))


def least(candidates: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Of candidates `(loss, *values)`, each group's values at its least loss."""
    losses, *values = (torch.stack(column) for column in zip(*candidates, strict=True))
    best = losses.min(0, keepdim=True).indices
    return [value.gather(0, best)[0] for value in values]


def signed_peak(x: Tensor, dim: int) -> Tensor:
    low, high = x.amin(dim), x.amax(dim)
    return torch.where(high > -low, high, low)


def ratio(top: Tensor | float, bottom: Tensor) -> Tensor:
    """`top / bottom`, and zero where that is not a finite number."""
    return (top / bottom).nan_to_num_(0.0, 0.0, 0.0)
