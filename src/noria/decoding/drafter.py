"""What every source of drafted tokens offers."""

from typing import Protocol

from noria.decoding.tree import TokenTree
from noria.planning.trees import Shape


class Drafter(Protocol):
    """Follows one sequence, through the tokens of its sampler."""

    def propose(self, shape: Shape) -> TokenTree:
        """Likely continuations, within `shape`. A wrong one costs time, and changes nothing."""

    def learn(self) -> None:
        """The sampler has drawn more tokens."""
