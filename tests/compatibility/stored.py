"""Have a release write each stored format. Beside the files, `expected.json` holds the command
that wrote them and what it gave, so that a test can repeat it."""

import shutil
import struct
from pathlib import Path
from unittest import mock

import torch
from compatibility.harness import (
    EXAMPLES,
    GREEDY,
    invoke,
    read_json,
    read_jsonl,
    run,
    run_json,
    write_json,
    write_jsonl,
)

PROMPT = "--raw -p 'A noria is a wheel that lifts water.'"
SIMILARITIES, INDEXES = Path("cache/noria/similarity"), Path("cache/noria/documents")
DOCUMENTS = {
    "wheel.txt": "A noria lifts water from a river.\n",
    "notes/upkeep.md": "# Upkeep\n\nGrease the axle each spring.\n\n# Repairs\n\nReplace pots.\n",
    "history.html": "<html><body><h1>Hama</h1><p>Seventeen wheels remain.</p></body></html>\n",
}


def read_similarities(path):
    """An entry is a little-endian fp64 for each inner layer, and then their SHA-256."""
    numbers = path.read_bytes()[:-32]
    return struct.unpack(f"<{len(numbers) // 8}d", numbers)


def read_expert_uses(path):
    """An entry is a SHA-256, and then a little-endian fp32 for each expert."""
    return [uses for (uses,) in struct.iter_unpack("<f", path.read_bytes()[32:])]


def _write_documents():
    for name, text in DOCUMENTS.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text)


def record_chat(target):
    command = f"chat models/dense.gguf {GREEDY}"
    run(f"{command} --system 'Be brief.'", 'Où est la "noria"? 🌊\n//path\n/save chat.json\n')
    run(command, "/load chat.json\nGo on.\n/save continued.json\n")
    messages = read_json("continued.json")["messages"]
    write_json(target / "expected.json", {"command": command, "messages": messages})
    shutil.copy("chat.json", target)


def record_prefix_cache(target, options):
    command = f"run {options} {PROMPT} {GREEDY} --cache-dir prefixes"
    first = run_json(command)
    shutil.copytree("prefixes", target / "prefixes")
    second = run_json(command)
    assert second["token_ids"] == first["token_ids"]
    assert second["stats"]["cached_tokens"] == len(first["prompt_ids"]) - 1
    expected = {"command": command, "cached_tokens": second["stats"]["cached_tokens"]}
    write_json(target / "expected.json", expected | {k: first[k] for k in ("text", "token_ids")})


def record_batch(target, options):
    body = {"prompt": "Three"}
    requests = [
        {"id": "a", "prompt": "One"},
        {"id": "b"},
        {"custom_id": "c", "method": "POST", "url": "/v1/completions", "body": body},
        {"messages": [{"role": "user", "content": "Four"}]},
        {"id": "e", "prompt": "Five"},
    ]
    write_jsonl("in.jsonl", requests)
    command = f"batch {options} in.jsonl -o out.jsonl {GREEDY} --parallel 1"
    run(command)
    expected = {"command": command, "finished": 3, "records": read_jsonl("out.jsonl")}
    write_json(target / "expected.json", expected)
    # The output is only appended to, so this is what a kill during the fourth write leaves.
    lines = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    (target / "out.jsonl").write_bytes(b"".join(lines[:3]) + lines[3][:50])
    for name in ("in.jsonl", "out.jsonl.job"):
        shutil.copy(name, target)


def record_each_document(target):
    _write_documents()
    command = f"ask models/dense.gguf --docs docs --embedder models/embedder {GREEDY}"
    command += " --each -p Why? -o out.jsonl --parallel 1"
    run(command)
    write_json(target / "expected.json", {"command": command, "rows": read_jsonl("out.jsonl")})
    (target / "out.jsonl").write_bytes(Path("out.jsonl").read_bytes().splitlines(keepends=True)[0])
    shutil.copy("out.jsonl.job", target)
    shutil.copytree("docs", target / "docs")


