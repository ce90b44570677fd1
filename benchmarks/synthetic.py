"""Write a GGUF with a real model's shapes and tensor types, and random weights.

    python benchmarks/synthetic.py llama-70b Q4_K_M out.gguf [--layers N]

It moves and multiplies the same bytes as the real file, so it measures time and memory. Its text
is noise, and says nothing about quality or about how often drafts hold. llama.cpp loads it too.
Different tokens choose different experts, among which `locality.py` makes favourites.
"""

import argparse
import math
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

import gguf
import locality
import numpy as np
from gguf import GGMLQuantizationType as Type

from noria.formats.tensor_types import TYPES


class NewerType(IntEnum):
    """What the `gguf` package lacks."""

    Q2_0 = 42


class Shape(NamedTuple):
    layers: int
    width: int
    intermediate_size: int
    heads: int
    kv_heads: int
    tied: bool
    vocabulary: int = 128_256
    experts: int = 0
    """In each layer. `intermediate_size` is then that of one."""
    used: int = 0
    own_head_width: int | None = None
    architecture: str = "llama"
    """Or `qwen3moe`, which has a norm for each head, or `qwen35`, which has DeltaNet too."""
    delta_heads: tuple[int, int] = (0, 0)
    """The key and value heads of the three layers in four that have DeltaNet."""

    @property
    def head_dim(self) -> int:
        return self.own_head_width or self.width // self.heads


SHAPES = {
    "llama-1b": Shape(16, 2048, 8192, 32, 8, tied=True),
    "llama-8b": Shape(32, 4096, 14336, 32, 8, tied=False),
    "llama-70b": Shape(80, 8192, 28672, 64, 8, tied=False),
    "llama-405b": Shape(126, 16384, 53248, 128, 8, tied=False),
    "mixtral-8x7b": Shape(32, 4096, 14336, 32, 8, False, 32_000, experts=8, used=2),
    "qwen3-30b-a3b": Shape(48, 2048, 768, 32, 4, False, 151_936, 128, 8, 128, "qwen3moe"),
    "qwen35-0.8b": Shape(24, 1024, 3584, 8, 2, True, 248_320, 0, 0, 256, "qwen35", (16, 16)),
    "qwen35-27b": Shape(64, 5120, 17408, 24, 4, False, 248_320, 0, 0, 256, "qwen35", (16, 48)),
}
DELTA_DIM, DELTA_TAPS, ATTENTION_INTERVAL = 128, 4, 4
# Byte offset and value of each block's fp16 scales: weights of mean zero and deviation near 0.02.
SCALES = {
    Type.Q4_0: {0: 4.3e-3},
    Type.Q8_0: {0: 2.7e-4},
    Type.Q4_K: {0: 7.7e-5, 2: 7.7e-5 * 7.5},
    Type.Q5_K: {0: 3.8e-5, 2: 3.8e-5 * 15.5},
    Type.Q6_K: {208: 1.46e-5},
    Type.Q5_0: {0: 2.2e-3},
    NewerType.Q2_0: {0: 2.8e-2},
    Type.Q3_K: {108: 4.6e-4},
    Type.IQ2_XXS: {0: 3.8e-4},
}
Sizes = dict[str, tuple[int, ...]]
Table = list[tuple[str, tuple[int, ...], Type]]
POOL_BLOCKS = 1 << 18
CONTROL_TOKENS = 256
FAINT_ATTENTION = 0.02
"""Random attention averages its context. At full strength that average would soon fill the
residual stream, and every token would choose the same experts."""
TYPES_WITH_EIGHT_EXPERTS = {"attn_k": Type.Q8_0, "attn_v": Type.Q8_0, "attn_output": Type.Q5_K}


