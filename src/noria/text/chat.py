"""A conversation as the token ids that its model was trained on.

Only the template may write a control token. Before it runs, each spelling of one in its own
strings gets a mark in front, and afterwards only marked spellings count. The marks are lone
surrogates, which no valid text holds, so no message can supply or assemble one.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

from noria.base.errors import NoriaError
from noria.formats.vocabulary import GgufVocabulary, Vocabulary
from noria.text.reading import read_template
from noria.text.sandbox import Sandbox, TemplateFailure
from noria.text.tokenizer import Tokenizer, check_unicode, longest_of

_WHOLE = "\ud800"
_BEFORE_ROLE = "\ud801"
"""Phi's templates write `'<|' + role + '|>'`. This mark can only start a role's token."""
_ROLE_TOKEN = re.compile(r"(\W+)(?:system|developer|user|assistant|tool|ipython)\W+")

_REMEDY = "Pass --raw to give the model your text as it is."


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        source = read_template(vocabulary)
        if not source:
            raise NoriaError(
                f"{vocabulary.source} has no chat template, so it may be a base model. {_REMEDY}"
            )
        self._tokenizer = tokenizer
        # Publishers of GGUFs take BOS out of templates, because llama.cpp adds it in any case.
        self._may_lack_bos = isinstance(vocabulary, GgufVocabulary)
        lexicon, controls = tokenizer.lexicon, tokenizer.controls
        self._named = {
            f"{name}_token": _WHOLE + lexicon.spellings[token]
            for name, token in lexicon.named.items()
        }
        roles = [match for match in map(_ROLE_TOKEN.fullmatch, controls) if match]
        any_control = longest_of(controls)
        self._marked = re.compile(
            f"{_WHOLE}({any_control})|{_BEFORE_ROLE}({longest_of(role[0] for role in roles)})"
        )
        role_start = rf"(?:{longest_of({role[1] for role in roles})})\Z"
        self._sandbox = Sandbox(source, [(_WHOLE, any_control), (_BEFORE_ROLE, role_start)])

    def encode(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of the conversation, up to where the assistant's answer starts."""
        if not messages:
            raise NoriaError("The conversation is empty. Give at least one message.")
        plain = [dict(message) for message in messages]
        _check(plain)
        settings = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            text = self._sandbox.render({"messages": plain, **settings, **self._named})
        except TemplateFailure as failure:
            reason = "".join(c if c.isprintable() else " " for c in _unmarked(str(failure)))
            raise NoriaError(
                f"The model's chat template failed: {reason.rstrip('. ')}. {_REMEDY}"
            ) from None
        ids = self._tokenizer.encode_parts(self._parts(text))
        if not ids:
            raise NoriaError(f"The model's chat template wrote nothing. {_REMEDY}")
        return self._tokenizer.with_bos(ids) if self._may_lack_bos else ids

    def close(self) -> None:
        """End the template's process now. It would otherwise end with this object."""
        self._sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _parts(self, text: str) -> Iterator[str | int]:
        start = 0
        for match in self._marked.finditer(text):
            yield _unmarked(text[start : match.start()])
            yield self._tokenizer.controls[match[1] or match[2]]
            start = match.end()
        yield _unmarked(text[start:])


def _unmarked(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "", text)


def _check(messages: Iterable[Mapping[str, str]]) -> None:
    for number, message in enumerate(messages, 1):
        for key in ("role", "content"):
            if not isinstance(message.get(key), str):
                raise NoriaError(f"Message {number} needs a {key!r} that is a string.")
        check_unicode(message["content"])
        check_unicode(json.dumps(message, ensure_ascii=False))
