"""The real link, and the same with the limits that WSL2's driver has."""

import ctypes
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch
from support import running

from noria.base.units import MIB
from noria.kernels.devices import Gpu
from noria.kernels.host_memory import allocate_host
from noria.model.loading import load_transformer
from noria.streaming import link as links
from noria.streaming.link import CudaLink


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_few_copies_and_many_arrive_on_the_gpu(count, is_pinned):
    host = allocate_host(count << 16).random_(generator=torch.Generator().manual_seed(0))
    torch.cuda.init()
    with closing(CudaLink(Gpu(1))) as link:
        target = link.allocate(len(host))
        assert (is_pinned and link.pin(host)) == link.is_reachable(host) == is_pinned
        link.copy_all(target.chunk(count), host.chunk(count)[::-1])
        link.compute_after(link.copied())
        assert torch.equal(target.cpu(), host.view(count, -1).flip(0).ravel())


class Wsl2Driver:
    """The driver's calls as under WSL2, where pinned memory is capped and batches fault."""

    def __init__(self, driver, cap):
        self._driver, self.cap, self.pinned = driver, cap, {}

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def cuDeviceGetAttribute(self, answer, attribute, index):
        assert attribute == 91
        return 0

    def cuMemcpyBatchAsync_v2(self, *arguments):
        raise AssertionError("this would fault on the GPU")

    def cuMemHostRegister_v2(self, address, size, flags):
        if sum(self.pinned.values()) + size.value > self.cap:
            return 2
        self.pinned[address.value] = size.value
        return self._driver.cuMemHostRegister_v2(address, size, flags)

    def cuMemHostUnregister(self, address):
        del self.pinned[address.value]
        return self._driver.cuMemHostUnregister(address)


def wsl2_link(monkeypatch, cap, real=None):
    driver = Wsl2Driver(real or ctypes.CDLL("libcuda.so.1"), cap)
    monkeypatch.setattr(links, "load_driver", lambda: driver)
    return CudaLink(Gpu(1)), driver


def test_under_wsl2_copies_go_one_by_one_and_pinning_leaves_headroom(monkeypatch):
    real = Mock(**{f"{call}.return_value": 0 for call in ("cuMemHostRegister_v2", "cuMemcpyAsync")})
    for name in ("default_stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: Mock(cuda_stream=0))
    link, driver = wsl2_link(monkeypatch, 132 * MIB, real)
    pieces = [allocate_host(30 * MIB) for _ in range(3)]
    assert [link.pin(piece) for piece in pieces] == [True, True, False]
    assert sum(driver.pinned.values()) == 60 * MIB
    assert not link.is_reachable(pieces[0])
    link.copy_all(pieces[0].chunk(40), pieces[1].chunk(40))
    assert real.cuMemcpyAsync.call_count == 40
    link.close()
    assert not driver.pinned


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [0, 72 * MIB, 1 << 30])
@pytest.mark.parametrize("model", ["quantised", "with_experts"])
@pytest.mark.filterwarnings("ignore:.*pinned")
def test_the_limits_of_wsl2_change_no_logit(model, cap, request, monkeypatch):
    def logits(plan, link=None):
        with closing(load_transformer(plan, link=link)) as loaded:
            return torch.cat([running.chain_logits(loaded, range(n)) for n in (1, 7, 150, 1, 1)])

    plan = running.plan_for(request.getfixturevalue(model), device="cuda", ctx_size=256)
    expected = logits(plan)
    monkeypatch.setattr(links, "_LEAST_BATCH", 1)
    link, _ = wsl2_link(monkeypatch, cap)
    assert torch.equal(logits(running.squeezed(plan, 500_000, 64 * MIB), link), expected)