def tensor_type(recipe: str, role: str, layer: int, shape: Shape) -> Type:
    if recipe != "Q4_K_M":
        return next(kind for kind in SCALES if kind.name == recipe)
    if shape.experts == 8 and role in TYPES_WITH_EIGHT_EXPERTS:
        return TYPES_WITH_EIGHT_EXPERTS[role]
    eighth = shape.layers // 8
    is_sensitive = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    if role == "output" or (role in ("attn_v", "attn_qkv", "ffn_down") and is_sensitive):
        return Type.Q6_K
    return Type.Q5_K if role == "attn_v" and shape.width >= 8192 else Type.Q4_K


def layer_tensors(shape: Shape, layer: int) -> tuple[Sizes, Sizes]:
    """A layer's matrices, and its tensors of floats."""
    width, hidden = shape.width, shape.intermediate_size
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    matrices: Sizes = {
        "attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width),
        "attn_output": (width, queries), "ffn_gate": (hidden, width), "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }  # fmt: skip
    is_hybrid = shape.architecture == "qwen35"
    second_norm = "post_attention_norm" if is_hybrid else "ffn_norm"
    floats: Sizes = {"attn_norm": (width,), second_norm: (width,)}
    if is_hybrid and (layer + 1) % ATTENTION_INTERVAL:
        key_heads, heads = shape.delta_heads
        values, channels = heads * DELTA_DIM, (2 * key_heads + heads) * DELTA_DIM
        matrices = {
            "attn_qkv": (channels, width), "attn_gate": (values, width), "ssm_beta": (heads, width),
            "ssm_alpha": (heads, width), "ssm_out": (width, values),
        } | {role: size for role, size in matrices.items() if role.startswith("ffn")}  # fmt: skip
        floats |= {"ssm_conv1d": (channels, DELTA_TAPS), "ssm_norm": (DELTA_DIM,)}
        return matrices, floats | {"ssm_a": (heads,), "ssm_dt": (heads,)}
    if is_hybrid:
        matrices["attn_q"] = (2 * queries, width)
    if shape.architecture != "llama":
        floats |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_dim,))
    if shape.experts:
        floats["ffn_gate_inp"] = (shape.experts, width)
    return matrices, floats


def tensor_table(shape: Shape, recipe: str) -> Table:
    width = shape.width
    embedding = tensor_type(recipe, "output" if shape.tied else "token_embd", 0, shape)
    table: Table = [("token_embd", (shape.vocabulary, width), embedding)]
    for layer in range(shape.layers):
        matrices, floats = layer_tensors(shape, layer)
        table += [(f"blk.{layer}.{role}", size, Type.F32) for role, size in floats.items()]
        for role, size in matrices.items():
            kind = tensor_type(recipe, role, layer, shape)
            if shape.experts and role.startswith("ffn"):
                table.append((f"blk.{layer}.{role}_exps", (shape.experts, *size), kind))
            else:
                table.append((f"blk.{layer}.{role}", size, kind))
    table.append(("output_norm", (width,), Type.F32))
    if not shape.tied:
        table.append(("output", (shape.vocabulary, width), tensor_type(recipe, "output", 0, shape)))
    return table


def random_blocks(kind: Type, count: int, rng: np.random.Generator) -> np.ndarray:
    blocks = rng.integers(0, 256, (count, TYPES[kind.name].block_bytes), dtype=np.uint8)
    if kind is NewerType.Q2_0:  # Its codes stand for -1, 0, 1 and 2. Without 2 their mean is zero.
        blocks ^= (blocks & blocks >> 1 & 0x55) << 1
    for offset, value in SCALES[kind].items():
        blocks[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)
    return blocks


def float_tensor(
    name: str, size: tuple[int, ...], shape: Shape, rng: np.random.Generator
) -> np.ndarray:
    if name.endswith("ffn_gate_inp"):
        router = rng.standard_normal(size, np.float32) / np.float32(shape.width**0.5)
        return router * locality.row_lengths(shape.experts, shape.used, rng)[:, None]
    if name.endswith("ssm_conv1d"):
        return rng.standard_normal(size, np.float32) / 2
    if name.endswith("ssm_a"):
        return -np.logspace(-3, 0, size[0], dtype=np.float32)
    is_faint = shape.experts and name.endswith("attn_norm")
    return np.full(size, FAINT_ATTENTION if is_faint else 1, np.float32)


