"""The contract of `Backend`, against the `gguf` package and float64 arithmetic."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import torch
from support.blocks import random_matrix

from noria.formats.reading import dequantised
from noria.formats.tensor_types import TYPES
from noria.kernels.interface import (
    PAGE_TOKENS,
    Addends,
    Attention,
    ExpertKind,
    Limits,
    Matrix,
    Rows,
)
from noria.kernels.pages import CacheTypes, PageLayout
from noria.kernels.triton import tiles

LIMITS = Limits(
    rows=160, inputs=1280, heads=6, head_dim=96, keys=256, used_experts=3, expert_rows=160
)


class Rig:
    def __init__(self, name):
        on_gpu = name != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda" if on_gpu else "cpu")
        if name == "cpu":
            from noria.kernels.cpu.backend import CpuBackend

            self.backend, self.tolerance = CpuBackend(LIMITS, threads=2), 1.5e-2
        else:
            from noria.kernels.triton.backend import TritonBackend
            from noria.kernels.triton.tiles import Card, Method

            int8 = name == "triton int8"
            card = Card(2, (Method(40, False, int8), Method(160, True, int8)))
            self.backend = TritonBackend(LIMITS, self.device, card)
            self.tolerance = 1.5e-2 if int8 else 2e-3

    def poisoned(self, rows, columns):
        """A strided view, so that a write beside it would be seen too."""
        return torch.full((rows, columns + 32), torch.nan, device=self.device)[:, :columns]

    def read(self, operand, rows, width):
        """An operand's values, through a product with the identity."""
        identity = torch.eye(width + 1, width, device=self.device).view(torch.uint8).ravel()
        out = self.poisoned(rows, width)
        self.backend.multiply(operand, [Matrix(identity, TYPES["F32"], width, width)], out)
        return out


@pytest.fixture(scope="module", params=["cpu", "triton"])
def rig(request):
    rig = Rig(request.param)
    yield rig
    rig.backend.close()


