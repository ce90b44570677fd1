"""The words of a passage or a question, for SQLite's full-text search.

SQLite splits at spaces and punctuation, so a Chinese sentence would be one word, and its trigram
tokenizer cannot find words of two characters. Scripts without spaces are therefore indexed as
single characters and as overlapping pairs.
"""

import re
import unicodedata
from itertools import groupby, pairwise

_UNSPACED = (
    "\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece"  # Thai, Lao
    "\u1000-\u103f\u1780-\u17d3"  # Burmese, Khmer
    "\u3005\u3007\u3041-\u30fa\u30fc-\u30ff"  # kana
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
    "\uac00-\ud7a3"  # Hangul, which joins particles to its words
)
_RUN = re.compile(rf"[{_UNSPACED}]+(?:(?:[ \t]*+\n[ \t]*+| )[{_UNSPACED}]+)*")
"""A line may end in the middle of a word, and HTML makes a space of that."""


def indexed(text: str) -> str:
    """The text as the full-text table is given it."""
    return _RUN.sub(_pieces, unicodedata.normalize("NFKC", text).casefold())


def phrases(question: str) -> list[str]:
    """One FTS5 query for each word, and for each compound such as `apt-get` or `4.2.1`.

    They hold only letters, marks, digits and spaces, in quotes, so nothing is an operator.
    """
    found = []
    for piece in indexed(question).split():
        words = ["".join(word) for is_word, word in groupby(piece, _is_in_word) if is_word]
        found += [*words, " ".join(words)]
    return [f'"{phrase}"' for phrase in dict.fromkeys(found) if phrase]


def _pieces(run: re.Match[str]) -> str:
    characters = "".join(run[0].split())
    return f" {' '.join([*characters, *map(''.join, pairwise(characters))])} "


def _is_in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"
