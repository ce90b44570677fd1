"""The lexicon and the chat template in the files that transformers saves."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from noria.base.errors import NoriaError
from noria.base.units import MIB, format_size
from noria.formats import limits
from noria.formats.reading import damaged, read_bytes, refuse_impostor, whole_file
from noria.text.files import decode_text
from noria.text.lexicon import (
    SPACE,
    Kind,
    Lexicon,
    Merges,
    SpacePrefix,
    padding_spelling,
    with_controls,
)
from noria.text.rules import chosen_rule

_MAX_FILE_BYTES = 64 * MIB
_BYTE_SPELLING = re.compile(r"<0x[0-9A-F]{2}>")
_SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
"""What reading JSON of the wrong shape raises."""


def read_lexicon(folder: Path, override: str | None) -> Lexicon:
    if not (folder / "tokenizer.json").is_file():
        raise NoriaError(
            f"{folder} has no tokenizer.json. Copy it from the model's repository, or from the "
            "model that this one was trained from."
        )
    try:
        return _lexicon(folder, _json(folder / "tokenizer.json"), override)
    except _SHAPE_ERRORS as error:
        raise damaged(
            folder, f"its tokenizer files have an unexpected shape ({error!r:.100})"
        ) from error


def read_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return decode_text(_read(path), str(path))
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = _json(folder / name).get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next((e.get("template") for e in named if e.get("name") == "default"), None)
        if isinstance(template, str):
            return template
        if template is not None:
            raise damaged(folder / name, "its chat_template is not text")
    return None


def _lexicon(folder: Path, spec: Mapping[str, Any], override: str | None) -> Lexicon:
    model, settings = spec["model"], _json(folder / "tokenizer_config.json")
    steps = [*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
    byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if (
        model.get("type", "BPE") != "BPE"
        or not (byte_level or model.get("byte_fallback"))
        or model.get("continuing_subword_prefix")
        or model.get("end_of_word_suffix")
    ):
        raise NoriaError(
            f"{folder} has a kind of tokenizer that noria does not read. Use a model with "
            "byte-level BPE, or SentencePiece BPE with byte fallback."
        )
    added = {entry["id"]: entry for entry in spec.get("added_tokens") or ()}
    added |= {int(i): entry for i, entry in (settings.get("added_tokens_decoder") or {}).items()}
    spellings, kinds = _tokens(folder, model["vocab"], added, byte_level)
    named = _named(folder, settings, spellings)
    kinds = with_controls(spellings, kinds)
    for token in named.values():
        if kinds[token] is Kind.ADDED:
            kinds[token] = Kind.CONTROL
    first = _first_tokens(spec.get("post_processor"))
    if first:
        named["bos"] = spellings.index(first[0])
    own = (spec.get("normalizer"), spec.get("pre_tokenizer"), bool(model.get("ignore_merges")))
    return Lexicon(
        folder,
        spellings,
        kinds,
        byte_level,
        joining=(
            Merges(model["merges"], *own)
            if override is None
            else chosen_rule(override, byte_level).merges(model["merges"])
        ),
        named=named,
        declared_ends=_ends(folder, named, len(spellings)),
        adds_bos="bos" in named and bool(settings.get("add_bos_token") if first is None else first),
        space_prefix=_space_prefix(steps),
        strips_left=frozenset(i for i, entry in added.items() if entry.get("lstrip")),
        strips_right=frozenset(i for i, entry in added.items() if entry.get("rstrip")),
    )


def _tokens(
    folder: Path, vocab: Mapping[str, int], added: Mapping[int, Any], byte_level: bool
) -> tuple[list[str], list[Kind]]:
    by_id = {token: spelling for spelling, token in vocab.items()}
    by_id |= {token: entry["content"] for token, entry in added.items()}
    if not by_id or min(by_id) < 0 or max(by_id) >= limits.VOCABULARY:
        raise damaged(folder, f"its token ids are not between 0 and {limits.VOCABULARY}")
    ids = range(max(by_id) + 1)
    spellings = [by_id[i] if i in by_id else padding_spelling(i) for i in ids]
    kinds = [Kind.NORMAL if i in by_id else Kind.UNUSED for i in ids]
    if not set(map(type, spellings)) <= {str}:
        raise damaged(folder, "a token's spelling is not text")
    for token, entry in added.items():
        kinds[token] = Kind.CONTROL if entry.get("special") else Kind.ADDED
    if not byte_level:
        for spelling in filter(_BYTE_SPELLING.fullmatch, vocab):
            kinds[vocab[spelling]] = Kind.BYTE
    return spellings, kinds


def _named(folder: Path, settings: Mapping[str, Any], spellings: list[str]) -> dict[str, int]:
    settings = {**_json(folder / "special_tokens_map.json"), **settings}
    named = {}
    for name in ("bos", "eos", "unk", "pad"):
        entry = settings.get(f"{name}_token")
        spelling = entry["content"] if isinstance(entry, dict) else entry
        if spelling is not None and spelling in spellings:
            named[name] = spellings.index(spelling)
    return named


def _ends(folder: Path, named: Mapping[str, int], size: int) -> frozenset[int]:
    declared = _json(folder / "generation_config.json").get("eos_token_id")
    if declared is None:
        declared = _json(folder / "config.json").get("eos_token_id")
    listed = [named.get("eos"), *(declared if isinstance(declared, list) else [declared])]
    return frozenset(token for token in listed if isinstance(token, int) and 0 <= token < size)


def _first_tokens(post_processor: Any) -> list[str] | None:
    """What the post-processor puts before the text, or None if it has no say in that."""
    for step in _steps(post_processor):
        if step["type"] == "TemplateProcessing":
            first = step["single"][0].get("SpecialToken")
            return [first["id"]] if first else []
    return None


def _space_prefix(steps: list[Mapping[str, Any]]) -> SpacePrefix:
    for step in steps:
        if step["type"] == "Prepend" and step["prepend"] == SPACE:
            return "always"
        if step["type"] == "Metaspace" and step.get("add_prefix_space", True):
            scheme: SpacePrefix = step.get("prepend_scheme", "always")
            return scheme
    return "never"


def _steps(step: Any) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for inner in step.get(key, ()):
                yield from _steps(inner)
    elif step:
        yield step


def _json(path: Path) -> dict[str, Any]:
    """The object in the file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    data = _read(path)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        refuse_impostor(path, data[:64])
        raise damaged(path, "it is not valid JSON") from error
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    return value


def _read(path: Path) -> bytes:
    file = whole_file(path)
    if file.size > _MAX_FILE_BYTES:
        raise damaged(path, f"it is larger than {format_size(_MAX_FILE_BYTES)}")
    return read_bytes([file])