@pytest.fixture(scope="module")
def int8_rig():
    return Rig("triton int8")


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    errors = (actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < tolerance


@pytest.mark.parametrize("type_name", TYPES)
def test_lookup_decodes_as_the_gguf_package_does(rig, type_name):
    table, values = random_matrix(type_name, 9, 768, device=rig.device)
    ids, out = torch.tensor([8, 1, 2], dtype=torch.int32), rig.poisoned(3, 768)
    rig.backend.lookup(table, ids.to(rig.device), 2.0, out)
    torch.testing.assert_close(out.cpu().double(), 2 * values[ids], rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K", "F16"])
def test_a_gpu_looks_rows_up_in_bf16_too(type_name):
    rig = Rig("triton")
    table, _ = random_matrix(type_name, 9, 768, device=rig.device)
    ids = torch.tensor([8, 1], dtype=torch.int32, device=rig.device)
    exact, rounded = rig.poisoned(2, 800), rig.poisoned(2, 800).bfloat16()
    for out in (exact, rounded):
        rig.backend.lookup(table, ids, 0.3, out[:, :768])
    torch.testing.assert_close(rounded, exact.bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("type_name", ["F8_E4M3", "NVFP4"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_byte_of_e4m3_decodes_exactly(rig, type_name):
    kind = TYPES[type_name]
    raw = np.resize(np.arange(256, dtype=np.uint8), kind.bytes_for(4096)).reshape(1, -1)
    if type_name == "NVFP4":
        raw.reshape(64, 36)[:, :4] = np.arange(256).reshape(64, 4)
    data = torch.from_numpy(np.append(raw, np.zeros(64, np.uint8))).to(rig.device)
    ids, out = torch.zeros(1, dtype=torch.int32, device=rig.device), rig.poisoned(1, 4096)
    rig.backend.lookup(Matrix(data, kind, 1, 4096, 0.25), ids, 2.0, out)
    np.testing.assert_array_equal(out.cpu().numpy(), dequantised(kind, raw) / 2)


@pytest.mark.parametrize("rows", [1, 3, 41])
def test_each_matrix_has_its_own_scale(rig, rows):
    scales = (0.01, 0.01, 3.0)
    pairs = [random_matrix("NVFP4", 5, 64, seed, rig.device) for seed in range(3)]
    matrices = [m._replace(scale=s) for (m, _), s in zip(pairs, scales, strict=True)]
    x, out = randn(rows, 64), rig.poisoned(rows, 15)
    rig.backend.multiply(rig.backend.operand(x.to(rig.device)), matrices, out, scale=0.5)
    unscaled = out.cpu() / torch.tensor(scales).repeat_interleave(5)
    assert_near(unscaled, x.double() @ torch.cat([v for _, v in pairs]).T / 2, 2 * rig.tolerance)


@pytest.mark.parametrize("rows", [1, 3, 41])
@pytest.mark.parametrize("type_name", TYPES)
def test_product_of_every_type(rig, type_name, rows):
    inputs = {256: 256, 128: 384, 64: 192}.get(TYPES[type_name].block_weights, 160)
    matrix, values = random_matrix(type_name, 15, inputs, device=rig.device)
    x, out = randn(rows, inputs), rig.poisoned(rows, 15)
    rig.backend.multiply(rig.backend.operand(x.to(rig.device)), [matrix], out)
    # Against the size that such a product usually has, since a few outputs may happen to cancel.
    errors = (out.cpu() - x.double() @ values.T).norm(dim=1)
    assert errors.max() < rig.tolerance * values.norm()


@pytest.mark.parametrize("has_experts", [False, True])
@pytest.mark.parametrize("type_name", tiles.TALL_TYPES)
def test_one_row_in_tall_strips(type_name, has_experts):
    """Nine blocks leave the third turn part empty, and every other row off a word's boundary.

    No matrix ends with a whole strip, and some warps have none in the last round.
    """
    from noria.kernels.triton.backend import TritonBackend

    device = Rig("triton").device
    limits = replace(LIMITS, inputs=2304, used_experts=LIMITS.used_experts * has_experts)
    backend = TritonBackend(limits, device, tiles.Card(1, (tiles.Method(1, False, False),)))
    shapes = [(37, 9, 11), (113, 30, 57), (195,)] if device.type == "cuda" else [(19, 9)]
    for counts in shapes:
        inputs = 2304 if len(counts) > 1 else 2048
        pairs = [random_matrix(type_name, n, inputs, n, device) for n in counts]
        x, before = randn(1, inputs), randn(1, sum(counts) + 32, seed=1)
        out, matrices = before.to(device, copy=True), [matrix for matrix, _ in pairs]
        operand = backend.operand(x.to(device))
        work = partial(backend.multiply, operand, matrices, out[:, :-32], scale=0.5, add=True)
        assert [each.kernel.fn.__name__ for each in backend.rehearse(work)] == ["tall_one_row"]
        work()
        product = x.double() @ torch.cat([values for _, values in pairs]).T
        assert_near(out[:, :-32], before[:, :-32] + 0.5 * product, 1e-4)
        assert torch.equal(out[:, -32:].cpu(), before[:, -32:])


@pytest.mark.parametrize("rows", [1, 2, 12, 37, 70])
def test_mixed_matrices_are_scaled_and_added_side_by_side(rig, rows):
    shapes = [("Q4_K", 37), ("Q4_K", 18), ("Q6_K", 5)]
    pairs = [random_matrix(*shape, 512, seed, rig.device) for seed, shape in enumerate(shapes)]
    x, before = randn(rows, 512), randn(rows, 64, seed=1)
    out = before.clone().to(rig.device)
    operand = rig.backend.operand(x.to(rig.device))
    rig.backend.multiply(operand, [m for m, _ in pairs], out[:, :60], scale=0.5, add=True)
    product = x.double() @ torch.cat([values for _, values in pairs]).T
    assert_near(out[:, :60], before[:, :60] + 0.5 * product, rig.tolerance)
    assert torch.equal(out[:, 60:].cpu(), before[:, 60:])


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_value_that_is_not_finite_spoils_its_own_row(rig, type_name, bad, rows):
    matrix, _ = random_matrix(type_name, 4, 64, device=rig.device)
    x, out = randn(rows, 64), rig.poisoned(rows, 4)
    x[0, 40] = bad
    rig.backend.multiply(rig.backend.operand(x.to(rig.device)), [matrix], out)
    assert not out[0].isfinite().any()
    assert out[1:].isfinite().all()


@pytest.mark.parametrize("type_name", TYPES)
def test_triton_int8_product_of_every_type(int8_rig, type_name):
    test_product_of_every_type(int8_rig, type_name, rows=19)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_int8_beside_the_other_forms(int8_rig, monkeypatch):
    test_mixed_matrices_are_scaled_and_added_side_by_side(int8_rig, rows=70)
    test_product_of_every_type(int8_rig, "F16", rows=41)
    test_huge_rows_are_multiplied_rightly_and_change_no_other(int8_rig, rows=3)
    test_experts_and_their_sum(int8_rig, 3, [3], "Q4_0 F16 Q8_0", False, monkeypatch)
    test_a_value_that_is_not_finite_spoils_its_own_row(int8_rig, "Q8_0", torch.nan, rows=3)


HUGE = torch.tensor([3e4, 1.0, 1e9])


def with_huge_rows(x):
    """Of every three rows two pass fp16's range, the first by a few columns near its end."""
    sizes = HUGE.repeat(len(x))[: len(x), None].repeat(1, x.shape[1])
    sizes[::3, :-64] = 3000
    return x * sizes


@pytest.mark.parametrize("rows", [1, 3, 41])
def test_huge_rows_are_multiplied_rightly_and_change_no_other(rig, rows):
    pairs = [random_matrix(kind, 6, 1280, device=rig.device) for kind in ("Q4_K", "F16")]
    x, matrices = with_huge_rows(randn(rows, 1280)), [matrix for matrix, _ in pairs]
    assert x[0].abs().max() > 65_504
    product = x.double() @ torch.cat([values for _, values in pairs]).T

    def multiplied(x, before, add):
        out = before.clone().to(rig.device)
        rig.backend.multiply(rig.backend.operand(x.to(rig.device)), matrices, out, scale=2, add=add)
        return out

    before = product.float().flip(1)
    out = multiplied(x, before, add=True)
    assert_near(out, before + 2 * product, 2 * rig.tolerance)
    assert_near(multiplied(x, before * torch.nan, add=False), 2 * product, 2 * rig.tolerance)
    ordinary = multiplied(randn(rows, 1280), before, add=True)
    assert torch.equal(ordinary[1::3], out[1::3])
    assert torch.equal(multiplied(x, before, add=True), out)


def rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), 0.1)


@pytest.mark.parametrize("rows", [1, 5, 66])
def test_normed(rig, rows):
    x, weight = randn(rows, 96), randn(96, seed=1)
    operand = rig.backend.normed(x.to(rig.device), weight.to(rig.device), 0.1)
    assert_near(rig.read(operand, rows, 96), rms_norm(x, weight), 1e-3)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated(rig, activation, rows):
    x = 2 * randn(rows, 128)
    gate, up = x.double().chunk(2, dim=1)
    functional = torch.nn.functional
    gate = (
        functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    )
    assert_near(
        rig.read(rig.backend.gated(x.to(rig.device), activation), rows, 64), gate * up, 1e-3
    )


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_huge_norms_and_gates(rig, rows):
    for width in (64, 1056):
        x, weight = randn(rows, width), with_huge_rows(2 * randn(1, width, seed=1))[0]
        matrix, values = random_matrix("F16", 16, width, device=rig.device)
        operand = rig.backend.normed(x.to(rig.device), weight.to(rig.device), 0.1)
        out = rig.poisoned(rows, 16)
        rig.backend.multiply(operand, [matrix], out)
        assert_near(out, rms_norm(x, weight) @ values.T, 2e-3)
    x = with_huge_rows(randn(rows, 192))
    gate, up = x.double().chunk(2, dim=1)
    operand = rig.backend.gated(x.to(rig.device), "silu")
    assert_near(rig.read(operand, rows, 96), gate * gate.sigmoid() * up, 1e-3)


def test_norm_and_add_in_place(rig):
    x, weight, bias, other = randn(3, 100), randn(24, seed=1), randn(72, seed=2), randn(3, 72)
    out = x.clone().to(rig.device)
    rig.backend.norm(out[:, :72], weight.to(rig.device), 0.1, out[:, :72])
    rig.backend.add(out[:, :72], bias.to(rig.device))
    rig.backend.add(out[:, :72], other.to(rig.device), 0.25)
    normed = rms_norm(x[:, :72].view(3, 3, 24), weight).view(3, 72)
    assert_near(out, torch.cat([normed + bias + 0.25 * other, x[:, 72:]], dim=1), 1e-6)


@pytest.mark.parametrize(
    ("rows", "counts", "types", "biased"),
    [
        (1, [1, 1], "Q4_0 Q4_0 Q8_0", False),
        (1, [1, 1, 1], "MXFP4 F16 MXFP4", True),
        (1, [1], "IQ2_XS IQ2_XS Q3_K", True),
        (3, [3, 1], "Q4_0 Q4_0 Q8_0", True),
        (80, [33, 1], "Q8_0 Q8_0 Q8_0", False),
        (1, [1, 1], "F8_E4M3 F8_E4M3 NVFP4", False),
        (3, [2, 1], "F8_E4M3 F8_E4M3 NVFP4", True),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_and_their_sum(rig, rows, counts, types, biased, monkeypatch, huge=False):
    if rig.device.type == "cpu":  # The interpreter takes long over each program.
        monkeypatch.setattr(tiles, "one_row", lambda *sizes: tiles.OneRowTile(32, 32))
    width, hidden = (256, 256) if "Q3_K" in types else (32, 64)
    device = rig.device
    activation, types = "clamped_swiglu" if biased else "silu", types.split()
    scaled = "NVFP4" in types
    kind = ExpertKind(tuple(map(TYPES.get, types)), width, hidden, activation, biased, 0.5, scaled)
    scales = 2 ** randn(len(counts), 4) if scaled else torch.ones(len(counts), 4)
    rng, shapes = np.random.default_rng(0), [(hidden, width), (hidden, width), (width, hidden)]
    sources = np.concatenate([rng.permutation(rows)[:count] for count in counts])
    weights = rng.random(len(sources), np.float32)
    x, results = randn(rows, width), rig.backend.shared(len(sources) * width).view(-1, width)
    x = with_huge_rows(5 * x) if huge else x
    biases = (5 * biased * randn(len(counts), 2 * hidden + width)).to(device)
    vectors = torch.cat([scales.to(device), biases], 1) if scaled else biases
    jobs, kept, expected = [], [], torch.ones(rows, width).double()
    for number, count in enumerate(counts):
        first = sum(counts[:number])
        drawn = [random_matrix(t, *shapes[i], 3 * number + i, device) for i, t in enumerate(types)]
        kept.append(drawn)
        addresses = [each.data_ptr() for each in (*(m.data for m, _ in drawn), vectors[number])]
        jobs.append((*addresses, results[first].data_ptr(), first, count))
        gate, up, down = (values * scales[number, i] for i, (_, values) in enumerate(drawn))
        gate_bias, up_bias, down_bias = biases[number].cpu().split([hidden, hidden, width])
        these = sources[first : first + count]
        g, u = x[these].double() @ gate.T + gate_bias, x[these].double() @ up.T + up_bias
        g, u, slope = (g.clamp(max=7), u.clamp(-7, 7) + 1, 1.702) if biased else (g, u, 1)
        result = (g * (slope * g).sigmoid() * u) @ down.T + down_bias
        expected[these] += result * torch.from_numpy(weights[first : first + count, None])

    inputs, gate_up = x.to(device), torch.empty(LIMITS.rows * 2 * hidden, device=device)
    order, out = sources.argsort(kind="stable"), torch.empty(rows, width, device=device)
    addends = Addends(out, sources[order], results.data_ptr() + 4 * width * order, weights[order])
    for _ in range(3 if device.type == "cuda" else 1):  # Run, capture, replay.
        out.fill_(1), results.fill_(torch.nan)
        rig.backend.experts(inputs, sources, jobs[int(biased) :], kind, gate_up)
        rig.backend.experts(inputs, sources, jobs[: int(biased)], kind, gate_up, addends)
        rig.backend.wait()
        assert_near(out, expected, 4 * rig.tolerance)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_huge_rows_through_experts(rig, rows, monkeypatch):
    test_experts_and_their_sum(rig, rows, [rows, 1], "Q4_1 F16 Q8_0", False, monkeypatch, huge=True)


def rotate(x, position, layer):
    angles = position * layer.frequencies.cpu().double()
    pairs, x = len(angles), x.double().clone()
    left = torch.arange(pairs) * (2 if layer.adjacent else 1)
    right = left + (1 if layer.adjacent else pairs)
    turned = torch.complex(x[..., left], x[..., right]) * layer.magnitude * torch.exp(1j * angles)
    x[..., left], x[..., right] = turned.real, turned.imag
    return x


def as_cached(x, kind):
    """Heads as the bytes of their numbers and of their scales, and the values that those mean."""
    if kind == "f16":
        return x.half().view(torch.uint8), None, x.half().double()
    blocks = gguf.quantize(x.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
    values = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))
    scales, codes = torch.from_numpy(blocks).view(len(x), -1, 34).split([2, 32], dim=2)
    return codes.flatten(1), scales.flatten(1), values.double()


def remember(entry, layout, page=None, slot=None):
    """A token's keys and values as the cache will give them back. They go into `page`, if any."""
    numbers, scales, values = zip(*map(as_cached, entry, layout.types), strict=True)
    if page is not None:
        planes = [each for each in numbers + scales if each is not None]
        places = page.view(torch.uint8).split([PAGE_TOKENS * each.numel() for each in planes])
        for place, plane in zip(places, planes, strict=True):
            place.view(layout.kv_heads, PAGE_TOKENS, -1)[:, slot] = plane
    return torch.stack(values)


@pytest.mark.parametrize(
    ("types", "heads", "kv_heads", "head", "pairs", "adjacent", "window", "segments"),
    [
        # A segment is (tokens already cached, chain rows, parents of the tree rows).
        ("f16 f16", 4, 2, 32, 16, True, 0, [(150, 1, [])]),
        ("f16 f16", 6, 2, 16, 8, False, 0, [(60, 50, [])]),
        ("f16 f16", 2, 2, 48, 12, False, 0, [(70, 0, [-1, 0, 0, 1, 2, 2]), (0, 3, [-1, -1, 1])]),
        ("f16 f16", 2, 1, 32, 0, False, 3, [(130, 0, [-1, 0, 0, 2, 3, 4, 1]), (5, 4, [])]),
        ("q8_0 q8_0", 2, 2, 64, 32, False, 0, [(95, 1, [])]),
        ("q8_0 f16", 2, 1, 32, 16, True, 3, [(31, 0, [-1, 0, 0]), (0, 1, [])]),
        ("f16 q8_0", 1, 1, 96, 24, False, 0, [(70, 1, [])]),
        ("f16 f16", 1, 1, 512, 64, False, 0, [(20, 0, [-1, -1])]),
    ],
)
def test_attention(rig, types, heads, kv_heads, head, pairs, adjacent, window, segments):
    layout = PageLayout(kv_heads, head, CacheTypes(*types.split()))
    tables = torch.randperm(12, generator=torch.Generator().manual_seed(0)).view(2, 6).int()
    cache = torch.full((12, 3, layout.size_bytes // 2), torch.nan).half()
    count = sum(chain + len(parents) for _, chain, parents in segments)
    qkv, ancestry = randn(count, heads + 2 * kv_heads, head), torch.zeros(count, 8).byte()
    frequencies = (0.6 ** torch.arange(pairs)).to(rig.device)
    sinks = 3 + randn(heads) if adjacent else None
    on_device = None if sinks is None else sinks.to(rig.device)
    layer = Attention(cache, layout, heads, 0.3, window, frequencies, adjacent, 1.1, on_device)
    described, positions, owners, expected = [], [], [], []
    for owner, (cached, chain, parents) in enumerate(segments):
        stored = [
            remember(entry, layout, cache[tables[owner, at // PAGE_TOKENS], 1], at % PAGE_TOKENS)
            for at, entry in enumerate(randn(cached, 2, kv_heads, head, seed=owner + 1))
        ]
        trunk = cached + chain
        described.append((len(owners), chain + len(parents), cached, trunk))
        paths = [list(range(index + 1)) for index in range(cached, trunk)]
        for node, parent in enumerate(parents):
            above = paths[chain + parent] if parent >= 0 else list(range(trunk))
            paths.append([*above, trunk + node])
        for path in paths:
            row, position = len(owners), len(path) - 1
            q, k, v = qkv[row].split([heads, kv_heads, kv_heads])
            stored.append(remember([rotate(k, position, layer), v], layout))
            seen = torch.stack([stored[index] for index in path[-window:]], dim=2)
            keys, values = seen.repeat_interleave(heads // kv_heads, dim=1)
            scores = 0.3 * keys @ rotate(q, position, layer)[:, :, None]
            if sinks is not None:
                scores = torch.cat([scores, sinks.double()[:, None, None]], 1)
            expected.append((scores.softmax(1)[:, : keys.shape[1]] * values).sum(1).ravel())
            for depth, index in enumerate(path[trunk:]):
                ancestry[row, index - trunk] = depth + 1
            positions.append(position)
            owners.append(owner)
    numbers = [torch.tensor(each, dtype=torch.int32) for each in (positions, owners, described)]
    on_device = [each.to(rig.device) for each in (*numbers, tables, ancestry)]
    rows = Rows(*on_device, longest=max(segment[1] for segment in described))
    layer = layer._replace(cache=cache.to(rig.device)[:, 1])
    operand = rig.backend.attended(qkv.view(count, -1).to(rig.device), rows, layer)
    assert_near(rig.read(operand, count, heads * head), torch.stack(expected), 3e-3)


@pytest.mark.parametrize(("head", "number"), [(1, torch.nan), (2, torch.inf), (2, 0.0)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_q8_0_holds_zeros_and_hides_no_number_that_is_not_finite(rig, head, number):
    layout, qkv = PageLayout(1, 32, CacheTypes("q8_0", "q8_0")), torch.zeros(1, 3, 32)
    qkv[0, head, 5] = number
    cache = torch.full((1, layout.size_bytes // 2), torch.nan, device=rig.device).half()
    layer = Attention(cache, layout, 1, 0.3, 0, torch.empty(0, device=rig.device), True, 1.0)
    numbers = [torch.tensor(x, device=rig.device).int() for x in ([0], [0], [[0, 1, 0, 1]], [[0]])]
    rows = Rows(*numbers, numbers[-1].byte(), longest=1)
    out = rig.read(rig.backend.attended(qkv.view(1, -1).to(rig.device), rows, layer), 1, 32)
    assert not out.any() if number == 0 else not out.isfinite().any()


@pytest.mark.parametrize("types", ["f16 f16", "q8_0 q8_0"])
def test_attention_that_only_reads_sees_the_keys_that_another_layer_stored(rig, types):
    layout, qkv = PageLayout(1, 32, CacheTypes(*types.split())), randn(3, 4 * 32).to(rig.device)
    cache = torch.zeros(1, layout.size_bytes // 2, device=rig.device).half()
    layer = Attention(cache, layout, 2, 0.3, 0, (0.6 ** torch.arange(8)).to(rig.device), False, 1.0)
    numbers = (range(3), [0] * 3, [[0, 3, 0, 3]], [[0]])
    numbers = [torch.tensor(each, device=rig.device).int() for each in numbers]
    rows, beside = Rows(*numbers, numbers[-1].byte(), longest=3), torch.full_like(qkv, 7.0)
    queries = beside[:, :64].copy_(qkv[:, :64])
    expected = rig.read(rig.backend.attended(qkv, rows, layer), 3, 64)
    stored = cache.view(torch.int16).clone()
    found = rig.read(rig.backend.attended(queries, rows, layer._replace(only_reads=True)), 3, 64)
    assert torch.equal(found, expected)
    assert torch.equal(cache.view(torch.int16), stored) and (beside[:, 64:] == 7).all()


def attend_in_a_chain(rig, qkv, types):
    """Rows of one head of 32, from an empty cache and without rope."""
    count, layout = len(qkv), PageLayout(1, 32, CacheTypes(types, types))
    cache = torch.zeros(1, layout.size_bytes // 2, device=rig.device).half()
    layer = Attention(cache, layout, 1, 0.3, 0, torch.empty(0, device=rig.device), True, 1.0)
    numbers = (range(count), [0] * count, [[0, count, 0, count]], [[0]])
    numbers = [torch.tensor(each, device=rig.device).int() for each in numbers]
    rows, given = Rows(*numbers, numbers[-1].byte(), longest=count), qkv.flatten(1).clone()
    return rig.read(rig.backend.attended(given.to(rig.device), rows, layer), count, 32)


def test_huge_queries_and_the_largest_values(rig):
    qkv = randn(3, 3, 32) * torch.tensor([1e5, 2e-5, 1])[:, None]
    qkv[:, 2, 0] = 65_504
    q, (k, v) = qkv[:, 0].double(), qkv[:, 1:].half().double().unbind(1)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    out = attend_in_a_chain(rig, qkv, "f16")
    assert_near(out[:, :1], expected[:, :1], 3e-3)
    assert_near(out[:, 1:], expected[:, 1:], 3e-3)


@pytest.mark.parametrize("types", ["f16", "q8_0"])
@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_key_or_value_that_the_cache_cannot_hold_gives_no_finite_result(rig, types, part):
    """As infinity, this key would get a weight of zero, and the result would look right."""
    qkv = torch.ones(2, 3, 32)
    qkv[1, part, 5] = -1e7
    assert not attend_in_a_chain(rig, qkv, types)[1].isfinite().any()


def test_captured_work_runs_on_new_data(rig):
    matrix, values = random_matrix("Q8_0", 8, 64, device=rig.device)
    x, out = randn(2, 64).to(rig.device), torch.zeros(2, 8, device=rig.device)

    def work():
        rig.backend.multiply(rig.backend.operand(x), [matrix], out, add=True)

    work()
    out.zero_()
    replay = rig.backend.capture(work)
    x.copy_(randn(2, 64, seed=5))
    replay()
    assert_near(out, x.cpu().double() @ values.T, 2 * rig.tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 40, 1500])
@pytest.mark.parametrize("way", ["fp16", "cublas", "int8"])
def test_many_programs_agree_on_the_scale_of_a_huge_row(way, rows):
    """A row's last program stores over the others' columns, which only a GPU does at once."""
    from noria.kernels.triton.backend import TritonBackend

    device, width = torch.device("cuda"), 28_672
    card = tiles.Card(82, (tiles.Method(0, way == "cublas", way == "int8"),))
    backend = TritonBackend(Limits(rows, width, 1, 2, 0), device, card)
    matrix, values = random_matrix("Q4_K", 64, width, device=device)
    x, out = randn(rows, 2 * width).to(device), torch.empty(rows, 64, device=device)
    x[::2, 5000], x[::2, width + 5000] = 300, 300

    def work():
        backend.multiply(backend.gated(x, "silu"), [matrix], out)

    work()
    gate, up = x.double().chunk(2, dim=1)
    expected = ((gate * gate.sigmoid() * up) @ values.T.to(device)).cpu()
    assert_near(out, expected, 2e-2 if way == "int8" else 3e-3)
    first, replay = out.clone(), backend.capture(work)
    for _ in range(300):
        replay()
        assert torch.equal(out, first)


def test_scales_and_the_soft_cap(rig):
    x, positions = 20 * randn(3, 1100), torch.tensor([15, 16, 70_000], dtype=torch.int32)
    x[0, :2] = torch.tensor([1e6, -1e6])
    out = rig.poisoned(3, 1100)
    rig.backend.scale(x.to(rig.device), 0.25, out)
    assert torch.equal(out.cpu(), x / 4)
    rig.backend.scale_by_position(out, positions.to(rig.device), 0.1, 16)
    scaled = x.double() / 4 * (1 + 0.1 * torch.log1p(positions // 16))[:, None]
    assert torch.allclose(out.cpu().double(), scaled, rtol=1e-5)
    rig.backend.soft_cap(out, 30.0)
    assert torch.allclose(out.cpu().double(), 30 * torch.tanh(scaled / 30), atol=1e-4)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_head_is_multiplied_by_its_own_matrix(rig, is_transposed):
    x, weights = randn(3, 4, 80).to(rig.device)[:, :2, 16:], randn(2, 32, 64, seed=1).to(rig.device)
    weights = weights.mT.contiguous().mT if is_transposed else weights
    out = rig.poisoned(3, 64).unflatten(1, (2, 32))
    rig.backend.multiply_heads(x, weights, out)
    assert_near(out, torch.einsum("rhi,hoi->rho", x.double(), weights.double()).cpu(), 1e-5)


@pytest.mark.parametrize(("kind", "size", "tolerance"), [("f16", 1152, 3e-3), ("q8_0", 612, 2e-2)])
def test_attention_in_place_over_a_latent_that_is_cached_once(rig, kind, size, tolerance):
    layout = PageLayout(1, 576, CacheTypes(kind), has_values=False)
    assert layout.size_bytes == size * PAGE_TOKENS
    qkv, count = randn(20, 3, 576), 20
    cache = torch.zeros(1, layout.size_bytes // 2, device=rig.device).half()
    layer = Attention(cache, layout, 2, 0.05, 0, torch.empty(0, device=rig.device), True, 1.0)
    numbers = (range(count), [0] * count, [[0, count, 0, count]], [[0]])
    numbers = [torch.tensor(each, device=rig.device).int() for each in numbers]
    given = qkv.clone().to(rig.device)
    rig.backend.attend(given.flatten(1), Rows(*numbers, numbers[-1].byte(), longest=count), layer)
    q, k = (each.transpose(0, 1).double() for each in qkv.split([2, 1], 1))
    hidden = torch.full((count, count), -torch.inf).triu(1)
    expected = ((0.05 * q @ k.mT + hidden).softmax(2) @ k).transpose(0, 1)
    assert_near(given[:, :2], expected, tolerance)
