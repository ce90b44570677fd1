"""Gumbel noise that depends only on the seed, the position and the token.

The largest of `logit / temperature + noise` is a draw from the softmax. A drafter that adds the
same noise anticipates the draw, and a seed gives one text however the tokens were drafted.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _mix(x: Any) -> Any:
    """SplitMix64's finaliser, on int64 in numpy or torch. The masks make the shifts logical."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))


def _bits(keys: Any, tokens: Any) -> Any:
    return _mix(keys + tokens * _GOLDEN) & (2**52 - 1)


def position_keys(seed: int, first: int, count: int) -> NDArray[np.int64]:
    """One key for each of `count` positions."""
    start = _mix(np.array([seed - 2**63], np.int64))
    return np.asarray(_mix(start + np.arange(first, first + count) * _GOLDEN))


def gumbel(keys: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray(-np.log(-np.log((_bits(keys, tokens) + 0.5) * 2.0**-52)))


def gumbel_in_torch(keys: Tensor, tokens: Tensor) -> Tensor:
    return -torch.log(-torch.log((_bits(keys, tokens).double() + 0.5) * 2.0**-52)).float()
