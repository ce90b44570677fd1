"""Planning, streaming, stages and the KV cache, with layers that are not all alike."""

from contextlib import closing
from dataclasses import replace

import pytest
import synthetic
import torch
from support import running, tiny

from noria.base.units import GIB
from noria.formats.layer_subsets import with_layers
from noria.formats.sources.resolve import open_checkpoint
from noria.kernels.devices import choose_device
from noria.kvcache.page_tables import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment
from noria.planning.plan import Budget, Workload, make_plan
from noria.planning.rates import typical_rates
from noria.planning.stages import make_split_plan
from noria.planning.topology import BETWEEN_CARDS, StageDevice

TOKENS = list(range(5, 75))


@pytest.fixture(scope="module")
def uneven(quantised, tmp_path_factory):
    """Layers 1 and 4 have other heads, layer 2 has no attention, and layer 3 has nothing else."""
    shape = synthetic.Shape(5, 256, 256, 2, 2, tied=False, vocabulary=768)
    other = open_checkpoint(synthetic.write(tmp_path_factory.mktemp("uneven") / "b.gguf", shape))
    first = open_checkpoint(quantised)
    tensors, layers = dict(first.tensors), list(first.config.layers)
    for layer in (1, 4):
        layers[layer] = other.config.layers[layer]
        tensors |= {n: each for n, each in other.tensors.items() if n.startswith(f"blk.{layer}.")}
    layers[2], layers[3] = layers[2][1:], layers[3][:1]
    tensors = {n: t for n, t in tensors.items() if not n.startswith(("blk.2.attn", "blk.3.ffn"))}
    return replace(first, config=replace(first.config, layers=tuple(layers)), tensors=tensors)


@pytest.fixture(scope="module")
def partly_dense():
    return open_checkpoint(tiny.folder("qwen3moe", num_hidden_layers=4, mlp_only_layers=[0, 3]))


def loaded(checkpoint, device, stages=1, **workload):
    device, workload = choose_device(device, 2), Workload(256, tree_rows=8, contexts=3, **workload)
    budget = Budget(None if device.name == "cpu" else 2 * GIB, 2 * GIB)
    if stages == 1:
        return closing(load_transformer(make_plan(checkpoint, device, budget, workload)))
    devices = [StageDevice(device, budget, typical_rates(device))] * stages
    plan = make_split_plan(checkpoint, devices, BETWEEN_CARDS, None, workload)
    return closing(load_transformer(plan))


def continued(model):
    """The logits after a prompt, a branch of a tree, and a trip out of the cache and back."""
    cache, sequence, copy = model.cache, CachedSequence(), CachedSequence()
    model.forward([Segment(sequence, [*TOKENS[:-3], 1, *TOKENS[-3:-1]], parents=[-1, -1, 1])])
    cache.keep(sequence, [*range(len(TOKENS) - 3), len(TOKENS) - 2, len(TOKENS) - 1])
    pages = list(cache.export(sequence))
    cache.reserve(copy, sequence.length)
    cache.restore(copy, pages, sequence.length)
    model.forward([Segment(copy, TOKENS[-1:])])
    return model.head(0, 1)[0].to("cpu", copy=True)


def test_pages_leave_the_cache_alike_in_batches_of_any_size(uneven, device):
    exported = []
    for count, waits in ((0, True), (2, True), (2, False), (9, False)):
        with loaded(uneven, device) as model:
            cache, sequence = model.cache, CachedSequence()
            model.forward([Segment(sequence, range(160))])
            cache.keep(sequence, range(139))
            cache.export_bytes = count * cache.page_bytes
            pages = list(cache.export(sequence, waits=waits))
            model.forward([Segment(CachedSequence(sequence.pages), range(1, 161))])
            cache.finish_export()
        exported.append(torch.stack(pages))
    assert all(torch.equal(each, exported[0]) for each in exported)
    assert exported[0][-1].count_nonzero() <= exported[0][0].numel() * 11 / 32


def test_scattered_pages_leave_the_cache_in_their_sequences_order(uneven, device):
    with loaded(uneven, device) as model:
        cache, sequence, order = model.cache, CachedSequence(), [3, 4, 2, 0, 1]
        model.forward([Segment(sequence, range(160))])
        cache.keep(sequence, range(160))
        cache.export_bytes = len(order) * cache.page_bytes
        pages = torch.stack(list(cache.export(sequence)))
        scattered = CachedSequence([sequence.pages[at] for at in order], 160)
        assert torch.equal(torch.stack(list(cache.export(scattered))), pages[order])


@pytest.mark.parametrize("name", ["uneven", "partly_dense"])
@pytest.mark.parametrize(
    "placement", [{}, {"resident_layers": 0}, {"stages": 2, "rounds": 2, "resident_layers": 1}]
)
def test_any_list_of_blocks_gives_the_same_logits_everywhere(request, device, name, placement):
    checkpoint = request.getfixturevalue(name)
    with loaded(checkpoint, device) as model:
        expected = running.chain_logits(model, TOKENS)[-1]
    with loaded(checkpoint, device, **placement) as model:
        assert model.plan.is_resident == (not placement)
        for _ in range(3):  # The third time replays graphs.
            error = (continued(model) - expected).abs().max() / expected.std()
            assert error == 0 if device == "cpu" else error < 0.05


def test_a_page_has_room_only_for_the_blocks_that_keep_keys(uneven):
    with loaded(uneven, "cpu") as model, loaded(with_layers(uneven, [0]), "cpu") as narrow:
        assert narrow.cache.page_bytes == 32 * 2 * 2 * 64 * 2
        assert model.cache.page_bytes == (1 + 2 + 0 + 1 + 2) * narrow.cache.page_bytes
