"""Splits a reply's text, as it arrives, into reasoning, text and tool calls.

The blocks never depend on where the text was cut, so a streamed reply equals one that is not.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..generation import Event
from ..http.body import json_object
from .dialects import END_THINK, THINK, Dialect

Kind = Literal["reasoning", "text", "call"]

# What dialects put around and between calls, and the part of that which only closes the call before.
_TAGS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]")
_PUNCTUATION = re.compile("(?:" + "|".join(map(re.escape, _TAGS)) + r"|[\s,;\[\]}])*")
_CLOSING = re.compile(r"(?:</tool_call>|[\s,;\]}])*")
_JSON_HEAD = re.compile(r'\{"name": "([^"]+)", "(?:arguments|parameters)": (?=\{)')
_ARGS_HEAD = re.compile(r"([\w.:-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
_MAY_OPEN_CALL = re.compile(r"\{|\S*\Z")  # an object, or one word that could still become a tag or a head
_DECODER = json.JSONDecoder()


@dataclass(slots=True)
class Block:
    kind: Kind
    name: str = ""  # of the tool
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

    dialect: Dialect
    tools: Collection[str] = ()  # empty: nothing is taken for a call
    parallel: bool = True
    enforced: bool = False  # a grammar vouches for the calls, so their arguments can go out as they come
    in_thought: bool = False  # the prompt ended with an opened <think>
    end_of_thought: int | None = None  # the token for </think>, if there is one
    may_think: bool = True


class Reply:
    """A state machine. Each state takes from `_pending`, and returns the next state or None to wait for more text."""

    def __init__(self, syntax: Syntax) -> None:
        self.blocks: list[Block] = []
        self.calls = 0
        self.reasoning_tokens = 0
        self.finish: Literal["stop", "length", "tool_calls"] | None = None
        self.stop: str | None = None  # the stop string that ended it
        self._syntax = syntax
        self._state: _State = self._thought_start if syntax.in_thought else self._start
        self._pending = ""
        self._ended = False
        self._deltas: list[Delta] = []
        self._sent = 0  # how much of `_pending` has gone out as arguments
        self._tokens = 0  # taken so far
        self._counting = syntax.in_thought  # a thought has begun, and its end token has not come

    def take(self, event: Event) -> list[Delta]:
        deltas = self.feed(event.text, last=event.finish is not None)
        if self._counting and (end := self._syntax.end_of_thought) is not None:
            self._counting = end not in event.tokens
            thought = len(event.tokens) if self._counting else event.tokens.index(end) + 1
            self.reasoning_tokens = self._tokens + thought
        self._tokens += len(event.tokens)
        self.finish, self.stop = event.finish, event.stop
        if event.finish == "stop" and self.calls:  # a stop string or token can end it inside a call's arguments
            self.finish = "length" if self._state == self._arguments else "tool_calls"
        return deltas

    def feed(self, text: str, last: bool = False) -> list[Delta]:
        self._pending += text
        self._ended = last
        while following := self._state():
            self._state = following
        deltas, self._deltas = self._deltas, []
        return deltas

    def _start(self) -> "_State | None":
        if not self._syntax.may_think:
            return self._answer_start if self._pending else None
        start = self._pending.lstrip()
        if start.startswith(THINK):
            self._pending, self._counting = start.removeprefix(THINK), True
            return self._thought_start
        return None if self._may_become(start, THINK) else self._answer_start

    def _thought_start(self) -> "_State | None":
        self._pending = self._pending.lstrip()
        return self._thought if self._pending else None

    def _thought(self) -> "_State | None":
        if not self._emit_until(END_THINK, "reasoning"):
            return None
        self._pending = self._pending.lstrip().removeprefix(END_THINK)
        return self._thought_end

    def _thought_end(self) -> "_State | None":
        self._pending = self._pending.lstrip()
        return self._answer_start if self._pending else None

    def _answer_start(self) -> "_State | None":
        if not self._syntax.tools:
            return self._plain_text
        dialect, enforced = self._syntax.dialect, self._syntax.enforced
        if not dialect.bare:
            return self._text
        if enforced:  # anything else is prose to the grammar
            start, openings = self._pending, [dialect.opening]
        else:
            start, openings = "".join(self._pending.split()).removeprefix("["), ['{"name"', '{"type"']
        if start.startswith(tuple(openings)):
            return self._call
        return None if self._may_become(start, *openings) else self._plain_text if enforced else self._text

    def _plain_text(self) -> None:
        self._emit("text", self._pending)
        self._pending = ""

    def _text(self) -> "_State | None":
        return self._call if self._emit_until(self._syntax.dialect.marker, "text") else None

    def _call(self) -> "_State | None":
        """Before a call, or after one."""
        return self._enforced_call if self._syntax.enforced else self._free_call

    def _enforced_call(self) -> "_State | None":
        """Only the grammar's own spelling is a call. Anything else is the output format's JSON, or was cut short."""
        rest = _after(_PUNCTUATION, self._pending)
        head = _ARGS_HEAD.match(rest) or _JSON_HEAD.match(rest)
        if head and head[1] in self._syntax.tools:
            self._emit("call", "", head[1])
            self._pending, self._sent = rest[head.end() :], 0
            return self._arguments
        return self._plain_text if not self.calls and (self._ended or _end_of_object(rest)) else None

    def _free_call(self) -> "_State | None":
        """What turns out not to be a call is given back as text, which more calls may follow."""
        rest = _after(_PUNCTUATION, self._pending)
        head = _ARGS_HEAD.match(rest)
        body = rest[head.end() :] if head else rest
        if end := _end_of_object(body):
            call = json_object(body[:end]) or {}
            name, arguments = (head[1], body[:end]) if head else (call.get("name"), _arguments_of(call))
            if isinstance(name, str) and name in self._syntax.tools and json_object(arguments) is not None:
                if self._syntax.parallel or not self.calls:
                    self._emit("call", arguments, name)
                self._pending = body[end:]
                return self._call_end
        elif not self._ended and (head or _MAY_OPEN_CALL.match(rest)):
            return None
        self._emit("text", self._pending.removesuffix(rest))
        self._pending = rest
        return self._text

    def _call_end(self) -> "_State | None":
        self._pending = _after(_CLOSING, self._pending)
        return None if self._may_become(self._pending, "</tool_call>") else self._free_call

    def _arguments(self) -> "_State | None":
        end = _end_of_object(self._pending) if "}" in self._pending[self._sent :] else 0
        self._emit("call", self._pending[self._sent : end or None])
        self._pending = self._pending[end:]
        self._sent = len(self._pending)
        return self._enforced_call if end else None

    def _emit_until(self, marker: str, kind: Kind) -> bool:
        """Emit what comes before `marker` and the space in front of it. True if the marker is there."""
        text = self._pending
        start = text.find(marker)
        if not (found := start >= 0):
            start = text.rfind(marker[0])
            if start < 0 or not self._may_become(text[start:], marker):
                start = len(text)
        settled = text if self._ended and not found else text[:start].rstrip()
        self._emit(kind, settled)
        self._pending = text[len(settled) :]
        return found

    def _may_become(self, text: str, *markers: str) -> bool:
        return not self._ended and any(marker.startswith(text) for marker in markers)

    def _emit(self, kind: Kind, text: str, name: str = "") -> None:
        if not text and not name:
            return
        if opens := bool(name) or not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, name))
            self.calls += kind == "call"
        self.blocks[-1].pieces.append(text)
        self._deltas.append(Delta(self.blocks[-1], text, opens))


_State = Callable[[], "_State | None"]


def _after(prefix: re.Pattern[str], text: str) -> str:
    match = prefix.match(text)
    return text[match.end() :] if match else text


def _end_of_object(text: str) -> int:
    """Where the JSON object that opens `text` ends. 0 if there is none, or none yet."""
    start = len(text) - len(text.lstrip())
    try:
        return _DECODER.raw_decode(text, start)[1] if text.startswith("{", start) else 0
    except (ValueError, RecursionError):
        return 0


def _arguments_of(call: dict[str, object]) -> str:
    """A call may leave them out. An object that has other fields instead is just data with a name."""
    arguments = call.get("arguments", call.get("parameters", {} if call.keys() <= {"name", "type", "id"} else None))
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
