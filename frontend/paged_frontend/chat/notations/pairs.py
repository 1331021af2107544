"""Arguments as pairs of a key and a value, each between tags, as GLM and MiniMax write them.

Nothing in a value is escaped, so a value may mention tags. Its closing tag counts only if the call goes on after it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paged_common.text.json_text import to_json

from ..cursor import Cursor, Reading, Write
from ..schema import Schema
from .bare_values import is_written_as_json, text_of, typed
from .interface import Followers
from .plain_json import escaping

_LONGEST_KEY = 256  # characters, with its tags


@dataclass(frozen=True, kw_only=True)
class PairsNotation:
    """Models differ in whether they break lines between the tags, so blanks there are always optional."""

    key_begin: str
    key_end: str
    value_begin: str  # It is empty where the key is an attribute of the value's own tag.
    value_end: str
    end: str  # This tag closes the call.

    @property
    def tags(self) -> tuple[str, ...]:
        return self.key_begin, self.key_end, self.value_begin, self.value_end, self.end

    @property
    def openings(self) -> tuple[str, ...]:
        return self.key_begin, self.end, f"\n{self.key_begin}", f"\n{self.end}"

    def write(self, arguments: dict[str, Any]) -> str:
        before_value = self.key_end + (f"\n{self.value_begin}" if self.value_begin else "")
        pairs = (
            f"{self.key_begin}{name}{before_value}{text_of(value)}{self.value_end}\n"
            for name, value in arguments.items()
        )
        return "\n" + "".join(pairs) + self.end

    def stream(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        is_whole = yield from self._stream_pairs(cursor, write, schema)
        if not is_whole:
            cursor.advance(len((yield from self._truncated_tag(cursor)) or ""))
        return is_whole

    def read(self, cursor: Cursor, schema: Schema, followers: Followers) -> Reading[str | None]:
        arguments: dict[str, Any] = {}

        def is_expected(name: str) -> bool:
            return name not in arguments and schema.lists_member(name)

        while (yield from cursor.take(self.key_begin)):
            name = yield from self._read_key(cursor)
            if name is None:
                return None
            arguments[name] = None
            text = yield from self._read_unchecked_value(cursor, followers, is_expected)
            if text is None:
                return None
            arguments[name] = typed(text, schema.member(name).types(), is_json=False)
        # The last value has found the call's end already. Without one, a lone name may be just a mention.
        is_whole = (yield from cursor.take(self.end)) or arguments
        return to_json(arguments) if is_whole else None

    def _read_key(self, cursor: Cursor) -> Reading[str | None]:
        """Reads from a key's first letter up to its value's, and returns the key."""
        pieces: list[str] = []
        yield from cursor.copy_until((self.key_end, "\n", self.value_end, self.end), pieces.append)
        if not (yield from cursor.take(self.key_end)):
            return None
        if self.value_begin:
            yield from cursor.blanks()
            if not (yield from cursor.take(self.value_begin)):
                return None
        return "".join(pieces)

    def _stream_pairs(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        write("{")
        comma = ""
        while (yield from cursor.take(self.key_begin)):
            name = yield from self._read_key(cursor)
            if name is None:
                return False
            write(f"{comma}{to_json(name)}: ")
            if not (yield from self._stream_value(cursor, write, schema.member(name))):
                return False
            comma = ", "
        if not (yield from cursor.take(self.end)):
            return False
        write("}")
        return True

    def _stream_value(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        types = schema.types()
        is_json = is_written_as_json(schema)
        if types == {"string"} and not is_json:
            write('"')
            if not (yield from self._copy_enforced_text(cursor, escaping(write))):
                return False
            write('"')
            return True
        pieces: list[str] = []
        if is_json:
            yield from self._copy_enforced_json(cursor, pieces.append)
        if not (yield from self._copy_enforced_text(cursor, pieces.append)):
            return False
        write(to_json(typed("".join(pieces), types, is_json)))
        return True

    def _copy_enforced_json(self, cursor: Cursor, write: Write) -> Reading[None]:
        """Copies up to the first closing tag that is not inside a string."""
        while (yield from cursor.copy_until(('"', self.value_end), write)) == '"':
            write(cursor.advance(1))
            while (yield from cursor.copy_until(('"', "\\"), write)) == "\\":
                write(cursor.advance(1))
                write((yield from cursor.take('"', "\\")))
            write(cursor.advance(1))

    def _copy_enforced_text(self, cursor: Cursor, write: Write) -> Reading[bool]:
        while (yield from cursor.copy_until((self.value_end,), write)):
            closing = cursor.advance(len(self.value_end)) + (yield from cursor.blanks())
            if (yield from cursor.peek(self.key_begin, self.end)):
                return True
            if (yield from self._truncated_tag(cursor)) is not None:
                return False
            write(closing)
        return False

    def _truncated_tag(self, cursor: Cursor) -> Reading[str | None]:
        """Returns the rest of a truncated reply, if that is the start of a tag. It may be empty."""
        rest = yield from cursor.truncated_rest(within=max(map(len, self.tags)))
        return rest if rest is not None and any(tag.startswith(rest) for tag in self.tags) else None

    def _read_unchecked_value(
        self, cursor: Cursor, followers: Followers, is_expected: Callable[[str], bool]
    ) -> Reading[str | None]:
        """Returns the value, or None if it never ends.

        If its closing tag was left out, it ends at a key that the tool still expects, or at the end of the call.
        """
        pieces: list[str] = []
        whole_key = re.compile(f"{re.escape(self.key_begin)}(.*?){re.escape(self.key_end)}")
        while tag := (yield from cursor.copy_until((self.value_end, self.key_begin, self.end), pieces.append)):
            if tag == self.key_begin:
                key = yield from cursor.look(whole_key, _LONGEST_KEY)
                if key and is_expected(key[1]):
                    return "".join(pieces).removesuffix("\n")
                pieces.append(cursor.advance(len(tag)))
                continue
            closing = cursor.advance(len(tag)) + (yield from cursor.blanks())
            if tag == self.value_end:
                if (yield from cursor.peek(self.key_begin, self.end)) or (yield from followers.come_next(cursor)):
                    return "".join(pieces)
            elif (yield from followers.come_next(cursor)):
                cursor.unread(closing)
                return "".join(pieces).removesuffix("\n")
            pieces.append(closing)
        return None
