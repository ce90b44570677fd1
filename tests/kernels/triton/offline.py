"""Compile every kernel for an RTX 3090, with no GPU, and print facts about each as JSON.

A process either interprets kernels or compiles them, so this runs in one of its own.
"""

import json
import re

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from noria.base.progress import silent
from noria.formats.blocks.indexer import IndexerShape
from noria.formats.blocks.moe import MoeSpec, SigmoidRouting
from noria.formats.blocks.spec import StateShape
from noria.formats.tensor_types import EXL2, TYPES
from noria.kernels.interface import (
    Addends,
    Attention,
    ExpertCall,
    ExpertKind,
    Indexer,
    Limits,
    Mailbox,
    Matrix,
    Recurrence,
    Rows,
)
from noria.kernels.pages import CacheTypes, PageLayout
from noria.kernels.triton.backend import TritonBackend
from noria.kernels.triton.compiling import compile_all
from noria.kernels.triton.tiles import Card, Method
from noria.planning.capacity import Capacity
from noria.speculative.tree_builder import TreeBuilder

QUANTISED = {
    1: (128, 0, CacheTypes("q8_0", "q8_0")),
    32: (96, 0, CacheTypes("f16", "q8_0")),
    1024: (256, 1024, CacheTypes("q8_0", "f16")),
}
"""For each count of rows: a head's width, a window, and the cache's types."""
MIXED_CACHES = (
    (1, CacheTypes()),
    (1024, CacheTypes()),
    (1024, CacheTypes("q8_0", "q8_0")),
    (1024, CacheTypes("q8_0", "f16")),
    (1024, CacheTypes("f16", "q8_0")),
)


