"""Turns a reply's text, as it arrives, into blocks of reasoning, text and tool calls.

The blocks never depend on where the text was cut, so a streamed reply equals one that is not.
"""

import secrets
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from ..chat.formats import HARMONY, THINK, Place, Thinking
from ..chat.parsing.calls import Calling, CallReader, Found
from ..chat.parsing.thought_calls import ThoughtCalls
from ..chat.parsing.thoughts import Piece, ThoughtSplitter
from .choice import Event

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True, eq=False)
class Block:
    kind: Kind
    name: str = ""  # A call names its tool here. The request may not have listed it.
    call_index: int = 0  # This is a call's place among the reply's calls.
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text of a call is its arguments, as JSON."""
        return "".join(self.pieces)


class Delta(NamedTuple):
    block: Block
    text: str
    opens: bool  # It is the first of its block, and so ends the block before.


@dataclass(frozen=True, slots=True)
class Syntax:
    """What to expect of one request's replies."""

    calling: Calling
    thinking: Thinking = THINK
    place: Place = "start"
    end_of_thought: int | None = None  # This token ends a thought, if the vocabulary has one that does.


class Reply:
    def __init__(self, syntax: Syntax) -> None:
        calling = syntax.calling
        self.blocks: list[Block] = []
        self.calls = 0
        self.reasoning_tokens = 0
        self.finish: Literal["stop", "length", "tool_calls"] | None = None
        self.stop: str | None = None  # This stop string ended the reply.
        self._calling = calling
        self._splitter = ThoughtSplitter(syntax.thinking, syntax.place)
        self._call_reader = CallReader(calling) if calling.tools else None
        # Where thoughts are messages, a call's header ends them.
        self._thought_calls = ThoughtCalls(calling) if calling.tools and not syntax.thinking.channels else None
        self._end_of_thought = syntax.end_of_thought  # It becomes None once that token has come.
        self._tokens_taken = 0

    def take(self, event: Event) -> list[Delta]:
        truncated = event.finish == "length" or event.stop is not None
        deltas = self.feed(event.text, last=event.finish is not None, truncated=truncated)
        self._count_reasoning(event.tokens)
        self.finish = event.finish
        self.stop = event.stop
        if event.finish == "stop" and self.calls:  # A stop string or token can come inside a call's arguments.
            self.finish = "length" if self._call_reader and self._call_reader.unfinished else "tool_calls"
        return deltas

    def feed(self, text: str, last: bool = False, truncated: bool = False) -> list[Delta]:
        """Returns what the text settles. The last piece is `truncated` unless the model itself ended the reply."""
        if self._splitter.is_done:
            deltas = self._feed_answer(text)
        else:
            deltas = []
            for piece in self._splitter.feed(text, last, truncated):
                deltas += self._feed_piece(piece)
        if last:
            # A grammar does not check the calls in a thought that is closed.
            is_unchecked = self._calling.enforced and self._splitter.thought_is_closed
            deltas += self._finish_thought(ends_reply=not truncated and not is_unchecked)
            if self._call_reader:
                deltas += self._add_found(self._call_reader.feed("", last=True, truncated=truncated))
        return _merged(deltas) if len(deltas) > 1 else deltas

    def forget_text(self) -> None:
        """Frees the text so far, for a caller that has all it needs from the deltas."""
        del self.blocks[:-1]
        for block in self.blocks:
            block.pieces.clear()

    def _feed_piece(self, piece: Piece) -> list[Delta]:
        if piece.part == "thought":
            thought = self._thought_calls.feed(piece.text) if self._thought_calls else piece.text
            return self._add("reasoning", thought)
        if piece.part == "answer":
            return self._feed_answer(piece.text)
        if not self._call_reader or not piece.ends_message:
            return []
        deltas = self._add_found(self._call_reader.end_message())
        if piece.tool:  # However the header was written, the reader gets its plainest form.
            deltas += self._feed_answer(HARMONY.markers[0] + piece.tool + HARMONY.head_end)
        return deltas

    def _feed_answer(self, text: str) -> list[Delta]:
        if not self._call_reader or not text:
            return self._add("text", text)
        return self._finish_thought(ends_reply=False) + self._add_found(self._call_reader.feed(text))

    def _finish_thought(self, ends_reply: bool) -> list[Delta]:
        if not self._thought_calls:
            return []
        thought, calls = self._thought_calls.finish(ends_reply)
        self._thought_calls = None
        return self._add("reasoning", thought) + self._add_found(calls)

    def _add_found(self, all_found: list[Found]) -> list[Delta]:
        deltas = []
        for found in all_found:
            if found.kind == "name":
                self.blocks.append(Block("call", name=found.text, call_index=self.calls))
                self.calls += 1
                deltas.append(Delta(self.blocks[-1], "", opens=True))
            elif found.kind != "markup":
                deltas += self._add("call" if found.kind == "arguments" else "text", found.text)
        return deltas

    def _add(self, kind: Kind, text: str) -> list[Delta]:
        if not text:
            return []
        opens = not self.blocks or self.blocks[-1].kind != kind
        if opens:
            self.blocks.append(Block(kind))
        self.blocks[-1].pieces.append(text)
        return [Delta(self.blocks[-1], text, opens)]

    def _count_reasoning(self, tokens: list[int]) -> None:
        end = self._end_of_thought
        if self._splitter.has_thought and end is not None:
            if end in tokens:
                self.reasoning_tokens = self._tokens_taken + tokens.index(end) + 1
                self._end_of_thought = None
            else:
                self.reasoning_tokens = self._tokens_taken + len(tokens)
        self._tokens_taken += len(tokens)


def _merged(deltas: list[Delta]) -> list[Delta]:
    """Joins the deltas of each block, since every delta becomes an event on the wire."""
    merged = []
    for block, group in groupby(deltas, lambda delta: delta.block):
        run = list(group)
        merged.append(Delta(block, "".join(delta.text for delta in run), run[0].opens))
    return merged
