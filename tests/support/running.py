"""Run a model below the public surface, to see its logits."""

import os
from contextlib import closing

import torch

from noria.base.options import LoadOptions
from noria.engine.setup import Planner
from noria.engine.sources import Source
from noria.model.cache import CachedSequence
from noria.model.loading import load_transformer
from noria.model.passes import Segment
from noria.planning.capacity import LOGIT_ROWS


def plan_for(model, sequences=1, **options):
    """On the CPU, unless `device` or NORIA_TEST_DEVICE says otherwise."""
    device = os.environ.get("NORIA_TEST_DEVICE", "cpu")
    settings = LoadOptions(**{"device": device, "draft": "ngram"} | options)
    return (
        Planner.here(Source(model), settings)
        .demanding(sequences=sequences, contexts=sequences)
        .plan()
    )


def loaded(model, **options):
    return closing(load_transformer(plan_for(model, **options)))


def all_logits(transformer, rows):
    blocks = range(0, rows, LOGIT_ROWS)
    return torch.cat(
        [transformer.head(row, min(LOGIT_ROWS, rows - row)).to("cpu", copy=True) for row in blocks]
    )


def chain_logits(transformer, tokens):
    sequence = CachedSequence()
    try:
        transformer.forward([Segment(sequence, list(tokens))])
    finally:
        transformer.cache.trim(sequence, 0)
    return all_logits(transformer, len(tokens))


def logits(model, tokens, **options):
    with loaded(model, **options) as transformer:
        return chain_logits(transformer, tokens)
