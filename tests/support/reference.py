"""transformers' Llama in fp32, on weights that the `gguf` package read and decoded."""

from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import torch
import transformers


def dequantised_llama(path, device="cpu"):
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: tensor for tensor in reader.tensors}

    def setting(name):
        return reader.fields[f"llama.{name}"].contents()

    config = transformers.LlamaConfig(
        vocab_size=len(tensors["token_embd.weight"].data),
        hidden_size=setting("embedding_length"),
        intermediate_size=setting("feed_forward_length"),
        num_hidden_layers=setting("block_count"),
        num_attention_heads=setting("attention.head_count"),
        num_key_value_heads=setting("attention.head_count_kv"),
        rms_norm_eps=setting("attention.layer_norm_rms_epsilon"),
        rope_parameters={"rope_type": "default", "rope_theta": setting("rope.freq_base")},
        tie_word_embeddings="output.weight" not in tensors,
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for name, weight in model.named_parameters():
            stored = tensors[names.get_name(name, try_suffixes=(".weight",))]

            def decode(rows, target, kind=stored.tensor_type):
                target.copy_(torch.from_numpy(np.array(gguf.dequantize(rows, kind))))

            slabs = np.split(stored.data, range(1024, len(weight), 1024))
            list(pool.map(decode, slabs, weight.split(1024)))
            if "q_proj" in name or "k_proj" in name:  # From adjacent pairs back to halves.
                pairs = weight.view(-1, config.head_dim // 2, 2, config.hidden_size)
                weight.copy_(pairs.transpose(1, 2).reshape(weight.shape))
    return model


def worst_error(actual, expected):
    """The largest relative error of any row."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
