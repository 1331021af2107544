"""Gemma 4's arguments. They are like JSON, but keys are bare, and strings have a quote token and no escapes."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from paged_common.text.json_text import to_json

from ..cursor import Cursor, Reading, Write
from ..schema import Schema
from .interface import Followers
from .plain_json import CLOSERS, PYTHON_WORDS, escaping, mend_rest_of_string

_WORD = re.compile(r'[^{}\[\],:<"\n]*')


@dataclass(frozen=True)
class GemmaNotation:
    """Plain JSON is read too, since a grammar falls back on it for what it cannot enforce otherwise."""

    QUOTE = '<|"|>'
    tags: ClassVar[tuple[str, ...]] = (QUOTE,)

    def key(self, name: str) -> str:
        can_be_bare = name and _WORD.fullmatch(name) and name == name.strip()
        return name if can_be_bare else self.write(name)

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            members = (f"{self.key(name)}:{self.write(value)}" for name, value in arguments.items())
            return "{" + ",".join(members) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        if isinstance(arguments, str) and self.QUOTE not in arguments:
            return self.QUOTE + arguments + self.QUOTE
        return to_json(arguments)

    def stream(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        return self._copy_object(cursor, write, followers=None)

    def read(self, cursor: Cursor, schema: Schema, followers: Followers) -> Reading[str | None]:
        pieces: list[str] = []
        is_whole = yield from self._copy_object(cursor, pieces.append, followers)
        return "".join(pieces) if is_whole else None

    def _copy_object(self, cursor: Cursor, write: Write, followers: Followers | None) -> Reading[bool]:
        """Writes one object as JSON. Braces that are missing before one of the `followers` are added."""
        if not (yield from cursor.peek("{")):
            return False
        depth = 0
        comma = ""  # It is held back, and dropped if a closing sign follows.
        while True:
            yield from cursor.blanks()
            if followers and not comma and (yield from followers.come_next(cursor)):
                write("}" * depth)
                return True
            sign = yield from cursor.take(self.QUOTE, *'"{}[],:')
            if sign not in CLOSERS.values():
                write(comma)
            comma = ", " if sign == "," else ""
            if sign in CLOSERS or sign in CLOSERS.values():
                write(sign)
                depth += 1 if sign in CLOSERS else -1
                if depth == 0:
                    return True
            elif sign == ":":
                write(": ")
            elif sign != "," and not (yield from self._copy_scalar(cursor, write, quote=sign)):
                return False

    def _copy_scalar(self, cursor: Cursor, write: Write, quote: str) -> Reading[bool]:
        """Copies a key or a value. Its opening `quote`, if it has one, has been read."""
        if not quote:
            word = (yield from cursor.run(_WORD)).strip()
            is_key = yield from cursor.peek(":")
            write(to_json(word) if is_key else PYTHON_WORDS.get(word, word))
            return bool(word)
        write('"')
        if quote != self.QUOTE:
            return (yield from mend_rest_of_string(cursor, write))
        yield from cursor.copy_until((self.QUOTE,), escaping(write))
        if not (yield from cursor.take(self.QUOTE)):
            return False
        write('"')
        return True
