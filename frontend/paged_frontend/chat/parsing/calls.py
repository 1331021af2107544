"""Tells an answer's calls from its prose, as the text arrives. What is not a well-formed call stays prose."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from paged_common.text.json_text import json_object, to_json

from ..cursor import Cursor, Reading, Trimmed
from ..formats import JSON_OPENING, TAG, Dialect
from ..notations import copy_json_object
from ..schema import Schema

_NAME = re.compile(r"[\w.:-]*")
_LOOKS_LIKE_CALL = re.compile(r'\[?\s*\{\s*"(name|type|arguments)"')
_ENFORCED_HEAD = re.compile(JSON_OPENING + r'(?P<name>[^"]+)", "(arguments|parameters)": (?=\{)')
_LONGEST_OPENING, _LONGEST_HEAD = 80, 400  # characters


class Found(NamedTuple):
    kind: Literal["text", "name", "arguments"]  # a name starts a call, and its arguments follow as JSON
    text: str


@dataclass(frozen=True, slots=True)
class Calling:
    """What to expect of one request's calls."""

    dialect: Dialect
    tools: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)  # their parameters, by name
    known: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)  # likewise, with those not on offer
    restricted: bool = False  # The client has ruled out every tool that is not on offer.
    parallel: bool = True
    enforced: bool = False  # a grammar vouches for the calls, so their arguments can go out as they come
    formatted: bool = False  # an answer that does not open with a call is an output format's, whatever it holds


class CallReader:
    def __init__(self, calling: Calling) -> None:
        self.calls = 0
        self.unfinished = False  # the last call has gone out only in part
        self._calling, self._dialect, self._cursor = calling, calling.dialect, Cursor()
        self._found: list[Found] = []
        self._prose = Trimmed(partial(self._emit, "text"))
        self._reading = self._read()

    def feed(self, text: str, last: bool = False) -> list[Found]:
        self._cursor.add(text, last)
        next(self._reading, None)
        found, self._found = self._found, []
        return found

    def _read(self) -> Reading[None]:
        calling, cursor = self._calling, self._cursor
        self._prose.write((yield from cursor.blanks()))
        markers = self._dialect.markers
        if (yield from cursor.peek(*markers)) or (yield from self._opens_unmarked()):
            yield from self._calls()
        if not calling.formatted:  # there, calls come first or never
            while (yield from cursor.copy_until(markers, self._prose.write)):
                yield from self._calls()
        self._emit("text", self._prose.release())
        yield from cursor.copy_until((), partial(self._emit, "text"))

    def _opens_unmarked(self) -> Reading[bool]:
        dialect, enforced = self._dialect, self._calling.enforced
        possible = dialect.bare or (dialect.listed and not self._calling.formatted)
        if not possible or not (yield from self._cursor.peek("[", "{")):
            return False
        opening = re.compile(dialect.unmarked_opening) if enforced else _LOOKS_LIKE_CALL
        return bool((yield from self._cursor.look(opening, _LONGEST_OPENING)))

    def _calls(self) -> Reading[None]:
        """Reads calls until something is not one, and gives that back as prose."""
        cursor, dialect = self._cursor, self._dialect
        closing_tags = tuple(re.findall(TAG, " ".join([dialect.end, *dialect.other_tags])))
        while True:
            cursor.start_recording()
            yield from self._skip(dialect.markers, "[")
            was_call = yield from self._call()
            text = cursor.stop_recording()
            if not was_call:
                cut_short = self._calling.enforced and self.calls
                self._prose.write("" if cut_short else text)
                return
            yield from self._skip(closing_tags, ",;]}")

    def _skip(self, tags: tuple[str, ...], signs: str) -> Reading[None]:
        yield from self._cursor.blanks()
        while (yield from self._cursor.take(*tags)) or (yield from self._cursor.take(*signs)):
            yield from self._cursor.blanks()

    def _call(self) -> Reading[bool]:
        calling, cursor, pieces = self._calling, self._cursor, list[str]()
        if self._dialect.wrapped and not calling.enforced:  # its keys may come in any order
            whole = yield from copy_json_object(cursor, pieces.append)
            call = (whole and json_object("".join(pieces))) or {}
            return self._offer(call.get("name"), _arguments_of(call))
        name = yield from (self._json_head() if self._dialect.wrapped else self._head())
        if name not in calling.tools:
            return False
        yield from cursor.blanks()
        read = partial(self._dialect.notation.read, schema=Schema.of(calling.tools[name]), enforced=calling.enforced)
        if not calling.enforced:
            return (yield from read(cursor, pieces.append)) and self._offer(name, "".join(pieces))
        self._prose.release()
        self._open(name)
        self.unfinished = True
        self.unfinished = not (yield from read(cursor, partial(self._emit, "arguments")))
        return not self.unfinished

    def _json_head(self) -> Reading[str]:
        """The tool's name, or "". Only the grammar's own spelling counts: the rest is an output format's JSON."""
        cursor = self._cursor
        if (yield from cursor.peek("{")) and (head := (yield from cursor.look(_ENFORCED_HEAD, _LONGEST_HEAD))):
            cursor.advance(len(head[0]))
            return head["name"]
        return ""

    def _head(self) -> Reading[str]:
        """The tool's name, or "". Between it and the head's last tag, models put ids, channels and content types."""
        cursor, (before, after) = self._cursor, self._dialect.head.split("%s")
        if before and before not in self._dialect.markers and not (yield from cursor.take(before)):
            return ""
        name = yield from cursor.run(_NAME)
        last_tag = re.findall(TAG, after)[-1:] or [after.strip()]
        rest = re.compile(r"[^{\n]*?" + re.escape(last_tag[0]))
        if name in self._calling.tools and (match := (yield from cursor.look(rest, _LONGEST_OPENING))):
            cursor.advance(len(match[0]))
            return name
        return ""

    def _offer(self, name: object, arguments: str) -> bool:
        """Sends a call that no grammar has checked, if it is sound."""
        if not isinstance(name, str) or name not in self._calling.tools or json_object(arguments) is None:
            return False
        self._prose.release()
        if self._calling.parallel or not self.calls:
            self._open(name)
            self._emit("arguments", arguments)
        return True

    def _open(self, name: str) -> None:
        self.calls += 1
        self._emit("name", name)

    def _emit(self, kind: Literal["text", "name", "arguments"], text: str) -> None:
        if text:
            self._found.append(Found(kind, text))


def _arguments_of(call: dict[str, Any]) -> str:
    """A call may leave them out. An object that has other fields instead is just data with a name."""
    arguments = call.get("arguments", call.get("parameters", {} if call.keys() <= {"name", "type", "id"} else None))
    return arguments if isinstance(arguments, str) else to_json(arguments)