class AbsentCard:
    def get_current_target(self):
        return GPUTarget("cuda", 86, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def work(backend):
    x, numbers = torch.empty(1024, 57344), torch.empty(1024, 4, dtype=torch.int32)

    def multiply(kind, rows, outputs, inputs):
        operand = backend.operand(x[:rows, :inputs])
        backend.multiply(operand, [Matrix(x, kind, outputs, inputs)], x[:rows, :outputs])

    for kind in (*TYPES.values(), EXL2):
        backend.lookup(Matrix(x, kind, 16, 8192), numbers[0], 1.0, x[:4])
        for rows in (1, 8, 16, 1024):
            multiply(kind, rows, 1024, 8192)
    for name in ("IQ2_XS", "IQ2_S", "IQ1_S", "Q3_K"):  # In tall strips, with each kind of grid.
        multiply(TYPES[name], 1, 57344, 8192)
    for rows in (32, 256):
        for outputs, inputs in ((57344, 8192), (8192, 28672), (2048, 2048), (576, 576)):
            multiply(TYPES["Q4_K"], rows, outputs, inputs)
    backend.lookup(Matrix(x, TYPES["Q4_K"], 16, 8192), numbers[0], 1.0, x[:4].bfloat16())
    backend.norm(x[:4, :256], x[0, :128], 1e-5, x[:4, :256])
    kind = ExpertKind((TYPES["MXFP4"],) * 3, 2880, 2880, "clamped_swiglu", True, 1 / 8, True)
    one = np.zeros(1, np.int64)
    for rows in (1, 8, 1024):
        backend.experts(
            x[:rows],
            one,
            [(0, 0, 0, 0, 0, 0, 1)],
            kind,
            x.view(-1),
            Addends(x, one, one, one.astype(np.float32)),
        )
    permuting = ExpertKind((EXL2,) * 3, 2048, 768, "silu", False, 1.0)
    tall = ExpertKind((TYPES["IQ3_S"],) * 3, 2048, 768, "silu", True, 1.0)
    addends = Addends(x, one, one, one.astype(np.float32))
    for each in (permuting, tall):
        backend.experts(x[:1], one, [(0, 0, 0, 0, 0, 0, 1)], each, x.view(-1), addends)
    table, router = numbers.long(), backend.device_router
    mailbox = Mailbox(table, table, x, table, table, takes_rows=True)
    for rows in (1, 8):
        choices = x[:rows, :16].unflatten(1, (2, 2, 4))
        router.choose(x[:rows, :64].unflatten(1, (2, -1)), choices, 1.0, normalised=rows == 1)
        call = ExpertCall(x[:rows], choices, x, kind, table[:32], numbers, x, x.view(-1), x, x)
        router.count(call, 1.0), router.run_with_worker(call, mailbox, 0, x[:rows])
    router.fetch(table, looks_ahead=True, moves_left=table)
    router.send_rows(call, table, x), router.add_rows(call, table, x, x)
    backend.add(x[:4, :256], x[0, :256])
    for rows in (1, 32, 1024):
        backend.normed(x[:rows, :16384], x[0], 1e-5, x if rows == 32 else None)
        backend.weighted(x[:rows, :64], x, numbers)
        backend.gated(x[:rows], "silu" if rows == 1 else "gelu_tanh")
        few = numbers[:1]
        described = Rows(few, few, few, few, few.view(torch.uint8), longest=rows)
        caches = [(128, 0, CacheTypes()), (256, 1024, CacheTypes()), QUANTISED[rows]]
        for head, window, types in caches:
            layout = PageLayout(8, head, types)
            cache = torch.empty(2, layout.size_bytes // 2, dtype=torch.float16)
            sinks = x[0] if window else None
            layer = Attention(cache, layout, 64, 0.1, window, x[0, : head // 2], True, 1.0, sinks)
            backend.attended(x[:rows], described, layer)
    backend.attended(x, described, layer, x)
    recurrent_work(backend, x, described._replace(states=few, has_trees=True))
    recent_work(backend, x, described)
    latent_work(backend, x, described)
    qwen4_work(backend, x, described)
    capacity = Capacity(4096, 4096, 64, 64, tree_rows=1024)
    builder = TreeBuilder(capacity, 262_144, x.device, backend.tree_kernels)
    builder.offer(torch.empty(1, 262_144)), builder.take(32)


def recurrent_work(backend, x, rows):
    """With the heads of Qwen3.5-27B."""
    backend.gate_rows(x[:4, :512], x[:4, :2048], x[0, :2048])
    shape, states = StateShape(16, 48, 128, 128, 4, True), x.view(2, 2, -1)
    log = states.view(torch.float16)
    recurrence = Recurrence(shape, states, x, log, x.view(torch.int32), log, 1e-6)
    for count in (1, 32, 1024):
        backend.recurrent(x[:count], rows, recurrence, 0)
    backend.replay(recurrence, 0, 0, 1)


def recent_work(backend, x, rows):
    """With the global heads of Gemma 4 31B, shared keys, and routers with and without groups."""
    backend.scale(x[:4, :256], 0.5, x[:4, :256]), backend.soft_cap(x[:4], 30.0)
    backend.scale_by_position(x[:4, :4096], rows.positions, 0.1, 16384)
    logits, choices = x[:1, :512].unflatten(1, (2, -1)), x[:1, :32].unflatten(1, (2, 2, 8))
    for sigmoid in (SigmoidRouting(), SigmoidRouting(8, 4, 2.5)):
        spec = MoeSpec(width=32, count=256, used=8, intermediate_size=32, sigmoid=sigmoid)
        backend.device_router.choose_by_sigmoid(logits, x, choices, 1.0, spec)
    for count, types in MIXED_CACHES:
        layout = PageLayout(4, 512, types)
        cache = torch.empty(2, layout.size_bytes // 2, dtype=torch.float16)
        layer = Attention(cache, layout, 32, 1.0, 0, x[0, :256], False, 1.0, norms=(x, x, 1e-6))
        backend.attended(x[:count], rows._replace(longest=count), layer)
    backend.attended(x, rows, layer._replace(only_reads=True))


def latent_work(backend, x, rows):
    """With the heads of GLM-4.7-Flash."""
    weights = torch.empty(20, 512, 192)
    for count, types in MIXED_CACHES:
        layout, heads = (
            PageLayout(1, 576, types, has_values=False),
            x[:count, :11520].unflatten(1, (20, -1)),
        )
        cache = torch.empty(2, layout.size_bytes // 2, dtype=torch.float16)
        layer = Attention(cache, layout, 20, 0.1, 0, x[0, :32], True, 1.0)
        backend.attend(x[:count], rows._replace(longest=count), layer)
        backend.multiply_heads(heads, weights if count == 1 else weights.mT, heads)


def qwen4_work(backend, x, rows):
    """With the shapes of Qwen3.8-Flash-Next."""
    kernels, own, streams, numbers = backend.qwen4, x[:, :2560], x[:, :10256], x.view(torch.int32)
    kernels.join_streams(own, streams, x, 1e-6, x), kernels.mix_streams(x, x, x, own, streams)
    records = kernels.trace(x.view(torch.float16), rows, x)
    kernels.gate_ngrams(x, x, x, 1e-6, own, streams, numbers, records)
    kernels.convolve_ngrams(x[:4], 3, 2560, streams, records)
    indexer = Indexer(IndexerShape(4, 128, 4, 2048), x[0, :32], 1.0)
    kernels.store_index_keys(x, x, 1e-6, indexer, records)
    kernels.select_keys(x, indexer, records, x, numbers)
    for types in (CacheTypes(), CacheTypes("q8_0", "q8_0"), CacheTypes("q8_0", "f16")):
        layout, cache = PageLayout(2, 256, types), x.view(torch.float16)
        layer = Attention(cache, layout, 24, 0.1, 0, x[0, :32], False, 1.0, selected=numbers)
        backend.attended(x, rows, layer, x)


def tensor_core_layouts(ir):
    """The layouts of the tensors on which `mma` instructions and shuffles run."""
    lines = ir.splitlines()
    names = {name for line in lines if ".sync." in line for name in re.findall(r"#\w+(?=>)", line)}
    return [line.split(" = ", 1)[1] for line in lines if line.split(" ")[0] in names]


def main():
    triton.runtime.driver.set_active(AbsentCard())
    limits = Limits(
        rows=1024,
        inputs=28672,
        heads=64,
        head_dim=256,
        keys=4096,
        used_experts=4,
        expert_rows=1024,
        permutes_inputs=True,
    )
    card = Card(82, (Method(8, False, False), Method(256, False, True), Method(1024, True, False)))
    backend = TritonBackend(limits, torch.device("cpu"), card)
    for kernel in compile_all(backend.rehearse(lambda: work(backend)), 2, silent):
        facts = {"name": kernel.name, "shared": kernel.metadata.shared}
        facts["is_fused"] = kernel.metadata.enable_fp_fusion
        print(json.dumps(facts | {"layouts": tensor_core_layouts(kernel.asm["ttgir"])}))


if __name__ == "__main__":
    main()
