"""From a router's logits to the rows that each expert takes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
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


class Choices(NamedTuple):
    """`[rows, routers, used]`, best first: this layer's router, and perhaps the next one's."""

    numbers: NDArray[np.int64]
    weights: NDArray[np.float32]


def choose(logits: Tensor, experts: Experts, scale: float) -> Choices:
    """On the CPU, from `[rows, routers, experts]`."""
    values, numbers = logits.topk(experts.used)
    # A softmax in torch would wake its threads for these few numbers.
    top = values.numpy()
    odds = np.exp(top - top[..., :1])
    every = odds if experts.normalised else np.exp(logits.numpy() - top[..., :1])
    return Choices(numbers.numpy(), odds * (np.float32(scale) / every.sum(2, keepdims=True)))


def route(choices: Choices, first_key: int, count: int) -> Routing:
    (chosen, weights), next_key = choices, first_key + count
    if len(chosen) == 1:  # The same as below, in a third of the time.
        own, *guessed = chosen[0].tolist()
        order = sorted(range(len(own)), key=own.__getitem__)
        runs = [Run(first_key + own[at], first, 1) for first, at in enumerate(order)]
        guesses = [next_key + number for each in guessed for number in each]
        return Routing(np.zeros(len(own), np.int64), weights[0, 0].take(order), runs, guesses)
    pairs = stable_order(chosen[:, 0].ravel())
    counts = np.bincount(chosen[:, 0].ravel())
    (present,) = counts.nonzero()
    sizes = counts[present].tolist()
    runs = list(map(Run, (present + first_key).tolist(), accumulate(sizes, initial=0), sizes))
    votes = np.bincount(chosen[:, 1:].ravel(), weights[:, 1:].ravel())
    guesses = (np.argsort(-votes)[: np.count_nonzero(votes)] + next_key).tolist()
    return Routing(pairs // chosen.shape[2], weights[:, 0].ravel()[pairs], runs, guesses)


def stable_order(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """numpy sorts 16-bit numbers by radix, which is several times quicker."""
    return (numbers.astype(np.uint16) if numbers.max() < 1 << 16 else numbers).argsort(
        kind="stable"
    )


def batches(runs: Sequence[Run], most: int) -> Iterator[list[Run]]:
    """Neighbouring runs of at most `most` pairs together. A run is cut where it must be."""
    if runs[-1].first + runs[-1].pairs - runs[0].first <= most:
        yield list(runs)
        return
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
