"""Arguments that are written as JSON, and the slips that models make in it."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from paged_common.text.json_text import to_json

from ..cursor import Cursor, Reading, Write
from ..schema import Schema
from .interface import Followers

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print these, and so models do too.
CLOSERS = {"{": "}", "[": "]"}

_BETWEEN_BRACKETS = re.compile(r"[ \t\r\n,:0-9.+\-a-zE]*")  # All that JSON has outside of strings, but for brackets.
_WORD = re.compile(r"[0-9A-Za-z.+\-]*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)|[\x00-\x1f]", re.DOTALL)  # It also matches what needs an escape.
_ESCAPED_LETTERS = "\"'\\/bfnrt"
_WINDOWS_PATH = re.compile(r"""(^|[\s"'=(])([A-Za-z]:|\.\.?)\\(?![\\"])""")


@dataclass(frozen=True)
class JsonNotation:
    tags: ClassVar[tuple[str, ...]] = ()

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)

    def stream(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        if not (yield from cursor.peek("{")):
            return False
        depth = 0
        while sign := (yield from cursor.take(*'"{}[]')):
            write(sign)
            if sign != '"':
                depth += 1 if sign in CLOSERS else -1
                if depth == 0:
                    return True
            elif not (yield from copy_rest_of_string(cursor, write)):
                return False
            yield from cursor.copy_run(_BETWEEN_BRACKETS, write)
        return False

    def read(self, cursor: Cursor, schema: Schema, followers: Followers) -> Reading[str | None]:
        if (yield from cursor.peek("{")):
            return (yield from read_object(cursor, followers))
        has_no_arguments = yield from followers.come_next(cursor)
        return "{}" if has_no_arguments else None


def read_object(cursor: Cursor, followers: Followers) -> Reading[str | None]:
    """Reads one object, or gives up at the first character that cannot belong to it.

    It mends strings, Python's words, a comma before a closing sign, and braces that are missing at the end.
    """
    if not (yield from cursor.take("{")):
        return None
    pieces = ["{"]
    awaited = ["}"]  # These closing signs are still to come, the innermost last.
    previous = "{"  # This is the last sign, or "value" after a key or a value.
    while awaited:
        blanks = yield from cursor.blanks()
        value_is_due = previous in ("[", ":") or (previous == "," and awaited[-1] == "]")
        sign = yield from cursor.take('"', ",", ":", awaited[-1], *(CLOSERS if value_is_due else ()))
        word = (yield from cursor.run(_WORD)) if value_is_due and not sign else ""
        if not sign and not word:
            break
        if sign == awaited[-1] and previous == ",":
            pieces.pop()
        pieces.append(blanks + (sign or PYTHON_WORDS.get(word, word)))
        if sign == '"' and not (yield from mend_rest_of_string(cursor, pieces.append)):
            return None
        if sign in CLOSERS:
            awaited.append(CLOSERS[sign])
        elif sign == awaited[-1]:
            awaited.pop()
        previous = sign if sign in ("{", "[", ",", ":") else "value"

    if awaited:
        if not (yield from _lacks_only_braces(cursor, followers, awaited, previous)):
            return None
        if previous == ",":
            pieces.pop()
    return "".join(pieces + awaited)


def _lacks_only_braces(cursor: Cursor, followers: Followers, awaited: list[str], previous: str) -> Reading[bool]:
    """Says whether the model has moved on from an object that is still open."""
    if followers.in_list and awaited == ["}"]:
        rest_of_list = ("{",) if previous == "," else ("]", ";")
        if (yield from cursor.peek(*rest_of_list)):
            return True
    if "]" in awaited or previous in (",", ":"):
        return False
    return (yield from followers.come_next(cursor))


def copy_rest_of_string(cursor: Cursor, write: Write) -> Reading[bool]:
    """Copies a string as it is written, from after its opening quote, and says whether it was closed."""
    while sign := (yield from cursor.copy_until(('"', '\\"', "\\\\"), write)):
        write(cursor.advance(len(sign)))
        if sign == '"':
            return True
    return False


def mend_rest_of_string(cursor: Cursor, write: Write) -> Reading[bool]:
    """Copies a string that no grammar has checked, once it is closed. Says whether it was."""
    pieces: list[str] = []
    is_closed = yield from copy_rest_of_string(cursor, pieces.append)
    if is_closed:
        write(_mended("".join(pieces)))
    return is_closed


def _mended(written: str) -> str:
    r"""Escapes raw control characters, and each backslash that was meant as itself.

    A backslash that starts no escape shows that the model has not doubled them. Then `\b` is a regular expression's and
    `\f` is LaTeX's, and in a Windows path `\n`, `\r` and `\t` begin names too.
    """
    literal_letters = ""
    if any(len(letter) == 1 and letter not in _ESCAPED_LETTERS for letter in _ESCAPE.findall(written)):
        literal_letters = "bfnrt" if _WINDOWS_PATH.search(written) else "bf"

    def mend(escape: re.Match[str]) -> str:
        letter = escape[1]
        if letter == "'":
            return letter
        is_sound = letter and (len(letter) > 1 or (letter in _ESCAPED_LETTERS and letter not in literal_letters))
        return escape[0] if is_sound else to_json(escape[0])[1:-1]

    return _ESCAPE.sub(mend, written)


def escaping(write: Write) -> Write:
    """Returns a writer that escapes its text for the inside of a JSON string."""
    return lambda text: write(to_json(text)[1:-1])
