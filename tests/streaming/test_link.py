"""The real link."""

from contextlib import closing

import pytest
import torch

from noria.kernels.devices import Gpu
from noria.kernels.host_memory import allocate_host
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
