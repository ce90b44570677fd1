"""Where a weight lives must never change a logit, not by one bit."""

import random
import time
from contextlib import closing
from dataclasses import replace

import pytest
import synthetic
import torch
from support import running
from support.links import BlockingLink
from support.reference import dequantised_llama, worst_error

from noria import NoriaWarning
from noria.base.units import MIB
from noria.kernels.devices import Gpu
from noria.kernels.triton import tuning
from noria.kernels.triton.tiles import Method
from noria.kernels.triton.tuning import WAYS
from noria.kvcache.page_tables import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment
from noria.planning.capacity import cache_bytes
from noria.planning.experts import least_slots, slots_within
from noria.planning.placement import Tier
from noria.streaming.link import CudaLink
from noria.streaming.reader import Reader

ROWS = (1, 7, 1, 7, 1, 150, 1)


class DawdlingCudaLink(CudaLink):
    def copy_all(self, targets, sources):
        with torch.cuda.stream(self._copies):
            torch.cuda._sleep(random.choice((0, 0, 3_000_000)))
        super().copy_all(targets, sources)

    def compute_after(self, event):
        super().compute_after(event)
        torch.cuda._sleep(random.choice((0, 0, 10_000_000)))


@pytest.fixture
def link(device):
    return DawdlingCudaLink(Gpu(1)) if device == "cuda" else BlockingLink()


def passes(plan, link=None):
    with closing(load_transformer(plan, link=link)) as model:
        return torch.cat([running.chain_logits(model, range(n, 2 * n)) for n in ROWS])


@pytest.fixture
def slow_reads(monkeypatch):
    read = Reader.read_around
    random.seed(0)

    def slowly(*arguments):
        time.sleep(random.choice((0, 0, 0.003)))
        read(*arguments)

    monkeypatch.setattr(Reader, "read_around", slowly)


@pytest.mark.parametrize("spare", [0, 700_000, 1_300_000])
@pytest.mark.parametrize("ram", [0, 500_000, 9 * MIB])
def test_three_tiers_with_delays(quantised, device, link, spare, ram, slow_reads):
    plan = running.plan_for(quantised, device=device, ctx_size=256)
    streamed = running.squeezed(plan, spare, ram)
    assert streamed.placement.ring_bytes
    assert torch.equal(passes(streamed, link), passes(plan))


@pytest.mark.parametrize("spare", [0, 700_000, 1_300_000])
def test_ram_and_disk_with_delays(quantised, spare, slow_reads):
    plan = running.plan_for(quantised, device="cpu", ctx_size=256)
    streamed = running.squeezed(plan, spare)
    assert streamed.streamed_bytes(Tier.DISK)
    assert torch.equal(passes(streamed), passes(plan))


@pytest.mark.parametrize(("spare", "ram"), [(0, 0), (300_000, 900_000), (900_000, 9 * MIB)])
@pytest.mark.parametrize("kind", ["quantised", "with_experts"])
def test_weights_give_way_to_the_cache_and_return(request, kind, device, link, spare, ram):
    def story(model):
        """A long text between the halves of a short one, whose last page lies beyond it."""
        short, long, logits, given_way = CachedSequence(), CachedSequence(), [], []
        for sequence, count in ((short, 20), *[(long, 150)] * 6, (short, 20), (short, 1)):
            model.forward([Segment(sequence, range(sequence.length % 500, 700)[:count])])
            model.cache.keep(sequence, range(count))
            logits.append(running.all_logits(model, count))
            if short.length == 40:
                given_way.append(model.cache.smaller_size(2))
                model.cache.trim(long, 0)
                model.cache.shrink(2, [short])
        return torch.cat(logits), given_way

    options = {"device": device, "ctx_size": 1024, "no_cpu_experts": True}
    plan = running.plan_for(request.getfixturevalue(kind), **options)
    elastic = running.squeezed(plan, spare, ram, elastic=True)
    with closing(load_transformer(plan)) as model:
        expected, never = story(model)
    with closing(load_transformer(elastic, link=link)) as model:
        pinned = getattr(link, "pinned_bytes", None)
        logits, given_way = story(model)
        assert model.lead.weights.placement == elastic.placement
        assert getattr(link, "pinned_bytes", None) == pinned
    assert torch.equal(logits, expected)
    assert (never, bool(given_way[0])) == ([None], True)


