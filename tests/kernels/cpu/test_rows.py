"""Attention and the other steps between products."""

import numpy as np
import pytest
import torch

from noria.formats.tensor_types import TYPES
from noria.kernels.interface import Attention, Matrix, Rows
from noria.kernels.pages import CacheTypes, PageLayout

PAGES = 8


def read(backend, operand):
    """An operand's exact values, through a product with the identity."""
    rows, width = operand
    identity, out = torch.eye(width + 1, width).view(torch.uint8).ravel(), torch.zeros(rows, width)
    backend.multiply(operand, [Matrix(identity, TYPES["F32"], width, width)], out)
    return out


def normal(rng, *shape):
    return torch.from_numpy(rng.normal(size=shape)).float()


class Sequence:
    """One sequence in shuffled pages of a cache that is otherwise full of NaN."""

    def __init__(self, rng, heads, kv_heads, width, *, window=0, pairs=0, adjacent=False, types=()):
        layout = PageLayout(kv_heads, width, CacheTypes(*types))
        cache = torch.full((PAGES, layout.size_bytes // 2), torch.nan).half()
        frequencies = 0.7 ** torch.arange(pairs)
        self.layer = Attention(
            cache, layout, heads, width**-0.5, window, frequencies, adjacent, 1.0
        )
        self.table = torch.from_numpy(rng.permutation(PAGES)).int()[None]

    def chain(self, backend, qkv, start, rows=64):
        results = []
        for first in range(0, len(qkv), rows):
            part = qkv[first : first + rows]
            at, end = start + first, start + first + len(part)
            no_tree = torch.zeros(len(part), 1, dtype=torch.uint8)
            results.append(self._attend(backend, part, at, end, range(at, end), no_tree))
        return torch.cat(results)

    def tree(self, backend, qkv, start, paths):
        ancestry = torch.zeros(len(paths), len(paths), dtype=torch.uint8)
        for node, path in enumerate(paths):
            ancestry[node, path] = torch.arange(1, len(path) + 1, dtype=torch.uint8)
        positions = [start + len(path) - 1 for path in paths]
        return self._attend(backend, qkv, start, start, positions, ancestry)

    def _attend(self, backend, qkv, start, tree_start, positions, ancestry):
        count = len(qkv)
        numbers = (list(positions), [0] * count, [[0, count, start, tree_start]])
        tensors = [torch.tensor(each, dtype=torch.int32) for each in numbers]
        rows = Rows(*tensors, self.table, ancestry, count)
        return read(backend, backend.attended(qkv.clone(), rows, self.layer))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width"), [(16, 2, 2), (16, 8, 22), (7, 1, 32), (3, 1, 64), (1, 1, 256)]
)
def test_attention_agrees_with_torch_for_any_head(backend, heads, kv_heads, width):
    rng = np.random.default_rng(0)
    qkv = 2 * normal(rng, 150, heads + 2 * kv_heads, width).half().float()
    q, k, v = qkv.double().transpose(0, 1).split([heads, kv_heads, kv_heads])
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    actual = Sequence(rng, heads, kv_heads, width).chain(backend, qkv.flatten(1), 0)
    assert (actual - expected.transpose(0, 1).flatten(1)).abs().max() < 5e-5


@pytest.mark.parametrize(
    ("seed", "types"),
    [*((seed, ()) for seed in range(12)), (0, ("q8_0", "q8_0")), (8, ("f16", "q8_0"))],
)
def test_a_tree_node_equals_its_path_decoded_one_row_at_a_time(backends, seed, types):
    rng = np.random.default_rng(seed)
    heads, kv_heads, width = [(3, 1, 64), (16, 8, 22)][seed % 2]
    options = {"window": [0, 5, 70][seed % 3], "pairs": 11, "adjacent": seed % 4 < 2}
    start, nodes = int(rng.integers(1, 170)), int(rng.integers(2, 80))
    trunk, tree = normal(rng, start + nodes, (heads + 2 * kv_heads) * width).split([start, nodes])
    paths = [[0]]
    for node in range(1, nodes):
        paths.append([*paths[rng.integers(max(0, node - 6), node)], node])
    together, apart = (
        Sequence(rng, heads, kv_heads, width, types=types, **options) for _ in range(2)
    )
    prompt = together.chain(backends[2], trunk, 0, rows=int(rng.integers(2, 80)))
    assert torch.equal(prompt, apart.chain(backends[0], trunk, 0, rows=1))
    results = together.tree(backends[1], tree, start, paths)
    for path in (paths[-1], paths[nodes // 2]):
        assert torch.equal(results[path], apart.chain(backends[0], tree[path], start, rows=1))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e6])
@pytest.mark.parametrize("column", [192, 256], ids=["key", "value"])
def test_what_the_cache_cannot_hold_spoils_the_rows_that_see_it(backend, column, bad):
    qkv = torch.ones(70, 5 * 64)
    qkv[3, column] = bad
    results = Sequence(np.random.default_rng(0), 3, 1, 64).chain(backend, qkv, 0)
    assert results.isfinite().all(1).tolist() == [True] * 3 + [False] * 67


@pytest.mark.parametrize("step", ["normed", "silu", "gelu_tanh", "norm"])
def test_a_row_is_prepared_the_same_alone_and_among_others(backends, step):
    rng = np.random.default_rng(0)
    x, weight = 5 * normal(rng, 37, 576), normal(rng, 576)

    def prepare(backend, rows):
        if step == "norm":
            backend.norm(rows, weight[:36], 1e-5, rows)
            return rows
        operand = (
            backend.normed(rows, weight, 1e-5) if step == "normed" else backend.gated(rows, step)
        )
        return read(backend, operand)

    alone = torch.cat([prepare(backends[0], row[None].clone()) for row in x])
    for backend in backends:
        assert torch.equal(prepare(backend, x.clone()), alone)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activations_hold_over_the_whole_range(backend, activation):
    gate = torch.cat([torch.linspace(-120, 120, 1020), torch.tensor([-1e9, 1e9, 0.0, 1e-20])])
    functional, exact = torch.nn.functional, gate.double()
    expected = (
        functional.silu(exact)
        if activation == "silu"
        else functional.gelu(exact, approximate="tanh")
    )
    operand = backend.gated(torch.cat([gate, torch.ones(1024)])[None], activation)
    torch.testing.assert_close(read(backend, operand)[0].double(), expected, rtol=1e-5, atol=1e-12)
