"""Trees of drafted tokens, and the walk that keeps only the target's own choices."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from noria.sampling.sampler import Sampler

ROOT = 0


class TokenTree:
    """A tree of drafted tokens, each with the chance that the target takes the path to it.

    Node 0 is the last kept token. A node comes after its parent, and is no likelier.
    """

    def __init__(self, root: int) -> None:
        self.tokens, self.parents, self.chances = [root], [-1], [1.0]
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, node: int, token: int) -> int | None:
        """The node that follows `node` with this token, if it was drafted."""
        return self._children.get((node, token))

    def add(self, parent: int, token: int, chance: float) -> int:
        """Add a node with the chance of its whole path. One that exists keeps the higher chance."""
        node = self._children.setdefault((parent, token), len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.chances.append(0.0)
        self.chances[node] = max(self.chances[node], min(chance, self.chances[parent]))
        return node

    def subtree(self, node: int, most: int) -> list[int]:
        """A node and the first of those below it, at most so many in all."""
        found = [node]
        for later in range(node + 1, len(self)):
            if len(found) == most:
                break
            if self.parents[later] in found:
                found.append(later)
        return found

    def graft(self, other: "TokenTree") -> None:
        """Add all paths of another tree with the same root."""
        assert other.tokens[ROOT] == self.tokens[ROOT]
        self._adopt(other, list(range(1, len(other))))

    def likeliest(self, nodes: int) -> "TokenTree":
        """The root and at most `nodes` others, most probable first."""
        order = sorted(range(1, len(self)), key=lambda node: -self.chances[node])
        cut = TokenTree(self.tokens[ROOT])
        cut._adopt(self, order[:nodes])
        return cut

    def _adopt(self, other: "TokenTree", nodes: list[int]) -> None:
        here = {ROOT: ROOT}
        for node in nodes:
            here[node] = self.add(
                here[other.parents[node]], other.tokens[node], other.chances[node]
            )


class Step(NamedTuple):
    """A node that the walk has reached, and the token that the target drew there."""

    node: int
    token: int


def walk(tree: TokenTree, logits: Callable[[int], Tensor], sampler: Sampler) -> Iterator[Step]:
    """Follow the target's own choices down the tree until one was not drafted."""
    node: int | None = ROOT
    while node is not None:
        token = sampler.draw(logits(node))
        yield Step(node, token)
        node = tree.child(node, token)
