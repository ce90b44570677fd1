"""Views of fixed buffers, kept for the next layer or pass.

Making and freeing a view releases the GIL, and takes longer than describing a single row.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from torch import Tensor

_KEPT_SHAPES = 64
Views = TypeVar("Views")


def cached_views(make: Callable[..., Views]) -> Callable[..., Views]:
    """`make`, which reuses its latest results."""
    return lru_cache(_KEPT_SHAPES)(make)


def cached_slices(tensor: Tensor) -> Callable[[int, int], Tensor]:
    """A function from a start and a length to that slice of a tensor."""
    return cached_views(lambda start, length: tensor[start : start + length])
