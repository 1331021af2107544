"""Writes a client's grammar for the value of a JSON string.

The lexer never goes back, and all of JSON's escapes start with a backslash. So the lexeme for `/.*/`, which may hold
an escaped quote, would take the backslash of the line break that should end it, and the line could never end.

Nothing of the kind happens within one lexeme, so a grammar with no recursive rule becomes just one. In any other, a
lexeme may take the backslash with which the next one starts, and the letter after it decides. Each rule therefore has
up to four variants: its first backslash may have been taken already, and it may take one from what follows.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from ..lark import Rules, quoted
from .lexemes import BACKSLASH, EscapedLexemes
from .tree import Choice, Grammar, Node, Recursion, Repeat, Sequence, Terminal, Unenforceable, sequence_of

_QUOTE = quoted('"')


class _Variant(NamedTuple):
    node: Node
    lacks_backslash: bool  # The lexeme before it has taken its first backslash.
    takes_backslash: bool  # It ends with the first backslash of what follows.


def json_string(rules: Rules, grammar: Grammar) -> str:
    """Returns an expression for a JSON string, with its quotes, whose value fits the grammar."""
    if not grammar.recursive_rules:
        return rules.lexeme(f"{_QUOTE} {EscapedLexemes(rules).lexeme(grammar.start)} {_QUOTE}")
    return f"{_QUOTE} {_Variants(rules, grammar).start()} {_QUOTE}"


class _Variants:
    """Writes the variants that match some text. Any other would lead the model into a dead end."""

    def __init__(self, rules: Rules, grammar: Grammar) -> None:
        self._rules = rules
        self._grammar = grammar
        self._lexemes = EscapedLexemes(rules)
        self._repeat = cache(Repeat)  # Halving a count gives the same repeats again and again.
        self._productions: dict[Node, list[tuple[Node, ...]]] = {}
        self._terminals: dict[_Variant, str] = {}
        self._names: dict[_Variant, str] = {}
        self._collect()
        self._productive = set(self._terminals)
        self._find_productive()

    def start(self) -> str:
        start = _Variant(self._grammar.start, lacks_backslash=False, takes_backslash=False)
        if start not in self._productive:
            raise Unenforceable("no output can match it")
        return self._rule(start)

    def _collect(self) -> None:
        pending = [self._grammar.start]
        while pending:
            self._rules.budget.check()
            node = pending.pop()
            if node in self._productions:
                continue
            if isinstance(node, Terminal):
                self._productions[node] = []
                self._terminals.update(self._terminal_variants(node))
            else:
                self._productions[node] = self._productions_of(node)
                pending += [part for production in self._productions[node] for part in production]

    def _terminal_variants(self, node: Terminal) -> Iterator[tuple[_Variant, str]]:
        whole = self._lexemes.lexeme(node)
        yield _Variant(node, False, False), whole
        yield _Variant(node, False, True), self._rules.lexeme(f"{whole} {BACKSLASH}")
        passing_on = ['""'] if self._lexemes.may_be_empty(node) else []
        if rest := self._lexemes.after_backslash(node):
            yield _Variant(node, True, False), rest
            passing_on.append(self._rules.lexeme(f"{rest} {BACKSLASH}"))
        if passing_on:
            yield _Variant(node, True, True), " | ".join(passing_on)

    def _productions_of(self, node: Node) -> list[tuple[Node, ...]]:
        """Returns a node's alternatives, each of at most two parts, so that each has few variants."""
        match node:
            case Recursion(name):
                return [(self._grammar.recursive_rules[name],)]
            case Choice(options):
                return [(option,) for option in options]
            case Sequence(items) if len(items) <= 2:
                return [items]
            case Sequence(items):
                half = len(items) // 2
                return [(sequence_of([*items[:half]]), sequence_of([*items[half:]]))]
            case Repeat():
                return self._productions_of_repeat(node)
            case _:
                raise AssertionError("text stands only in terminals")

    def _productions_of_repeat(self, node: Repeat) -> list[tuple[Node, ...]]:
        def times(least: int, most: int | None) -> Node:
            return self._repeat(node.item, least, most)

        least = node.least
        most = node.most
        if most is None:
            first = (times(least, least),)
            return [first, (node, node.item)]
        if least == most:
            half = least // 2
            return [(times(half, half), times(least - half, least - half))] if half else [(node.item,) * least]
        if least > 0:
            return [(times(least, least), times(0, most - least))]
        half = most // 2
        return [(times(0, half),), (times(half + 1, most),)]

    def _find_productive(self) -> None:
        unknown = [
            _Variant(node, lacks, takes)
            for node in reversed(self._productions)  # Parts mostly come first in this order, so few rounds are needed.
            for lacks, takes in product((False, True), repeat=2)
        ]
        count = -1
        while count != len(self._productive):
            self._rules.budget.check()
            count = len(self._productive)
            unknown = [variant for variant in unknown if variant not in self._productive]
            for variant in unknown:
                if self._alternatives(variant):
                    self._productive.add(variant)

    def _alternatives(self, variant: _Variant) -> list[list[_Variant]]:
        """Returns the ways to write a variant with those that are known to be productive."""
        node, lacks, takes = variant
        found: list[list[_Variant]] = []
        for parts in self._productions[node]:
            if len(parts) == 2:
                for between in False, True:
                    found.append([_Variant(parts[0], lacks, between), _Variant(parts[1], between, takes)])
            elif parts:
                found.append([_Variant(parts[0], lacks, takes)])
            elif lacks == takes:
                found.append([])
        return [parts for parts in found if self._productive.issuperset(parts)]

    def _rule(self, variant: _Variant) -> str:
        if variant in self._terminals:
            return self._rules.rule(self._terminals[variant])
        if variant not in self._names:
            self._names[variant] = self._rules.reserve()
            bodies = [" ".join(map(self._rule, parts)) or '""' for parts in self._alternatives(variant)]
            self._rules.define(self._names[variant], " | ".join(bodies))
        return self._names[variant]
