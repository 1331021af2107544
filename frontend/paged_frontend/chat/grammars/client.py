"""A grammar that a client wrote, in GBNF or Lark, as one rule of ours.

llguidance trusts its input: a long chain of rules overflows its stack, and a repeat takes memory by its count. So the
text is measured before llguidance sees it.
"""

import re

from llguidance.gbnf_to_lark import gbnf_to_lark

from paged_inference_engine.api import RequestError

from .lark import NO_FORCING, grammar_problem
from .schemas import MAX_PATTERNS

MAX_LENGTH = 2**16  # characters. Converting GBNF is quadratic
MAX_PARTS = 1000  # rules and groups. A chain of 3,000 overflowed the stack
MAX_REPEATS = 100_000  # all counts together. Two of a million took 200 MB

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#)[^\n]*|(?P<regex>/(?:\\.|[^/\\])+/)', re.DOTALL)  # or a comment
_INNER_LANGUAGE = re.compile(r"%(json|lark|regex)\b")


def client_rule(text: str, param: str) -> str:
    if len(text) > MAX_LENGTH:
        raise RequestError(f"{param} is longer than {MAX_LENGTH} characters", param)
    lark = _from_gbnf(text, param) if _GBNF_RULE.search(text) else text
    if reason := _excess(lark):
        raise RequestError(f"{param} {reason}", param)
    # Tried by itself, so that it cannot close our brace. The option goes last, so that errors count the client's lines.
    if reason := grammar_problem(f"{lark}\n{NO_FORCING}"):
        raise RequestError(f"{param} cannot be enforced: {reason}", param)
    return f"%lark {{\n{lark}\n}}"


def _from_gbnf(text: str, param: str) -> str:
    if text.count("::=") > MAX_PARTS:
        raise RequestError(f"{param} has more than {MAX_PARTS} rules and groups", param)
    try:
        return _as_one_lexeme(gbnf_to_lark(text))
    except Exception as error:  # the library raises plain Exception
        raise RequestError(f"{param} is not valid GBNF: {str(error)[:500]}", param) from None


def _as_one_lexeme(lark: str) -> str:
    """If no rule recurs, the converter has made a lexeme (in capitals) of each but the start.

    GBNF has no lexer, and ours never goes back: after the lexeme `[a-z]+`, an "s" could never come. Within one it can.
    """
    if re.findall(r"(?<![\w%])_*[a-z]\w*", _LITERAL.sub(" ", lark)) != ["start"]:
        return lark
    return re.sub("^start:", "start: START\nSTART:", lark, count=1, flags=re.MULTILINE)


def _excess(lark: str) -> str:
    if inner := _INNER_LANGUAGE.search(lark):
        return f"uses {inner[0]}, which is not supported: write it as rules"
    if sum(len(literal["regex"] or "") for literal in _LITERAL.finditer(lark)) > MAX_PATTERNS:
        return f"has more than {MAX_PATTERNS} characters of regular expressions"
    structure = _LITERAL.sub(" ", lark)
    if sum(map(structure.count, ":([")) > MAX_PARTS:
        return f"has more than {MAX_PARTS} rules and groups"
    if sum(float(count) for count in re.findall(r"\b\d+\b", structure)) > MAX_REPEATS:
        return f"has repeat counts that come to more than {MAX_REPEATS}"
    return ""
