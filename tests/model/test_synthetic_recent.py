"""The synthetic models of recent families, against their published sizes and llama.cpp."""

import math

import pytest
import synthetic_recent
import torch
from support import running
from support.oracle import errors_from_llama_cpp, ours
from synthetic_recent import SHAPES

from noria.cli.plan_view import picture
from noria.planning.plan import Budget

SMALL = {"width": 512, "intermediate_size": 256, "heads": 4, "vocabulary": 768}
FEW_EXPERTS = {"layers": 4, "experts": 12, "used": 3, "delta_heads": (1, 2)}


@pytest.mark.parametrize(
    ("name", "size"), [("gemma4-31b", 30.7e9), ("qwen3-next", 79.7e9), ("flash-next", 176.9e9)]
)
def test_a_shape_has_the_published_number_of_weights(name, size):
    table = synthetic_recent.tensor_table(SHAPES[name], "Q4_K_M")
    assert sum(math.prod(shape) for _, shape, _ in table) == pytest.approx(size, rel=0.002)


@pytest.mark.parametrize(
    ("name", "changes"), [("gemma4-31b", {"layers": 6, "kv_heads": 4}), ("qwen3-next", FEW_EXPERTS)]
)
def test_a_quantised_model_matches_llama_cpp(tmp_path, name, changes):
    path = synthetic_recent.write(tmp_path / "m.gguf", SHAPES[name]._replace(**SMALL, **changes))
    found = errors_from_llama_cpp(path, tmp_path)
    assert found.median() < 0.05  # Both round activations to 8 bits, in groups of unlike sizes.


@pytest.mark.parametrize(("recipe", "table"), [("Q4_K_M", "35.6 kB"), ("Q2_0", "29.1 kB")])
def test_a_quantised_flash_next_gives_the_same_bits_resident_and_streamed(tmp_path, recipe, table):
    shape = SHAPES["flash-next"]._replace(**SMALL, **FEW_EXPERTS)
    path = synthetic_recent.write(tmp_path / "m.gguf", shape, recipe, ngram_rows=101)
    resident = ours(path, device="cpu")
    assert resident.isfinite().all()
    assert torch.equal(ours(path, device="cpu", n_gpu_layers=0), resident)
    plan = running.plan_for(path, ctx_size=256)
    assert f"its n-gram table of {table} also stays on disk" in picture(plan, Budget(None, 1 << 30))
