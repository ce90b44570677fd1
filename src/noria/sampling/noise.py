"""Gumbel noise that depends only on the seed, the position and the token.

The largest of `logit / temperature + noise` is a draw from the softmax. A drafter that adds the
same noise anticipates the draw, and a seed gives one text however the tokens were drafted.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# numpy takes as long to convert a Python number as to apply it to a few dozen others.
_MIX = [np.array(each, np.uint64) for each in (30, _FIRST, 27, _SECOND, 31)]
_STRIDE, _MANTISSA = np.array(_GOLDEN, np.uint64), np.array(2**52 - 1, np.uint64)
_HALF, _ULP = np.array(0.5), np.array(2.0**-52)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    first_shift, first, second_shift, second, last_shift = _MIX
    x = (x ^ (x >> first_shift)) * first
    x = (x ^ (x >> second_shift)) * second
    return x ^ (x >> last_shift)


def position_keys(seed: int, first: int, count: int) -> NDArray[np.int64]:
    """One key for each of `count` positions."""
    start = _mix(np.array([seed - 2**63], np.int64).view(np.uint64))
    return _mix(start + np.arange(first, first + count, dtype=np.uint64) * _STRIDE).view(np.int64)


def gumbel(keys: NDArray[np.int64], tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    bits = _mix(keys.view(np.uint64) + tokens.view(np.uint64) * _STRIDE) & _MANTISSA
    return np.asarray(-np.log(-np.log((bits.astype(np.float64) + _HALF) * _ULP)))


def gumbel_in_torch(keys: Tensor, tokens: Tensor) -> Tensor:
    """As `gumbel`. torch has no arithmetic on uint64, so masks make the shifts logical."""
    x = keys + tokens * (_GOLDEN - 2**64)
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (_FIRST - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (_SECOND - 2**64)
    bits = (x ^ ((x >> 31) & (2**33 - 1))) & (2**52 - 1)
    return -torch.log(-torch.log((bits.double() + 0.5) * 2.0**-52)).float()
