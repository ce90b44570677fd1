"""From a document's text to passages that are small enough to search for and to quote."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MOST_BYTES = 1000
"""Of UTF-8, which comes to about as many tokens in Chinese as in English."""
MOST_HEADING = 200
"""In characters. A longer heading is a paragraph in a heading's style."""

_CUTS = [
    re.compile(pattern.encode())
    for pattern in (r"\n\s*\n", r"[.?!]\s|。|？|！", r"\n", r"；|，|、|\s")
]
"""Where a passage may end, best first."""
_COLOUR = r"\x1b\[[0-9;]*[mK]"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Run(NamedTuple):
    """A piece of text that lies on one page or line. It ends with the space that follows it."""

    text: str
    page: int | None = None
    line: int | None = None
    is_heading: bool = False


class Passage(NamedTuple):
    text: str
    heading: str = ""
    page: int | None = None
    line: int | None = None
    """In a Word file, paragraphs are counted."""
    last_line: int | None = None

    @property
    def headed(self) -> str:
        """The text with its heading, which a section's later passages would otherwise lack."""
        is_headed = self.heading in " ".join(self.text.split())
        return self.text if is_headed else f"{self.heading}\n{self.text}"


def split(runs: Iterable[Run]) -> Iterator[Passage]:
    """Every visible character is in one passage. None crosses a page's end or a heading."""
    for section in _sections(run._replace(text=_plain(run.text)) for run in runs):
        heading = " ".join("".join(run.text for run in section if run.is_heading).split())
        heading = heading if len(heading) <= MOST_HEADING else ""
        pieces = [run.text.encode() for run in section]
        data, ends = b"".join(pieces), list(itertools.accumulate(map(len, pieces)))
        for start, end in _spans(data):
            first, last = (section[bisect.bisect(ends, at)] for at in (start, end - 1))
            yield Passage(data[start:end].decode(), heading, first.page, first.line, last.line)


def _plain(text: str) -> str:
    return _CONTROLS.sub(" ", re.sub(_COLOUR, "", text))


def _sections(runs: Iterable[Run]) -> Iterator[Sequence[Run]]:
    """Headings with nothing between them begin one section together."""
    section: list[Run] = []
    has_body = False
    for run in runs:
        if section and (run.page != section[0].page or (run.is_heading and has_body)):
            yield section
            section, has_body = [], False
        section.append(run)
        has_body |= not run.is_heading and bool(run.text.strip())
    yield section


def _spans(data: bytes) -> Iterator[tuple[int, int]]:
    start = 0
    while start < len(data):
        end = _cut(data, start)
        text = data[start:end].decode()
        if visible := text.strip():
            first = start + len(text.encode()) - len(text.lstrip().encode())
            yield first, first + len(visible.encode())
        start = end


def _cut(data: bytes, start: int) -> int:
    if len(data) - start <= MOST_BYTES:
        return len(data)
    # A scrap at a section's end would match nothing, so a quarter is always left for it.
    end = min(start + MOST_BYTES, len(data) - MOST_BYTES // 4)
    for pattern in _CUTS:
        if found := list(pattern.finditer(data, start + MOST_BYTES // 2, end)):
            return found[-1].end()
    while data[end] & 0xC0 == 0x80:  # inside a character
        end -= 1
    return end
