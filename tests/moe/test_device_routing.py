"""Passes in which the device finds experts alone. Without a GPU, Triton's interpreter runs them."""

import os
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import synthetic
import torch
from support import running
from support.links import BlockingLink

from noria.base.errors import NoriaError
from noria.base.units import MIB
from noria.formats.blocks.moe import MoeSpec, SigmoidRouting
from noria.formats.tensor_types import TYPES
from noria.kernels.devices import Cpu
from noria.kernels.interface import Addends, ExpertCall, ExpertKind, Limits
from noria.kernels.triton import misses, router, tiles
from noria.kernels.triton.backend import TritonBackend
from noria.kernels.triton.launcher import Launcher
from noria.model.loading import load_transformer
from noria.moe import device_routing
from noria.moe.device_routing import DeviceRouting
from noria.moe.eviction import HITS, USES
from noria.moe.native_prefill import NativePrefill
from noria.moe.prefill import PrefillExperts
from noria.moe.routing import Choices, choose, choose_by_sigmoid, route
from noria.moe.runner import ExpertRunner
from noria.planning.placement import Tier
from noria.streaming.link import CudaLink

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
OPEN_CPU = Cpu.open
SPARE = 900_000 if HAS_GPU else 300_000
"""Beyond the least VRAM: room for a few more experts."""
A_LAYER = 1_300_000 if HAS_GPU else 500_000
"""Room for all of a layer's experts in every size of slot, as the worker needs for a prompt."""
ON_DISK = 2_400_000
"""Spare RAM that leaves some experts on disk, and has the slots that the worker needs."""
HOST_LOGITS = {}
CARD = tiles.Card(1, (tiles.Method(128, False, False),))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    layers = 5 if HAS_GPU else 2
    shape = synthetic.Shape(layers, 256, 256, 2, 1, tied=False, vocabulary=512, experts=6, used=3)
    path = tmp_path_factory.mktemp("device_routing") / "small.gguf"
    return synthetic.write(path, shape, "Q4_K_M" if HAS_GPU else "Q4_K")


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by programs, and hardly by their size."""
    if not HAS_GPU:
        monkeypatch.setattr(tiles, "one_row", lambda *sizes: tiles.OneRowTile(256, 32))
        monkeypatch.setattr(tiles, "many_rows", lambda *sizes: tiles.ManyRowsTile(16, 1, 1, 1))
        monkeypatch.setattr(tiles, "expert_rows", lambda *_, **__: tiles.ManyRowsTile(16, 1, 1, 1))
        monkeypatch.setattr(tiles, "expert_tokens", lambda rows, _: 1 if rows == 1 else 8)
        monkeypatch.setattr(router, "_FETCHERS", 2)
        monkeypatch.setattr(router, "_FETCHED_WORDS", 1 << 13)


@pytest.fixture
def plan(small, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(Cpu, "open", lambda _, limits, progress: backend_for(limits))
    return running.plan_for(small, device=DEVICE, ctx_size=128, no_cpu_experts=True)


def backend_for(limits):
    return TritonBackend(limits, torch.device(DEVICE), CARD)


def loaded(plan):
    return closing(
        load_transformer(plan, link=None if HAS_GPU or plan.is_resident else BlockingLink())
    )


def logits_of(model, passes):
    return torch.cat([running.chain_logits(model, tokens) for tokens in passes])


def with_the_host(plan, passes, monkeypatch):
    """The logits where Python orders every expert. They are kept, since interpreting is slow."""
    with monkeypatch.context() as patch, loaded(plan) as model:
        patch.setattr(DeviceRouting, "run", lambda *_: False)
        for tokens in set(map(tuple, passes)) - HOST_LOGITS.keys():
            HOST_LOGITS[tokens] = running.chain_logits(model, tokens)
    return torch.cat([HOST_LOGITS[tuple(tokens)] for tokens in passes])


@pytest.mark.parametrize(("count", "used", "normalised"), [(8, 2, True), (40, 6, False)])
def test_the_triton_choice_is_that_of_topk_and_softmax(count, used, normalised):
    rows = torch.randn(3, 2 * count + 4 * used, generator=torch.Generator().manual_seed(0))
    rows[2, : count - 1] = torch.tensor([torch.nan, -torch.inf]).repeat(count)[: count - 1]
    rows = rows.to(DEVICE)
    logits, out = rows[:, : 2 * count].view(3, 2, count), rows[:, 2 * count :].view(3, 2, 2, used)
    backend = backend_for(Limits(1, 32, 1, 2, 0, used, 8))
    backend.device_router.choose(logits, out, 0.5, normalised=normalised)
    spec = MoeSpec(width=32, count=count, used=used, intermediate_size=32, normalised=normalised)
    numbers, weights = choose(logits[:2].cpu(), spec, 0.5)
    assert np.array_equal(out[:2, :, 0].cpu(), numbers)
    assert out[:2, :, 1].cpu().numpy() == pytest.approx(weights, rel=1e-5)
    assert len(set(out[2, 0, 0].tolist()) & set(range(count))) == used


@pytest.mark.parametrize(
    ("count", "used", "normalised", "sigmoid"),
    [(40, 6, False, SigmoidRouting()), (30, 4, True, SigmoidRouting(5, 2, 2.5))],
)
def test_the_triton_choice_by_sigmoid_is_the_hosts(count, used, normalised, sigmoid):
    rows = torch.randn(5, 2 * count + 4 * used, generator=torch.Generator().manual_seed(0))
    biases, rows[4] = rows[4, : 2 * count].view(2, count) / 4, torch.nan
    rows = rows.to(DEVICE)
    logits, out = rows[:, : 2 * count].view(5, 2, count), rows[:, 2 * count :].view(5, 2, 2, used)
    sizes = {"width": 32, "count": count, "used": used, "intermediate_size": 32}
    spec = MoeSpec(**sizes, normalised=normalised, sigmoid=sigmoid)
    backend = backend_for(Limits(1, 32, 1, 2, 0, used, 8))
    backend.device_router.choose_by_sigmoid(logits, biases.to(DEVICE), out, 0.5, spec)
    numbers, weights = choose_by_sigmoid(logits[:4].cpu(), biases.numpy(), spec, 0.5)
    assert np.array_equal(out[:4, :, 0].cpu(), numbers)
    assert out[:4, :, 1].cpu().numpy() == pytest.approx(weights, rel=1e-5)
    assert len(set(out[4, 0, 0].tolist()) & set(range(count))) == used


@pytest.mark.parametrize(("rows", "room", "waves"), [(1, 8, 1), (13, 32, 1), (2, 64, 2)])
def test_the_list_that_triton_writes_gives_the_bits_of_the_hosts(rows, room, waves, monkeypatch):
    """`room` for results is less than the longest lists need, so those take several batches."""
    monkeypatch.setattr(router, "GRAPH_ROWS", 1)  # Later batches and waves replay the first's.
    count, used, width, seeded = 5, 3, 32, torch.Generator().manual_seed(rows)
    backend = backend_for(Limits(32, 32, 1, 2, 0, used, 256, 32))
    x, matrices, biases = (
        torch.randn(*shape, generator=seeded).to(DEVICE)
        for shape in ((rows, width + 16), (count, 4, width * width), (count, 3 * width))
    )
    matrices /= 8
    kind = ExpertKind((TYPES["F32"],) * 3, width, width, "clamped_swiglu", True, used / count)
    choices = x[:, -4 * used :].view(rows, 2, 2, used)[:, :1]
    odds = torch.tensor([1.0, 9, 0, 3, 1]).expand(rows, -1)
    choices[:, 0, 0] = torch.multinomial(odds, used, generator=seeded)
    offsets = [role * matrices[0, 0].nbytes for role in range(3)]
    starts = [each.data_ptr() for each in matrices]
    gate_up, results = torch.zeros(2, 512 * width, device=DEVICE)
    results = results.view(-1, width)

    both = choices.numpy(force=True)
    routing = route(Choices(both[:, :, 0].astype(int), both[:, :, 1]), 0, count)
    jobs = [
        (*np.add(starts[key], offsets), biases[key].data_ptr(), results[at].data_ptr(), at, pairs)
        for key, at, pairs in routing.runs
    ]
    order, (expected, actual) = routing.rows.argsort(kind="stable"), x.new_ones(2, rows, width)
    addresses = results.data_ptr() + results[0].nbytes * order
    addends = Addends(expected, routing.rows[order], addresses, routing.weights[order])
    backend.experts(x, routing.rows, jobs, kind, gate_up, addends)

    results.fill_(torch.nan)
    counts, uses = x.new_zeros(2, count, dtype=torch.int32), x.new_zeros(count)
    table = torch.tensor([offsets] * count, device=DEVICE)
    call = ExpertCall(
        x, choices, x[:, width:], kind, table, counts, uses, gate_up, results[:room], biases
    )
    if rows > 1:
        backend.device_router.count(call, 1.0)
    for wave in np.array_split(range(count), waves):
        slots = [start * (key in wave) for key, start in enumerate(starts)]
        backend.device_router.run(call, torch.tensor(slots, device=DEVICE), actual)
    assert torch.equal(actual, expected)
    assert expected.std() > 0.1
    assert uses.tolist() == np.bincount(both[:, 0, 0].astype(int).ravel(), None, count).tolist()
    assert results[room:].isnan().all()
    if waves > 1:  # The CPU's share leaves gaps among a row's experts.
        actual.fill_(1)
        for keys in ((0, 3), (1, 4)):
            slots = [start * (key in keys) for key, start in enumerate(starts)]
            backend.device_router.run(call, torch.tensor(slots, device=DEVICE), actual)
        assert torch.allclose(actual, expected, atol=1e-5)


def some_passes(seed, *sizes):
    rng = random.Random(seed)
    return [rng.choices(range(512), k=size) if HAS_GPU else [5, 300][:size] for size in sizes]


def test_resident_experts_need_no_python_on_triton(plan, monkeypatch):
    passes = some_passes(0, *[1, 2, 1, 40, 100] * 4 if HAS_GPU else [1])
    expected = with_the_host(plan, passes, monkeypatch)
    monkeypatch.delattr(ExpertRunner, "apply")
    with loaded(plan) as model:
        assert torch.equal(logits_of(model, passes), expected)
        assert model.traffic[HITS] == model.traffic[USES] > 0
        usage = model.lead.weights.experts.usage
    counted = sum(min(len(tokens), 16) for tokens in passes)
    assert usage.totals.sum() == pytest.approx(counted * 3 * len(plan.layout.experts))


@pytest.mark.parametrize("ram", [9 * MIB, ON_DISK] if HAS_GPU else [9 * MIB])
def test_the_worker_and_python_take_turns_with_one_cache_on_triton(plan, ram, monkeypatch):
    """With the lesser RAM some experts are on disk. Python takes the passes of many rows."""
    sizes = [1, 1, 2, 1, 40, 1, 7, 1] * 10 if HAS_GPU else [2, 1]
    passes, by_python, apply = some_passes(ram, *sizes), set(), ExpertRunner.apply
    expected = with_the_host(plan, passes, monkeypatch)
    if not HAS_GPU:
        monkeypatch.setattr(device_routing, "FEW_ROWS", 1)
    monkeypatch.setattr(
        ExpertRunner, "apply", lambda self, n, x: (by_python.add(len(x)), apply(self, n, x))
    )
    with loaded(running.squeezed(plan, SPARE, ram)) as model:
        assert torch.equal(logits_of(model, passes), expected)
        assert 0 < model.traffic[HITS] < model.traffic[USES]
        assert (model.traffic[Tier.DISK] > 0) == (ram < 9 * MIB)
    assert by_python <= {2, 7}


def test_a_triton_prompt_needs_no_python_if_ram_has_all_experts(plan, monkeypatch):
    passes = some_passes(0, *[40, 1, 100, 7, 33] * 6 if HAS_GPU else [2])
    expected = with_the_host(plan, passes, monkeypatch)
    monkeypatch.setattr(device_routing, "FEW_ROWS", 32 if HAS_GPU else 1)
    monkeypatch.delattr(PrefillExperts, "apply")
    with loaded(running.squeezed(plan, A_LAYER, 9 * MIB)) as model:
        assert torch.equal(logits_of(model, passes), expected)
        assert model.traffic[Tier.RAM] > 0


@pytest.mark.parametrize("cpu_rate", [1e9, 1e12] if HAS_GPU else [1e12])
def test_triton_hands_some_misses_over_to_the_cpu(plan, cpu_rate, monkeypatch):
    passes = some_passes(0, *[1, 1, 3] * 20 if HAS_GPU else [1])
    expected, opening = with_the_host(plan, passes, monkeypatch), Cpu.open
    backends = iter([opening, OPEN_CPU][HAS_GPU:])
    monkeypatch.setattr(Cpu, "open", lambda *arguments: next(backends)(*arguments))
    with loaded(replace(running.squeezed(plan, SPARE, 9 * MIB), cpu_experts=True)) as model:
        shared, logits, on_cpu = model.lead.device_routing.worker.shared, [], 0
        for tokens in passes:
            shared.link_rate, shared.cpu_rate = 1e9, cpu_rate
            logits.append(running.chain_logits(model, tokens))
            on_cpu += shared.report.cpu_experts
    errors = (torch.cat(logits) - expected).norm(dim=1) / expected.norm(dim=1)
    assert on_cpu
    assert 0 < errors.quantile(0.9) < 0.02


@pytest.mark.parametrize("is_native", [True, False])
def test_the_cpu_takes_the_experts_of_a_triton_prompt_with_few_rows(plan, is_native, monkeypatch):
    passes = some_passes(0, *[40, 70] * 4 if HAS_GPU else [2])
    expected, opening = with_the_host(plan, passes, monkeypatch), Cpu.open
    backends = iter([opening, OPEN_CPU][HAS_GPU:])
    monkeypatch.setattr(Cpu, "open", lambda *arguments: next(backends)(*arguments))
    monkeypatch.setattr(device_routing, "FEW_ROWS", 1)
    monkeypatch.delattr(PrefillExperts if is_native else NativePrefill, "apply")
    with loaded(replace(running.squeezed(plan, A_LAYER, 9 * MIB), cpu_experts=True)) as model:
        routing = model.lead.device_routing
        routing.share.times.link_rate = routing.worker.shared.link_rate = 1.0
        model.lead.weights.experts.is_reachable = is_native
        errors = (logits_of(model, passes) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 0 < errors.quantile(0.8) < 0.02


@pytest.mark.parametrize("ahead", [0, 1, 40 if HAS_GPU else 2])
def test_a_prompts_moves_ahead_arrive_whole_and_count_down_to_zero(plan, ahead):
    """A slot is not a whole number of the kernel's blocks, and its neighbour must be spared."""
    with loaded(plan) as model:
        backend, floats = model.lead.backend, 1024 * (467 if HAS_GPU else 19)
        source = backend.shared((2 + ahead) * floats).normal_().view(-1, floats)
        target = torch.zeros(len(source), floats + 1024, device=DEVICE)
        left = backend.shared(2).view(torch.int64).fill_(7)
        pairs = zip(source, target, strict=True)
        moves = [(a.data_ptr(), b.data_ptr(), a.nbytes) for a, b in pairs]
        orders = torch.tensor([0, 1, ahead, *np.ravel(moves)], device=DEVICE)
        backend.device_router.fetch(orders, looks_ahead=True, moves_left=left)
        backend.device_router.join()
        assert torch.equal(target[:-1, :floats].cpu(), source[:-1])
        assert not (target[-1].any() or target[:, floats:].any())
    assert left.item() == (0 if ahead else 7)


