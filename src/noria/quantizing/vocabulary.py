"""A folder's tokenizer and chat template as a GGUF's `tokenizer.*` keys."""

import unicodedata
from dataclasses import replace
from typing import Any

from noria.base.errors import NoriaError, warn
from noria.formats.vocabulary import Vocabulary
from noria.text.from_gguf import NAMED_KEYS
from noria.text.lexicon import SPACE, Kind, Lexicon, Merges, padding_spelling
from noria.text.ranked import RankedEncoder, merge_pairs, pipeline
from noria.text.reading import read_lexicon, read_template
from noria.text.rules import RULES
from noria.text.sentencepiece_file import read_pieces

_PROBE = (
    "It's DON'T we'Ll camelCase HTTPServer x1 12 1234567 3.14  9 ½² a/b;\n/c ...\r\n\n  \tend  "
    "(é e\u0301 ﬁ) привет Мир 你好，世界 こんにちは नमस्ते 🦙🦙 $5+<a>_b \xa0 \n"
)
"""Text that the known rules all cut differently, and that others are likely to as well."""

_NEVER_JOINED = -1e9


def vocabulary_keys(vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    """`size` is the number of the embedding's rows: a GGUF lists exactly that many tokens."""
    lexicon = read_lexicon(vocabulary)
    if Kind.NORMAL in lexicon.kinds[size:]:
        raise NoriaError(
            f"{lexicon.source} has {len(lexicon.kinds):,} tokens and weights for only {size:,}. "
            "Put the model's own tokenizer in its folder."
        )
    if isinstance(lexicon.joining, Merges):
        RankedEncoder(lexicon, lexicon.joining)  # fails on merges that name no token
    padding = range(len(lexicon.kinds), size)
    spellings = [*lexicon.spellings[:size], *map(padding_spelling, padding)]
    kinds = [*lexicon.kinds[:size], *[Kind.UNUSED] * len(padding)]
    keys: dict[str, Any]
    if lexicon.byte_level:
        assert isinstance(lexicon.joining, Merges)
        merges = [" ".join(pair) for pair in merge_pairs(lexicon.joining)]
        keys = {"model": "gpt2", "pre": _rule_name(lexicon, lexicon.joining), "merges": merges}
    else:
        scores = _scores(lexicon)
        # llama.cpp matches and prints an added token exactly as it is spelled.
        spellings = [
            spelling.replace(SPACE, " ") if kind is Kind.ADDED else spelling
            for spelling, kind in zip(spellings, kinds, strict=True)
        ]
        keys = {
            "model": "llama",
            "pre": "default",
            "scores": [*scores[:size], *[_NEVER_JOINED] * len(padding)],
            "add_space_prefix": lexicon.space_prefix != "never",
        }
    keys |= {"tokens": spellings, "token_type": list(map(int, kinds))}
    keys |= {f"{name}_token_id": i for name, i in _named_tokens(lexicon).items() if i < size}
    keys["add_bos_token"] = lexicon.adds_bos
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    if template := read_template(vocabulary):
        keys["tokenizer.chat_template"] = template
    if template := read_template(vocabulary, "tool_use"):
        keys["tokenizer.chat_template.tool_use"] = template
    return keys


def _named_tokens(lexicon: Lexicon) -> dict[str, int]:
    named = {key: lexicon.named[name] for name, key in NAMED_KEYS if name in lexicon.named}
    if lexicon.declared_ends:
        named.setdefault("eos", min(lexicon.declared_ends))
    known_by_spelling = replace(lexicon, declared_ends=frozenset()).end_tokens()
    others = sorted(lexicon.declared_ends - known_by_spelling - {named.get("eos")})
    if lost := others[2:]:
        warn(f"A GGUF names at most three end tokens, so {lost} will not end an answer.")
    return named | dict(zip(("eot", "eom"), others, strict=False))


def _rule_name(lexicon: Lexicon, merges: Merges) -> str:
    """One rule has many spellings in `tokenizer.json`, so it is recognised by what it does."""
    text, words = _behaviour(merges)
    fitting = [name for name, rule in RULES.items() if _behaviour(rule.merges(()))[1] == words]
    if not fitting or text not in (_PROBE, unicodedata.normalize("NFC", _PROBE)):
        raise NoriaError(
            f"{lexicon.source} splits text by a rule that noria cannot name in a GGUF. "
            "Convert it with llama.cpp's convert_hf_to_gguf.py, and quantise that file."
        )
    return min(fitting, key=lambda name: RULES[name].whole_words != merges.whole_words)


def _behaviour(merges: Merges) -> tuple[str, list[str]]:
    steps = pipeline(merges.normalizer, merges.pre_tokenizer)
    text = steps.normalizer.normalize_str(_PROBE) if merges.normalizer else _PROBE
    return text, [word for word, _ in steps.pre_tokenizer.pre_tokenize_str(_PROBE)]


def _scores(lexicon: Lexicon) -> list[float]:
    """SentencePiece's own where the folder has them; otherwise an earlier merge scores higher."""
    if not isinstance(lexicon.joining, Merges):
        return list(lexicon.joining)
    scores: dict[str, float] = {}
    for rank, pair in enumerate(merge_pairs(lexicon.joining)):
        scores.setdefault("".join(pair), -float(rank))
    if (path := lexicon.source / "tokenizer.model").is_file():
        pieces = read_pieces(path)
        if scores.keys() <= set(pieces.spellings):
            scores = dict(zip(pieces.spellings, pieces.scores, strict=True))
    return [scores.get(spelling, _NEVER_JOINED) for spelling in lexicon.spellings]
