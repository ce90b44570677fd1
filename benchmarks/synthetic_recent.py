"""Write a GGUF with the shapes of Gemma 4 31B, Qwen3-Next or Qwen3.8-Flash-Next.

    python benchmarks/synthetic_recent.py gemma4-31b Q4_K_M out.gguf [--layers N] [--ngram-rows N]

Its weights are random, as in `synthetic.py`, so it measures only time and memory.
"""

import argparse
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import synthetic
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from synthetic import ATTENTION_INTERVAL, Shape, Sizes, Table

SHAPES = {
    "gemma4-31b": Shape(60, 5376, 21504, 32, 16, True, 262_144, 0, 0, 256, "gemma4"),
    "qwen3-next": Shape(48, 2048, 512, 16, 2, False, 151_936, 512, 10, 256, "qwen3next", (16, 32)),
    "flash-next": Shape(48, 2560, 640, 24, 2, False, 248_320, 512, 10, 256, "qwen4exp", (16, 48)),
}
GLOBAL_INTERVAL, WINDOW = 6, 1024
STREAMS, STREAM_RANK = 4, 320
INDEXER_HEADS, INDEXER_DIM, INDEXER_BUDGET, INDEXER_RATIO = 4, 128, 2048, 4
NGRAM_LAYER, NGRAM_HEADS, NGRAM_TAPS, NGRAM_ROWS = 1, 16, 4, 20_000_003
NGRAM_MULTIPLIERS = [23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071]
TYPES_FOR_UNEVEN_ROWS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
"""For rows that are not a multiple of 256 weights."""


def is_global(layer: int) -> bool:
    return (layer + 1) % GLOBAL_INTERVAL == 0


def gemma4_layer_shape(shape: Shape, layer: int) -> Shape:
    """A global layer has a quarter as many KV heads, of twice the width."""
    if not is_global(layer):
        return shape
    return shape._replace(kv_heads=shape.kv_heads // 4, own_head_width=2 * shape.head_dim)


def gemma4_layer(shape: Shape, layer: int) -> tuple[Sizes, Sizes]:
    matrices, floats = synthetic.layer_tensors(gemma4_layer_shape(shape, layer), layer)
    if is_global(layer):  # Its keys serve as its values.
        del matrices["attn_v"]
    norms = dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (shape.width,))
    return matrices, floats | norms | {"layer_output_scale": (1,)}


def recurrent_moe_layer(shape: Shape, layer: int) -> tuple[Sizes, Sizes]:
    matrices, floats = synthetic.layer_tensors(shape._replace(architecture="qwen35"), layer)
    for role in ("ffn_gate", "ffn_up", "ffn_down"):
        size = matrices.pop(role)
        matrices |= {f"{role}_exps": (shape.experts, *size), f"{role}_shexp": size}
    routers = {"ffn_gate_inp": (shape.experts, shape.width), "ffn_gate_inp_shexp": (shape.width,)}
    return matrices, floats | routers


def qwen3_next_layer(shape: Shape, layer: int) -> tuple[Sizes, Sizes]:
    matrices, floats = recurrent_moe_layer(shape, layer)
    if "ssm_beta" in matrices:
        del matrices["ssm_beta"], matrices["ssm_alpha"]
        matrices["ssm_ba"] = (2 * shape.delta_heads[1], shape.width)
    return matrices, floats


def stream_mixer(role: str, shape: Shape) -> Sizes:
    wide = STREAMS * shape.width
    return {f"{role}_down": (STREAM_RANK, wide), f"{role}_up": (wide, STREAM_RANK)}


