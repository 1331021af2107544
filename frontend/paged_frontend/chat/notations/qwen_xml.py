"""Qwen's arguments, each of which stands between tags. Nothing in a value is escaped, so a value may mention tags."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from paged_common.text.json_text import to_json

from ..cursor import BLANK, Cursor, Reading, Write
from ..schema import Schema
from .bare_values import is_written_as_json, text_of, typed
from .interface import Followers
from .plain_json import escaping

PARAMETER = "<parameter="
PARAMETER_END = "</parameter>"
FUNCTION = "<function="
FUNCTION_END = "</function>"
CALL = "<tool_call>"
CALL_END = "</tool_call>"

_LOOK_AHEAD = 256  # This many characters hold a few tags and the longest name of a tool.
_NAME = re.compile(r"[^>\n]*")
_NEXT_TAG = f"(?={PARAMETER}|{FUNCTION_END})"
_ENFORCED_VALUE_END = re.compile(f"(\n?{PARAMETER_END})?\n{_NEXT_TAG}")
_VALUE_END = re.compile(f"{PARAMETER_END}{BLANK}*{_NEXT_TAG}")
_PARAMETER_TAG = re.compile(f"(?s){PARAMETER}(?P<name>[^>\n]*)>(?P<after>.)")
_CALL_OPENING = re.compile(
    rf"({CALL}{BLANK}*)?{FUNCTION}[\w.:-]+>{BLANK}*({PARAMETER}|{FUNCTION_END}|{CALL_END}|{CALL})"
)
_CLOSING_TAGS = re.compile(f"(({PARAMETER_END}|{FUNCTION_END}|{CALL_END}){BLANK}*)+")


@dataclass(frozen=True)
class XmlNotation:
    """Strings have no quotes, so only the schema tells 42 from "42"."""

    tags: ClassVar[tuple[str, ...]] = (PARAMETER_END, FUNCTION_END)

    def write(self, arguments: dict[str, Any]) -> str:
        parameters = []
        for name, value in arguments.items():
            parameters.append(f"{PARAMETER}{name}>\n{text_of(value)}\n{PARAMETER_END}\n")
        return "".join(parameters) + FUNCTION_END

    def stream(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        """It passes over a tag that came at the wrong time, after which the grammar has forced the right one."""
        write("{")
        required = schema.node.get("required")
        missing = set(map(str, required)) if isinstance(required, list) else set()
        comma = ""
        while tag := (yield from cursor.take(PARAMETER, FUNCTION_END)):
            if tag == FUNCTION_END and missing:
                if (yield from cursor.take(f"\n{PARAMETER}")):
                    tag = PARAMETER
                elif (yield from cursor.truncated_rest(within=len(PARAMETER) + 1)) is not None:
                    return False
            if tag == FUNCTION_END or (yield from cursor.take(FUNCTION_END)):
                write("}")
                return True
            name = yield from cursor.run(_NAME)
            if not (yield from cursor.take(">\n")):
                return False
            missing.discard(name)
            write(f"{comma}{to_json(name)}: ")
            if not (yield from _stream_value(cursor, write, schema.member(name))):
                return False
            comma = ", "
        return False

    def read(self, cursor: Cursor, schema: Schema, followers: Followers) -> Reading[str | None]:
        arguments: dict[str, Any] = {}

        def is_expected(name: str) -> bool:
            return name not in arguments and schema.lists_member(name)

        while (yield from cursor.take(PARAMETER)):
            name = yield from cursor.run(_NAME)
            if not (yield from cursor.take(">")):
                return None
            arguments[name] = None
            text = yield from _UncheckedValue(cursor, is_expected).read()
            if text is None:
                return None
            arguments[name] = typed(text, schema.member(name).types(), is_json=False)
            yield from cursor.blanks()
            yield from cursor.take(PARAMETER_END)
            yield from cursor.blanks()
        # The last value has found the call's end already. Without one, a lone opening tag may be just a mention.
        is_whole = (yield from cursor.take(FUNCTION_END)) or arguments or (yield from followers.come_next(cursor))
        return to_json(arguments) if is_whole else None


def may_be_empty(schema: Schema) -> bool:
    """Says whether a value is free text that needs no characters, so that the next tag may follow its own at once."""
    if not schema.assertions or not schema.is_enforced:
        return True
    free_texts = (each for each in schema.options() if each.listed is None and "string" in each.types())
    return schema.is_text() and any(not each.node.get("minLength") for each in free_texts)


def _stream_value(cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
    if (yield from cursor.peek(PARAMETER, FUNCTION_END)) and may_be_empty(schema):
        write('""')
        return True
    types = schema.types()
    is_json = is_written_as_json(schema)
    if types == {"string"} and not is_json:
        write('"')
        if not (yield from _copy_enforced_text(cursor, escaping(write))):
            return False
        write('"')
        return True
    pieces: list[str] = []
    if not (yield from _copy_enforced_text(cursor, pieces.append)):
        return False
    write(to_json(typed("".join(pieces), types, is_json)))
    return True


def _copy_enforced_text(cursor: Cursor, write: Write) -> Reading[bool]:
    endings = (PARAMETER_END, f"\n{PARAMETER_END}", f"\n{PARAMETER}", f"\n{FUNCTION_END}")
    while (yield from cursor.copy_until(endings, write)):
        if end := (yield from cursor.look(_ENFORCED_VALUE_END, within=32)):
            cursor.advance(len(end[0]))
            return True
        write(cursor.advance(1))
    return False


class _UncheckedValue:
    """Finds the end of one value, though closing tags may be missing and the value may itself be about tags.

    A value ends at its closing tag if a parameter or the function's end comes next. Failing that, it ends at a
    parameter that the tool still expects, or at the last closing tags before the next call or the end of the reply.

    Any other parameter or call that opens inside it is an example, provided that the value is closed afterwards.
    """

    def __init__(self, cursor: Cursor, is_expected: Callable[[str], bool]) -> None:
        self._cursor = cursor
        self._is_expected = is_expected
        self._has_own_lines = False  # Its tags stand on lines of their own, so a tag within a line is only mentioned.
        self._pieces: list[str] = []
        # These three are indexes of pieces.
        self._searched = 0  # The value ends at no closing tag before this one.
        self._inner_parameter: int | None = None
        self._inner_call: int | None = None

    def read(self) -> Reading[str | None]:
        """Returns the value, and leaves unread whatever ends it. Returns None if it never ends."""
        cursor = self._cursor
        self._has_own_lines = bool((yield from cursor.peek("\n")))
        while tag := (yield from cursor.copy_until((PARAMETER, PARAMETER_END, FUNCTION, CALL), self._pieces.append)):
            if tag == PARAMETER_END:
                if (yield from cursor.look(_VALUE_END, within=48)):
                    return self._end()
                self._inner_parameter = None
            elif tag == PARAMETER:
                if (yield from self._next_parameter_opens()):
                    return self._end()
            elif (yield from cursor.look(_CALL_OPENING, _LOOK_AHEAD)):
                if self._unread_closing_tags() or (self._tag_counts() and cursor.is_rereading):
                    return self._end()
                if self._tag_counts():
                    yield from self._copy_inner_call()
                    continue
            self._pieces.append(cursor.advance(len(tag)))

        if not (yield from cursor.is_finished()):
            return None
        if self._unread_closing_tags():
            return self._end()
        if self._inner_call is None:
            return None
        self._unread_from(self._inner_call)
        return self._end()

    def _tag_counts(self) -> bool:
        """Says whether the tag at the cursor stands where this call's own tags do."""
        return not self._has_own_lines or self._pieces[-1].endswith("\n")

    def _next_parameter_opens(self) -> Reading[bool]:
        tag = yield from self._cursor.look(_PARAMETER_TAG, _LOOK_AHEAD)
        if not tag:
            return False
        ends_line = tag["after"] == "\n"
        if self._is_expected(tag["name"]):
            return self._tag_counts() or ends_line
        if self._tag_counts() and (ends_line or not self._has_own_lines):
            if self._cursor.is_rereading:
                return True
            if self._inner_parameter is None:
                self._inner_parameter = len(self._pieces)
        return False

    def _copy_inner_call(self) -> Reading[None]:
        cursor = self._cursor
        if self._inner_call is None:
            self._inner_call = len(self._pieces)
        yield from cursor.copy_until((FUNCTION_END, CALL_END), self._pieces.append)
        self._pieces.append((yield from cursor.take(FUNCTION_END)) + (yield from cursor.blanks()))
        if closing := (yield from cursor.take(CALL_END)):
            self._pieces.append(closing)
        self._searched = len(self._pieces)

    def _unread_closing_tags(self) -> bool:
        """Goes back to the last run of closing tags that is no mention. Says whether there is one."""
        start = self._searched
        self._searched = len(self._pieces)
        text = "".join(self._pieces[start:])
        for run in reversed(list(_CLOSING_TAGS.finditer(text))):
            if self._run_counts(run):
                self._cursor.unread(text[run.start() :])
                self._shorten(start, run.start())
                return True
        return False

    def _run_counts(self, run: re.Match[str]) -> bool:
        starts_line = run.string.endswith("\n", 0, run.start())
        ends_line = "\n" in run[0] or run.end() == len(run.string)
        return starts_line or ends_line or not self._has_own_lines

    def _shorten(self, index: int, length: int) -> None:
        """Keeps only `length` characters from the piece at `index` onwards, in the pieces that they came in."""
        while length > len(self._pieces[index]):
            length -= len(self._pieces[index])
            index += 1
        self._pieces[index:] = [self._pieces[index][:length]]

    def _unread_from(self, index: int) -> None:
        self._cursor.unread("".join(self._pieces[index:]))
        del self._pieces[index:]

    def _end(self) -> str:
        if self._inner_parameter is not None:  # It had no closing tag of its own, so it is the next parameter.
            self._unread_from(self._inner_parameter)
        return "".join(self._pieces).removeprefix("\n").removesuffix("\n")
