import random

import pytest
from tokenizers import decoders

from noria.text.replies.detokenizer import Detokenizer, detokenize
from noria.text.tokenizers.tokenizer import Tokenizer


def streamed(tokenizer, tokens, stops=(), prompt=()):
    stream = Detokenizer(tokenizer, stops, prompt)
    return [*map(stream.push, tokens), stream.finish()], stream.stopped


@pytest.mark.hub
def test_text_ends_before_the_first_stop(tokenizer, texts):
    llama3, rng = tokenizer("llama-bpe"), random.Random(0)
    for text in texts:
        starts = [rng.randrange(len(text)) for _ in range(rng.randint(0, 3))]
        stops = [text[at : at + rng.randint(1, 6)] + rng.choice(["", "#"]) for at in starts]
        seen = ""
        for letter in text:
            seen += letter
            if hits := [stop for stop in stops if seen.endswith(stop)]:
                seen = seen.removesuffix(max(hits, key=len))
                break
        parts, stopped = streamed(llama3, llama3.encode(text), stops)
        assert ("".join(parts), stopped) == (seen, bool(hits))


def test_only_a_possible_stop_string_is_held_back(byte_vocabulary):
    each = Tokenizer(byte_vocabulary())
    parts, _ = streamed(each, each.encode("é aab a"), ["abc"])
    assert parts == ["", "é", " ", "", "a", "", "ab ", "", "a"]


def test_half_characters(byte_vocabulary):
    each = Tokenizer(byte_vocabulary())
    tokens = each.encode("a🦙")
    assert "".join(streamed(each, tokens[:3])[0]) == "a\ufffd"
    assert "".join(streamed(each, tokens[3:], prompt=tokens[:3])[0]) == "🦙"


@pytest.mark.hub
def test_sentencepieces_first_space(tokenizer):
    llama2 = tokenizer("llama-spm")
    bos, hello, world = llama2.encode("Hello world")
    assert "".join(streamed(llama2, [hello, world], prompt=[bos])[0]) == "Hello world"
    assert "".join(streamed(llama2, [world], prompt=[bos, hello])[0]) == " world"


def test_an_empty_stop_is_left_out(byte_vocabulary):
    tokenizer = Tokenizer(byte_vocabulary())
    assert Detokenizer(tokenizer, [""], []).push(tokenizer.encode("a")[-1]) == "a"


def test_whole_texts_are_those_of_the_tokenizers_library(byte_vocabulary):
    """Two ordinary tokens are not spelt in bytes, so runs with them cannot be converted at once."""
    tokens, rng = [*Tokenizer(byte_vocabulary()).vocabulary.tokens, "a b", "中é"], random.Random(0)
    types = [1] * 256 + [3, 3, 1, 1]
    each = Tokenizer(byte_vocabulary(changes={"ggml.tokens": tokens, "ggml.token_type": types}))
    for _ in range(200):
        ids = rng.choices([*range(256), *[256, 258, 259] * 10], k=rng.randrange(12))
        expected = decoders.ByteLevel().decode([tokens[token] for token in ids])
        assert detokenize(each, ids, special=True) == expected
