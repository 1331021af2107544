"""Writes a part of a client's grammar as one lexeme, either for raw text or for the inside of a JSON string."""

import json
from collections.abc import Iterator

from ..lark import NO_FORCING, Rules, quoted
from .tree import CharacterClass, Choice, Node, Recursion, Repeat, Sequence, Terminal, Text

BACKSLASH = quoted("\\")

_ESCAPED = frozenset(map(chr, range(0x20))) | {'"', "\\"}
_BEYOND_ASCII = r"/[^\x00-\x7f]/"
_HEX = "[0-9a-f]"
_ONE_UNIT = f"00[89a-f]{_HEX}|0[1-9a-f]{_HEX}{{2}}|[1-9a-cef]{_HEX}{{3}}|d[0-7]{_HEX}{{2}}"  # UTF-16, from 0x80 on
_SURROGATE_PAIR = rf"d[89ab]{_HEX}{{2}}\\(?-i:u)d[c-f]{_HEX}{{2}}"
_ESCAPE_BEYOND_ASCII = f"/u(?i:{_ONE_UNIT}|{_SURROGATE_PAIR})/"
_UNESCAPED_CLASS = r'[^"\\\x00-\x1f]'


class RawLexemes:
    """Writes nodes that have no recursion under them as lexemes for raw text."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._written: dict[Node, str] = {}

    def lexeme(self, node: Node) -> str:
        if node not in self._written:
            self._rules.budget.check()
            self._written[node] = self._expression(node)
        return self._written[node]

    def _expression(self, node: Node) -> str:
        match node:
            case Text(text):
                return self._text(text)
            case CharacterClass():
                return self._class(node)
            case Terminal(content):
                return self.lexeme(content)
            case Sequence(items):
                return self._rules.lexeme(" ".join(map(self.lexeme, items)) or '""')
            case Choice(options):
                return self._rules.lexeme(" | ".join(map(self.lexeme, options)))
            case Repeat(item):
                return self._rules.lexeme(self.lexeme(item) + _operator(node))
            case Recursion():
                raise AssertionError("a lexeme cannot be recursive")

    def _text(self, text: str) -> str:
        return quoted(text)

    def _class(self, node: CharacterClass) -> str:
        return _regex(node.source, node.flags)


class EscapedLexemes(RawLexemes):
    """Writes them for the inside of a JSON string. Exact text has one spelling, which is the usual one."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._first: dict[str, str] = {}
        self._rests: dict[Node, str] = {}
        self._empty: dict[Node, bool] = {}

    def after_backslash(self, node: Node) -> str:
        """Returns a lexeme for the matches that start with an escape, less its backslash, or "" if there is none."""
        if node not in self._rests:
            options = " | ".join(self._options_after_backslash(node))
            self._rests[node] = options and self._rules.lexeme(options)
        return self._rests[node]

    def may_be_empty(self, node: Node) -> bool:
        if node not in self._empty:
            self._empty[node] = self._matches_empty_text(node)
        return self._empty[node]

    def _options_after_backslash(self, node: Node) -> Iterator[str]:
        match node:
            case Text(text) if text[:1] in _ESCAPED:
                yield quoted(_escaped(text)[1:])
            case CharacterClass():
                yield from self._escapes_of(node)
            case Terminal(content):
                yield from self._options_after_backslash(content)
            case Choice(options):
                yield from filter(None, map(self.after_backslash, options))
            case Sequence(items):
                for index, item in enumerate(items):
                    if rest := self.after_backslash(item):
                        yield f"{rest} {self.lexeme(Sequence(items[index + 1 :]))}"
                    if not self.may_be_empty(item):
                        break
            case Repeat(item, least, most) if rest := self.after_backslash(item):
                others = Repeat(item, least=max(least - 1, 0), most=None if most is None else most - 1)
                yield rest if most == 1 else f"{rest} {self.lexeme(others)}"

    def _matches_empty_text(self, node: Node) -> bool:
        match node:
            case Text(text):
                return not text
            case Terminal(content):
                return self.may_be_empty(content)
            case Choice(options):
                return any(map(self.may_be_empty, options))
            case Sequence(items):
                return all(map(self.may_be_empty, items))
            case Repeat(item, least):
                return least == 0 or self.may_be_empty(item)
            case _:
                return False

    def _text(self, text: str) -> str:
        return quoted(_escaped(text))

    def _class(self, node: CharacterClass) -> str:
        escapes = self.after_backslash(node)
        if not escapes:
            return super()._class(node)
        others = _regex(f"[{node.source}&&{_UNESCAPED_CLASS}]", node.flags)
        return self._rules.lexeme(f"{others} | {BACKSLASH} {escapes}")

    def _escapes_of(self, node: CharacterClass) -> Iterator[str]:
        """Yields the escapes of a class's members, less their backslashes.

        In free text some models escape more than they must. If that were refused halfway, they would have to finish
        the escape as another character's. So a class that has everything beyond ASCII allows every spelling.
        """
        regex = _regex(node.source, node.flags)
        members = list(filter(str.isascii, self._first_bytes(regex)))
        yield from (quoted(_escaped(member)[1:]) for member in members if member in _ESCAPED)
        if not self._first_bytes(f"{_BEYOND_ASCII} & ~{regex}"):
            yield _ESCAPE_BEYOND_ASCII
            if members:
                yield f"/u00(?i:{'|'.join(member.encode().hex() for member in members)})/"
            if "/" in members:
                yield '"/"'

    def _first_bytes(self, lexeme: str) -> str:
        """llguidance is asked what a class holds, since Python reads classes differently."""
        if lexeme not in self._first:
            grammar = f"{NO_FORCING}\nstart: START\nSTART: {lexeme}"
            self._first[lexeme] = self._rules.budget.run("first_bytes", grammar).result
        return self._first[lexeme]


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _regex(source: str, flags: str) -> str:
    return f"/(?{flags}:{source})/"


def _operator(repeat: Repeat) -> str:
    return f"{{{repeat.least},{'' if repeat.most is None else repeat.most}}}"
