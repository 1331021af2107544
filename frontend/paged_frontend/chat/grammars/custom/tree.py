"""The nodes of a client's grammar, and of the regular expressions in it.

All uses of a name share one node. Nodes compare by identity, so a walk can remember those that it has seen.
"""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Text:
    text: str


@dataclass(frozen=True, eq=False)
class CharacterClass:
    """Matches any one character of a set, such as `[a-z]`."""

    source: str  # This is a bracketed class or an escape, in the syntax of Rust's regular expressions.
    flags: str = ""  # These are written as they would be in `(?flags:...)`.


@dataclass(frozen=True, eq=False)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Terminal:
    """Marks what a rule takes as one token. Ignored text may stand around it, but never inside it."""

    content: "Node"


@dataclass(frozen=True, eq=False)
class Recursion:
    """Refers to a rule from inside that rule."""

    name: str


Node = Text | CharacterClass | Sequence | Choice | Repeat | Terminal | Recursion


@dataclass(frozen=True, slots=True)
class Grammar:
    start: Node
    recursive_rules: Mapping[str, Node]


class Unenforceable(Exception):
    """llguidance takes the grammar, but it cannot be written inside a call. The message says why."""


class Unsupported(Unenforceable):
    def __init__(self, feature: str) -> None:
        super().__init__(f"`{feature}` is not supported in a tool")


def sequence_of(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Sequence(tuple(items))


def choice_of(options: list[Node]) -> Node:
    return options[0] if len(options) == 1 else Choice(tuple(options))


def repeated(item: Node, operator: str) -> Node:
    """Applies `?`, `*`, `+`, or counts such as `{2}`, `{2,}` and `{2,5}`."""
    counts = {"?": "0,1", "*": "0,", "+": "1,"}.get(operator, operator.strip("{}"))
    least, comma, most = (part.strip() for part in counts.partition(","))
    if not comma:
        most = least
    if most and int(most) == 0:  # A regular expression may say this, but Lark may not.
        return Sequence(())
    return Repeat(item, least=int(least or 0), most=int(most) if most else None)
