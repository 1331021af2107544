"""Tells an answer's calls from its prose, as the text arrives. What is not a sound call stays prose."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from paged_common.text.json_text import json_object, to_json

from ..cursor import Cursor, Reading, Trimmed
from ..formats import CALL_NUMBER, JSON_OPENING, TOOL_NAME, Dialect
from ..notations import Followers, JsonNotation
from ..notations.plain_json import read_object
from ..schema import Schema

_VALID_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_LOOKS_LIKE_CALL = re.compile(r'\[?\s*\{\s*"(name|type|arguments)"')
_ENFORCED_HEAD = re.compile(JSON_OPENING + r'(?P<name>[^"]+)", "(arguments|parameters)": (?=\{)')
_MID_SENTENCE = re.compile(r"""[\w,] |\s["'(]""")
_ARGUMENT_KEYS = {"arguments", "parameters"}
_HEAD_KEYS = {"name", "type", "id"}
_LONGEST_OPENING = 80  # characters
_LONGEST_HEAD = 400  # characters

FoundKind = Literal["text", "markup", "name", "arguments"]


class Found(NamedTuple):
    """A name starts a call, and its arguments follow as JSON. Markup is the text that calls were read from.

    Text and markup add up to exactly what the reader was fed.
    """

    kind: FoundKind
    text: str


@dataclass(frozen=True, slots=True)
class Calling:
    """What to expect of one request's calls."""

    dialect: Dialect
    # These map names to parameters: first for the tools on offer, and then for all that the request describes.
    tools: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)
    known: Mapping[str, dict[str, Any] | None] = field(default_factory=dict)
    restricted: bool = False  # The client has ruled out every tool that is not on offer.
    parallel: bool = True
    enforced: bool = False  # A grammar vouches for the calls, so their arguments can go out as they come.
    unchecked: frozenset[str] = frozenset()  # For these tools, it vouches only for the notation.
    formatted: bool = False  # An answer that does not open with a call is an output format's, whatever it holds.

    def describes(self, name: str) -> bool:
        return name in self.tools or name in self.known

    def tool_meant_by(self, written: str) -> str:
        """Drops a call's number, or reads NAME.NAME as NAME if its models write that and only NAME is a tool."""
        if self.dialect.numbered:
            return re.sub(f"{CALL_NUMBER}$", "", written)
        namespace, _, name = written.partition(".")
        is_doubled = self.dialect.doubles_names and namespace == name
        return name if is_doubled and self.describes(name) and not self.describes(written) else written

    def schema(self, name: str) -> Schema:
        schema = Schema.of(self.tools.get(name) or self.known.get(name))
        return replace(schema, is_enforced=name in self.tools and name not in self.unchecked)


