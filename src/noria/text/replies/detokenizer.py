"""An answer's text, given out as soon as it is certain."""

import codecs
import re
from collections.abc import Sequence

from noria.base.errors import NoriaError
from noria.text.replies.harmony import HarmonyParser
from noria.text.replies.reasoning import Reasoning, reasoning_after
from noria.text.tokenizers.token_bytes import bytes_in_runs
from noria.text.tokenizers.tokenizer import Tokenizer, any_token_pattern

_LONGEST_CHARACTER_BYTES = 4
_PLACEHOLDERS = range(0xD800, 0xE000)
"""Lone surrogates, which no decoded text holds. They stand for control tokens in stop strings."""
_WITHOUT_PLACEHOLDERS = dict.fromkeys(_PLACEHOLDERS)


class Detokenizer:
    """Holds back half a character, and whatever may turn out to start a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], prompt: Sequence[int]) -> None:
        stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
        # A stop string may spell control tokens. It then matches those tokens, and the spelling.
        controls = tokenizer.controls if stops else ()
        named = [name for name in controls if any(name in stop for stop in stops)]
        marks = {name: chr(code) for name, code in zip(named, _PLACEHOLDERS, strict=False)}
        pattern = any_token_pattern(marks)
        marked = {re.sub(pattern, lambda m: marks[m[0]], stop): stop for stop in stops}
        self._stops = marked | {stop: stop for stop in stops}
        self._marks = {tokenizer.controls[name]: mark for name, mark in marks.items()}
        self.stopped = False
        self.stop_string: str | None = None
        """The stop string that ended the text, if one did."""
        self._tokenizer = tokenizer
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # A prompt given as ids may end inside a character, which the answer then completes.
        tail = [tokenizer.piece(token) for token in prompt[-_LONGEST_CHARACTER_BYTES:]]
        self._decoder.decode(b"".join(tail))
        # SentencePiece starts a new text with a space that is no part of it.
        starts_text = not tail or not tail[-1]
        self._drops_space = starts_text and tokenizer.vocabulary.space_prefix != "never"
        in_chat = tokenizer.channel_markers and (
            reasoning_after(tokenizer, prompt) is Reasoning.CHANNELS
        )
        self._channels = HarmonyParser() if in_chat else None

    def push(self, token: int) -> str:
        """The text that this token makes certain. Nothing comes from a stop string onwards."""
        piece = self._tokenizer.piece(token)
        if piece and self._drops_space:
            piece, self._drops_space = piece.removeprefix(b" "), False
        marker = self._tokenizer.channel_markers.get(token, "")
        text = self._decoder.decode(piece, final=bool(marker))
        mark = "" if piece else self._marks.get(token, "")
        if not self._channels:  # After a raw prompt, the markers are all that shows the channels.
            return self._release(text + (marker or mark), final=False)
        text = self._channels.text(text) + (self._channels.marker(marker) if marker else "")
        text = self._release(text + mark, final=False)
        if self._channels.is_over:
            text, self.stopped = text + self.finish(), True
        return text

    def finish(self) -> str:
        """What was held back. Half a character becomes U+FFFD."""
        text = self._decoder.decode(b"", final=True)
        if self._channels:
            text = self._channels.text(text) + self._channels.finish()
        return self._release(text, final=True)

    def _release(self, new: str, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        # The stop that ends first wins, so the cut does not depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self.stop_string = True, self._stops[text[start:end]]
            return text[:start].translate(_WITHOUT_PLACEHOLDERS)
        certain = len(text) if final or not self._stops else self._first_doubt(text)
        self._held = text[certain:]
        return text[:certain].translate(_WITHOUT_PLACEHOLDERS)

    def _first_doubt(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


def detokenize(tokenizer: Tokenizer, ids: Sequence[int], *, special: bool = False) -> str:
    """The text of token ids. Control tokens are left out, unless `special` is set."""
    if len(ids) and not 0 <= min(ids) <= max(ids) < tokenizer.size:
        raise NoriaError(f"this model's token ids go from 0 to {tokenizer.size - 1}.")
    vocabulary, data, starts_text = tokenizer.vocabulary, bytearray(), True
    for token, piece in bytes_in_runs(vocabulary, ids):
        if not piece and special:
            data += vocabulary.tokens[token].encode()
        drops_space = starts_text and vocabulary.space_prefix != "never"
        data += piece.removeprefix(b" ") if drops_space else piece
        starts_text = not piece
    return data.decode(errors="replace")
