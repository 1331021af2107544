"""The ways of writing a call's arguments. Each is written from an object, and read back as JSON text."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from paged_common.text.json_text import json_value, to_json

from .cursor import BLANK, Cursor, Reading, Write
from .schema import Schema, type_of

_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
_JSON_FILLING = re.compile(r"[ \t\r\n,:0-9.+\-a-zE]*")  # all that JSON has outside strings, but for brackets
_STRING_FILLING = re.compile(r'[^"\\\n]*')


class Notation(Protocol):
    tags: ClassVar[tuple[str, ...]]

    def write(self, arguments: dict[str, Any]) -> str: ...

    def read(self, cursor: Cursor, write: Write, schema: Schema, enforced: bool) -> Reading[bool]:
        """Writes JSON as it goes, and says whether it came to the end. Unless `enforced`, that JSON may be unsound."""


@dataclass(frozen=True)
class JsonNotation:
    tags: ClassVar[tuple[str, ...]] = ()

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def read(self, cursor: Cursor, write: Write, schema: Schema, enforced: bool) -> Reading[bool]:
        return copy_json_object(cursor, write)


@dataclass(frozen=True)
class XmlNotation:
    """Each argument is between tags. Strings have no quotes, so only the schema tells 42 from "42"."""

    OPEN, CLOSE, END = "<parameter=", "</parameter>", "</function>"
    PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the templates write them, and so the models
    tags: ClassVar[tuple[str, ...]] = (CLOSE, END)

    _NAME = re.compile(r"[^>\n]*")
    _VALUE_END = re.compile(rf"\n?{CLOSE}{BLANK}*(?={OPEN}|{END})")  # anywhere else, the tag is part of the value

    def write(self, arguments: dict[str, Any]) -> str:
        values = {name: value if isinstance(value, str) else to_json(value) for name, value in arguments.items()}
        return "".join(f"{self.OPEN}{name}>\n{value}\n{self.CLOSE}\n" for name, value in values.items()) + self.END

    def read(self, cursor: Cursor, write: Write, schema: Schema, enforced: bool) -> Reading[bool]:
        write("{")
        comma = ""
        while (yield from cursor.take(self.OPEN)):
            name = yield from cursor.run(self._NAME)
            if not (yield from cursor.take(">")):
                return False
            yield from cursor.take("\n")
            write(f"{comma}{to_json(name)}: ")
            if not (yield from self._value(cursor, write, schema.member(name), enforced)):
                return False
            comma = ", "
        if ended := (yield from cursor.take(self.END)):
            write("}")
        return bool(ended)

    def _value(self, cursor: Cursor, write: Write, schema: Schema, enforced: bool) -> Reading[bool]:
        types = schema.types()
        quoted = enforced and bool(schema.assertions) and not schema.is_text()  # the grammar has had it written as JSON
        if types == {"string"} and not quoted:
            write('"')
            if ended := (yield from self._copy_text(cursor, _escaping(write))):
                write('"')
            return ended
        pieces: list[str] = []
        if ended := (yield from self._copy_text(cursor, pieces.append)):
            write(to_json(self._typed("".join(pieces), types, quoted)))
        return ended

    def _copy_text(self, cursor: Cursor, write: Write) -> Reading[bool]:
        while (yield from cursor.copy_until((f"\n{self.CLOSE}", self.CLOSE), write)):
            if end := (yield from cursor.look(self._VALUE_END, within=48)):
                cursor.advance(len(end[0]))
                return True
            write(cursor.advance(1))
        return False

    def _typed(self, text: str, types: frozenset[str], quoted: bool) -> Any:
        """What fits none of the types stays text, for the client to refuse."""
        word = text.strip()
        try:
            value = self.PYTHON_WORDS[word] if word in self.PYTHON_WORDS else json_value(text)
        except ValueError:
            return text
        return value if quoted or type_of(value) in types - {"string"} else text


@dataclass(frozen=True)
class GemmaNotation:
    """Like JSON, but keys are bare, and strings are between two of a token of their own, with no escapes.

    Plain JSON is read too: a grammar falls back on it for what it cannot enforce otherwise.
    """

    QUOTE = '<|"|>'
    tags: ClassVar[tuple[str, ...]] = (QUOTE,)

    _WORD = re.compile(r'[^{}\[\],:<"\n]*')

    def key(self, name: str) -> str:
        return name if name and self._WORD.fullmatch(name) and name == name.strip() else self.write(name)

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return "{" + ",".join(f"{self.key(name)}:{self.write(value)}" for name, value in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        bare = isinstance(arguments, str) and self.QUOTE not in arguments
        return self.QUOTE + arguments + self.QUOTE if bare else to_json(arguments)

    def read(self, cursor: Cursor, write: Write, schema: Schema, enforced: bool) -> Reading[bool]:
        if not (yield from cursor.peek("{")):
            return False
        depth = 0
        while True:
            yield from cursor.blanks()
            sign = yield from cursor.take(self.QUOTE, *'"{}[],:')
            if sign in _NESTING:
                write(sign)
                if not (depth := depth + _NESTING[sign]):
                    return True
            elif sign in (",", ":"):
                write(f"{sign} ")
            elif not (yield from self._scalar(cursor, write, sign)):
                return False

    def _scalar(self, cursor: Cursor, write: Write, quote: str) -> Reading[bool]:
        """A key or a value, after its opening quote if it has one."""
        if not quote:
            word = (yield from cursor.run(self._WORD)).strip()
            write(to_json(word) if (yield from cursor.peek(":")) else word)
            return bool(word)
        write('"')
        if quote != self.QUOTE:
            return (yield from _copy_rest_of_string(cursor, write))
        yield from cursor.copy_until((self.QUOTE,), _escaping(write))
        if closed := (yield from cursor.take(self.QUOTE)):
            write('"')
        return bool(closed)


def copy_json_object(cursor: Cursor, write: Write) -> Reading[bool]:
    """To its closing brace. It gives up at a character that JSON cannot have there, such as the next tag's."""
    if not (yield from cursor.peek("{")):
        return False
    depth = 0
    while sign := (yield from cursor.take('"', *_NESTING)):
        write(sign)
        if sign == '"':
            if not (yield from _copy_rest_of_string(cursor, write)):
                return False
        elif not (depth := depth + _NESTING[sign]):
            return True
        yield from cursor.copy_run(_JSON_FILLING, write)
    return False


def _copy_rest_of_string(cursor: Cursor, write: Write) -> Reading[bool]:
    while True:
        yield from cursor.copy_run(_STRING_FILLING, write)
        sign = (yield from cursor.take('"', '\\"', "\\\\")) or (yield from cursor.take("\\"))
        write(sign)
        if sign in ('"', ""):
            return bool(sign)


def _escaping(write: Write) -> Write:
    """For the inside of a JSON string."""
    return lambda text: write(to_json(text)[1:-1])
