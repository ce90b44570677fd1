"""Capturing CUDA graphs in a process that has other work, and other garbage."""

import gc
import weakref

import pytest
import torch

from noria.kernels.triton.launcher import Launcher

pytestmark = pytest.mark.gpu


def test_a_graph_that_became_garbage_is_not_freed_within_a_capture():
    x, closed = torch.zeros(4, device="cuda"), [Launcher(torch.device("cuda"))]
    closed[0].cycle = closed[0], closed[0].capture(lambda: x.add_(5))
    garbage = weakref.ref(closed[0])

    def work():
        closed.clear()
        kept = [[] for _ in range(2_000_000)]  # Enough to start a full collection.
        x.add_(len(kept))

    Launcher(x.device).capture(work)()
    assert x.tolist() == [2_000_000] * 4
    assert gc.isenabled()
    gc.collect()
    assert not garbage()


def test_a_capture_leaves_the_collector_off_if_the_program_turned_it_off():
    x = torch.zeros(4, device="cuda")
    gc.disable()
    try:
        Launcher(x.device).capture(lambda: x.add_(1))
        assert not gc.isenabled()
    finally:
        gc.enable()
