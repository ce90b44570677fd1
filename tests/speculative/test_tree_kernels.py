"""The GPU's kernels for a draft's trees, against the same steps in torch."""

import pytest
import torch

from noria.base.options import Sampling
from noria.kernels.interface import Limits
from noria.kernels.trees import IMPOSSIBLE
from noria.kernels.triton.backend import TritonBackend
from noria.kernels.triton.tiles import Card
from noria.kvcache.page_tables import CachedSequence
from noria.planning.capacity import Capacity
from noria.sampling.sampler import Sampler
from noria.speculative.tree_builder import Root, TreeBuilder

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SETTINGS = [
    Sampling(seed=1, temp=0.9, top_k=20, min_p=0.1, repeat_penalty=1.4),
    Sampling(seed=2, temp=0),
]


def paths_of(builder, trees, width):
    """For each row of the latest level: its tree, its position, and its ancestors' tokens."""
    (ids, rows), found = builder.level(width), []
    tokens = builder._by_tree(builder._tokens).gather(1, builder._by_tree(builder._sources))
    for at, line in enumerate(rows.ancestry.tolist()):
        path = [tokens[at // width, 1 + n].item() for n, depth in enumerate(line) if depth]
        assert [depth for depth in line if depth] == list(range(1, len(path) + 1))
        assert path[-1] == ids[at]
        found.append((at // width, rows.positions[at].item(), *path))
    return found


def grown(kernels, vocabulary, trees, width, levels):
    """Logits follow from a row's path, so they do not depend on the order of a level's rows."""
    capacity = Capacity(512, 512, 64, 64, tree_rows=320, sequences=trees)
    builder, seen = TreeBuilder(capacity, vocabulary, DEVICE, kernels), []
    roots = [
        Root(CachedSequence([0], 5 + n), Sampler(SETTINGS[n], range(0, 60, 2)), 0.7)
        for n in range(trees)
    ]
    builder.start(roots, width)
    paths = [(n,) for n in range(trees)]
    for _ in range(levels):
        seeds = (torch.Generator().manual_seed(hash(path) % 2**32) for path in paths)
        logits = torch.stack([torch.randn(vocabulary + 7, generator=each) for each in seeds]) * 3
        logits[:, :60] += 3
        logits[:, vocabulary - 1 :] += 6
        logits[logits < 1] = -torch.inf
        builder.offer(logits.to(DEVICE))
        builder.take(width)
        paths = paths_of(builder, trees, width)
        seen.append((sorted(paths), builder.level(width)[1].segments.tolist()))
    return seen, builder.finish(1 + (levels - 1) * width)


@pytest.mark.parametrize(
    ("vocabulary", "trees", "width", "levels"),
    [(5000, 2, 3, 3), (70, 1, 1, 3), pytest.param(248_320, 1, 32, 9, marks=pytest.mark.gpu)],
)
def test_triton_grows_the_trees_that_torch_does(vocabulary, trees, width, levels):
    backend = TritonBackend(Limits(32, 1024, 1, 32, 32), DEVICE, Card(1, ()))
    (levels_seen, ours), (expected, theirs) = (
        grown(kernels, vocabulary, trees, width, levels) for kernels in (backend.tree_kernels, None)
    )
    assert levels_seen == expected
    for found, wanted in zip(ours, theirs, strict=True):
        chances = [
            sorted(c for c in each.log_chances if c > IMPOSSIBLE) for each in (found, wanted)
        ]
        assert chances[0] == pytest.approx(chances[1], abs=1e-3)
        assert 0 <= found.tokens.min() <= found.tokens.max() < vocabulary