@pytest.mark.parametrize("ram", [0, 9 * MIB])
def test_all_experts_return_to_a_gpu_that_held_them_all(with_experts, device, link, ram):
    plan = running.plan_for(with_experts, device=device, ctx_size=1024, no_cpu_experts=True)
    spare = sum(slots_within(plan.layout, 99 * MIB)) - sum(least_slots(plan.layout))
    cache = cache_bytes(plan.checkpoint.config, plan.capacity.cache_types, 900)
    elastic = running.squeezed(plan, spare - cache, ram, elastic=True)
    assert elastic.is_resident
    with closing(load_transformer(elastic, link=link)) as model:
        experts, long = model.lead.weights.experts, CachedSequence()
        before = running.chain_logits(model, range(40))
        assert experts.device_table.refresh()
        for _ in range(6):
            model.forward([Segment(long, range(150))])
            model.cache.keep(long, range(150))
        assert not experts.resident.holds_all()
        assert not experts.device_table.refresh()
        model.cache.trim(long, 0)
        model.cache.shrink(2, [])
        assert experts.resident.holds_all()
        assert experts.device_table.refresh()
        addresses = experts.resident.all_addresses().tolist()
        assert experts.device_table.slots.view(-1).tolist() == addresses
        assert torch.equal(running.chain_logits(model, range(40)), before)


@pytest.mark.parametrize(
    ("spare", "ram"), [(0, 0), (0, 9 * MIB), (1_500_000, 1_000_000), (0, 3 * MIB)]
)
def test_experts_in_three_tiers(with_experts, device, link, spare, ram, slow_reads):
    plan = running.plan_for(with_experts, device=device, ctx_size=256, no_cpu_experts=True)
    cached = running.squeezed(plan, spare, ram)
    assert not cached.is_resident
    assert torch.equal(passes(cached, link), passes(plan))


def test_experts_that_the_cpu_multiplies(with_experts, device, link):
    plan = running.plan_for(with_experts, device=device, ctx_size=256)
    helped = replace(running.squeezed(plan, 500_000, 9 * MIB), cpu_experts=True)
    with closing(load_transformer(helped, link=link)) as model:
        miss_policy = model.lead.experts.miss_policy
        miss_policy.link_rate = miss_policy.cpu_rate = rate = 1e6
        logits = torch.cat([running.chain_logits(model, range(n, 2 * n)) for n in ROWS])
    assert device == "cuda" or miss_policy.cpu_rate != rate
    errors = (logits - passes(plan)).norm(dim=1) / logits.norm(dim=1)
    # The few rows of small passes must not hide among the long pass's.
    sizes = torch.tensor(ROWS).repeat_interleave(torch.tensor(ROWS))
    for size in ROWS:  # Beside a GPU it rounds differently, so a row may choose another expert.
        assert errors[sizes == size].quantile(0.6) < 0.02
    assert (errors.max() > 0) == (device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("accepted", [0, 3])
def test_a_real_refusal_to_pin_falls_back(quantised, accepted):
    class Refusing(CudaLink):
        def pin(self, host):
            # The driver refuses to pin the same pages twice.
            return super().pin(host) and (len(self._pinned) <= accepted or super().pin(host))

    plan = running.plan_for(quantised, device="cuda", ctx_size=256)
    streamed = running.squeezed(plan, ram=64 * MIB)
    with pytest.warns(NoriaWarning, match="pinned"):
        logits = passes(streamed, Refusing(plan.device))
    assert torch.equal(logits, passes(plan))


@pytest.mark.parametrize("way", [None, *(pytest.param(way, marks=pytest.mark.gpu) for way in WAYS)])
def test_quantised_logits_match_dequantised_fp32(quantised, monkeypatch, way):
    """On the CPU, and in each way that a GPU's tuning may choose."""
    device = "cuda" if way else "cpu"
    monkeypatch.setattr(tuning, "remembered", lambda *_: (Method(0, *WAYS[way]),))
    tokens = random.Random(0).choices(range(768), k=300)
    expected = dequantised_llama(quantised)(torch.tensor([tokens])).logits[0]
    actual = running.logits(quantised, tokens, device=device, n_gpu_layers=2)
    assert worst_error(actual, expected) < (0.03 if way in (None, "int8") else 0.005)


@pytest.mark.gpu
def test_four_layers_of_a_70b_streamed_on_the_gpu(tmp_path):
    if torch.cuda.mem_get_info()[0] < 22e9:
        pytest.skip("the fp32 reference needs 22 GB of VRAM")
    path = synthetic.write(tmp_path / "cut.gguf", synthetic.SHAPES["llama-70b"]._replace(layers=4))
    tokens = random.Random(0).choices(range(128_256), k=2048)
    expected = dequantised_llama(path, "cuda")(torch.tensor([tokens]).cuda()).logits[0].cpu()
    torch.cuda.empty_cache()
    options = {"device": "cuda", "vram": "2700M", "ram": "1G", "ctx_size": 2048}
    with running.loaded(path, **options) as model:
        assert model.plan.streamed_bytes(Tier.RAM)
        assert model.plan.streamed_bytes(Tier.DISK)
        for rows in (1, 16, 256, 2048):
            error = worst_error(running.chain_logits(model, tokens[:rows]), expected[:rows])
            print(f"{rows} rows: worst relative error {error:.1e}")
            assert error < 0.03  # Random weights make attention sharp, which magnifies rounding.
    path.unlink()
