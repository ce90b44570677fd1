"""Converts between a token's text in the vocabulary and the bytes that it stands for."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import groupby

from noria.formats.reading import damaged
from noria.text.markers import MARKERS
from noria.text.tokenizers.vocabulary import SPACE, TokenType, Vocabulary

# GPT-2 spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on.
_HIDDEN = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
BYTE_CHARACTERS = "".join(chr(0x100 + _HIDDEN.index(b) if b in _HIDDEN else b) for b in range(256))
_BYTE_OF = codecs.charmap_build(BYTE_CHARACTERS)
_SILENT = frozenset((TokenType.CONTROL, TokenType.UNKNOWN, TokenType.UNUSED))


def byte_token(byte: int, byte_level: bool) -> str:
    """The text of the token for one byte, in a byte-level or a SentencePiece vocabulary."""
    return BYTE_CHARACTERS[byte] if byte_level else f"<0x{byte:02X}>"


def token_bytes(vocabulary: Vocabulary, token: int) -> bytes:
    """The bytes that a token adds to a reply. Control tokens and padding add none."""
    text, kind = vocabulary.tokens[token], vocabulary.types[token]
    if kind in _SILENT:
        return text.encode() if text in MARKERS else b""
    if vocabulary.byte_level:
        spelt, _ = codecs.charmap_encode(text, "ignore", _BYTE_OF)
        if kind is not TokenType.ADDED and len(spelt) == len(text):
            return spelt
        return text.encode(errors="replace")
    if kind is not TokenType.BYTE:
        return text.replace(SPACE, " ").encode(errors="replace")
    try:
        return bytes.fromhex(text[3:-1])
    except ValueError:
        raise damaged(vocabulary.source, f"token {token} should name a byte and does not") from None


def bytes_in_runs(vocabulary: Vocabulary, tokens: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """As `token_bytes`, with ordinary tokens in a row joined. Each comes with its first token."""
    for kind, alike in groupby(tokens, vocabulary.types.__getitem__):
        run = list(alike)
        if vocabulary.byte_level and kind is TokenType.NORMAL:
            text = "".join(map(vocabulary.tokens.__getitem__, run))
            spelt, _ = codecs.charmap_encode(text, "ignore", _BYTE_OF)
            if len(spelt) == len(text):
                yield run[0], spelt
                continue
        yield from ((token, token_bytes(vocabulary, token)) for token in run)
