"""Writing grammars in llguidance's Lark syntax.

Two facts shape every rule. A tag that is one token must be written as that token, which the same letters do not match.
And the lexer takes the longest match and never goes back, so free text shares a lexeme with the letters that end it.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from paged_inference_engine.api import RequestError

from ..formats import TAG
from .budget import Budget

MAX_RULE = 256 * 1024  # One schema or list of choices has at most this many characters.
MAX_FORCED = 50_000  # Looking through 200,000 characters of forced text took 80 ms for each token.

ANY_TEXT = "/(?s:.*)/"
LINE_BREAK = r'"\n"?'  # It is optional.
NO_FORCING = '%llguidance {"no_forcing": true}'

_JSON_LEXEMES = r'"[^"]*"|[:,] |[\[\]{}]'
# Free whitespace would let a model write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# By default only control characters may be written by number, so a model that began "\u00f6" would have to give one.
_UNICODE_ESCAPES = {"json_allow_general_unicode_escapes": True}
_TOKEN = re.compile(r"<\[\d+\]>")
_TOKEN_OF_CHECKER = "<[256]>"  # The checker's vocabulary has only bytes and a few special tokens, such as this.


class Rules:
    """One grammar, in the making. Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, added: Mapping[str, int], budget: Budget) -> None:
        """`added` has the ids of the tokens that the tokenizer never splits."""
        self.added = added
        self.budget = budget
        self.may_force = True
        self._bodies: dict[str, str] = {}
        self._suffixes: dict[str, str] = {}  # These follow the names of some rules where they are defined.
        self._names: dict[tuple[str, str], str] = {}

    def reserve(self, prefix: str = "rule") -> str:
        """Returns a name to `define` later, so that a rule can refer to itself."""
        name = f"{prefix}{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def reserve_parametric(self) -> str:
        """Returns a name to `define` later, for a rule that takes 64 bits of state."""
        name = self.reserve()
        self._suffixes[name] = "::_"
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        return name

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.reserve(prefix), body)
        return self._names[prefix, body]

    def parametric(self, body: str) -> str:
        """Returns a rule for use inside a parametric one. It takes over that rule's state, if its body needs it."""
        if "::_" not in body and "%if" not in body:
            return self.rule(body)
        return self.define(self.reserve_parametric(), body) + "::_"

    def lazy(self, pattern: str) -> str:
        """Returns a rule for a lexeme that ends as soon as it matches."""
        name = self.rule(pattern, "lazy")
        self._suffixes[name] = "[lazy]"
        return name

    def lexeme(self, body: str) -> str:
        return self.rule(body, "LEXEME")

    def literal(self, text: str, like_json: bool = False) -> str:
        """Returns an expression for exact text. Where it competes with JSON, `like_json` cuts it as JSON is cut."""
        lexeme = f"({TAG}|{_JSON_LEXEMES})" if like_json else f"({TAG})"
        parts = filter(None, re.split(lexeme, text))
        return " ".join(f"<[{self.added[part]}]>" if self._is_token(part) else quoted(part) for part in parts)

    def between(self, before: str, pattern: str, after: str) -> str:
        """Returns an expression for a pattern between exact texts, cut into lexemes as `literal` would cut a match."""
        *earlier, left = re.split(f"({TAG})", before)
        right, *later = re.split(f"({TAG})", after)
        middle = self.lexeme(f"{quoted(left)} {pattern} {quoted(right)}")
        return f"{self.literal(''.join(earlier))} {middle} {self.literal(''.join(later))}"

    def text_until(self, end: str, text: str = ANY_TEXT) -> str:
        """Returns an expression for a match of `text` that does not hold `end`, and then `end`."""
        inner = f"({text}) & ~({containing(end)})"
        if self._is_token(end):
            return f"{self.lexeme(inner)} {self.literal(end)}"
        return self.lexeme(f"({inner}) {quoted(end)}")

    def problem(self, rule: str, as_lexeme: bool = False) -> str:
        """Returns the reason why llguidance refuses an expression that refers to no rule, or ""."""
        rules = f"start: START\nSTART: {rule}" if as_lexeme else f"start: {rule}"
        return self.budget.problem(f"{NO_FORCING}\n{rules}")

    def checked(self, rule: str, param: str, as_lexeme: bool = False) -> str:
        """Returns an expression that refers to no rule, or raises if it cannot be enforced."""
        if len(rule) > MAX_RULE:
            raise RequestError(f"{param} is longer than {MAX_RULE} characters", param)
        if reason := self.problem(rule, as_lexeme):
            raise RequestError(f"{param} cannot be enforced: {reason}", param)
        return rule

    def grammar(self, start: str, source: Any, param: str) -> str:
        """Returns the whole grammar, which has been compiled once within the budget.

        Text that a grammar leaves no choice about is forced in its usual tokens, without which small models derail.
        But each mask then looks through all such text, which for `(a{1000}){1000}` stops the step loop for seconds.
        And if the client's `source` spells out `<think>`, forcing would write that token, which the grammar refuses.
        """
        lines = [f"start: {start}"]
        for name, body in self._bodies.items():
            suffix = self._suffixes.get(name, "") if body else ""
            lines.append(f"{name}{suffix}: {body}")
        text = "\n".join(lines)
        without_forcing = f"{NO_FORCING}\n{text}"
        if reason := self.budget.problem(_TOKEN.sub(_TOKEN_OF_CHECKER, without_forcing), task="rehearse"):
            raise RequestError(f"{param} cannot be enforced: {reason}", param)
        forcing = self.may_force and _forces_little(text) and not self._spells_a_token(source)
        return text if forcing else without_forcing

    def _spells_a_token(self, source: Any) -> bool:
        spelt = json.dumps(source, ensure_ascii=False).replace("\\", "")  # A regex escapes some characters of a token.
        return any(token in spelt for token in self.added)

    def _is_token(self, text: str) -> bool:
        return text in self.added and bool(re.fullmatch(TAG, text))


def _forces_little(grammar: str) -> bool:
    """Says so for the worst case, in which all of the grammar is forced and its repeats are nested."""
    length = len(grammar)
    for count in re.findall(r'(?:\{|"minItems": )0*([1-9]\d{0,8})', grammar):
        length = min(length * int(count), MAX_FORCED)
    return length < MAX_FORCED


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # JSON may hold DEL raw, but Lark may not.


def json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """Returns llguidance's rule for a schema. Unless `lenient`, a keyword that it cannot enforce is an error."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | _UNICODE_ESCAPES | {"lenient": lenient}})


def containing(*words: str) -> str:
    """Returns a pattern for any text that holds one of the words."""
    return f"{ANY_TEXT} ({' | '.join(map(quoted, words))}) {ANY_TEXT}"
