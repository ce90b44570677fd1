"""The text of a PDF, page by page, as PDFium sees it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from typing import Any

import pypdfium2 as pdfium

from noria.base.errors import NoriaError, warn
from noria.workflows.documents.passages import Run

_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_HYPHEN = re.compile("[\x02\ufffe]")
"""PDFium's marks for a hyphen at the end of a line."""
_UNMAPPED = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
"""What a font gives that does not say which letters it draws."""
_MOST_STAMP = 40
"""Scanners add a page number or their own name, in up to this many characters."""
_REMEDY = "Add a text layer with an OCR program, such as ocrmypdf."


def read_pdf(data: bytes) -> Iterator[Run]:
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise NoriaError("it is encrypted. Save a copy without a password.") from None
        raise NoriaError("it is damaged, or is not a PDF. Get another copy.") from None
    scanned, damaged, has_text = [], [], False
    with closing(document):
        for number in range(1, len(document) + 1):
            try:
                text = _page_text(_flattened(document, number - 1))
            except pdfium.PdfiumError:
                damaged.append(number)
                continue
            if text is None:
                scanned.append(number)
            elif text:
                has_text = True
                yield Run(text, page=number)
    if damaged:
        warn(f"there is damage on {_pages(damaged)}. Get another copy.")
    if scanned:
        warn(f"there is no text to read on {_pages(scanned)}, as in a scan. {_REMEDY}")
    if not (has_text or damaged or scanned):
        raise NoriaError("its pages are blank, or damaged. Get another copy.")


def _flattened(document: Any, index: int) -> Any:
    """What was typed into a form or over a page lies in annotations, until they are drawn on it."""
    with closing(document[index]) as page:
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
    return document[index]


def _page_text(page: Any) -> str | None:
    """None where the page shows something, but not as text."""
    with closing(page), closing(page.get_textpage()) as text_page:
        text = _HYPHEN.sub("", text_page.get_text_range()).replace("\r\n", "\n").strip()
        if not text:
            return None if next(page.get_objects(), None) else ""
        is_garbled = 4 * len(_UNMAPPED.findall(text)) > len(text)
        return None if is_garbled or (len(text) <= _MOST_STAMP and _is_picture(page)) else text


def _is_picture(page: Any) -> bool:
    images = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
    bounds = (image.get_bounds() for image in images)
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in bounds)
    return bool(area > page.get_width() * page.get_height() / 2)


def _pages(numbers: Sequence[int]) -> str:
    """Such as `pages 1-3, 7`."""
    spans = [
        [number for _, number in group]
        for _, group in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    listed = ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    return f"pages {listed}" if numbers[1:] else f"page {listed}"
