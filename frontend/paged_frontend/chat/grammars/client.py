"""A grammar that a client wrote, in GBNF or Lark, as one rule of ours.

llguidance trusts its input: a long chain of rules overflows its stack, and a repeat takes memory by its count. The
limits here give such a grammar a precise error at once. The request's budget stops whatever else is costly.
"""

import re

from paged_inference_engine.api import RequestError

from .budget import Budget
from .lark import NO_FORCING
from .schemas import MAX_PATTERNS

MAX_LENGTH = 2**16  # Converting GBNF takes time by the square of these characters.
MAX_PARTS = 1000  # This counts rules and groups. A chain of 3,000 overflowed the stack.
MAX_REPEATS = 100_000  # This is for all counts together. Two of a million took 200 MB.

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
# This matches a string, a comment or a regex. One that is never closed matches too, so no text is scanned twice.
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"?|(?://|#)[^\n]*|(?P<regex>/(?:\\.|[^/\\])+/?)', re.DOTALL)
_INNER_LANGUAGE = re.compile(r"%(json|lark|regex)\b")


def client_rule(text: str, param: str, budget: Budget) -> str:
    _admit(text, budget, subject=param, param=param)
    lark = _from_gbnf(text, param, budget) if _GBNF_RULE.search(text) else text
    _try_out(lark, budget, subject=param, param=param)
    return f"%lark {{\n{lark}\n}}"


def check_lark(text: str, budget: Budget, subject: str, param: str) -> None:
    """Raises unless a Lark grammar is sound and within the limits. The error's message calls it `subject`."""
    _admit(text, budget, subject=subject, param=param)
    _try_out(text, budget, subject=subject, param=param)


def _admit(text: str, budget: Budget, subject: str, param: str) -> None:
    if len(text) > MAX_LENGTH:
        raise RequestError(f"{subject} is longer than {MAX_LENGTH} characters", param)
    budget.earn(len(text))


def _try_out(lark: str, budget: Budget, subject: str, param: str) -> None:
    if reason := _excess(lark):
        raise RequestError(f"{subject} {reason}", param)
    # It is tried by itself, so that it cannot close our brace. With the option last, errors count the client's lines.
    if reason := budget.problem(f"{lark}\n{NO_FORCING}"):
        raise RequestError(f"{subject} cannot be enforced: {reason}", param)


def _from_gbnf(text: str, param: str, budget: Budget) -> str:
    if text.count("::=") > MAX_PARTS:
        raise RequestError(f"{param} has more than {MAX_PARTS} rules and groups", param)
    outcome = budget.run("convert_gbnf", text)
    if outcome.reason:
        raise RequestError(f"{param} is not valid GBNF: {outcome.reason}", param)
    return _as_one_lexeme(outcome.result)


def _as_one_lexeme(lark: str) -> str:
    """Makes the start a lexeme too, if no rule recurs and the converter has thus made one (in capitals) of each other.

    GBNF has no lexer, and ours never goes back: after the lexeme `[a-z]+`, an "s" could never come. Within one it can.
    """
    if re.findall(r"(?<![\w%])_*[a-z]\w*", _LITERAL.sub(" ", lark)) != ["start"]:
        return lark
    return re.sub("^start:", "start: START\nSTART:", lark, count=1, flags=re.MULTILINE)


def _excess(lark: str) -> str:
    """Says which limit a grammar breaks, or returns ""."""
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
