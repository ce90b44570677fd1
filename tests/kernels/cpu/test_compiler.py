import platform
import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.blocks import random_matrix

from noria.base.errors import NoriaError, NoriaWarning
from noria.formats.tensor_types import TYPES
from noria.kernels.cpu import attention, elementwise, expert_batch, operands, products, rope
from noria.kernels.cpu.backend import CpuBackend
from noria.kernels.cpu.jit import scheduler, targets
from noria.kernels.cpu.jit.compiler import Compiler, compile_object
from noria.kernels.cpu.jit.ir import ADDRESS, I64, Function
from noria.kernels.cpu.jit.pool import Pool
from noria.kernels.pages import CacheTypes, PageLayout

# Between them, these types use every instruction that differs between targets.
SAMPLE = ["F16", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL", "IQ2_XS"]


def answer(number):
    """Run a kernel in a fresh compiler. Returns its result, and how often it was compiled."""
    labels, out = [], np.zeros(1, np.int64)

    @contextmanager
    def progress(label, total, unit):
        labels.append(label)
        yield lambda amount: None

    def constant(f):
        (address,) = f.arguments(out=ADDRESS)
        address.store(f.value(I64, number))

    compiler = Compiler(targets.host_targets()[0], progress)
    Pool(compiler, 1).run(compiler.kernel(constant).step(1, out=out.ctypes.data))
    return out[0], sum("constant" in label for label in labels)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "noria"


def test_a_kernel_is_compiled_again_only_when_it_changes(cache):
    assert [answer(number) for number in (7, 7, 8, 7)] == [(7, 1), (7, 0), (8, 1), (7, 0)]


def test_a_damaged_file_is_replaced(cache):
    answer(7)
    (path,) = cache.glob("cpu/constant.*")
    path.write_bytes(path.read_bytes()[:-9])
    assert [answer(7), answer(7)] == [(7, 1), (7, 0)]


def test_a_cache_that_cannot_be_written_warns_once(cache):
    cache.touch()
    with pytest.warns(NoriaWarning, match="XDG_CACHE_HOME") as warnings:
        assert answer(7) == (7, 1)
    assert len(warnings) == 1


def test_an_unknown_processor_is_named(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(NoriaError, match="riscv64"):
        targets.host_targets()


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (targets.AVX2, 62),
        (targets.AVX_VNNI, 62),
        (targets.AVX512_VNNI, 62),
        (targets.NEON, 183),
        (targets.NEON_DOT, 183),
    ],
    ids=["avx2", "avx-vnni", "avx512-vnni", "neon", "neon-dot"],
)
def test_kernels_compile_for_every_target(target, elf_machine):
    kernels = [(products.one_row, TYPES[name]) for name in SAMPLE]
    kernels += [(products.many_rows, TYPES["Q4_K"])]
    kernels += [(scheduler.lead,), (scheduler.assist,), (operands.gated, "silu")]
    kernels += [(scheduler.lead_to_end,), (expert_batch.lay_out,), (expert_batch.across_jobs,)]
    layout = PageLayout(1, 32, CacheTypes("f16", "q8_0"))
    kernels += [(rope.rotate_and_store, layout, True), (attention.attend, layout, 1, True)]
    kernels += [(operands.gathered,), (operands.gated, "clamped_swiglu"), (elementwise.combine,)]
    for write, *constants in kernels:
        function = Function(target)
        write(function, *constants)
        assert compile_object(function, "kernel")[18] == elf_machine


def test_only_the_product_for_many_rows_uses_512_bit_registers():
    for write, is_wide in ((products.one_row, False), (products.many_rows, True)):
        function = Function(targets.AVX512_VNNI)
        write(function, TYPES["Q4_K"])
        # The EVEX prefix of `vpdpbusd`, with the bits that say 512, and then its opcode.
        wide_dot = rb"\x62.[\x05-\x7d][\x40\x48]\x50"
        assert bool(re.search(wide_dot, compile_object(function, "kernel"), re.DOTALL)) == is_wide


@pytest.mark.parametrize("name", SAMPLE)
def test_every_target_that_runs_here_gives_the_same_bits(limits, name):
    native = targets.host_targets()
    matrix, _ = random_matrix(name, 20, 512)
    x = torch.randn(3, 512, generator=torch.Generator().manual_seed(0))
    results = []
    for target in [*native, replace(native[-1], dot="portable")]:
        backend, out = CpuBackend(limits, 1, target=target), torch.zeros(4, 20)
        backend.multiply(backend.operand(x), [matrix], out[:3])
        backend.multiply(backend.operand(x[:1]), [matrix], out[3:])
        results.append(out)
    assert results[0].all()
    assert all(torch.equal(result, results[0]) for result in results)
