"""Measurements that reach below noria's public surface. `gpu.py` runs each in its own process."""

import argparse
import hashlib
import json
import random
import time
from collections.abc import Sequence
from contextlib import closing

import torch
from torch import Tensor

from noria.base.options import LoadOptions, Sampling
from noria.base.progress import silent
from noria.decoding.sampler import Sampler
from noria.decoding.speculator import Want
from noria.decoding.tree import ROOT, TokenTree
from noria.engine.answer import Answer
from noria.engine.bench import time_pass
from noria.engine.engine import Engine
from noria.engine.setup import Planner
from noria.engine.sources import Source
from noria.model.cache import CachedSequence
from noria.model.passes import Segment
from noria.planning.placement import Tier
from noria.streaming.link import CudaLink

NODES, WALK = 256, 10


class Walker(Sampler):
    """Does all of a sampler's work, and then goes where it is told."""

    route: list[int]

    def draw(self, logits: Tensor) -> int:
        super().draw(logits)
        self.tokens[-1] = self.route.pop(0)
        return self.tokens[-1]


def time_steps(engine: Engine, source: Source, steps: int) -> dict[str, float]:
    """Whole steps in which ten tokens are kept.

    Random weights accept nothing, so each tree gets a path of nine nodes in place of its least
    likely ones, spread through it, and the sampler is led along that path.
    """
    assert engine.speculator
    rng, draft = random.Random(0), engine.speculator.propose
    prompt = rng.choices(range(300, 9000), k=256)
    answer = Answer(prompt, Sampling(seed=0), source.tokenizer, engine.plan.capacity.context)
    walker = answer.sampler = Walker(Sampling(seed=0), prompt)
    walker.route = [300]

    def draft_with_a_path(wants: Sequence[Want], rows: int) -> list[TokenTree]:
        tree, node = draft(wants, rows)[0].likeliest(NODES - WALK + 1), ROOT
        walker.route = rng.choices(range(300, 9000), k=WALK)
        for depth, token in enumerate(walker.route[:-1]):
            node = tree.add(node, token, tree.chances[1 + 25 * depth])
        return [tree.likeliest(NODES)]

    engine.speculator.propose = draft_with_a_path
    with closing(engine.stream(answer)) as stream:
        for _ in range(4):  # The prompt, and the steps that capture graphs.
            next(stream)
        stats = answer.stats
        start, passes, drafting = time.perf_counter(), stats.passes, stats.draft_s
        tokens, drafted = len(walker.tokens), stats.drafted_tokens
        while stats.passes < passes + steps:
            next(stream)
        return {
            "step_s": (time.perf_counter() - start) / steps,
            "draft_s": (stats.draft_s - drafting) / steps,
            "tokens": (len(walker.tokens) - tokens) / steps,
            "nodes": (stats.drafted_tokens - drafted) / steps,
        }


def digest_logits(engine: Engine) -> str:
    digest, model = hashlib.sha256(), engine.model
    for rows in (1, 16, 256):
        sequence = CachedSequence()
        model.forward([Segment(sequence, range(1000, 1000 + rows))])
        logits = model.head(max(rows - 16, 0), min(rows, 16)).cpu()
        assert logits.isfinite().all()
        digest.update(logits.numpy().tobytes())
        model.cache.trim(sequence, 0)
    return digest.hexdigest()


def cap_pinning(most: int) -> None:
    """Refuse as WSL2 does."""
    pin, pinned = CudaLink.pin, [0]

    def capped(link: CudaLink, host: Tensor) -> bool:
        pinned[0] += len(host)
        return pinned[0] <= most and pin(link, host)

    CudaLink.pin = capped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", default="none", help="time whole steps with this draft")
    parser.add_argument("--digest", action="store_true", help="hash the logits of three passes")
    parser.add_argument("--pin-cap", type=int)
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    if args.pin_cap:
        cap_pinning(args.pin_cap)
    nodes = None if args.draft == "none" else NODES
    source, options = (
        Source(args.model),
        LoadOptions(ctx_size=4096, draft=args.draft, draft_nodes=nodes),
    )
    plan = Planner.here(source, options).plan()
    result = {tier.value: plan.streamed_bytes(tier) for tier in (Tier.RAM, Tier.DISK)}
    with closing(Engine(plan, nodes, silent)) as engine:
        if args.digest:
            result["digest"] = digest_logits(engine)
        if nodes:
            result |= time_steps(engine, source, args.repeats)
            result["pass_s"] = time_pass(engine.model, NODES + 1, 0, 2)
        else:
            result["pass_s"] = time_pass(engine.model, 1, 0, args.repeats)
        result["unplanned_vram"] = torch.cuda.max_memory_allocated() - plan.home_bytes
    print(json.dumps(result))


if __name__ == "__main__":
    main()
