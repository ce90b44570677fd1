"""Tiny random models that transformers builds and saves, one for each family."""

import io
import json
import random
import shutil
from pathlib import Path
from typing import Any

from support import cache

VOCABULARY_SIZE = 512
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '[' + message.role + '] ' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '[assistant]' }}{% endif %}"
)
_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama2": {"model_type": "llama", "num_key_value_heads": 4},
    "llama3": {
        "model_type": "llama",
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "head_dim": 32,
        "query_pre_attn_scalar": 32,
        "sliding_window": 12,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "phi3": {"model_type": "phi3", "sliding_window": 20},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5, "tie_word_embeddings": True},
    "granite": {
        "model_type": "granite",
        "attention_multiplier": 0.4,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "head_dim": 32,
        "moe_intermediate_size": 32,
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    "gptoss": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 3,
        "intermediate_size": 96,
        "head_dim": 32,
        "sliding_window": 12,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1.5e5,
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 128,
        },
    },
}
FAMILIES["granitemoe"] = FAMILIES["granite"] | {
    "model_type": "granitemoe",
    "intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": True,
}
WITH_EXPERTS = ("mixtral", "qwen3moe", "granitemoe", "gptoss")


def folder(family: str = "llama3", *, seed: int = 0, dtype: str = "float32", **overrides) -> Path:
    """A safetensors folder. `overrides` are transformers' settings. Copy it before changing it."""
    settings = _COMMON | FAMILIES[family] | overrides

    def fill(target: Path) -> None:
        import transformers

        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
        save(transformers.AutoModelForCausalLM.from_config(config), target, seed, dtype)

    name = cache.key(Path(__file__).read_text(), sorted(settings.items()), seed, dtype)
    return cache.cached_folder(f"{family}-{name}", fill)


def mxfp4(*, dequantised: bool = False) -> Path:
    """gpt-oss as the hub has it, with random MXFP4 experts; or as transformers decodes those."""

    def fill(target: Path) -> None:
        import torch
        from safetensors.torch import load_file, save_file
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        shutil.copytree(folder("gptoss"), target, dirs_exist_ok=True)
        tensors = load_file(folder("gptoss") / "model.safetensors")
        drawn = {"dtype": torch.uint8, "generator": torch.Generator().manual_seed(0)}
        for name in [name for name in sorted(tensors) if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **drawn)
            scales = torch.randint(121, 124, blocks.shape[:-1], **drawn)
            if dequantised:
                tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            else:
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
        if not dequantised:
            settings = json.loads((target / "config.json").read_text())
            settings["quantization_config"] = {"quant_method": "mxfp4"}
            (target / "config.json").write_text(json.dumps(settings))

    return cache.cached_folder(f"mxfp4-{cache.key(Path(__file__).read_text(), dequantised)}", fill)


def save(model, target: Path, seed: int = 0, dtype: str = "float32") -> None:
    """Save `model` with a tokenizer, and with weights of which every one moves the logits."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:  # norms keep their centre, which is 0 in Gemma and 1 elsewhere
            is_new = "sinks" in name or "router" in name  # these start from an unseeded draw
            weight.data = noise if is_new else weight.data + 0.3 * noise
        else:
            gain = 2.0 if "embed_tokens" in name or "lm_head" in name else 1.3
            weight.data = gain * noise / weight.shape[-1] ** 0.5
        if name.endswith("gate_up_proj_bias"):  # a gate and two ups reach gpt-oss's clamp
            weight.data[:, [0, 3, 5]] = torch.tensor([9.0, 9.0, -9.0])
    model.to(getattr(torch, dtype)).save_pretrained(target)
    name = f"tokenizer-{cache.key(Path(__file__).read_text())}"
    shutil.copytree(cache.cached_folder(name, _train_tokenizer), target, dirs_exist_ok=True)


def _train_tokenizer(target: Path) -> None:
    """SentencePiece with byte fallback: the one kind that the converter takes unrecognised."""
    import sentencepiece
    import transformers

    rng = random.Random(0)
    syllables = [first + second for first in "bdhklmnrstw" for second in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(400)]
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=12)) + "." for _ in range(400)),
        model_writer=trained,
        model_type="bpe",
        vocab_size=VOCABULARY_SIZE,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = {pieces.id_to_piece(index): index for index in range(VOCABULARY_SIZE)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in ids
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    tokenizer = transformers.LlamaTokenizer(vocab=ids, merges=merges, add_bos_token=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(target)
    (target / "tokenizer.model").write_bytes(trained.getvalue())
