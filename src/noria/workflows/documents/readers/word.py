"""The text of a Word file, with tracked changes accepted.

A .docx holds no pages, only what a program lays out on them, so its paragraphs are counted.
python-docx opens the package. Its own `text` would miss insertions, fields, boxes and notes.
"""

import io
import zipfile
from collections.abc import Iterator
from typing import Any

import docx
from docx.document import Document
from docx.oxml.ns import qn
from docx.oxml.parser import parse_xml

from noria.base.errors import NoriaError, warn
from noria.base.units import format_size
from noria.workflows.documents import limits
from noria.workflows.documents.passages import Run

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_MATH_TEXT, _TEXT, _PARAGRAPH, _ROW, _CELL = map(qn, ("m:t", "w:t", "w:p", "w:tr", "w:tc"))
_SIGNS = {qn("w:tab"): "\t", qn("w:br"): "\n", qn("w:cr"): "\n", qn("w:noBreakHyphen"): "-"}
_UNSEEN = {
    *map(qn, ("w:del", "w:moveFrom", "w:pPr")),
    "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback",  # a second copy
}
_NOTES = ("footnote", "endnote", "comment")


def read_word(data: bytes) -> Iterator[Run]:
    document = _open(data)
    headings, notes = _heading_styles(document), _notes(document)
    for number, block in enumerate(_blocks(document.element.body), 1):
        style = block.find(f"{qn('w:pPr')}/{qn('w:pStyle')}")
        is_heading = style is not None and style.get(qn("w:val")) in headings
        yield Run(f"{_text(block, notes).strip()}\n\n", line=number, is_heading=is_heading)
    if document.element.find(f".//{qn('w:altChunk')}") is not None:
        warn("it embeds a document, which is not read. Open it in Word, and save it again.")
    margins = (part for kind in ("header", "footer") for part in _parts(document, kind))
    if texts := dict.fromkeys(text for part in margins if (text := _text(part, {}).strip())):
        yield Run("Headers and footers\n\n", line=1, is_heading=True)
        yield Run("\n\n".join(texts), line=1)


def _open(data: bytes) -> Document:
    if data.startswith(_COMPOUND_FILE):
        raise NoriaError(
            "it is encrypted, or in the format of Word 97. Save it as .docx, without a password."
        )
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # zipfile gives no more of a member than the size that it claims.
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > limits.UNPACKED_BYTES:
            raise NoriaError(
                f"it unpacks to {format_size(unpacked)}, and the limit is "
                f"{format_size(limits.UNPACKED_BYTES)}. Split it."
            )
        return docx.Document(io.BytesIO(data))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise NoriaError(
            "it is damaged, or is not a Word document. Open it, and save it as .docx."
        ) from None


def _heading_styles(document: Document) -> set[str]:
    """A style's id is translated, but its name is always English."""
    styles = ((style.style_id, (style.name or "").lower()) for style in document.styles)
    return {key for key, name in styles if name == "title" or name.startswith("heading ")}


def _parts(document: Document, kind: str) -> Iterator[Any]:
    for relation in document.part.rels.values():
        if relation.reltype.endswith(f"/{kind}") and not relation.is_external:
            yield parse_xml(relation.target_part.blob)


def _notes(document: Document) -> dict[tuple[str, str], str]:
    """By the tag and id that refer to them."""
    return {
        (qn(f"w:{kind}Reference"), note.get(qn("w:id"))): f" ({kind}: {_text(note, {}).strip()})"
        for kind in _NOTES
        for part in _parts(document, f"{kind}s")
        for note in part
    }


def _blocks(element: Any) -> Iterator[Any]:
    """Paragraphs, and the rows of tables."""
    for child in element:
        if child.tag in (_PARAGRAPH, _ROW):
            yield child
        elif child.tag not in _UNSEEN:
            yield from _blocks(child)


def _text(element: Any, notes: dict[tuple[str, str], str]) -> str:
    if element.tag in (_TEXT, _MATH_TEXT):
        return element.text or ""
    if element.tag in _UNSEEN:
        return ""
    inner = "".join(_text(child, notes) for child in element)
    if element.tag == _CELL:
        return f"{' '.join(inner.split())} | "
    if element.tag in (_PARAGRAPH, _ROW):
        return f"\n{inner.removesuffix(' | ')}\n"
    return _SIGNS.get(element.tag) or notes.get((element.tag, element.get(qn("w:id")))) or inner