class CallReader:
    def __init__(self, calling: Calling, in_thought: bool = False) -> None:
        """A call that needs no marker must open an answer, but may stand anywhere `in_thought`."""
        dialect = calling.dialect
        self.calls = 0
        self.unfinished = False  # The last call has gone out only in part.
        self._calling = calling
        self._dialect = dialect
        self._followers = Followers(tags=(*dialect.closing_tags, *dialect.markers), in_list=dialect.may_be_unmarked)
        self._cursor = Cursor()
        self._found: list[Found] = []
        self._prose = Trimmed(partial(self._emit, "text"))
        self._prose_end = ""  # These are the last two characters of prose since the last call.
        self._backticks = 0
        self._reading = self._read_thought() if in_thought else self._read_answer()

    def feed(self, text: str, last: bool = False, truncated: bool = False) -> list[Found]:
        """Returns what the text settles. The last piece is `truncated` unless the model itself ended the reply."""
        self._cursor.add(text, last, truncated)
        next(self._reading, None)
        found = self._found
        self._found = []
        return found

    def end_message(self) -> list[Found]:
        """Returns what the end of a message settles, and starts afresh. No call goes on into the next message."""
        found = self.feed("", last=True)
        self._cursor = Cursor()
        self._reading = self._read_answer()
        return found

    def _read_answer(self) -> Reading[None]:
        cursor = self._cursor
        markers = self._dialect.markers
        self._write_prose((yield from cursor.blanks()))
        if (yield from cursor.peek(*markers)) or (yield from self._opens_unmarked()):
            yield from self._read_calls()
        if not self._calling.formatted:  # Beside a format, calls come first or never.
            while (yield from cursor.copy_until(markers, self._write_prose)):
                yield from self._read_calls()
        self._emit("text", self._prose.release())
        yield from cursor.copy_until((), partial(self._emit, "text"))

    def _read_thought(self) -> Reading[None]:
        cursor = self._cursor
        openings = markers = self._dialect.markers
        if self._dialect.may_be_unmarked and not self._calling.enforced:  # A grammar checks only marked calls here.
            openings = (*markers, "[", "{")
        while (yield from cursor.copy_until(openings, self._write_prose)):
            if (yield from cursor.peek(*markers)) or (yield from self._opens_unmarked()):
                yield from self._read_calls()
            else:
                self._write_prose(cursor.advance(1))
        self._emit("text", self._prose.release())

    def _opens_unmarked(self) -> Reading[bool]:
        dialect = self._dialect
        is_possible = dialect.bare or (dialect.listed and not self._calling.formatted)
        if not is_possible or not (yield from self._cursor.peek("[", "{")):
            return False
        opening = re.compile(dialect.unmarked_opening) if self._calling.enforced else _LOOKS_LIKE_CALL
        return bool((yield from self._cursor.look(opening, _LONGEST_OPENING)))

    def _read_calls(self) -> Reading[None]:
        """Reads calls until something is not one, and gives that back as prose."""
        cursor = self._cursor
        while True:
            cursor.start_recording()
            is_marked = yield from self._skip(self._dialect.markers, signs="[")
            if self._calling.enforced:
                was_call = yield from self._stream_call()
            else:
                was_call = yield from self._read_unchecked_call(is_marked)
            if not was_call:
                self._give_back(cursor.stop_recording())
                return
            yield from self._skip(self._dialect.closing_tags, signs=",;]}")
            self._emit("markup", cursor.stop_recording())

    def _skip(self, tags: tuple[str, ...], signs: str) -> Reading[bool]:
        """Passes over these tags and signs, and blanks. Says whether there was a tag."""
        had_tag = False
        while True:
            yield from self._cursor.blanks()
            if (yield from self._cursor.take(*tags)):
                had_tag = True
            elif not (yield from self._cursor.take(*signs)):
                return had_tag

    def _give_back(self, text: str) -> None:
        """Deals with text that was read as a call, and is none."""
        if self._calling.enforced and self.calls:  # It is the start of a call that was truncated.
            self._emit("markup", text)
            return
        if isinstance(self._dialect.notation, JsonNotation):  # A string that lacks its quote runs into the next call.
            next_call = max(text.rfind(f"\n{marker}") for marker in self._dialect.markers)
            if next_call > 0:
                self._cursor.unread(text[next_call:])
                text = text[:next_call]
        if self._dialect.in_header:
            header, body_tag, body = text.partition(self._dialect.head_end)
            if body_tag:
                self._end_prose()
                self._emit("markup", header + body_tag)
                text = body
        self._write_prose(text)

    def _stream_call(self) -> Reading[bool]:
        name = yield from (self._read_enforced_json_head() if self._dialect.wrapped else self._read_head())
        if not name or (self._calling.formatted and name not in self._calling.tools):
            return False
        yield from self._cursor.blanks()
        self._end_prose()
        self._open(name)
        self.unfinished = True
        write = partial(self._emit, "arguments")
        is_whole = yield from self._dialect.notation.stream(self._cursor, write, self._calling.schema(name))
        self.unfinished = not is_whole
        return is_whole

    def _read_unchecked_call(self, is_marked: bool) -> Reading[bool]:
        """Reads a call that no grammar has checked, and sends it if it is sound and meant."""
        if self._dialect.wrapped:
            name, arguments = yield from self._read_wrapped_call(is_marked)
        else:
            name, arguments = yield from self._read_headed_call()
        if arguments is None or json_object(arguments) is None or not self._is_meant(name):
            return False
        self._end_prose()
        if self._calling.parallel or not self.calls:
            self._open(name)
            self._emit("arguments", arguments)
        return True

    def _read_wrapped_call(self, is_marked: bool) -> Reading[tuple[str, str | None]]:
        """Returns the name and the arguments from one JSON object, whose keys may come in any order."""
        text = yield from read_object(self._cursor, self._followers)
        call = json_object(text or "") or {}
        name = call.get("name")
        if not isinstance(name, str):
            return "", None
        has_arguments = bool(call.keys() & _ARGUMENT_KEYS)
        has_other_keys = bool(call.keys() - _ARGUMENT_KEYS - _HEAD_KEYS)
        if is_marked or self._calling.describes(name):
            is_call = has_arguments or not has_other_keys
        else:  # Only its shape tells it from data that has a name.
            is_call = has_arguments and not has_other_keys
        return name, _arguments_of(call) if is_call else None

    def _read_headed_call(self) -> Reading[tuple[str, str | None]]:
        name = yield from self._read_head()
        if not name:
            return "", None
        yield from self._cursor.blanks()
        is_prose = not self._dialect.in_header and _MID_SENTENCE.fullmatch(self._prose_end)
        if is_prose and (yield from self._cursor.is_finished()):  # The last sentence only names a call's head.
            return "", None
        arguments = yield from self._dialect.notation.read(self._cursor, self._calling.schema(name), self._followers)
        return name, arguments

    def _read_enforced_json_head(self) -> Reading[str]:
        """Returns the tool's name, or "". Only the grammar's own spelling counts: the rest is an output format's."""
        cursor = self._cursor
        if (yield from cursor.peek("{")) and (head := (yield from cursor.look(_ENFORCED_HEAD, _LONGEST_HEAD))):
            cursor.advance(len(head[0]))
            return head["name"]
        return ""

    def _read_head(self) -> Reading[str]:
        """Returns the tool's name, or "". Between it and the head's last tag, models put ids and content types."""
        cursor = self._cursor
        dialect = self._dialect
        before_name = dialect.before_name
        if before_name and before_name not in dialect.markers and not (yield from cursor.take(before_name)):
            return ""
        name = self._calling.tool_meant_by((yield from cursor.run(TOOL_NAME)))
        if not name or not (self._calling.describes(name) or (yield from self._head_goes_on())):
            return ""
        markers = "|".join(map(re.escape, dialect.markers))
        rest_of_head = re.compile(rf"((?!{markers})[^{{\n])*?{re.escape(dialect.head_end)}")
        if match := (yield from cursor.look(rest_of_head, _LONGEST_OPENING)):
            cursor.advance(len(match[0]))
            return name
        return ""

    def _head_goes_on(self) -> Reading[bool]:
        """Says whether a tag of the head comes next. Without one, an unknown name is just a word."""
        return bool((yield from self._cursor.peek(*self._dialect.name_endings)))

    def _is_meant(self, name: str) -> bool:
        """Tells a call from a mention of one. Examples have made-up names, so those are taken with more care."""
        if self._calling.restricted and name not in self._calling.tools:  # The client might have that tool, and run it.
            return False
        if self._dialect.in_header:
            return bool(_VALID_NAME.fullmatch(name))
        in_code = self._backticks % 2 == 1
        if self._calling.describes(name):
            return not (in_code and self._prose_end.endswith("`"))
        return bool(_VALID_NAME.fullmatch(name)) and not in_code and not _MID_SENTENCE.fullmatch(self._prose_end)

    def _write_prose(self, text: str) -> None:
        self._backticks += text.count("`")
        self._prose_end = (self._prose_end + text)[-2:]
        self._prose.write(text)

    def _end_prose(self) -> None:
        self._emit("markup", self._prose.release())
        self._prose_end = ""

    def _open(self, name: str) -> None:
        self.calls += 1
        self._emit("name", name)

    def _emit(self, kind: FoundKind, text: str) -> None:
        if text:
            self._found.append(Found(kind, text))


def _arguments_of(call: dict[str, Any]) -> str | None:
    """Returns a call's arguments as JSON. Models also leave them out, or write their JSON inside a string."""
    arguments = call.get("arguments", call.get("parameters"))
    if arguments is None or arguments == "":
        return "{}"
    if not isinstance(arguments, str):
        return to_json(arguments)
    cursor = Cursor()
    cursor.add(arguments.strip(), last=True)
    mended = cursor.complete(read_object(cursor, Followers()))
    return mended if cursor.complete(cursor.is_finished()) else None