def write_matrix(out: BinaryIO, size: int, pool: np.ndarray, rng: np.random.Generator) -> None:
    while size:
        size -= out.write(pool[rng.integers(POOL_BLOCKS // 2) :].ravel()[:size].data)


def add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(500000.0)
    writer.add_rope_dimension_count(shape.head_dim // (4 if shape.architecture == "qwen35" else 1))
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used)
        writer.add_expert_feed_forward_length(shape.intermediate_size)
    if shape.architecture == "qwen35":
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(ATTENTION_INTERVAL)
        writer.add_ssm_conv_kernel(DELTA_TAPS)
        writer.add_ssm_state_size(DELTA_DIM)
        writer.add_ssm_group_count(shape.delta_heads[0])
        writer.add_ssm_time_step_rank(shape.delta_heads[1])
        writer.add_ssm_inner_size(shape.delta_heads[1] * DELTA_DIM)

    ordinary = shape.vocabulary - CONTROL_TOKENS
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(byte) for byte in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    tokens += ["th", *(f"w{i}" for i in range(ordinary - 257)), "<|begin_of_text|>"]
    tokens += ["<|end_of_text|>", *(f"<|unused_{i}|>" for i in range(CONTROL_TOKENS - 2))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * ordinary + [3] * CONTROL_TOKENS)
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(ordinary)
    writer.add_eos_token_id(ordinary + 1)


def write(path: Path, shape: Shape, recipe: str = "Q4_K_M", seed: int = 0) -> Path:
    return write_table(path, shape, tensor_table(shape, recipe), add_metadata, float_tensor, seed)


def write_table(
    path: Path,
    shape: Shape,
    table: Table,
    add_keys: Callable[[gguf.GGUFWriter, Shape], None],
    floats: Callable[[str, tuple[int, ...], Shape, np.random.Generator], np.ndarray],
    seed: int = 0,
) -> Path:
    """The file appears only once it is whole."""
    unfinished = path.with_suffix(".unfinished")
    writer = gguf.GGUFWriter(unfinished, shape.architecture)
    add_keys(writer, shape)
    sizes = []
    for name, size, kind in table:
        sizes.append(TYPES[kind.name].bytes_for(math.prod(size)))
        suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
        writer.add_tensor_info(name + suffix, size, np.dtype("f4"), sizes[-1], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    rng = np.random.default_rng(seed)
    kinds = {kind for *_, kind in table}
    pools = {kind: random_blocks(kind, POOL_BLOCKS, rng) for kind in SCALES if kind in kinds}
    with unfinished.open("ab") as out:
        for (name, size, kind), total in zip(table, sizes, strict=True):
            out.write(bytes(-out.tell() % 32))
            if kind is Type.F32:
                out.write(floats(name, size, shape, rng).data)
            elif name.endswith("_exps"):
                # Each starts with a block of its own, since two may draw one part of the pool.
                for first in random_blocks(kind, shape.experts, rng):
                    rest = total // shape.experts - out.write(first.data)
                    write_matrix(out, rest, pools[kind], rng)
            else:
                write_matrix(out, total, pools[kind], rng)
    return unfinished.rename(path)


def ensure(folder: Path, name: str) -> Path:
    """The Q4_K_M file of one of `SHAPES`, written if it is not there."""
    path = folder / f"{name}.gguf"
    return path if path.exists() else write(path, SHAPES[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("recipe", choices=["Q4_K_M", *(kind.name for kind in SCALES)])
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int)
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    write(args.out, shape._replace(layers=args.layers or shape.layers), args.recipe)


if __name__ == "__main__":
    main()
