import ctypes
import gc
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import blocks, exl2

from noria.formats.tensor_types import EXL2, TYPES
from noria.kernels.cpu.backend import CpuBackend
from noria.kernels.cpu.jit import scheduler
from noria.kernels.interface import SCALE_WORDS, ExpertKind

ROOM, WIDTH, EXPERTS = 120, 256, 3


def expert_kind(names, intermediate_size, activation="silu", biases=False, scales=False):
    types = tuple(EXL2 if name == "EXL2" else TYPES[name] for name in names.split())
    return ExpertKind(types, WIDTH, intermediate_size, activation, biases, 0.5, scales)


KINDS = {
    "k-quants": expert_kind("Q4_K Q4_K Q6_K", 512),
    "biases": expert_kind("MXFP4 MXFP4 MXFP4", 96, "clamped_swiglu", biases=True),
    "floats": expert_kind("Q8_0 F16 F16", 160, "gelu_tanh", scales=True),
    "exl2": expert_kind("EXL2 EXL2 EXL2", 96, biases=True, scales=True),
}


@pytest.fixture(scope="module", params=[1, 5], ids="{} threads".format)
def backend(request, limits):
    made = CpuBackend(replace(limits, permutes_inputs=True), request.param)
    yield made
    made.close()


def random_expert(kind, number, folder):
    """The tensors of gate, up and down, and of the scales and biases."""
    size = kind.intermediate_size
    shapes = [(size, WIDTH), (size, WIDTH), (WIDTH, size)]
    matrices = [
        exl2.random_matrix(folder, *shape, 3 * number + role, number)
        if type == EXL2
        else blocks.random_matrix(type.name, *shape, 3 * number + role)
        for role, (type, shape) in enumerate(zip(kind.types, shapes, strict=True))
    ]
    biases = torch.rand(SCALE_WORDS + 2 * size + WIDTH, generator=torch.manual_seed(number))
    return [matrix.data for matrix, _ in matrices] + [biases]


def jobs_for(experts, runs, out):
    return [
        (*(part.data_ptr() for part in experts[at % len(experts)]), out[first].data_ptr(), first, n)
        for at, (first, n) in enumerate(runs)
    ]


def run_on_another_thread(batch, kind):
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(batch.function)
    thread = threading.Thread(target=function, args=(batch.argument(kind),))
    thread.start()
    thread.join()


def assert_same_bits(backend, batch, x, kind, experts, runs):
    actual, expected = torch.zeros(2, ROOM, WIDTH)
    batch.prepare(np.array(jobs_for(experts, runs, actual)))
    assert batch.seconds == 0
    x.copy_(torch.randn(x.shape, generator=torch.manual_seed(len(runs))))
    run_on_another_thread(batch, kind)
    assert batch.seconds > 0
    gate_up = torch.empty(ROOM * 2 * kind.intermediate_size)
    backend.experts(x, np.arange(ROOM), jobs_for(experts, runs, expected), kind, gate_up)
    assert expected.any(dim=1).sum() == sum(rows for _, rows in runs)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("name", KINDS)
def test_a_batch_gives_the_bits_of_experts(backend, name, tmp_path):
    kind, x = KINDS[name], torch.zeros(ROOM, WIDTH + 32)[:, :WIDTH]
    experts = [random_expert(kind, number, tmp_path) for number in range(EXPERTS)]
    batch = backend.expert_batch(x, [KINDS["k-quants"], kind, kind])
    mixed = [(70, 40), (0, 1), (1, 2), (5, 1), (6, 33), (110, 10), (40, 7), (69, 1)]
    for runs in (mixed, [(row, 1) for row in range(ROOM)], [(ROOM - 1, 1)], [(3, 80)]):
        assert_same_bits(backend, batch, x, kind, experts, runs)


def test_a_batch_outlasts_the_leaders_turn_and_its_back_end(backend, limits, monkeypatch):
    monkeypatch.setattr(scheduler, "_TURN_NS", 0)
    kind, x = KINDS["k-quants"], torch.zeros(ROOM, WIDTH)
    batch = CpuBackend(limits, 3).expert_batch(x, [kind])
    gc.collect()
    assert_same_bits(backend, batch, x, kind, [random_expert(kind, 0, None)], [(0, 9), (9, 1)])


def test_jobs_that_would_overrun_memory_are_refused(backend):
    kind = KINDS["k-quants"]
    batch = backend.expert_batch(torch.zeros(ROOM, WIDTH), [kind])
    for runs in ([], [(-1, 2)], [(0, 0)], [(0, 1), (ROOM - 1, 2)]):
        jobs = np.array([(0, 0, 0, 0, 0, *run) for run in runs], np.int64).reshape(-1, 7)
        with pytest.raises(ValueError, match=f"{ROOM} rows"):
            batch.prepare(jobs)
    with pytest.raises(ValueError, match="do not suit"):
        backend.expert_batch(torch.zeros(ROOM, 2 * WIDTH), [kind])
