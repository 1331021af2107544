"""Tells a reply's thought from its answer, as the text arrives."""

from functools import partial
from typing import Literal, NamedTuple

from ..cursor import Cursor, Reading, Trimmed, Write
from ..formats import HARMONY, STARTS, Place, Thinking
from .headers import BODY_TAG, HEADER_TAGS, ROLE_TAG, read_addressed_header, read_header, recipient_opens_header

Part = Literal["mark", "thought", "answer"]  # A mark is a tag or a header, with the whitespace around it.

_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BODY_INTERRUPTIONS = (*HEADER_TAGS, *_MESSAGE_ENDS, BODY_TAG, *HARMONY.markers)
_ADDRESSED_ENDS = ("<|eom|>", "<|eot|>")
_ADDRESSED_INTERRUPTIONS = (ROLE_TAG, *_ADDRESSED_ENDS, BODY_TAG)


class Piece(NamedTuple):
    part: Part
    text: str
    tool: str = ""  # A header names this tool, and so the answer that follows is its arguments.

    @property
    def ends_message(self) -> bool:
        """A call's header ends the message before it, even if the closing tag was left out."""
        return self.part == "mark" and (self.text in _MESSAGE_ENDS + _ADDRESSED_ENDS or bool(self.tool))


class ThoughtSplitter:
    """Splits a reply into pieces that add up to exactly the text that it was fed. Calls are part of the answer."""

    def __init__(self, thinking: Thinking, place: Place) -> None:
        self.has_thought = place in ("thought_start", "thought")
        self.thought_is_closed = False
        self.is_done = False  # All further text is answer, and need not be fed.
        self._thinking = thinking
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._reading = self._read_messages(place) if thinking.has_headers else self._read_tags(place)

    def feed(self, text: str, last: bool = False, truncated: bool = False) -> list[Piece]:
        self._cursor.add(text, last, truncated)
        next(self._reading, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _read_tags(self, place: Place) -> Reading[None]:
        """Reads a reply that has a thought only if it opens with the tag, or its prompt ended in one."""
        cursor = self._cursor
        thinking = self._thinking
        write_answer = partial(self._emit, "answer")
        if place in (*STARTS, "thought_start"):  # A model may repeat the tag that its prompt ended with.
            blanks = yield from cursor.blanks()
            begin = yield from cursor.take(thinking.begin)
            self.has_thought = self.has_thought or bool(begin)
            is_beside_tag = self.has_thought or place == "no_thought"
            self._emit("mark" if is_beside_tag else "answer", blanks + begin)
        if self.has_thought:
            if place != "thought":
                self._emit("mark", (yield from cursor.blanks()))
            thought = Trimmed(partial(self._emit, "thought"))
            end = yield from cursor.copy_until((thinking.end,), thought.write)
            self.thought_is_closed = bool(end)
            self._emit("mark", thought.release() + cursor.advance(len(end)))
            self._emit("mark", (yield from cursor.blanks()))
            if thinking.answer_begin and (yield from cursor.take(thinking.answer_begin)):
                self._emit("mark", thinking.answer_begin)
                yield from cursor.copy_until((thinking.answer_end,), write_answer)
                self._emit("mark", (yield from cursor.take(thinking.answer_end)))
        self.is_done = True
        yield from cursor.copy_until((), write_answer)

    def _read_messages(self, place: Place) -> Reading[None]:
        """Reads a reply that is a series of messages, each of which has a header and a body."""
        is_thought = self.has_thought
        if place == "start":
            is_thought = yield from self._read_header()
        while True:
            if is_thought:
                if place != "thought":
                    self._emit("mark", (yield from self._cursor.blanks()))
                thought = Trimmed(partial(self._emit, "thought"))
                has_more = yield from self._copy_body(thought.write)
                self.thought_is_closed = has_more
                self._emit("mark", thought.release())
            else:
                has_more = yield from self._copy_body(partial(self._emit, "answer"))
            if not has_more:
                return
            tag = yield from self._cursor.take(BODY_TAG, *_MESSAGE_ENDS, *_ADDRESSED_ENDS)
            self._emit("mark", tag)
            if tag != BODY_TAG:  # A stray tag of that kind changes nothing.
                is_thought = yield from self._read_header()

    def _read_header(self) -> Reading[bool]:
        """Says whether the body that follows is a thought."""
        read = read_addressed_header if self._thinking.addressed else read_header
        header = yield from read(self._cursor)
        if text := "".join(header.pieces):
            self._pieces.append(Piece("mark", text, header.tool))
        is_thought = header.channel == "analysis" and not header.tool
        self.has_thought = self.has_thought or is_thought
        return is_thought

    def _copy_body(self, write: Write) -> Reading[bool]:
        """Copies a message's body, and says whether a tag or another header ended it."""
        cursor = self._cursor
        interruptions = _ADDRESSED_INTERRUPTIONS if self._thinking.addressed else _BODY_INTERRUPTIONS
        while word := (yield from cursor.copy_until(interruptions, write)):
            if word not in HARMONY.markers or (yield from recipient_opens_header(cursor)):
                return True
            write(cursor.advance(len(word)))
        return False

    def _emit(self, part: Part, text: str) -> None:
        if text:
            self._pieces.append(Piece(part, text))
