"""Reads a Lark grammar into a tree. llguidance must already have accepted it, so its syntax is sound."""

import json
import re
from collections import deque
from collections.abc import Iterator

from .regex_reader import character, code_point, read_regex
from .tree import (
    CharacterClass,
    Grammar,
    Node,
    Recursion,
    Sequence,
    Terminal,
    Text,
    Unsupported,
    choice_of,
    repeated,
    sequence_of,
)

_TOKEN = re.compile(
    r"""(?P<skipped> (\#|//)[^\n]* | [ \t\r]+ )
    | "(\\.|[^"\\])*"i?
    | /(\\.|[^/\\])+/[imslux]*
    | (?P<counts> \{[\d\s,]+\} | ~[ \t]*\d+([ \t]*\.\.[ \t]*\d+)? )
    | !?\??[_a-z][\w-]* | %?\w[\w-]*
    | <[^<>\s]+> | -> | \.\. | :: | .""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"_?[a-zA-Z][\w-]*")
_ENDS_OF_SEQUENCE = "|", ")", "]", "->"

_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = f"({_DECIMAL})({_EXPONENT})?|[0-9]+{_EXPONENT}"
COMMON_TERMINALS = {  # A grammar can import these from `common`.
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_FLOAT})",
    "NUMBER": f"[0-9]+|{_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z_0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}

Tokens = deque[str]


def read_lark(text: str) -> Grammar:
    """Reads what `start` leads to. Raises `Unsupported` for llguidance's extensions, such as `&` and special tokens."""
    return _Reader(text).grammar()


def _statements(text: str) -> Iterator[Tokens]:
    """Yields the tokens of each line, together with those of the lines that continue it with a `|`."""
    statement: Tokens = deque()
    line_has_ended = False
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match["skipped"]:
            continue
        if token == "\n":
            line_has_ended = True
            continue
        if line_has_ended and statement and token != "|":
            yield statement
            statement = deque()
        line_has_ended = False
        if match["counts"]:  # Lark's `~2..5` is the same as `{2,5}`.
            token = "{" + token.strip("~{}").replace("..", ",") + "}"
        statement.append(token)
    if statement:
        yield statement


class _Reader:
    def __init__(self, text: str) -> None:
        self._bodies: dict[str, Tokens] = {}
        self._nodes: dict[str, Node] = {}
        self._open_names: set[str] = set()  # The bodies of these are being read.
        self._recursive_names: set[str] = set()
        ignored_bodies = []
        for statement in _statements(text):
            head = statement.popleft()
            if head == "%import":
                self._import(list(statement))
            elif head == "%ignore":
                ignored_bodies.append(statement)
            elif head.startswith("%"):
                raise Unsupported(head)
            elif (sign := statement.popleft()) != ":":
                raise Unsupported(f"{head}{sign}...")
            else:
                self._bodies[head.lstrip("!?")] = statement  # Those signs only shape Lark's parse tree.
        ignored: list[Node] = [Terminal(self._alternatives(body, in_rule=False)) for body in ignored_bodies]
        self._ignored = repeated(choice_of(ignored), "*") if ignored else None

    def grammar(self) -> Grammar:
        start = self._named("start")
        if self._ignored:
            start = Sequence((self._ignored, start))
        return Grammar(start, recursive_rules={name: self._nodes[name] for name in self._recursive_names})

    def _import(self, tokens: list[str]) -> None:
        """Reads `common.NAME`, `common.NAME -> ALIAS` or `common (NAME, NAME)`."""
        names = [token for token in tokens[1:] if _NAME.fullmatch(token)]
        pairs = [(names[0], names[1])] if "->" in tokens else [(name, name) for name in names]
        for name, alias in pairs:
            if name not in COMMON_TERMINALS:
                raise Unsupported(f"common.{name}")
            self._bodies[alias] = deque([f"/{COMMON_TERMINALS[name]}/"])

    def _named(self, name: str) -> Node:
        if name in self._open_names:
            self._recursive_names.add(name)
            return Recursion(name)
        if name not in self._nodes:
            self._open_names.add(name)
            self._nodes[name] = self._alternatives(self._bodies[name], in_rule=_is_rule(name))
            self._open_names.remove(name)
        return self._nodes[name]

    def _alternatives(self, tokens: Tokens, in_rule: bool) -> Node:
        """Reads to the end of the body or of the open group, and passes the group's closing bracket."""
        options = [self._sequence(tokens, in_rule)]
        while tokens and tokens.popleft() == "|":
            options.append(self._sequence(tokens, in_rule))
        return choice_of(options)

    def _sequence(self, tokens: Tokens, in_rule: bool) -> Node:
        items = []
        while tokens and tokens[0] not in _ENDS_OF_SEQUENCE:
            item = self._atom(tokens, in_rule)
            if tokens and (tokens[0] in ("?", "*", "+") or tokens[0].startswith("{")):
                item = repeated(item, tokens.popleft())
            items.append(item)
        if tokens and tokens[0] == "->":  # An alias only names a branch of Lark's parse tree.
            tokens.popleft()
            tokens.popleft()
        return sequence_of(items)

    def _atom(self, tokens: Tokens, in_rule: bool) -> Node:
        token = tokens.popleft()
        if token == "(":
            return self._alternatives(tokens, in_rule)
        if token == "[":
            return repeated(self._alternatives(tokens, in_rule), "?")
        if token in self._bodies and _is_rule(token):
            return self._named(token)
        content = self._terminal(token, tokens)
        if not in_rule:
            return content
        return Sequence((Terminal(content), self._ignored)) if self._ignored else Terminal(content)

    def _terminal(self, token: str, rest: Tokens) -> Node:
        if token in self._bodies:
            return self._named(token)
        if token.startswith("/"):
            source, _, flags = token[1:].rpartition("/")
            return read_regex(source, flags)
        if not token.startswith('"'):
            raise Unsupported(token)
        if rest and rest[0] == "..":
            rest.popleft()
            return CharacterClass(f"[{code_point(_unquoted(token))}-{code_point(_unquoted(rest.popleft()))}]")
        if token.endswith("i"):
            return sequence_of([character(letter, ignore_case=True) for letter in _unquoted(token)])
        return Text(_unquoted(token))


def _is_rule(name: str) -> bool:
    return name.lstrip("_")[:1].islower()


def _unquoted(token: str) -> str:
    r"""Returns a string's text. Lark has JSON's escapes, and `\x41` too."""
    as_json = re.sub(r"\\.", lambda escape: r"\u00" if escape[0] == r"\x" else escape[0], token.removesuffix("i"))
    text: str = json.loads(as_json)
    return text