def flash_next_layer(shape: Shape, layer: int) -> tuple[Sizes, Sizes]:
    matrices, floats = recurrent_moe_layer(shape, layer)
    width, wide = shape.width, STREAMS * shape.width
    del floats["attn_norm"], floats["post_attention_norm"]
    for role in ("hc_attn", "hc_ffn"):
        matrices |= stream_mixer(role, shape)
        floats |= {f"{role}_norm": (wide,), f"{role}_inject": (STREAMS, wide)}
    if "attn_q" in matrices:
        matrices["indexer.q_proj"] = (INDEXER_HEADS * INDEXER_DIM, width)
        matrices["indexer.k_proj"] = (INDEXER_DIM, width)
        floats |= dict.fromkeys(("indexer.q_norm", "indexer.k_norm"), (INDEXER_DIM,))
    if layer == NGRAM_LAYER:
        matrices |= {"ple_key": (wide, width), "ple_value": (width, width)}
        floats |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
        floats["ple_conv1d"] = (wide, NGRAM_TAPS)
    return matrices, floats


LAYERS = {"gemma4": gemma4_layer, "qwen3next": qwen3_next_layer, "qwen4exp": flash_next_layer}


def outer_tensors(shape: Shape, ngram_rows: int) -> tuple[Sizes, Sizes]:
    """The matrices and the tensors of floats that belong to no layer."""
    ends = ("token_embd",) if shape.tied else ("token_embd", "output")
    matrices: Sizes = dict.fromkeys(ends, (shape.vocabulary, shape.width))
    if shape.architecture == "qwen4exp":
        table = {"per_layer_token_embd": (NGRAM_HEADS * ngram_rows, shape.width // NGRAM_HEADS)}
        norm: Sizes = {"output_hc_norm": (STREAMS * shape.width,)}
        return matrices | stream_mixer("output_hc", shape) | table, norm
    rope = {"rope_freqs": (shape.head_dim,)} if shape.architecture == "gemma4" else {}
    return matrices, {"output_norm": (shape.width,), **rope}


def recipe_for(role: str, recipe: str) -> str:
    """Q2_0 is for the experts alone. The n-gram table's rows are too short for its blocks."""
    if recipe != "Q2_0" or role.endswith("_exps"):
        return recipe
    return "Q4_0" if role == "per_layer_token_embd" else "Q4_K_M"


def tensor_table(shape: Shape, recipe: str, ngram_rows: int = NGRAM_ROWS) -> Table:
    table: Table = []

    def add(prefix: str, layer: int, matrices: Sizes, floats: Sizes) -> None:
        table.extend((prefix + role, size, Type.F32) for role, size in floats.items())
        for role, size in matrices.items():
            like = "output" if shape.tied and role == "token_embd" else role.removesuffix("_exps")
            kind = synthetic.tensor_type(recipe_for(role, recipe), like, layer, shape)
            kind = TYPES_FOR_UNEVEN_ROWS.get(kind, kind) if size[-1] % 256 else kind
            table.append((prefix + role, size, kind))

    add("", 0, *outer_tensors(shape, ngram_rows))
    for layer in range(shape.layers):
        add(f"blk.{layer}.", layer, *LAYERS[shape.architecture](shape, layer))
    return table


def float_tensor(
    name: str, size: tuple[int, ...], shape: Shape, rng: np.random.Generator
) -> np.ndarray:
    if name.endswith(("_inject", "ple_conv1d", "ffn_gate_inp_shexp")):
        return rng.standard_normal(size, np.float32) / np.float32(size[-1] ** 0.5)
    if name == "rope_freqs":  # Only a quarter of the pairs turn.
        return np.where(np.arange(size[0]) < size[0] // 4, 1, 1e30).astype(np.float32)
    if shape.architecture == "gemma4" and name.endswith("q_norm"):  # Nothing else scales scores.
        return np.full(size, size[0] ** -0.5, np.float32)
    return synthetic.float_tensor(name, size, shape, rng)


def add_gemma4_metadata(writer: gguf.GGUFWriter, shape: Shape) -> None:
    """The plain keys describe the global layers."""
    layers = range(shape.layers)
    synthetic.add_metadata(writer, gemma4_layer_shape(shape, GLOBAL_INTERVAL - 1))
    del writer.kv_data[0]["gemma4.attention.head_count_kv"]
    writer.add_head_count_kv([gemma4_layer_shape(shape, layer).kv_heads for layer in layers])
    writer.add_array("gemma4.attention.sliding_window_pattern", [not is_global(n) for n in layers])
    writer.add_sliding_window(WINDOW)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}_swa", shape.head_dim)
    writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
    writer.add_embedding_length_per_layer_input(0)
    writer.add_final_logit_softcapping(30.0)


def add_flash_next_keys(writer: gguf.GGUFWriter, shape: Shape, ngram_rows: int) -> None:
    numbers = {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": STREAM_RANK,
        "attention.indexer.head_count": INDEXER_HEADS,
        "attention.indexer.key_length": INDEXER_DIM,
        "attention.indexer.top_k": INDEXER_BUDGET,
        "ple.ngram_size": len(NGRAM_MULTIPLIERS),
        "ple.heads_per_ngram": NGRAM_HEADS // (len(NGRAM_MULTIPLIERS) - 1),
        "ple.conv_kernel": NGRAM_TAPS,
        "ple.eos_token_id": shape.vocabulary - 1,
        "embedding_length_per_layer_input": shape.width // NGRAM_HEADS,
    }
    for key, number in numbers.items():
        writer.add_uint32(f"qwen4exp.{key}", number)
    ratios = [0 if (n + 1) % ATTENTION_INTERVAL else INDEXER_RATIO for n in range(shape.layers)]
    writer.add_array("qwen4exp.attention.compress_ratios", ratios)
    writer.add_array("qwen4exp.ple.layers", [NGRAM_LAYER])
    hashing = {
        "layer_multipliers": NGRAM_MULTIPLIERS,
        "head_offsets": [head * ngram_rows for head in range(NGRAM_HEADS)],
        "head_vocab_sizes": [ngram_rows] * NGRAM_HEADS,
    }
    for key, items in hashing.items():
        writer.add_key_value(
            f"qwen4exp.ple.{key}", items, GGUFValueType.ARRAY, GGUFValueType.UINT64
        )


def add_metadata(writer: gguf.GGUFWriter, shape: Shape, ngram_rows: int = NGRAM_ROWS) -> None:
    if shape.architecture == "gemma4":
        add_gemma4_metadata(writer, shape)
        return
    synthetic.add_metadata(writer, shape._replace(architecture="qwen35"))
    writer.add_expert_shared_feed_forward_length(shape.intermediate_size)
    if shape.architecture == "qwen4exp":
        add_flash_next_keys(writer, shape, ngram_rows)


def write(path: Path, shape: Shape, recipe: str = "Q4_K_M", ngram_rows: int = NGRAM_ROWS) -> Path:
    """`ngram_rows` is the size of each head of Flash-Next's n-gram table."""
    add_keys = partial(add_metadata, ngram_rows=ngram_rows)
    table = tensor_table(shape, recipe, ngram_rows)
    return synthetic.write_table(path, shape, table, add_keys, float_tensor)


def ensure(folder: Path, name: str) -> Path:
    """The Q4_K_M file of one of `SHAPES` or of `synthetic.SHAPES`, written if it is not there."""
    path = folder / f"{name}.gguf"
    if name not in SHAPES:
        return synthetic.ensure(folder, name)
    return path if path.exists() else write(path, SHAPES[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("recipe", choices=["Q4_K_M", *(kind.name for kind in synthetic.SCALES)])
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int)
    parser.add_argument("--ngram-rows", type=int, default=NGRAM_ROWS, help="for each of 16 heads")
    args = parser.parse_args()
    shape = SHAPES[args.shape]
    shape = shape._replace(layers=args.layers or shape.layers)
    write(args.out, shape, args.recipe, args.ngram_rows)


if __name__ == "__main__":
    main()
