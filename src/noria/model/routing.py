"""From a router's logits to the rows that each expert takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from noria.formats.config import Experts


class Run(NamedTuple):
    """Pairs of a row and one expert, which lie together in a `Routing`."""

    key: int
    first: int
    pairs: int


class Routing(NamedTuple):
    """Every pair of a row and an expert that it chose, in the order of the experts.

    Results join a row in this order, whatever else is in the pass and wherever the experts live.
    """

    rows: NDArray[np.int64]
    weights: NDArray[np.float32]
    runs: list[Run]
    guesses: list[int]
    """The keys that the next layer will probably choose, likeliest first."""


def route(logits: Tensor, experts: Experts, first_key: int, scale: float) -> Routing:
    """`logits` is `[rows, routers, experts]`: this layer's, and perhaps the next one's."""
    values, numbers = logits.topk(experts.used)
    # A softmax in torch would wake its threads for these few numbers.
    top, chosen = values.cpu().numpy(), numbers.cpu().numpy()
    odds = np.exp(top - top[..., :1])
    if experts.normalised:
        total = odds[:, 0].sum(1, keepdims=True)
    else:
        total = np.exp(logits[:, 0].cpu().numpy() - top[:, 0, :1]).sum(1, keepdims=True)
    own = chosen[:, 0].ravel()
    order = own.astype(np.int16).argsort(kind="stable")
    counts = np.bincount(own)
    (present,) = counts.nonzero()
    runs, first = [], 0
    for number, count in zip(present.tolist(), counts[present].tolist(), strict=True):
        runs.append(Run(first_key + number, first, count))
        first += count
    guesses = chosen[0, 1:].ravel()
    if len(chosen) > 1 and len(guesses):
        votes = np.bincount(chosen[:, 1].ravel(), odds[:, 1].ravel())
        guesses = np.argsort(-votes)[: np.count_nonzero(votes)]
    weights = (odds[:, 0] * (np.float32(scale) / total)).ravel()[order]
    next_keys = (guesses + (first_key + experts.count)).tolist()
    return Routing(order // experts.used, weights, runs, next_keys)


def batches(runs: Sequence[Run], most: int) -> Iterator[list[Run]]:
    """Neighbouring runs of at most `most` pairs together. A run is cut where it must be."""
    batch: list[Run] = []
    room = most
    for key, first, pairs in runs:
        while count := min(pairs, room):
            batch.append(Run(key, first, count))
            first, pairs, room = first + count, pairs - count, room - count
            if not room:
                yield batch
                batch, room = [], most
    if batch:
        yield batch
