"""The reader for PDF. A page is read from its text, and by OCR where it shows text as a picture."""

import bisect
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

import pypdfium2 as pdfium

from noria.base.errors import NoriaError, warn
from noria.base.ranges import range_names
from noria.workflows.documents.readers import inline
from noria.workflows.documents.readers.attachments import Attachment, Item
from noria.workflows.documents.readers.layout.flow import page_runs
from noria.workflows.documents.readers.layout.page import Box, Page, Word
from noria.workflows.documents.readers.mail import attached
from noria.workflows.documents.readers.ocr import PAGE_PIXELS, Ocr
from noria.workflows.documents.readers.pdf_objects import (
    Comment,
    Content,
    form_fields,
    take_comments,
)

_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_UNMAPPED = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
"""What a font gives that does not say which letters it draws."""
_LEAST_PICTURE_SHARE = 0.08
"""Pictures that cover less of a page are taken for logos and signatures."""
_MOST_STAMP_SHARE = 0.15
"""Text that covers more of a picture is the page's own, and the picture is its background."""
_LEAST_OUTLINES = 200
"""With this many paths and fewer characters, a page's text has been turned into outlines."""


def read_pdf(data: bytes, ocr: Ocr) -> Iterator[Item]:
    """The text of a PDF with its forms and comments, and then the files that it embeds."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise NoriaError("it is encrypted. Save a copy without a password.") from None
        raise NoriaError("it is damaged, or is not a PDF. Get another copy.") from None
    with closing(document):
        yield from page_runs(_pages(document, ocr))
        yield from _embedded_files(document)


def name_pages(numbers: Sequence[int]) -> str:
    """Page numbers for a message, such as `pages 1-3, 7`."""
    listed = ", ".join(range_names(numbers))
    return f"pages {listed}" if numbers[1:] else f"page {listed}"


def _pages(document: Any, ocr: Ocr) -> Iterator[Page]:
    damaged, illegible, has_text = [], [], False
    for number in range(1, len(document) + 1):
        try:
            page, is_legible = _read_page(document, number, ocr)
        except pdfium.PdfiumError:
            damaged.append(number)
            continue
        if not is_legible:
            illegible.append(number)
        has_text |= bool(page.words)
        yield page
    if damaged:
        warn(f"there is damage on {name_pages(damaged)}. Get another copy.")
    if illegible:
        warn(f"OCR found no text on {name_pages(illegible)}. If there is any, scan it again.")
    if not (has_text or damaged or illegible):
        raise NoriaError("its pages are blank, or damaged. Get another copy.")


def _read_page(document: Any, number: int, ocr: Ocr) -> tuple[Page, bool]:
    """A page, and False if it is a scan in which nothing could be read."""
    with closing(document[number - 1]) as original:
        comments, fields = take_comments(original), list(form_fields(original))
        # What was typed into a form lies in annotations, until they are drawn on the page.
        pdfium.raw.FPDFPage_Flatten(original, pdfium.raw.FLAT_NORMALDISPLAY)
    with closing(document[number - 1]) as flattened:
        content = Content(flattened, number)
        page, is_legible = content.page, True
        _mark_struck_words(page)
        for field in fields:
            _align_with_label(content.box(field), page)
        text = "".join(word.text for word in page.words)
        is_garbled = 4 * len(_UNMAPPED.findall(text)) > len(text)
        is_outlined = content.path_count > max(len(text), _LEAST_OUTLINES if text else 0)
        pictured = _pictured_share(page, [content.box(each) for each in content.pictures])
        if is_garbled or is_outlined or pictured > (_LEAST_PICTURE_SHARE if text else 0):
            scale = PAGE_PIXELS / max(page.width, page.height)
            seen = ocr.read(content.render(scale), scale, number, len(document))
            is_legible = bool(seen.words) or (pictured < 0.5 and not is_garbled)
            page = seen if is_garbled or not text else _combined(page, seen)
        for comment in comments:
            _anchor(comment, content.box(comment.box), page)
    return page, is_legible


def _pictured_share(page: Page, pictures: Sequence[Box]) -> float:
    """How much of a page is covered by pictures that have no text layer."""
    if not pictures or any(word.is_ocr for word in page.words):
        return 0
    covered = sum(picture.area for picture in pictures)
    over = (
        word
        for word in page.words
        if not word.is_turned and any(p.holds(word.box) for p in pictures)
    )
    is_background = sum(word.box.area for word in over) > _MOST_STAMP_SHARE * covered
    return 0 if is_background else covered / max(page.width * page.height, 1)


def _combined(typed: Page, seen: Page) -> Page:
    """The typed words, which are exact, with what only OCR found."""
    if seen.is_moved:  # The positions cannot be compared, and OCR has seen the typed words too.
        return seen
    upright = [word for word in typed.words if not word.is_turned]
    new = [
        word
        for word in seen.words
        if not any(each.box.holds(word.box) or word.box.holds(each.box) for each in upright)
    ]
    if new:
        typed.words, typed.rules = typed.words + new, seen.rules
    return typed


def _align_with_label(field: Box, page: Page) -> None:
    """Put a line that was typed into a form on the baseline of the label to its left."""
    typed = [word for word in page.words if field.holds(word.box)]
    beside = field._replace(left=0, right=field.left)
    labels = [word for word in page.words if beside.holds(word.box)]
    if labels and len({round(word.baseline) for word in typed}) == 1:
        baseline = max(labels, key=lambda word: word.box.right).baseline
        for word in typed:
            word.baseline = baseline


def _mark_struck_words(page: Page) -> None:
    """A comparison of two drafts shows a deletion as a line through the text."""
    rules = sorted((rule for rule in page.rules if rule.top == rule.bottom), key=lambda r: r.top)
    levels, strikes = [rule.top for rule in rules], set()
    words = []
    for word in page.words:
        low, high = (
            bisect.bisect(levels, word.baseline - share * word.size) for share in (0.5, 0.15)
        )
        over = [
            rule
            for rule in rules[low:high]
            if rule.left < word.box.right and word.box.left < rule.right
        ]
        words += _split_at_strike(word, over) if over and not word.is_turned else [word]
        strikes.update(over)
    page.words, page.rules = words, [rule for rule in page.rules if rule not in strikes]


def _split_at_strike(word: Word, rules: Sequence[Box]) -> list[Word]:
    """The struck and the standing parts of a word, as in a deleted 500 that touches its 700."""
    edges = word.edges or [word.box.left, word.box.right]
    centres = [(left + right) / 2 for left, right in pairwise(edges)]
    parts, start = [], 0
    for is_struck, group in groupby(centres, lambda x: any(r.left <= x <= r.right for r in rules)):
        end = start + len(list(group))
        part = replace(word, text=word.text[start:end] if word.edges else word.text)
        part.box = word.box._replace(left=edges[start], right=edges[end])
        part.change = inline.STRUCK if is_struck else ""
        parts.append(part)
        start = end
    return parts


def _anchor(comment: Comment, box: Box, page: Page) -> None:
    """Attach a comment to the nearest word, which is most often in the line beside it."""
    upright = [word for word in page.words if not word.is_turned]
    if not upright:
        page.words.append(Word(comment.text.strip(), box, box.top, 10))
        return
    nearest = min(upright, key=lambda w: 20 * abs(w.box.top - box.top) + abs(w.box.left - box.left))
    nearest.notes += comment.text


def _embedded_files(document: Any) -> Iterator[Attachment]:
    for index in range(document.count_attachments()):
        file = document.get_attachment(index)
        try:
            yield attached(file.get_name(), "", bytes(file.get_data()), is_inline=False)
        except pdfium.PdfiumError:
            warn("a file that it embeds is damaged. Get another copy.")
