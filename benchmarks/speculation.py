"""Speculation on real models: tokens a pass, exactness, and wall-clock speed.

    python benchmarks/speculation.py passes TARGET DRAFT [--device cuda]
    python benchmarks/speculation.py clock TARGET [--ram 700M] [--drafts auto OTHER.gguf]

The prompts in prompts.jsonl were written by a language model.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch

import noria
from noria.base.options import LoadOptions, Sampling
from noria.decoding.sampler import Sampler
from noria.engine.setup import Planner
from noria.engine.sources import Source
from noria.model.cache import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment

TOKENS, CHAIN = 96, 16
PROMPTS = list(map(json.loads, Path(__file__).with_name("prompts.jsonl").read_text().splitlines()))
TASKS = [
    (temp, prompt["kind"] == "copy", prompt["prompt"]) for temp in (0, 0.7) for prompt in PROMPTS
]


def answers(model: str, **options: Any) -> list[noria.Completion]:
    with noria.load(model, ctx_size=1024, **options) as loaded:
        return [
            loaded.generate(prompt, max_tokens=TOKENS, temp=temp, seed=number)
            for number, (temp, _, prompt) in enumerate(TASKS)
        ]


@contextmanager
def replays(model: str, device: str) -> Iterator[Callable[..., Iterator[tuple[Sampler, Any]]]]:
    """A function that gives the sampler and the logits before each token of a known answer."""
    plan = Planner.here(Source(model), LoadOptions(device=device, ctx_size=1024, draft="none")).plan()
    with closing(load_transformer(plan)) as transformer:

        def replay(answer: noria.Completion, temp: float) -> Iterator[tuple[Sampler, Any]]:
            story, sequence = answer.prompt_ids + answer.token_ids, CachedSequence()
            transformer.forward([Segment(sequence, story)])
            transformer.cache.trim(sequence, 0)
            for end in range(len(answer.prompt_ids), len(story)):
                sampler = Sampler(Sampling(temp=temp, seed=answer.seed), story[:end])
                yield sampler, transformer.head(end - 1, 1)[0]

        yield replay


def chain_passes(hits: list[bool]) -> int:
    """The passes of a chain of `CHAIN` drafted tokens, given where the draft chose right."""
    passes, at = 0, 1
    while at < len(hits):
        at += [*hits[at : at + CHAIN], False].index(False) + 1
        passes += 1
    return passes


def print_rates(label: str, counts: list[tuple[float, int]]) -> None:
    cells = []
    for group in ((0, False), (0.7, False), (0, True), (0.7, True)):
        chosen = [count for task, count in zip(TASKS, counts, strict=True) if task[:2] == group]
        cells.append(f"{sum(t for t, _ in chosen) / sum(p for _, p in chosen):.2f}")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def tie_margin(sampler: Sampler, logits: torch.Tensor, first: int, second: int) -> float:
    """The least change to one logit, by halving, with which the sampler can draw either token."""
    low, high, story = 0.0, 4.0, list(sampler.tokens)
    nudged = logits.topk(48).indices.tolist()

    def can_flip(change: float) -> bool:
        drawn = set()
        for token in nudged:
            for sign in (-1, 1):
                changed, sampler.tokens = logits.clone(), list(story)
                changed[token] += sign * change
                drawn.add(sampler.draw(changed))
        return {first, second} <= drawn

    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if can_flip(middle) else (middle, high)
    return high


def passes(args: argparse.Namespace) -> None:
    plain = answers(args.target, draft="none", device=args.device)
    print("| tokens a pass | greedy | 0.7 | copying, greedy | copying, 0.7 |\n" + "|---" * 5 + "|")
    with replays(args.draft, args.device) as replay:
        counts = []
        for (temp, *_), answer in zip(TASKS, plain, strict=True):
            guesses = [sampler.draw(logits) for sampler, logits in replay(answer, temp)]
            hits = [a == b for a, b in zip(guesses, answer.token_ids, strict=True)]
            counts.append((len(hits) - 1, chain_passes(hits)))
        print_rates(f"chain of {CHAIN}", counts)

    compared, differences = 0, []
    for draft, nodes in (("ngram", 256), *((args.draft, nodes) for nodes in args.nodes)):
        drafted = answers(args.target, draft=draft, draft_nodes=nodes, device=args.device)
        counts = [(d.stats.tokens_per_pass * d.stats.passes, d.stats.passes) for d in drafted]
        print_rates("n-grams" if draft == "ngram" else f"tree of {nodes}", counts)
        for (temp, *_), ours, theirs in zip(TASKS, drafted, plain, strict=True):
            pairs = list(zip(ours.token_ids, theirs.token_ids, strict=False))
            at = next((at for at, (a, b) in enumerate(pairs) if a != b), None)
            compared += len(pairs) if at is None else at + 1
            assert at is not None or ours.token_ids == theirs.token_ids
            differences += [] if at is None else [(theirs, temp, at, pairs[at])]
    print(f"\n{len(differences)} answers left the plain one, in {compared:,} tokens compared")
    with replays(args.target, args.device) as replay:
        for answer, temp, at, pair in differences:
            sampler, logits = next(s for n, s in enumerate(replay(answer, temp)) if n == at)
            margin = tie_margin(sampler, logits.cpu(), *pair)
            print(f"temperature {temp}: a change of {margin:.3f} in one logit decides it")


def clock(args: argparse.Namespace) -> None:
    """All drafters take each prompt in turn, so that a drifting machine slows them alike."""
    drafts = ["none", *args.drafts]
    seconds, tokens = dict.fromkeys(drafts, 0.0), {draft: [] for draft in drafts}
    models = {d: noria.load(args.target, draft=d, ram=args.ram, device=args.device) for d in drafts}
    for prompt in PROMPTS[:-1:2]:
        for draft, model in models.items():
            start = time.perf_counter()
            tokens[draft] += model.generate(prompt["prompt"], max_tokens=args.n, seed=0).token_ids
            seconds[draft] += time.perf_counter() - start
    print("| draft | tokens/s, prompt included | against none | same tokens |\n|---|---|---|---|")
    for draft, model in models.items():
        model.close()
        rate, gain = len(tokens[draft]) / seconds[draft], seconds["none"] / seconds[draft]
        print(f"| {Path(draft).name} | {rate:.2f} | {gain:.2f}x | {tokens[draft] == tokens['none']} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    of_passes, of_clock = commands.add_parser("passes"), commands.add_parser("clock")
    for command, run in ((of_passes, passes), (of_clock, clock)):
        command.add_argument("target")
        command.add_argument("--device", default="auto")
        command.set_defaults(run=run)
    of_passes.add_argument("draft")
    of_passes.add_argument("--nodes", type=int, nargs="+", default=[16, 64, 256])
    of_clock.add_argument("--ram")
    of_clock.add_argument("--drafts", nargs="+", default=["auto"])
    of_clock.add_argument("-n", type=int, default=TOKENS)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
