"""Tells a reply's thought from its answer, as the text arrives."""

import re
from functools import partial
from typing import Literal, NamedTuple

from ..cursor import Cursor, Reading, Trimmed
from ..formats import HARMONY, Place, Thinking

Part = Literal["mark", "thought", "answer"]  # a mark is a tag or a header, and the whitespace around it

_MESSAGE_STARTS = "<|start|>", "<|channel|>", "<|constrain|>"
_MESSAGE_ENDS = "<|end|>", "<|call|>", "<|return|>"
_BODY = "<|message|>"
_RECIPIENT = "to="
_ANALYSIS = re.compile(r"<\|channel\|>\s*analysis")


class Piece(NamedTuple):
    part: Part
    text: str


class ThoughtSplitter:
    """Its pieces add up to exactly the text that it was fed. Calls are part of the answer."""

    def __init__(self, thinking: Thinking, place: Place) -> None:
        self.has_thought = place in ("thought_start", "thought")
        self._thinking, self._cursor = thinking, Cursor()
        self._pieces: list[Piece] = []
        self.is_done = False  # all further text is answer, and need not be fed
        self._reading = self._read_channels(place) if thinking.channels else self._read_tags(place)

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        self._cursor.add(text, last)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_tags(self, place: Place) -> Reading[None]:
        """Only a reply that opens with the tag has a thought."""
        cursor, thinking = self._cursor, self._thinking
        if place in ("start", "thought_start"):  # a model may repeat the tag that its prompt ended with
            space = yield from cursor.blanks()
            self.has_thought |= bool(begin := (yield from cursor.take(thinking.begin)))
            self._emit("mark" if self.has_thought else "answer", space + begin)
        if self.has_thought:
            yield from self._thought((thinking.end,), fresh=place != "thought")
            self._emit("mark", (yield from cursor.take(thinking.end)) + (yield from cursor.blanks()))
            if thinking.answer_begin and (yield from cursor.take(thinking.answer_begin)):
                self._emit("mark", thinking.answer_begin)
                yield from self._answer((thinking.answer_end,))
                self._emit("mark", (yield from cursor.take(thinking.answer_end)))
        self.is_done = True
        yield from self._answer(())

    def _read_channels(self, place: Place) -> Reading[None]:
        part: Part = "thought" if self.has_thought else "answer"
        if place == "start":
            part = yield from self._header()
        while True:
            ends = *_MESSAGE_STARTS, *_MESSAGE_ENDS
            if not (yield from self._thought(ends, place != "thought") if part == "thought" else self._answer(ends)):
                return
            self._emit("mark", (yield from self._cursor.take(*_MESSAGE_ENDS)))
            part = yield from self._header()

    def _header(self) -> Reading[Part]:
        """Says what the body is. A call's header goes into the answer, from its recipient on."""
        cursor, pieces = self._cursor, list[str]()
        self._emit("mark", (yield from cursor.blanks()))
        if not (yield from cursor.peek(*_MESSAGE_STARTS, *HARMONY.markers)):
            return "answer"
        yield from cursor.copy_until((_BODY,), pieces.append)
        header = "".join(pieces) + (yield from cursor.take(_BODY))
        before, recipient, after = header.partition(_RECIPIENT)
        self._emit("mark", before)
        self._emit("answer", recipient + after)
        if recipient or not _ANALYSIS.search(header):
            return "answer"
        self.has_thought = True
        return "thought"

    def _thought(self, ends: tuple[str, ...], fresh: bool) -> Reading[str]:
        if fresh:
            self._emit("mark", (yield from self._cursor.blanks()))
        thought = Trimmed(partial(self._emit, "thought"))
        end = yield from self._cursor.copy_until(ends, thought.write)
        self._emit("mark", thought.release())
        return end

    def _answer(self, ends: tuple[str, ...]) -> Reading[str]:
        return self._cursor.copy_until(ends, partial(self._emit, "answer"))

    def _emit(self, part: Part, text: str) -> None:
        if text:
            self._pieces.append(Piece(part, text))
