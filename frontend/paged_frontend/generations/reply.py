"""A reply's text, as it arrives, as blocks of reasoning, text and tool calls.

The blocks never depend on where the text was cut, so a streamed reply equals one that is not.
"""

import secrets
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from ..chat.formats import THINK, Place, Thinking
from ..chat.parsing.calls import Calling, CallReader, Found
from ..chat.parsing.thoughts import ThoughtSplitter
from .choice import Event

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True, eq=False)
class Block:
    kind: Kind
    name: str = ""  # of the tool
    call_index: int = 0  # among the reply's calls
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.pieces)


class Delta(NamedTuple):
    block: Block
    text: str
    opens: bool  # the first of its block, and so the end of the block before


@dataclass(frozen=True, slots=True)
class Syntax:
    """What to expect of one request's replies."""

    calling: Calling
    thinking: Thinking = THINK
    place: Place = "start"
    end_of_thought: int | None = None  # the token that ends one, if there is such a token


class Reply:
    def __init__(self, syntax: Syntax) -> None:
        self.blocks: list[Block] = []
        self.calls = 0
        self.reasoning_tokens = 0
        self.finish: Literal["stop", "length", "tool_calls"] | None = None
        self.stop: str | None = None  # the stop string that ended it
        self._thoughts = ThoughtSplitter(syntax.thinking, syntax.place)
        self._call_reader = CallReader(syntax.calling) if syntax.calling.tools else None
        self._end_of_thought = syntax.end_of_thought  # None once it has come
        self._tokens = 0  # taken so far

    def take(self, event: Event) -> list[Delta]:
        deltas = self.feed(event.text, last=event.finish is not None)
        self._count_reasoning(event.tokens)
        self.finish, self.stop = event.finish, event.stop
        if event.finish == "stop" and self.calls:  # a stop string or token can end it inside a call's arguments
            self.finish = "length" if self._call_reader and self._call_reader.unfinished else "tool_calls"
        return deltas

    def feed(self, text: str, last: bool = False) -> list[Delta]:
        if self._thoughts.is_done:
            deltas = self._feed_answer(text)
        else:
            deltas = []
            for part, piece in self._thoughts.feed(text, last):
                if part == "thought":
                    deltas.append(self._add("reasoning", piece))
                elif part == "answer":
                    deltas += self._feed_answer(piece)
        if last:
            deltas += self._feed_answer("", last=True)
        return _merged(deltas) if len(deltas) > 1 else deltas

    def forget_text(self) -> None:
        """For a caller that has all it needs from the deltas."""
        del self.blocks[:-1]
        for block in self.blocks:
            block.pieces.clear()

    def _feed_answer(self, text: str, last: bool = False) -> list[Delta]:
        if self._call_reader:
            return list(map(self._add_found, self._call_reader.feed(text, last)))
        return [self._add("text", text)] if text else []

    def _add_found(self, found: Found) -> Delta:
        if found.kind == "name":
            self.blocks.append(Block("call", found.text, self.calls))
            self.calls += 1
            return Delta(self.blocks[-1], "", opens=True)
        return self._add("call" if found.kind == "arguments" else "text", found.text)

    def _add(self, kind: Kind, text: str) -> Delta:
        if opens := not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind))
        self.blocks[-1].pieces.append(text)
        return Delta(self.blocks[-1], text, opens)

    def _count_reasoning(self, tokens: list[int]) -> None:
        if self._thoughts.has_thought and (end := self._end_of_thought) is not None:
            self.reasoning_tokens = self._tokens + (tokens.index(end) + 1 if end in tokens else len(tokens))
            self._end_of_thought = None if end in tokens else end
        self._tokens += len(tokens)


def _merged(deltas: list[Delta]) -> list[Delta]:
    """One for each block, since each becomes an event on the wire."""
    runs = (list(run) for _, run in groupby(deltas, lambda delta: delta.block))
    return [run[0]._replace(text="".join(delta.text for delta in run)) for run in runs]