def record_training(target):
    write_jsonl("examples.jsonl", EXAMPLES)
    command = "train models/dense.gguf examples.jsonl --device cpu --rank 1 --steps 4 --lr 0.01"
    command += " -b 2 --held-out 0.25 --save-every 0"
    losses = run_json(f"{command} -o whole")["losses"]
    second_save = [mock.DEFAULT, KeyboardInterrupt, mock.DEFAULT]
    with mock.patch.object(torch, "save", wraps=torch.save, side_effect=second_save):
        assert invoke(f"{command} -o stopped").status == 130
    write_json(target / "expected.json", {"command": f"{command} -o stopped", "losses": losses})
    shutil.copy("examples.jsonl", target)
    shutil.copytree("stopped", target / "stopped")


def record_expert_uses(target):
    command = f"run models/moe {PROMPT} {GREEDY}"
    run(command)
    write_json(target / "expected.json", {"command": command})
    shutil.copytree("cache/noria/experts", target / "experts")


def record_index(target):
    _write_documents()
    command = f"ask models/dense.gguf --docs docs --embedder models/embedder {GREEDY}"
    # The second question shares no word with the documents, so only the vectors rank them.
    questions = {"by_words": "axle", "by_vectors": "Why?"}
    expected = {"command": command}
    for name, question in questions.items():
        sources = run_json(f"{command} -p {question}")["sources"]
        expected[name] = {"question": question, "sources": sources}
    write_json(target / "expected.json", expected)
    shutil.copytree("docs", target / "docs")
    shutil.copytree(INDEXES, target / "index", ignore=shutil.ignore_patterns("*.lock"))


def record_similarities(target, model):
    command = f"run {model} {PROMPT} {GREEDY}"
    whole = run_json(f"{command} --skip-threshold 1")["token_ids"]
    (entry,) = SIMILARITIES.iterdir()
    command += f" --skip-threshold {max(read_similarities(entry)) - 1e-4:.5f}"
    skipping = run_json(command)["token_ids"]
    assert skipping != whole
    write_json(target / "expected.json", {"command": command, "skipping": skipping, "whole": whole})
    shutil.copytree(SIMILARITIES, target / "similarity")


def record_skipping_prefix_cache(target):
    run(f"run models/dense.gguf {PROMPT} {GREEDY} --skip-threshold 1")
    (entry,) = SIMILARITIES.iterdir()
    threshold = max(read_similarities(entry)) - 1e-4
    record_prefix_cache(target, f"models/dense.gguf --skip-threshold {threshold:.5f}")


_BATCH_OPTIONS = (
    "--lora models/adapter:0.5 --system 'Be brief.' --seed 1 --stop never -c 256 "
    "--cache-type-k q8_0"
)
RECORDERS = {
    "chat/conversation": (record_chat,),
    "prefix_cache/gguf": (record_prefix_cache, "models/dense.gguf"),
    "prefix_cache/safetensors": (record_prefix_cache, "models/dense"),
    "prefix_cache/moe": (record_prefix_cache, "models/moe"),
    "prefix_cache/lora": (record_prefix_cache, "models/dense --lora models/adapter:0.5"),
    "prefix_cache/q8_0": (
        record_prefix_cache,
        "models/dense.gguf --cache-type-k q8_0 --cache-type-v q8_0",
    ),
    "prefix_cache/requant": (record_prefix_cache, "models/dense.gguf --requant Q4_0"),
    "prefix_cache/skipping": (record_skipping_prefix_cache,),
    "batch/gguf": (record_batch, "models/dense.gguf"),
    "batch/safetensors": (record_batch, f"models/dense {_BATCH_OPTIONS}"),
    "each_document/jsonl": (record_each_document,),
    "training/stopped": (record_training,),
    "expert_uses/moe": (record_expert_uses,),
    "index/documents": (record_index,),
    "similarities/gguf": (record_similarities, "models/dense.gguf"),
    "similarities/safetensors": (record_similarities, "models/dense"),
    "similarities/moe": (record_similarities, "models/moe"),
}
