import random

import numpy as np
import pytest

from noria.workflows.documents.passages import Passage
from noria.workflows.documents.ranking import best_first, by_meaning, by_words, joined

TEXTS = [
    "租客每月支付房租，押金为两个月。",
    "黄金的价格很高，不要抵押房子。",
    "我家的猫叫小白。",
    "这份文件是一份劳动合\n同的副本。",
    "The tenants are running a café.",
    "Error E-4021 means that the pump is dry.",
    "Room 4021 is in wing E of the house.",
    "NEAR and NOT are operators; terms: is a column.",
    "Ｄｅｂｉａｎ的内核",
    "किताब मेज़ पर है",
    "서울에서 만나요",
]


@pytest.fixture
def first(index):
    index.add_document(b"digest", [Passage(text) for text in TEXTS], "")
    return lambda question: [TEXTS[key - 1] for key in best_first(by_words(index, question))][:1]


def test_words_are_found_in_scripts_with_and_without_spaces(first):
    expected = {
        "押金": 0, "押金是多少？": 0, "猫": 2, "合同": 3, "run CAFE tenant": 4, "e-4021": 5,
        "NOT": 7, 'NEAR("x" terms:*': 7, "debian": 8, "किताब": 9, "서울": 10,
    }  # fmt: skip
    assert {words: first(words) for words in expected} == {
        words: [TEXTS[number]] for words, number in expected.items()
    }
    assert first("pum*") == first('"') == first("?!") == []


def test_no_question_is_a_syntax_error(first):
    rng, pieces = (
        random.Random(0),
        [*"\"'*^:()+-{}, \0\u0301合", "AND", "OR", "NOT", "NEAR", "terms"],
    )
    for _ in range(300):
        noise = rng.choices([*pieces, *map(chr, rng.sample(range(0xD800), 9))], k=12)
        assert first(f"{''.join(noise)} pump")


def test_an_exact_match_outweighs_meaning_and_a_chance_match_does_not(index, first):
    vectors = np.zeros((len(TEXTS), 2), np.float32)
    vectors[:, 0] = 0.5
    vectors[0, 0], vectors[5, 0] = 0.9, 0.7
    index.add_vectors(b"model", range(1, len(TEXTS) + 1), vectors)
    meaning = by_meaning(index, b"model", np.array([1, 0], np.float32))

    def winner(question):
        return best_first(joined(by_words(index, question), meaning))[0] - 1

    assert winner("E-4021") == 5
    assert first("how large a deposit must somebody pay for one pump") == [TEXTS[5]]
    assert winner("how large a deposit must somebody pay for one pump") == 0
