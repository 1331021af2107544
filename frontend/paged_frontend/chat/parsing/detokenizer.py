"""Turns one reply's tokens into text. What it hands out is final: never half a character or part of a stop string."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from paged_common.text.tokenizer import Tokenizer

from ..formats import Place, Thinking
from .thoughts import ThoughtSplitter

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


@dataclass(frozen=True, slots=True)
class Decoding:
    """What is known of a reply before it starts. By default, it just carries on some text."""

    opens_text: bool = False  # The space that SentencePiece puts before a first word is then no part of the text.
    kept: frozenset[int] = frozenset()  # These special tokens mark thoughts and calls, and are never skipped.
    thinking: Thinking | None = None  # With this, stop strings apply only to the answer.
    place: Place = "start"
    keep_stop: bool = False  # The stop string or token that ends the reply is part of the text.


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        skip_special_tokens: bool = True,
        decoding: Decoding | None = None,
    ) -> None:
        decoding = decoding or Decoding()
        self.count = 0  # This counts tokens up to and including the one that completed a stop string.
        self.stopped: str | None = None  # This stop string ended the text.
        self._bytes = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._kept = decoding.kept
        self._keep_stop = decoding.keep_stop
        self._drop_space = decoding.opens_text and tokenizer.adds_space
        self._stops = [string for string in stop if string]
        self._initials = {string[0] for string in self._stops}
        self._thoughts = ThoughtSplitter(decoding.thinking, decoding.place) if decoding.thinking and stop else None
        self._min_tokens = min_tokens
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""  # This is the longest tail that could still grow into a stop string.

    def feed(self, tokens: Sequence[int], last_stops: bool = False) -> str:
        """Returns the text that these tokens settle. Tokens after a stop string are not taken."""
        text = ""
        if last_stops and not self._keep_stop:
            tokens = tokens[:-1]
        for token in tokens:
            if self.stopped:
                break
            self.count += 1
            if token not in self._skipped or token in self._kept:
                piece = self._utf8.decode(self._bytes(token))
                if self._drop_space:
                    piece = piece.removeprefix(" ")
                    self._drop_space = False
                text += self._before_stop(piece) if self._stops else piece
        return text

    def flush(self) -> str:
        """Returns what was held back, once the reply has ended."""
        if self.stopped:
            return ""
        text = self._utf8.decode(b"", final=True)
        if self._stops:
            text = self._before_stop(text, last=True)
        return text if self.stopped else text + self._take_held()

    def _before_stop(self, text: str, last: bool = False) -> str:
        if not self._thoughts:
            return self._release(self._take_held() + text)
        settled = ""
        for piece in self._thoughts.feed(text, last):
            if not self.stopped:
                pending = self._take_held() + piece.text
                settled += self._release(pending) if piece.part == "answer" else pending
        return settled

    def _take_held(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _release(self, text: str) -> str:
        """Returns the text before any stop string, and holds back a tail that could become one."""
        if self._initials.isdisjoint(text):
            return text
        if self.count > self._min_tokens:
            matches = [(text.find(stop), stop) for stop in self._stops if stop in text]
            if matches:
                start, self.stopped = min(matches)
                return text[:start] + self.stopped if self._keep_stop else text[:start]
        for start, character in enumerate(text):
            if character in self._initials and self._may_become_stop(text[start:]):
                self._held = text[start:]
                return text[:start]
        return text

    def _may_become_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) and stop != tail for stop in self._stops)
