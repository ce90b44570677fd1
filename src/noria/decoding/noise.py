"""Gumbel noise that depends only on the seed, the position and the token.

The largest of `logit / temperature + noise` is a draw from the softmax. A drafter that adds the
same noise anticipates the draw, and a seed gives one text however the tokens were drafted.
"""

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _mix(x: Tensor) -> Tensor:
    """SplitMix64's finaliser. torch shifts with the sign, so the masks make it logical."""
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    return x ^ ((x >> 31) & (2**33 - 1))


def position_keys(seed: int, first: int, count: int) -> Tensor:
    """One key for each of `count` positions."""
    start = _mix(torch.tensor(seed - 2**63))
    return _mix(start + torch.arange(first, first + count) * _GOLDEN)


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    uniform = ((_mix(keys + tokens * _GOLDEN) & (2**52 - 1)).double() + 0.5) * 2.0**-52
    return -torch.log(-torch.log(uniform))
