"""Which files are documents, by their suffix."""

from pathlib import PurePath
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["text", "markdown", "html", "pdf", "word"]

_KINDS: dict[str, Kind] = {
    ".txt": "text",
    ".text": "text",
    ".rst": "text",
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".pdf": "pdf",
    ".docx": "word",
    ".doc": "word",  # It cannot be read, but its owner expects it to be, and should be told.
}
DESCRIPTION = ".txt, .rst, .md, .html, .pdf and .docx"


def kind_of(path: PurePath) -> Kind | None:
    return _KINDS.get(path.suffix.lower())