def test_an_interrupted_triton_pass_leaves_no_wrong_expert_behind(plan, monkeypatch):
    """The worker has then given slots to experts that the device never fetched."""
    launch = Launcher.__call__

    def interrupted(launcher, kernel, *arguments, **options):
        if kernel is misses.fetch:
            raise KeyboardInterrupt
        launch(launcher, kernel, *arguments, **options)

    expected = with_the_host(plan, [[5]], monkeypatch)
    with loaded(running.squeezed(plan, 0, 9 * MIB)) as model:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Launcher, "__call__", interrupted)
            running.chain_logits(model, [5])
        assert torch.equal(logits_of(model, [[5]]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("type_name", ["IQ2_XXS", "Q3_K"])
def test_tall_products_on_a_gpu_give_the_same_bits_wherever_an_expert_lives(type_name, tmp_path):
    shape = synthetic.Shape(2, 2048, 768, 32, 4, tied=False, vocabulary=512, experts=16, used=8)
    path = synthetic.write(tmp_path / "wide.gguf", shape, type_name)
    plan = running.plan_for(path, device=DEVICE, ctx_size=128, no_cpu_experts=True)
    on_cpu, logits = running.plan_for(path, device="cpu", ctx_size=128), []
    for each in (plan, running.squeezed(plan, 0, 96 * MIB), on_cpu):
        with loaded(each) as model:
            logits.append(logits_of(model, some_passes(0, *[1] * 12)).cpu())
    resident, offloaded, expected = logits
    assert torch.equal(offloaded, resident)
    assert ((resident - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.05


@pytest.mark.gpu
def test_a_read_that_fails_within_a_graph_ends_in_an_error(small, tmp_path):
    path = tmp_path / "copy.gguf"
    path.write_bytes(small.read_bytes())
    plan = running.plan_for(path, device=DEVICE, ctx_size=128, no_cpu_experts=True)
    passes = some_passes(0, *[1] * 20)
    with loaded(running.squeezed(plan, 0, ON_DISK)) as model:
        expected, status = logits_of(model, passes), path.stat()
        os.utime(path, ns=(0, 0))
        with pytest.raises(NoriaError, match="was changed"):
            logits_of(model, passes)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert torch.equal(logits_of(model, passes), expected)


@pytest.mark.parametrize("obstacle", ["too little RAM", "not mapped"])
def test_triton_leaves_to_python_what_the_worker_cannot_serve(plan, obstacle, monkeypatch):
    monkeypatch.delattr(DeviceRouting, "_all_with_worker")
    for link in (BlockingLink, CudaLink) if obstacle == "not mapped" else ():
        monkeypatch.setattr(link, "is_reachable", lambda *_: False)
    with loaded(running.squeezed(plan, 0, 9 * MIB if obstacle == "not mapped" else 0)) as model:
        assert running.chain_logits(model, [3]).isfinite().all()
