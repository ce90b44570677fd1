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
from noria.planning.rates import Rates

WARM_UPS = 2
"""These spend the ring's head start, and capture what can be replayed."""


class Timing(NamedTuple):
    rows: int
    seconds: float
    limit: str
    """The resource that would take longest at its full rate."""
    limit_seconds: float


def time_pass(
    model: Transformer, rows: int, depth: int, repeats: int, *, all_logits: bool = True
) -> float:
    """The mean of passes in a row, after `depth` tokens. A prompt needs only its last logits."""
    rng, sequence = random.Random(0), CachedSequence()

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
                start = time.perf_counter()
            run(rows, 0 if all_logits else rows - 1)
        return (time.perf_counter() - start) / repeats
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
    def timing(rows: int, seconds: float) -> Timing:
        advance(1)
        limits = limit_seconds(model.plan, rates, rows)
        return Timing(rows, seconds, *max(limits.items(), key=lambda item: item[1]))

    steps = len(row_counts) + bool(prompt_tokens)
    with model.plan.device.current(), progress("Timing passes", steps, "steps") as advance:
        passes = [timing(rows, time_pass(model, rows, depth, repeats)) for rows in row_counts]
        if not prompt_tokens:
            return passes, None
        seconds = time_pass(model, prompt_tokens, 0, max(repeats // 4, 1), all_logits=False)
        return passes, timing(prompt_tokens, seconds)
