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
from noria.model.loading import load_transformer
from noria.planning.placement import LEAST_STAGING, Tier, least_room, place
from noria.streaming.link import CudaLink
from noria.streaming.reader import Reader


class DawdlingCudaLink(CudaLink):
    def copy(self, target, source):
        with torch.cuda.stream(self._copies):
            torch.cuda._sleep(random.choice((0, 0, 3_000_000)))
        super().copy(target, source)

    def compute_after(self, event):
        super().compute_after(event)
        torch.cuda._sleep(random.choice((0, 0, 10_000_000)))


def passes(plan, link=None):
    with closing(load_transformer(plan, link=link)) as model:
        rows = (1, 7, 1, 7, 1, 150)
        return torch.cat([running.chain_logits(model, range(n, 2 * n)) for n in rows])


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
def test_three_tiers_with_delays(quantised, device, spare, ram, slow_reads):
    plan = running.plan_for(quantised, device=device, ctx_size=256)
    placement = place(plan.layout, least_room(plan.layout) + spare, LEAST_STAGING + ram)
    assert placement.ring_bytes
    link = DawdlingCudaLink(plan.device) if device == "cuda" else BlockingLink()
    assert torch.equal(passes(replace(plan, placement=placement), link), passes(plan))


@pytest.mark.parametrize("spare", [0, 700_000, 1_300_000])
def test_ram_and_disk_with_delays(quantised, spare, slow_reads):
    plan = running.plan_for(quantised, device="cpu", ctx_size=256)
    placement = place(plan.layout, least_room(plan.layout) + spare, None)
    assert placement.bytes_in(Tier.DISK, plan.layout.layer_matrices)
    assert torch.equal(passes(replace(plan, placement=placement)), passes(plan))


@pytest.mark.gpu
@pytest.mark.parametrize("accepted", [0, 3])
def test_a_real_refusal_to_pin_falls_back(quantised, accepted):
    class Refusing(CudaLink):
        def pin(self, host):
            # The driver refuses to pin the same pages twice.
            return super().pin(host) and (len(self._pinned) <= accepted or super().pin(host))

    plan = running.plan_for(quantised, device="cuda", ctx_size=256)
    streamed = replace(plan, placement=place(plan.layout, least_room(plan.layout), 64 * MIB))
    with pytest.warns(NoriaWarning, match="pinned"):
        logits = passes(streamed, Refusing(plan.device))
    assert torch.equal(logits, passes(plan))


def test_quantised_logits_match_dequantised_fp32(quantised, device):
    tokens = random.Random(0).choices(range(768), k=300)
    expected = dequantised_llama(quantised)(torch.tensor([tokens])).logits[0]
    actual = running.logits(quantised, tokens, device=device, n_gpu_layers=2)
    assert worst_error(actual, expected) < (0.03 if device == "cpu" else 0.005)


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
