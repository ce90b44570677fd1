"""A model's files and its text, opened without reading any weight."""

import os
from functools import cached_property
from pathlib import Path

from noria.base.errors import NoriaError
from noria.base.options import Prompting
from noria.base.progress import Progress, silent
from noria.formats.sources import open_checkpoint
from noria.text.chat import ChatTemplate
from noria.text.tokenizer import Tokenizer


class Source:
    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer_rule: str | None = None,
        progress: Progress = silent,
        *,
        download: bool = True,
    ) -> None:
        self.checkpoint = open_checkpoint(model, progress=progress, download=download)
        self.tokenizer_rule = tokenizer_rule

    @property
    def file(self) -> Path:
        """One of the files that hold weights."""
        return self.checkpoint.tensors["token_embd.weight"].extents[0].path

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.vocabulary, self.tokenizer_rule)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.checkpoint.vocabulary, self.tokenizer)

    def encode(self, prompt: str, how: Prompting) -> list[int]:
        if not isinstance(prompt, str):
            raise TypeError(f"the prompt must be a str, not {type(prompt).__name__}")
        if how.raw:
            return self.checked(self.tokenizer.encode(prompt, special=how.special))
        system = [] if how.system is None else [{"role": "system", "content": how.system}]
        return self.checked(self.template.encode([*system, {"role": "user", "content": prompt}]))

    def checked(self, tokens: list[int]) -> list[int]:
        """Some tokenizers know tokens, such as an image's, for which the model has no row."""
        if max(tokens, default=0) >= self.checkpoint.config.vocabulary_size:
            raise NoriaError(f"the text needs token {max(tokens)}, which the model's weights lack.")
        return tokens
