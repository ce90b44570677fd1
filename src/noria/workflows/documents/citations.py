"""A passage with the place where it can be checked."""

from pathlib import PurePath
from typing import Any, NamedTuple

from noria.workflows.documents.folder import shown
from noria.workflows.documents.passages import Passage
from noria.workflows.documents.readers.kinds import kind_of


class Citation(NamedTuple):
    file: str
    passage: Passage

    @property
    def place(self) -> str:
        passage, name = self.passage, shown(self.file)
        if passage.page:
            return f"{name}, page {passage.page}"
        unit = "paragraph" if kind_of(PurePath(self.file)) == "word" else "line"
        if passage.line == passage.last_line:
            return f"{name}, {unit} {passage.line}"
        return f"{name}, {unit}s {passage.line}-{passage.last_line}"

    def as_json(self) -> dict[str, Any]:
        passage = self.passage
        return {
            "file": self.file,
            "page": passage.page,
            "line": passage.line,
            "last_line": passage.last_line,
            "text": passage.text,
        }
