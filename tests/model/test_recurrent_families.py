"""The families with gated DeltaNet against transformers, from both formats."""

import gguf
import numpy as np
import pytest
import synthetic
import torch
import transformers
from support import llama_cpp, tiny_adapter, tiny_recurrent
from support.oracle import (
    TOKENS,
    TOLERANCE,
    error,
    errors,
    errors_from_llama_cpp,
    expected,
    ours,
    without_ties,
)
from support.variants import changed

from noria.base.errors import NoriaError
from noria.loading.model_files import ModelFiles
from noria.quantizing.convert import quantize

CASES = {family: (family, {}) for family in tiny_recurrent.FAMILIES} | {
    "listed-layers": (
        "qwen35",
        {
            "layer_types": ["linear_attention", "full_attention", "linear_attention"] * 2,
            "num_hidden_layers": 6,
            "linear_conv_kernel_dim": 3,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 64,
            "tie_word_embeddings": True,
        },
    )
}


def folder(case):
    family, overrides = CASES[case]
    return tiny_recurrent.folder(family, **overrides)


def add_mtp_layer(tensors):
    """The published models have one: a layer with attention, and what feeds it."""
    last = max(name.split(".")[2] for name in tensors if ".self_attn." in name)
    for name in [name for name in tensors if name.startswith(f"model.layers.{last}.")]:
        tensors[name.replace(f"model.layers.{last}", "mtp.layers.0")] = tensors[name].clone()
    tensors["mtp.fc.weight"] = torch.ones(64, 128)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(64)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    return {case: changed(folder(case), root / case, add_mtp_layer) for case in CASES}


@pytest.fixture(scope="module")
def converted(published):
    return dict(zip(published, llama_cpp.convert_all([*published.values()], "f32"), strict=True))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("files", ["published", pytest.param("converted", marks=pytest.mark.hub)])
def test_logits_match_transformers(request, files, case, device):
    """A GPU multiplies in fp16. That alone moves transformers' own worst row by the tolerance."""
    path, tokens = request.getfixturevalue(files)[case], without_ties(folder(case))
    found = errors(ours(path, tokens, device=device), expected(folder(case), tokens=tokens))
    assert found.max() < TOLERANCE * (1 if device == "cpu" else 2)
    assert found.median() < TOLERANCE / 2


def unmerged(source, path):
    """A copy of a GGUF as older converters wrote it, and as older builds of llama.cpp need it."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and not key.endswith((".architecture", "recurrent_layers")):
            writer.add_key_value(key, field.contents(), field.types[0], *field.types[1:2])
    halves = {"attn_qkv_gate": ("attn_qkv", "attn_gate", 160)}
    halves["ssm_beta_alpha"] = ("ssm_beta", "ssm_alpha", 6)
    for tensor in reader.tensors:
        role = tensor.name.split(".")[-2]
        *roles, cut = halves.get(role, (role, len(tensor.data)))
        for new, part in zip(roles, np.split(tensor.data, [cut]), strict=False):
            writer.add_tensor(tensor.name.replace(role, new), part)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.hub
@pytest.mark.parametrize(("family", "share"), [("qwen35", 1.0), ("qwen35moe", 0.8)])
def test_log_probabilities_match_llama_cpp(converted, tmp_path, family, share):
    """In this share of the rows, since rounding may turn a router's near tie."""
    found = errors_from_llama_cpp(unmerged(converted[family], tmp_path / "older.gguf"), tmp_path)
    assert found.quantile(share) < TOLERANCE


@pytest.mark.hub
def test_a_gguf_with_unmerged_projections_and_no_list_of_layers_gives_the_same(converted, tmp_path):
    path = unmerged(converted["qwen35"], tmp_path / "older.gguf")
    assert "blk.0.ssm_alpha.weight" in [tensor.name for tensor in gguf.GGUFReader(path).tensors]
    assert torch.equal(ours(path), ours(converted["qwen35"]))


def test_the_perplexity_of_a_quantised_model_with_true_heads_matches_llama_cpp(tmp_path):
    shape = synthetic.Shape(4, 256, 512, 4, 2, False, 768, 0, 0, 64, "qwen35", (2, 4))
    found, theirs = llama_cpp.perplexities(
        synthetic.write(tmp_path / "m.gguf", shape), tmp_path, 64, 2
    )
    assert found == pytest.approx(theirs, rel=2e-3)


def test_the_text_model_of_a_multimodal_qwen_matches_transformers(tmp_path):
    text = transformers.AutoConfig.from_pretrained(folder("qwen35")).to_dict()
    vision = {"hidden_size": 16, "depth": 1, "num_heads": 2, "intermediate_size": 16}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 64}
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    tiny_recurrent.save(model, tmp_path)
    with torch.inference_mode():
        assert error(ours(tmp_path), model(torch.tensor([TOKENS])).logits[0]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("A_log", lambda weight: weight.clamp(min=-1)),  # Memories would be short.
        ("A_log", lambda weight: weight.roll(1)),
        ("dt_bias", torch.zeros_like),
        ("conv1d.weight", lambda weight: weight * torch.tensor([0.0, 1, 1, 1])),
        ("linear_attn.norm.weight", torch.ones_like),
        ("in_proj_a.weight", torch.zeros_like),
        ("in_proj_b.weight", torch.zeros_like),
        ("q_proj.weight", lambda w: w * (torch.arange(len(w)) // 32 % 2 == 0)[:, None]),
        ("shared_expert_gate.weight", torch.zeros_like),
    ],
)
def test_the_tolerance_would_show_a_missing_feature(tmp_path, name, change):
    def change_all(tensors):
        tensors |= {key: change(value) for key, value in tensors.items() if key.endswith(name)}

    without = changed(folder("qwen35moe"), tmp_path / "without", change_all)
    assert error(expected(without), expected(folder("qwen35moe"))) > 5 * TOLERANCE


def test_an_adapter_of_gated_attention_matches_peft_and_one_of_deltanet_is_refused():
    base = folder("qwen35")
    adapter = tiny_adapter.folder(base, target_modules=["q_proj", "v_proj", "down_proj"])
    reference = expected(base, (adapter, 1.0))
    assert error(expected(base), reference) > 10 * TOLERANCE
    assert error(ours(base, lora=[str(adapter)]), reference) < TOLERANCE
    with pytest.raises(NoriaError, match="adapters of DeltaNet layers"):
        ours(base, lora=[str(tiny_adapter.folder(base, target_modules=["in_proj_z"]))])


def test_quantising_is_refused(tmp_path):
    with pytest.raises(NoriaError, match="qwen35, which cannot be quantised"):
        quantize(ModelFiles(folder("qwen35")).checkpoint, tmp_path / "out.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "qwen4_text"}, "'qwen4_text', which is not supported"),
        ({"layer_types": ["linear_attention"] * 4}, "no layer has attention"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"linear_key_head_dim": 24}, "widths of its DeltaNet heads"),
        ({"linear_num_key_heads": 4}, "cannot share"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ],
)
def test_a_variant_that_cannot_run_is_refused(tmp_path, settings, message):
    with pytest.raises(NoriaError, match=message):
        ours(changed(folder("qwen35"), tmp_path / "variant", **settings))
