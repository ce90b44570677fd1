"""Which passages answer a question: by their words, by their meaning, and by both."""

import math
from collections import defaultdict
from typing import TypeAlias

from noria.workflows.documents import terms
from noria.workflows.documents.index import Index, Vectors

Scores: TypeAlias = dict[int, float]
"""By a passage's key. Higher is better."""


def by_words(index: Index, question: str) -> Scores:
    """BM25, as a share of what a passage would score that had each of the question's words once.

    Words that no passage has count in that whole. So when the question is in another language,
    the few chance matches stay small, where ranks or a division by the best would inflate them.
    """
    scores: Scores = defaultdict(float)
    size, whole = index.size(), 0.0
    for phrase in terms.phrases(question):
        matches = index.matches(phrase)
        whole += math.log(1 + (size - len(matches) + 0.5) / (len(matches) + 0.5))
        for key, score in matches:
            scores[key] += score
    return {key: score / whole for key, score in scores.items()}


def by_meaning(index: Index, embedder: bytes, question: Vectors) -> Scores:
    """Cosines, stretched to run from 0 to 1, since each model has a narrow range of its own."""
    cosines: Scores = {}
    for keys, vectors in index.vectors(embedder):
        cosines.update(zip(keys, (vectors @ question).tolist(), strict=True))
    least, most = min(cosines.values()), max(cosines.values())
    return {key: (cosine - least) / (most - least or 1) for key, cosine in cosines.items()}


def joined(words: Scores, meaning: Scores) -> Scores:
    return {key: score + words.get(key, 0) for key, score in meaning.items()}


def best_first(scores: Scores) -> list[int]:
    return sorted(scores, key=lambda key: (-scores[key], key))
