"""The lexicon and the chat template in a GGUF's `tokenizer.*` keys."""

import hashlib
from dataclasses import replace
from typing import Any

from noria.base.errors import NoriaError
from noria.formats.reading import damaged
from noria.formats.vocabulary import GgufVocabulary
from noria.text.lexicon import Kind, Lexicon, with_controls
from noria.text.rules import OVERRIDE_HINT, RULES, Rule, chosen_rule

NAMED_KEYS = (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
"""A token's name in a lexicon, and in GGUF's `tokenizer.ggml.*_token_id`."""

_LLAMA3_TEXT_TOKENS = 128_000
_LLAMA3_DIGEST = "8dd8b994f25dc533e90df9906b38f5729193ae5b07a383cb23058e0e0960dc10"


def read_lexicon(vocabulary: GgufVocabulary, override: str | None) -> Lexicon:
    model = _value(vocabulary, "ggml.model", str)
    if model not in ("gpt2", "llama"):
        found = f"a tokenizer of the kind {model[:40]!r}" if model else "no tokenizer"
        raise NoriaError(
            f"{vocabulary.source} has {found}. Use a model with a byte-level BPE (gpt2) or "
            "SentencePiece (llama) tokenizer."
        )
    spellings = _array(vocabulary, "ggml.tokens", str)
    if not spellings:
        raise damaged(vocabulary.source, "its tokenizer has no tokens")
    ids = {
        name: token
        for name, key in (*NAMED_KEYS, ("eot", "eot"), ("eom", "eom"))
        if (token := _token(vocabulary, key, len(spellings))) is not None
    }
    byte_level = model == "gpt2"
    rule = chosen_rule(override, byte_level) if override is not None else None
    if byte_level:
        rule = rule or _declared_rule(vocabulary, spellings)
    else:
        ids = dict(zip(("unk", "bos", "eos"), range(len(spellings)), strict=False)) | ids
    adds_bos = _value(vocabulary, "ggml.add_bos_token", bool, rule.adds_bos if rule else True)
    lexicon = Lexicon(
        vocabulary.source,
        spellings,
        _kinds(vocabulary, spellings),
        byte_level,
        joining=(
            rule.merges(_array(vocabulary, "ggml.merges", str))
            if rule
            else _array(vocabulary, "ggml.scores", float, len(spellings))
        ),
        named={name: ids[name] for name, _ in NAMED_KEYS if name in ids},
        declared_ends=frozenset(ids[name] for name in ("eos", "eot", "eom") if name in ids),
        adds_bos=adds_bos and "bos" in ids,
    )
    if byte_level:
        return lexicon
    prefixed = _value(vocabulary, "ggml.add_space_prefix", bool, True)
    return replace(
        lexicon, space_prefix="always" if prefixed else "never", strips_right=_phi3_strips(lexicon)
    )


def read_template(vocabulary: GgufVocabulary, name: str) -> str | None:
    key = "chat_template" if name == "default" else f"chat_template.{name}"
    template: str | None = _value(vocabulary, key, str)
    return template


def _declared_rule(vocabulary: GgufVocabulary, spellings: list[str]) -> Rule:
    name = _value(vocabulary, "ggml.pre", str)
    if name in RULES:
        return RULES[name]
    if name not in (None, "", "default"):
        raise NoriaError(
            f"{vocabulary.source} splits text by the rule {name[:40]!r}, which noria does not "
            f"know. {OVERRIDE_HINT}"
        )
    # Early Llama 3 files, Ollama's among them, name no rule. The exact tokens identify them.
    text = "\n".join(spellings[:_LLAMA3_TEXT_TOKENS]).encode(errors="replace")
    if hashlib.sha256(text).hexdigest() == _LLAMA3_DIGEST:
        return RULES["llama-bpe"]
    raise NoriaError(
        f"{vocabulary.source} does not say how to split text (tokenizer.ggml.pre). {OVERRIDE_HINT}"
    )


def _kinds(vocabulary: GgufVocabulary, spellings: list[str]) -> list[Kind]:
    by_number = {kind.value: kind for kind in Kind}
    numbers = _array(vocabulary, "ggml.token_type", int, len(spellings))
    if not by_number.keys() >= set(numbers):
        raise damaged(vocabulary.source, "tokenizer.ggml.token_type holds an unknown type")
    return with_controls(spellings, [by_number[number] for number in numbers])


def _phi3_strips(lexicon: Lexicon) -> frozenset[int]:
    """Phi-3's turn markers swallow the white space after them, and GGUF has no key for that."""
    controls = lexicon.tokens_of(Kind.CONTROL, Kind.ADDED)
    if not controls.keys() >= {"<|placeholder1|>", "<|assistant|>", "<|end|>"}:
        return frozenset()
    return frozenset(i for text, i in controls.items() if text not in ("<s>", "<|endoftext|>"))


def _token(vocabulary: GgufVocabulary, name: str, size: int) -> int | None:
    token: int | None = _value(vocabulary, f"ggml.{name}_token_id", int)
    if token is None or token in (-1, 0xFFFF_FFFF):  # how converters write "none"
        return None
    if not 0 <= token < size:
        raise damaged(vocabulary.source, f"its {name} token is {token}, and it has {size} tokens")
    return token


def _value(vocabulary: GgufVocabulary, key: str, kind: type, default: object = None) -> Any:
    value = vocabulary.metadata.get(f"tokenizer.{key}", default)
    if value is not None and type(value) is not kind:
        raise damaged(vocabulary.source, f"tokenizer.{key} is not of the type {kind.__name__}")
    return value


def _array(vocabulary: GgufVocabulary, key: str, kind: type, size: int | None = None) -> list[Any]:
    values: list[Any] | None = _value(vocabulary, key, list)
    if values is None:
        raise damaged(vocabulary.source, f"tokenizer.{key} is missing")
    if not set(map(type, values)) <= {kind}:
        raise damaged(vocabulary.source, f"tokenizer.{key} is not a list of {kind.__name__}")
    if size not in (None, len(values)):
        raise damaged(vocabulary.source, f"tokenizer.{key} has {len(values)} items, not {size}")
    return values
