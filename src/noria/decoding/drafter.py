"""What every source of drafted tokens offers."""

from typing import Protocol

from noria.decoding.sampler import Sampler
from noria.decoding.tree import TokenTree
from noria.planning.trees import Shape


class Drafter(Protocol):
    def begin(self, sampler: Sampler) -> None:
        """Turn to a new sequence. The sampler has its tokens, now and as they grow."""

    def propose(self, shape: Shape) -> TokenTree:
        """Likely continuations, within `shape`. A wrong one costs time, and changes nothing."""

    def learn(self) -> None:
        """The sampler has drawn more tokens."""
