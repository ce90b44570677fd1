"""Trees, the n-gram drafter and the sizing of trees, with no model."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from noria.base.options import Sampling
from noria.planning.trees import TreeShape, best_shape, expected_tokens
from noria.sampling.sampler import Sampler
from noria.speculative.acceptance import AcceptanceStats
from noria.speculative.drafter import DraftRequest, Observation, ObservedSegment
from noria.speculative.ngrams import NgramDrafter
from noria.speculative.successors import SUCCESSORS, SuccessorDrafter, SuccessorTable
from noria.speculative.timings import Timings
from noria.speculative.tree import TokenTree

additions = st.lists(
    st.tuples(st.floats(0, 0.999), st.integers(0, 2), st.floats(0, 1)), max_size=30
)


def build(steps):
    tree = TokenTree(9)
    for pick, token, chance in steps:
        tree.add(int(pick * len(tree)), token, chance)
    return tree


def paths(tree):
    stories = [()]
    for parent, token in zip(tree.parents[1:], tree.tokens[1:], strict=True):
        stories.append((*stories[parent], token))
    assert len(set(stories)) == len(stories)
    return dict(zip(stories, tree.chances, strict=True))


@given(additions, additions, st.integers(0, 40))
def test_grafting_unites_paths_and_cutting_keeps_the_likeliest(first, second, nodes):
    tree, other = build(first), build(second)
    ours, theirs = paths(tree), paths(other)
    tree.graft(other)
    united = {story: max(ours.get(story, 0), theirs.get(story, 0)) for story in ours | theirs}
    assert paths(tree) == united
    kept = paths(tree.likeliest(nodes))
    assert kept.items() <= united.items()
    assert list(kept.values()) == sorted(united.values(), reverse=True)[: nodes + 1]


def proposal(tokens, shape):
    request = DraftRequest(Sampler(Sampling(), tokens), shape.nodes, shape.levels)
    return paths(*NgramDrafter().propose([request], shape))


def test_ngrams_continue_the_longest_match_first():
    tokens = [1, 2, 3, 4, 5, 6, 7, 9, 4, 8, 0, 1, 2, 3, 4]
    assert list(proposal(tokens, TreeShape(3, 9))) == [(), (5,), (5, 6), (5, 6, 7)]
    assert (8,) in proposal(tokens, TreeShape(30, 9))
    assert list(proposal([1, 2, 3], TreeShape(30, 9))) == [()]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(0, 20), st.integers(1, 6))
def test_ngrams_stay_within_the_shape_and_the_text(tokens, nodes, levels):
    stories = proposal(tokens, TreeShape(nodes, levels))
    assert len(stories) <= nodes + 1
    assert all(
        len(story) <= levels and bytes([tokens[-1], *story]) in bytes(tokens) for story in stories
    )


def settle(true_seconds, miss, level_seconds):
    """Choose, measure with noise and slow first runs, and choose again."""
    rng, timings, seen = random.Random(0), Timings(), set()
    timings.record(1, true_seconds(1))
    timings.record(40, true_seconds(40))
    for _ in range(40):
        most = min(4 * timings.largest, 512) - 1
        shape, _ = best_shape(timings, lambda width: level_seconds, miss, most)
        rows = shape.nodes + 1
        timings.record(rows, true_seconds(rows) * rng.uniform(1, 1.05) * (1 if rows in seen else 3))
        seen.add(rows)
    return shape


@pytest.mark.parametrize(
    ("fixed", "per_row", "level"),
    [(0.015, 0.0003, 0.001), (0.05, 0.01, 0.005), (0.003, 0.00005, 0.0005)],
)
def test_a_resident_model_settles_near_the_best_size(fixed, per_row, level):
    def seconds(rows):
        return fixed + per_row * rows

    shape, (_, best) = settle(seconds, 0.2, level), best_shape(seconds, lambda _: level, 0.2, 511)
    rate = expected_tokens(shape, 0.2) / (seconds(shape.nodes + 1) + shape.levels * level)
    assert rate > 0.9 * best


def test_no_tree_where_rows_are_dear_or_the_draft_is_useless():
    assert settle(lambda rows: 0.05 * rows, 0.2, 0.005).nodes == 0
    assert settle(lambda rows: 0.4, 0.999, 0.005).nodes == 0


@pytest.mark.parametrize("temperature", [0.2, 1.3])
def test_acceptance_stats_find_how_far_to_trust_the_draft(temperature):
    rng, record = np.random.default_rng(0), AcceptanceStats()
    for _ in range(1500):
        logits = rng.normal(0, 2, 32).astype(np.float32)
        record.note(
            logits / record.temperature, int((logits / temperature + rng.gumbel(size=32)).argmax())
        )
    assert record.temperature == pytest.approx(temperature, rel=0.2)
    assert (record.is_hopeless, record.is_unproven) == (False, False)


@pytest.mark.parametrize(("one_in", "is_hopeless"), [(1, False), (3, False), (8, True)])
def test_a_draft_is_hopeless_only_if_its_candidates_seldom_hold_the_token(one_in, is_hopeless):
    stats = AcceptanceStats()
    for token in range(400):
        stats.note(np.zeros(32, np.float32), None if token % one_in else 5)
        if token % 100 == 99:
            assert not stats.is_hopeless
            stats.end_request()
    assert stats.is_hopeless == is_hopeless


@pytest.mark.parametrize("starts_slowly", [True, False])
@pytest.mark.parametrize(("times", "chosen"), [([40], 8), ([40, 11, 11], 8), ([40, 40, 40], 1)])
def test_a_size_is_given_up_only_if_it_is_slow_again_and_again(starts_slowly, times, chosen):
    """Eight rows keep five tokens, which pays at their usual 11 seconds and not at 40."""
    timings = Timings(lambda rows: 3 + rows, starts_slowly=starts_slowly)
    for rows, seconds in [(64, 67), (1, 4), *((8, seconds) for seconds in times)]:
        timings.record(rows, seconds)
    assert max({1: 1, 8: 5}.items(), key=lambda pair: pair[1] / timings(pair[0]))[0] == chosen


def test_the_successor_table_mixes_contexts_and_prefers_the_longest():
    def learn(context, *tokens):
        row = np.array([[*tokens, *range(100, 100 + SUCCESSORS - len(tokens))]])
        chances = np.array([[1 / len(tokens)] * len(tokens) + [0] * (SUCCESSORS - len(tokens))])
        table.learn(np.array([context]), row, chances.astype(np.float32))

    def predict(*context):
        tokens, chances = table.predict(np.array([context]))
        pairs = sorted(zip(chances[0].tolist(), tokens[0].tolist(), strict=True), reverse=True)
        assert sum(chances[0]) < 1
        return [token for chance, token in pairs if chance]

    table = SuccessorTable()
    learn((1, 2, 3), 7)
    learn((5, 6, 3), 8)
    learn((4, 6, 3), 8)
    assert predict(1, 2, 3) == [7, 8]
    assert predict(9, 9, 3) == predict(5, 6, 3) == [8, 7]
    assert predict(1, 2, 4) == []


def test_a_row_of_a_tree_is_learnt_under_its_own_ancestors():
    """The target here always expects the sum of a row's last three tokens."""
    sampler, parents = Sampler(Sampling(), [1, 2, 4, 14]), [-1, -1, 1, 0]
    tokens, sums = [4, 10, 20, 30, 40], torch.tensor([7, 16, 26, 54, 54])
    logits = 30.0 * torch.nn.functional.one_hot(torch.cat([torch.zeros(40).long(), sums]), 99)
    segment = ObservedSegment(sampler, 40, 2, tokens, parents, kept=[0])
    drafter = SuccessorDrafter(most_rows=8)
    drafter.observe(Observation([segment], lambda at, n: logits[at : at + n], {}, True))
    texts = [[1, 2, 4], [2, 4, 10], [2, 4, 20], [4, 20, 30], [4, 10, 40]]
    requests = [DraftRequest(Sampler(Sampling(), text), 1, 1) for text in texts]
    for text, tree in zip(texts, drafter.propose(requests, TreeShape(5, 1)), strict=True):
        assert (tree.tokens[1:], tree.chances[1] > 0.9) == ([sum(text)], True)
