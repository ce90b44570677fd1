import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import triton
from conftest import HAS_GPU

from noria.formats.tensor_types import TYPES
from noria.kernels.triton import (
    adapters,
    attention,
    delta_net,
    elementwise,
    experts,
    indexer,
    misses,
    operands,
    products,
    records,
    routing,
    streams,
    tall,
    trees,
    worklists,
)

MODULES = (
    adapters, attention, delta_net, elementwise, experts, indexer, misses, operands, products,
    records, routing, streams, tall, trees, worklists,
)  # fmt: skip
CALLED_BY_KERNELS = {
    "emit", "finite_size", "fp16_scale", "read_plain", "one_row_tile", "many_rows_tile",
    "permute", "index_at", "record_at", "choose_matrix", "load_shorts", "add_group", "locate_rows",
    "prefetch_turn", "strip_sums",
}  # fmt: skip


def compiling(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.mark.skipif(HAS_GPU, reason="slow, and no different with a GPU")
def test_every_kernel_compiles_for_an_rtx_3090(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    output = compiling(Path(__file__).with_name("offline.py"))
    kernels = [json.loads(line) for line in output.splitlines()]

    counts = Counter(kernel["name"] for kernel in kernels)
    assert (
        set(counts)
        == {
            name
            for module in MODULES
            for name, value in vars(module).items()
            if isinstance(value, triton.KernelInterface)
            and value.fn.__module__ == module.__name__
            and not name.startswith("_")
        }
        - CALLED_BY_KERNELS
    )
    assert all(counts[name] >= len(TYPES) for name in ("lookup", "one_row", "many_rows", "expand"))
    assert max(kernel["shared"] for kernel in kernels) <= 101_376
    assert all(kernel["is_fused"] for kernel in kernels)
    # The `mma` instructions are right only if a warp's lanes lie along the last axis.
    for kernel in (each for each in kernels if each["name"] == "many_rows"):
        (layout,) = kernel["layouts"]
        assert "sizePerThread = [1, 1, 1, 1], threadsPerWarp = [1, 1, 1, 32]" in layout
    for kernel in (each for each in kernels if each["name"] == "tall_one_row"):
        (layout,) = kernel["layouts"]
        assert "sizePerThread = [1, 1], threadsPerWarp = [1, 32]" in layout


def test_a_second_run_finds_what_the_first_compiled():
    """Only a first run measures the card, so the two meet their kernels in different orders.

    That matters to Triton 3.6, which torch 2.11 brings.
    """
    script = """
import sys, torch
from noria.kernels.interface import Limits
from noria.kernels.triton import backend, decoders, operands, products, routing
backend.TritonBackend(Limits(1, 32, 1, 2, 0), torch.device("cpu"), None)
kernels = [products.many_rows, products.one_row, decoders.q4_k, operands.plain, operands.normed]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""
    assert compiling("-c", script, "1") == compiling("-c", script, "-1")
