"""SmolLM2, against transformers and llama.cpp."""

import subprocess
import sys

import pytest
import torch
import transformers
from support import hub, llama_cpp, running
from support.reference import worst_error

import noria

pytestmark = pytest.mark.hub
PROMPT = "Name three uses of a water wheel."


@pytest.fixture(scope="module")
def reference():
    """transformers' greedy answer after its prompt, and the logits of all of it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.smollm2())
    model = transformers.AutoModelForCausalLM.from_pretrained(hub.smollm2(), dtype=torch.float32)
    messages = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    story = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    return story[0].tolist(), tokenizer.decode(story[0, -24:]), model(story).logits[0].detach()


@pytest.fixture(scope="module")
def q4_k_m():
    return llama_cpp.quantised(hub.smollm2(), "Q4_K_M")


@pytest.mark.parametrize("form", ["hub name", "gguf"])
def test_logits_and_greedy_tokens_agree_with_transformers(reference, form, device):
    story, text, logits = reference
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = llama_cpp.convert(hub.smollm2(), "f16") if form == "gguf" else name
    assert worst_error(running.logits(model, story, device=device), logits) < 0.01
    with noria.load(model, device=device, n_gpu_layers=20) as loaded:
        answer = loaded.generate(PROMPT, temp=0, max_tokens=24)
    assert (answer.prompt_ids + answer.token_ids, answer.text) == (story, text)


def test_every_drafter_gives_the_plain_tokens_on_q4_k_m(q4_k_m):
    def tokens(**options):
        with noria.load(q4_k_m, device="cpu", **options) as model:
            answers = [model.generate(PROMPT, max_tokens=24, temp=t, seed=1) for t in (0, 0.8)]
        return [each.token_ids for each in answers], min(a.stats.tokens_per_pass for a in answers)

    plain, _ = tokens(draft="none")
    assert tokens(draft="ngram", draft_nodes=12)[0] == plain
    drafted, per_pass = tokens(draft=hub.smollm2(), draft_nodes=12, n_gpu_layers=10)
    assert drafted == plain
    assert per_pass > 3


def test_perplexity_agrees_with_llama_cpp(q4_k_m, tmp_path):
    ours, theirs = llama_cpp.perplexities(q4_k_m, tmp_path, context=256, chunks=5)
    assert ours == pytest.approx(theirs, rel=0.01)


def test_memory_stays_within_the_budget():
    """The runtime's own footprint is what an idle process has after one small answer."""
    script = """
import re, sys, noria
def memory(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def answer(**options):
    with noria.load(sys.argv[1], device="cpu", draft="ngram", **options) as model:
        return model.generate("wheel " * (options["ctx_size"] - 8), raw=True, max_tokens=4)
answer(ram="90M", ctx_size=16)
open("/proc/self/clear_refs", "w").write("5")
footprint = memory("VmRSS")
assert answer(ram="150M", ctx_size=256).stats.bytes_from_disk
print(memory("VmHWM") - footprint)
"""
    used = int(subprocess.check_output([sys.executable, "-c", script, hub.smollm2()]))
    assert 100 << 20 < used < 170 << 20
