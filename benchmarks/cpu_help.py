"""How often the CPU's help with experts changes a token, on a real model and a GPU.

    python benchmarks/cpu_help.py MODEL [--resident-layers N]

The resident model answers the model-written prompts of prompts.jsonl greedily. Offloaded ones are
then led through the same tokens one at a time, so that a changed token does not hide later ones.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

import noria
from noria.base.options import LoadOptions
from noria.evaluation.perplexity import Divergence
from noria.kvcache.page_tables import CachedSequence
from noria.loading.load import load_engine
from noria.loading.model_files import ModelFiles
from noria.model.passes import Segment
from noria.planning.plan import Workload

TOKENS, CONTEXT = 128, 2048
Text = tuple[list[int], list[int]]
"""The tokens of a prompt, and of its answer."""


def answers(model: str) -> list[Text]:
    lines = Path(__file__).with_name("prompts.jsonl").read_text().splitlines()
    with noria.load(model, draft="none", ctx_size=CONTEXT) as loaded:
        each = [loaded.generate(json.loads(n)["prompt"], max_tokens=TOKENS, temp=0) for n in lines]
    return [(answer.prompt_ids, answer.token_ids) for answer in each]


def logits_along(model: str, texts: list[Text], **options: object) -> Tensor:
    """The logits before each token of the answers."""
    rows, settings = [], LoadOptions(draft="none", ctx_size=CONTEXT, **options)
    with closing(load_engine(ModelFiles(model), settings, Workload())) as engine:
        for prompt, answer in texts:
            sequence = CachedSequence()
            for tokens in [prompt, *([token] for token in answer[:-1])]:
                engine.model.forward([Segment(sequence, tokens)])
                engine.model.cache.keep(sequence, range(len(tokens)))
                rows.append(engine.model.head(len(tokens) - 1, 1).clone())
            engine.model.cache.trim(sequence, 0)
    return torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--resident-layers", type=int, default=6, help="as for -ngl")
    args = parser.parse_args()
    texts = answers(args.model)
    resident = logits_along(args.model, texts)
    print("| the CPU helps | tokens | other logits | other token | widest margin | KL |")
    print("|---|---|---|---|---|---|")
    for helps in (False, True):
        options = {"n_gpu_layers": args.resident_layers, "no_cpu_experts": not helps}
        logits = logits_along(args.model, texts, **options)
        choices = logits.argmax(1, keepdim=True)
        margins = resident.amax(1) - resident.gather(1, choices)[:, 0]
        apart = Divergence()
        apart.add(logits, resident)
        cells = (
            "yes" if helps else "no", len(logits), int((logits != resident).any(1).sum()),
            apart.tokens - apart.agreements, f"{margins.max():.3f}", f"{apart.kl_divergence:.5f}",
        )  # fmt: skip
        print("|", " | ".join(map(str, cells)), "|")


if __name__ == "__main__":
    main()
