"""One reply's tokens to text. What it hands out is final: never half a character, never part of a stop string."""

import codecs
from collections.abc import Sequence

from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str] = (), min_tokens: int = 0, skip_special_tokens: bool = True
    ) -> None:
        self.count = 0  # tokens taken, up to and including the one that completed a stop string
        self.stopped: str | None = None  # the stop string that ended the text
        self._bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._stops = [string for string in stop if string]
        self._initials = {string[0] for string in self._stops}
        self._min_tokens = min_tokens
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""  # the longest tail that could still grow into a stop string

    def feed(self, tokens: Sequence[int]) -> str:
        """The text that these tokens settle. Tokens after a stop string are not taken."""
        text = ""
        for token in tokens:
            if self.stopped:
                break
            self.count += 1
            if token not in self._skipped:
                piece = self._utf8.decode(self._bytes(token))
                text += self._release(self._held + piece) if self._stops else piece
        return text

    def flush(self) -> str:
        """What was held back, once the reply has ended."""
        text, self._held = self._held + self._utf8.decode(b"", final=True), ""
        return "" if self.stopped else text

    def _release(self, text: str) -> str:
        if self._initials.isdisjoint(text):
            return text
        if self.count > self._min_tokens and (found := [(text.find(s), s) for s in self._stops if s in text]):
            start, self.stopped = min(found)
            return text[:start]
        for start, char in enumerate(text):
            if char in self._initials and any(s.startswith(text[start:]) and s != text[start:] for s in self._stops):
                self._held = text[start:]
                return text[:start]
        self._held = ""
        return text
