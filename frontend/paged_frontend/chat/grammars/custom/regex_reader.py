"""Reads a regular expression in Rust's syntax into a tree. llguidance must already have accepted it."""

import re

from .tree import CharacterClass, Node, Text, Unsupported, choice_of, repeated, sequence_of

_ANCHOR = re.compile(r"[$^]|\\[Az]")  # llguidance allows these only at the ends, where they change nothing.
_ESCAPE = re.compile(r"\\([pPxuU]\{[^}]*\}|[pP].|x.{2}|u.{4}|U.{8}|.)", re.DOTALL)
_FLAGS = re.compile(r"\(\?(?P<on>[a-zA-Z]*)-?(?P<off>[a-zA-Z]*)(?P<end>[:)])")
_GROUP = re.compile(r"\((\?P?<[^>]*>)?")
_QUANTIFIER = re.compile(r"(?P<operator>[?*+]|\{[\d\s,]+\})\??")  # A lazy one matches the same texts.
_CLASS_OPENING = re.compile(r"\[\^?\]?")  # A closing bracket that comes first is a member.
_CLASS_PIECE = re.compile(r"\\.|.", re.DOTALL)
_SPACING = re.compile(r"(\s|#[^\n]*)*")


def read_regex(source: str, flags: str = "") -> Node:
    return _Reader(source, flags).alternatives()


def character(letter: str, ignore_case: bool) -> Node:
    if ignore_case and letter.lower() != letter.upper():
        return CharacterClass(code_point(letter), flags="i")
    return Text(letter)


def code_point(letter: str) -> str:
    return f"\\x{{{ord(letter):x}}}"


class _Reader:
    def __init__(self, source: str, flags: str) -> None:
        self._source = source
        self._position = 0
        self._flags = {"u", *flags}

    def alternatives(self) -> Node:
        """Reads to the end of the expression or of the open group, and passes the group's closing bracket."""
        options = [self._sequence()]
        while self._next_letter() == "|":
            options.append(self._sequence())
        return choice_of(options)

    def _sequence(self) -> Node:
        items = []
        self._skip_spacing()
        while self._peek() not in ("", "|", ")"):
            item = self._atom()
            self._skip_spacing()
            while quantifier := self._take(_QUANTIFIER):
                item = repeated(item, quantifier["operator"])
                self._skip_spacing()
            items.append(item)
        return sequence_of(items)

    def _atom(self) -> Node:
        if self._peek() == "(":
            return self._group()
        if self._peek() == "[":
            return self._class(self._bracketed())
        if self._take(_ANCHOR):
            return Text("")
        if escape := self._take(_ESCAPE):
            return self._class(escape[0])
        letter = self._next_letter()
        if letter != ".":
            return character(letter, ignore_case="i" in self._flags)
        if "s" in self._flags:
            return CharacterClass(r"[\x00-\x{10ffff}]")
        return CharacterClass(r"[^\r\n]" if "R" in self._flags else r"[^\n]")

    def _group(self) -> Node:
        outer_flags = self._flags
        if change := self._take(_FLAGS):
            self._flags = (outer_flags | set(change["on"])) - set(change["off"])
            if change["end"] == ")":  # These flags last until the end of the enclosing group.
                return Text("")
        else:
            self._take(_GROUP)
        content = self.alternatives()
        self._flags = outer_flags
        return content

    def _bracketed(self) -> str:
        """Returns the source of a class, which may have others inside it."""
        start = self._position
        depth = 0
        while True:
            if self._take(_CLASS_OPENING):
                depth += 1
            elif (piece := self._take(_CLASS_PIECE)) is None:
                raise Unsupported(self._source[start:])
            elif piece[0] == "]":
                depth -= 1
            if depth == 0:
                return self._source[start : self._position]
            self._skip_spacing()

    def _class(self, source: str) -> CharacterClass:
        enabled = "".join(sorted(self._flags & {"i", "x"}))
        return CharacterClass(source, flags=enabled if "u" in self._flags else f"{enabled}-u")

    def _skip_spacing(self) -> None:
        if "x" in self._flags:
            self._take(_SPACING)

    def _peek(self) -> str:
        return self._source[self._position : self._position + 1]

    def _next_letter(self) -> str:
        letter = self._peek()
        self._position += len(letter)
        return letter

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._source, self._position):
            self._position = match.end()
        return match
