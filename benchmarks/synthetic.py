"""Write a GGUF with a real model's shapes and tensor types, and random weights.

    python benchmarks/synthetic.py llama-70b Q4_K_M out.gguf [--layers N]

It moves and multiplies the same bytes as the real file, so it measures time and memory. Its text
is noise, and says nothing about quality or about how often drafts hold. llama.cpp loads it too.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type


class Shape(NamedTuple):
    layers: int
    width: int
    hidden_width: int
    heads: int
    kv_heads: int
    tied: bool
    vocabulary: int = 128_256


SHAPES = {
    "llama-1b": Shape(16, 2048, 8192, 32, 8, tied=True),
    "llama-8b": Shape(32, 4096, 14336, 32, 8, tied=False),
    "llama-70b": Shape(80, 8192, 28672, 64, 8, tied=False),
    "llama-405b": Shape(126, 16384, 53248, 128, 8, tied=False),
}
# Byte offset and value of each block's fp16 scales: weights of mean zero and deviation near 0.02.
SCALES = {
    Type.Q4_0: {0: 4.3e-3},
    Type.Q8_0: {0: 2.7e-4},
    Type.Q4_K: {0: 7.7e-5, 2: 7.7e-5 * 7.5},
    Type.Q5_K: {0: 3.8e-5, 2: 3.8e-5 * 15.5},
    Type.Q6_K: {208: 1.46e-5},
}
POOL_BLOCKS = 1 << 18
CONTROL_TOKENS = 256


def tensor_type(recipe: str, role: str, layer: int, shape: Shape) -> Type:
    if recipe != "Q4_K_M":
        return Type[recipe]
    eighth = shape.layers // 8
    is_sensitive = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    if role == "output" or (role in ("attn_v", "ffn_down") and is_sensitive):
        return Type.Q6_K
    return Type.Q5_K if role == "attn_v" and shape.width >= 8192 else Type.Q4_K


def tensor_table(shape: Shape, recipe: str) -> list[tuple[str, tuple[int, ...], Type]]:
    width, hidden, kv_width = (
        shape.width,
        shape.hidden_width,
        shape.width // shape.heads * shape.kv_heads,
    )
    matrices = {
        "attn_q": (width, width), "attn_k": (kv_width, width), "attn_v": (kv_width, width),
        "attn_output": (width, width), "ffn_gate": (hidden, width), "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }  # fmt: skip
    embedding = tensor_type(recipe, "output" if shape.tied else "token_embd", 0, shape)
    table = [("token_embd", (shape.vocabulary, width), embedding)]
    for layer in range(shape.layers):
        table += [(f"blk.{layer}.{role}", (width,), Type.F32) for role in ("attn_norm", "ffn_norm")]
        table += [
            (f"blk.{layer}.{role}", size, tensor_type(recipe, role, layer, shape))
            for role, size in matrices.items()
        ]
    table.append(("output_norm", (width,), Type.F32))
    if not shape.tied:
        table.append(("output", (shape.vocabulary, width), tensor_type(recipe, "output", 0, shape)))
    return table


def block_pool(kind: Type, rng: np.random.Generator) -> np.ndarray:
    pool = rng.integers(0, 256, (POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    for offset, value in SCALES[kind].items():
        pool[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)
    return pool


def add_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(131072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(500000.0)
    writer.add_rope_dimension_count(shape.width // shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)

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
    """The file appears only once it is whole."""
    unfinished, table = path.with_suffix(".unfinished"), tensor_table(shape, recipe)
    writer = gguf.GGUFWriter(unfinished, "llama")
    add_metadata(writer, shape)
    sizes = []
    for name, size, kind in table:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        sizes.append(math.prod(size) // block_weights * block_bytes)
        writer.add_tensor_info(f"{name}.weight", size, np.dtype("f4"), sizes[-1], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    rng = np.random.default_rng(seed)
    pools = {kind: block_pool(kind, rng) for kind in SCALES if any(kind is k for *_, k in table)}
    with unfinished.open("ab") as out:
        for (_, size, kind), left in zip(table, sizes, strict=True):
            out.write(bytes(-out.tell() % 32))
            if kind is Type.F32:
                left -= out.write(np.ones(size, np.float32).data)
            while left:
                left -= out.write(pools[kind][rng.integers(POOL_BLOCKS // 2) :].ravel()[:left].data)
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
