"""The experts' cache on a real model's routing, against plain LRU and the offline optimum.

    python benchmarks/routing.py MODEL

It answers the model-written prompts of prompts.jsonl one after another, and replays their choices.
"""

import argparse
import heapq
import json
from collections import OrderedDict
from pathlib import Path
from unittest.mock import patch

import noria
from noria.moe import runner as moe_runner
from noria.moe.eviction import HALF_LIFE, NOWHERE, ExpertUsage, SlotPool
from noria.moe.routing import Choices, Routing, route

TOKENS = 128
Trace = list[list[int]]
"""The keys that each layer of each decoding pass chose."""


def record(model: str) -> tuple[Trace, float]:
    """Also how many of the next layer's choices its router foresaw."""
    trace, guesses = [], []

    def noting(choices: Choices, first_key: int, count: int) -> Routing:
        routing = route(choices, first_key, count)
        if len(choices.numbers) == 1:
            trace.append([run.key for run in routing.runs])
            guesses.append(routing.guesses)
        return routing

    def routers(self: moe_runner.ExpertRunner, layer: int) -> int:
        return 2 if layer + 1 < len(self.kinds) else 1

    lines = Path(__file__).with_name("prompts.jsonl").read_text().splitlines()
    with (
        patch.object(moe_runner, "route", noting),
        patch.object(moe_runner.ExpertRunner, "routers", routers),
        noria.load(model, draft="none", device="cpu") as loaded,
    ):
        for line in lines:
            loaded.generate(json.loads(line)["prompt"], max_tokens=TOKENS, seed=0)
    right = sum(len(set(a) & set(b)) for a, b in zip(guesses, trace[1:], strict=False))
    return trace, right / sum(map(len, guesses))


def ours(trace: Trace, slots: int, half_life: float = HALF_LIFE) -> int:
    keys = max(map(max, trace)) + 1
    usage, pool, misses, last = ExpertUsage(keys, half_life), SlotPool(slots, keys), 0, 0
    for chosen in trace:
        if chosen[0] < last:
            usage.tick()
        last = chosen[0]
        usage.note(chosen, 1)
        priority = pool.priority(usage, chosen)
        misses += pool.admit([key for key in chosen if pool.slot_of[key] == NOWHERE], priority)
    return misses


def least_recently_used(trace: Trace, slots: int) -> int:
    held, misses = OrderedDict(), 0
    for chosen in trace:
        for key in sorted(chosen, key=lambda key: key not in held):
            misses += key not in held
            held[key] = held.pop(key, None)
            if len(held) > slots:
                held.popitem(last=False)
    return misses


def optimum(trace: Trace, slots: int) -> int:
    """Belady's rule: what is needed last goes first."""
    upcoming, next_uses = {}, []
    for time, chosen in reversed(list(enumerate(trace))):
        next_uses.append({key: upcoming.get(key, len(trace)) for key in chosen})
        upcoming |= dict.fromkeys(chosen, time)
    held, furthest, misses = {}, [], 0
    for uses in reversed(next_uses):
        absent = [key for key in uses if key not in held]
        misses += len(absent)
        while len(held) + len(absent) > slots:
            time, key = heapq.heappop(furthest)
            if held.get(key) == -time:
                del held[key]
        held |= uses
        for key, time in uses.items():
            heapq.heappush(furthest, (-time, key))
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    trace, foreseen = record(parser.parse_args().model)
    uses, experts = sum(map(len, trace)), max(map(max, trace)) + 1
    print("| experts held | noria | LRU | optimum |\n|---|---|---|---|")
    for share in (0.15, 0.25, 0.33, 0.5, 0.75):
        counts = (
            each(trace, int(share * experts)) for each in (ours, least_recently_used, optimum)
        )
        print(f"| {share:.0%} |", " | ".join(f"{1 - misses / uses:.1%}" for misses in counts), "|")
    print(f"\n{uses:,} uses; the next router foresaw {foreseen:.1%}")


if __name__ == "__main__":
    main()
