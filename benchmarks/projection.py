"""Project the 70B's speed, with the 1B as draft, on cards that were not measured.

    python benchmarks/projection.py GREEDY SAMPLED

The arguments are the tokens a pass that `speculation.py passes` found for a tree of 256.
"""

import argparse

import shapes

from noria.base.units import GIB
from noria.kernels.devices import Gpu
from noria.planning.forecasts import forecast
from noria.planning.plan import Budget, Demand, make_plan
from noria.planning.rates import CARDS
from noria.planning.trees import Shape, expected_tokens


def miss_for(tokens_per_pass: float) -> float:
    """The rate of misses with which the cost model's tree of 256 keeps that many tokens."""
    misses = (thousandths / 1000 for thousandths in range(1, 1000))
    return min(misses, key=lambda m: abs(expected_tokens(Shape(256, 24), m) - tokens_per_pass))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens_per_pass", type=float, nargs=2)
    misses = list(map(miss_for, parser.parse_args().tokens_per_pass))
    target, draft = shapes.checkpoint("llama-70b"), shapes.checkpoint("llama-1b")
    print("| card | link | no draft | greedy | temperature 0.7 | tree |\n" + "|---" * 6 + "|")
    for name in ("rtx3090", "rtx4090", "rtx5090"):
        budget, rates = Budget(CARDS[name].vram, 28 * GIB), CARDS[name].rates
        plain = forecast(make_plan(target, Gpu(8), budget, Demand(4096)), rates)
        plan = make_plan(target, Gpu(8), budget, Demand(4096, tree_rows=Gpu.tree_rows), draft)
        greedy, sampled = (forecast(plan, rates, miss) for miss in misses)
        speeds = " | ".join(f"{each.tokens_per_s:.1f}" for each in (plain, greedy, sampled))
        print(f"| {name} | {rates.link / 1e9:.0f} GB/s | {speeds} | {greedy.shape.nodes} |")


if __name__ == "__main__":
    main()
