"""Time passes on a loaded model."""

import random
import time
from collections.abc import Sequence
from typing import NamedTuple

from noria.base.progress import Progress
from noria.model.cache import CachedSequence
from noria.model.passes import Segment
from noria.model.transformer import Transformer
from noria.planning.capacity import LOGIT_ROWS
from noria.planning.costs import limit_seconds
from noria.planning.placement import Tier
from noria.planning.rates import Rates
from noria.streaming.experts import HITS, USES

WARM_UPS = 2
"""These spend the ring's head start, and capture what can be replayed."""


class Measured(NamedTuple):
    """Means for one pass."""

    seconds: float
    bytes_from_ram: int
    bytes_from_disk: int
    hit_rate: float | None
    """Of experts."""


class Timing(NamedTuple):
    rows: int
    measured: Measured
    limit: str
    """The resource that would take longest at its full rate."""
    limit_seconds: float


def measure_pass(
    model: Transformer,
    rows: int,
    depth: int,
    repeats: int,
    *,
    all_logits: bool = True,
    seed: int = 0,
) -> Measured:
    """Passes of random tokens, after `depth` others. A prompt needs only its last logits."""
    rng, sequence, traffic = random.Random(seed), CachedSequence(), model.traffic

    def run(count: int, first_logits: int) -> None:
        tokens = rng.choices(range(model.config.vocabulary_size), k=count)
        model.forward([Segment(sequence, tokens)])
        for first in range(first_logits, count, LOGIT_ROWS):
            choices = model.head(first, min(LOGIT_ROWS, count - first)).argmax(1)
        choices.tolist()

    try:
        while count := min(depth - sequence.length, model.plan.capacity.pass_rows):
            run(count, count - 1)
            model.cache.keep(sequence, range(count))
        for repeat in range(-WARM_UPS, repeats):
            if repeat == 0:
                traffic.clear()
                start = time.perf_counter()
            run(rows, 0 if all_logits else rows - 1)
        seconds = (time.perf_counter() - start) / repeats
        moved = traffic[Tier.RAM] // repeats, traffic[Tier.DISK] // repeats
        return Measured(seconds, *moved, traffic[HITS] / traffic[USES] if traffic[USES] else None)
    finally:
        model.cache.trim(sequence, 0)


def time_passes(
    model: Transformer,
    rates: Rates,
    row_counts: Sequence[int],
    prompt_tokens: int,
    depth: int,
    repeats: int,
    progress: Progress,
) -> tuple[list[Timing], Timing | None]:
    def timing(rows: int, measured: Measured) -> Timing:
        advance(1)
        each = [limit_seconds(stage, rates, rows) for stage in model.plan.stages]
        limits = {name: max(stage[name] for stage in each) for name in each[0]}
        return Timing(rows, measured, *max(limits.items(), key=lambda item: item[1]))

    steps = len(row_counts) + bool(prompt_tokens)
    with model.plan.device.current(), progress("Timing passes", steps, "steps") as advance:
        passes = [timing(rows, measure_pass(model, rows, depth, repeats)) for rows in row_counts]
        if not prompt_tokens:
            return passes, None
        reading = measure_pass(model, prompt_tokens, 0, max(repeats // 4, 1), all_logits=False)
        return passes, timing(prompt_tokens, reading)
