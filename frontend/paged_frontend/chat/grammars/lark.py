"""Writing grammars in llguidance's Lark syntax.

Two facts shape every rule. A tag that is one token must be written as that token, which the same letters do not match.
And the lexer takes the longest match and never goes back, so free text shares a lexeme with the letters that end it.
"""

import json
import re
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paged_inference_engine.api import RequestError

from ..formats import TAG

MAX_RULE = 256 * 1024  # characters of one schema or list of choices
MAX_FORCED = 50_000  # characters. Looking through 200,000 took 80 ms for each token

ANY_TEXT = "/(?s:.*)/"
NO_FORCING = '%llguidance {"no_forcing": true}'

_JSON_LEXEMES = r'"[^"]*"|[:,] |[\[\]{}]'
# Free whitespace would let a model write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rules:
    """One grammar, in the making. Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, added: Mapping[str, int]) -> None:
        """`added` has the ids of the tokens that the tokenizer never splits."""
        self.added = added
        self.size = 0  # characters so far
        self.may_force = True
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def reserve(self, prefix: str = "rule") -> str:
        """A name to `define` later, so that a rule can refer to itself."""
        name = f"{prefix}{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        self.size += len(body)
        return name

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.define(self.reserve(prefix), body)
        return self._names[prefix, body]

    def lexeme(self, body: str) -> str:
        return self.rule(body, "LEXEME")

    def literal(self, text: str, like_json: bool = False) -> str:
        """`like_json` cuts it into lexemes as JSON is cut, for where it competes with JSON."""
        parts = filter(None, re.split(f"({TAG}|{_JSON_LEXEMES})" if like_json else f"({TAG})", text))
        return " ".join(f"<[{self.added[part]}]>" if self._is_token(part) else quoted(part) for part in parts)

    def text_until(self, end: str, text: str = ANY_TEXT, before_end: str = "") -> str:
        """A match of `text` that does not hold `end`, then `before_end` and `end`."""
        inner = f"(({text}) & ~({ANY_TEXT} {quoted(end)} {ANY_TEXT})) {quoted(before_end) if before_end else ''}"
        if self._is_token(end):
            return f"{self.lexeme(inner)} {self.literal(end)}"
        return self.lexeme(f"{inner} {quoted(end)}")

    def grammar(self, start: str, source: Any = None) -> str:
        """Text that a grammar leaves no choice about is forced in its usual tokens, without which small models derail.

        But each mask then looks through all such text, which for `(a{1000}){1000}` stops the step loop for seconds.
        And if the client's `source` spells out `<think>`, forcing would write that token, which the grammar refuses.
        """
        text = "\n".join(f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items())
        forcing = self.may_force and _forces_little(text) and not self._spells_a_token(source)
        return text if forcing else f"{NO_FORCING}\n{text}"

    def _spells_a_token(self, source: Any) -> bool:
        spelt = json.dumps(source, ensure_ascii=False).replace("\\", "")  # a regex escapes some characters of a token
        return source is not None and any(token in spelt for token in self.added)

    def _is_token(self, text: str) -> bool:
        return text in self.added and bool(re.fullmatch(TAG, text))


def _forces_little(grammar: str) -> bool:
    """At worst, all of it is forced and its repeats are nested."""
    length = len(grammar)
    for count in re.findall(r'(?:\{|"minItems": )0*([1-9]\d{0,8})', grammar):
        length = min(length * int(count), MAX_FORCED)
    return length < MAX_FORCED


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # JSON may hold DEL raw; Lark may not


def json_rule(schema: dict[str, Any], lenient: bool = False) -> str:
    """Unless `lenient`, a keyword that cannot be enforced is an error."""
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | {"lenient": lenient}})


def checked(rule: str, param: str, as_lexeme: bool = False) -> str:
    if len(rule) > MAX_RULE:
        raise RequestError(f"{param} is longer than {MAX_RULE} characters", param)
    if reason := problem(rule, as_lexeme):
        raise RequestError(f"{param} cannot be enforced: {reason}", param)
    return rule


@lru_cache(maxsize=256)
def problem(rule: str, as_lexeme: bool = False) -> str:
    """Why llguidance refuses it, or ""."""
    rules = Rules({})
    return grammar_problem(rules.grammar(rules.lexeme(rule) if as_lexeme else rule))


def grammar_problem(grammar: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_bytes_vocabulary(), grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # a schema that only refers to itself compiles, and then allows no first byte
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "no output can match it"
    return re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*", "", error, flags=re.DOTALL)[:500]  # without the quoted grammar


@cache
def _bytes_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")
