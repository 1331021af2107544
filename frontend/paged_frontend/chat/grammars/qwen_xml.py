"""A tool's schema as a grammar for Qwen's XML, in which strings have neither quotes nor escapes.

A text value ends at the first tag that can end one, so that a model which leaves out its closing tag never writes
markup into it. A tag that comes too early or too late cannot be taken back. The grammar then forces the right one after
it, and the reader passes over the wrong one.

Text is a lazy lexeme. Ruling the tags out by intersection exhausts llguidance's lexer if the length is limited.
"""

import math

from paged_inference_engine.api import RequestError

from ..form import Tool
from ..notations.qwen_xml import FUNCTION_END, PARAMETER, PARAMETER_END, may_be_empty
from ..schema import Schema
from .any_order import Member
from .bracketed import OBJECT_ASSERTIONS, Bracketed, CannotStandAlone, Values, is_closed, order_of, properties_of
from .lark import ANY_TEXT, Rules, quoted

_NEXT_PARAMETER = f"\n{PARAMETER}"
_END = f"\n{FUNCTION_END}"
_BEGINS_NO_TAG = r"([^<\n]|<[^\/<\n]|\n[^<\n])"  # This matches one or two characters.


class Xml:
    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._tool = tool
        self._values = Values(rules, tool)
        self._bracketed = Bracketed(rules, self._values, is_gemma=False)
        if PARAMETER_END in rules.added or FUNCTION_END in rules.added:
            rules.may_force = False  # The grammar spells these tags, and forcing would write their tokens.

    def arguments(self, schema: Schema) -> str:
        rules = self._rules
        properties = properties_of(schema)
        has_awkward_name = any(">" in each.name or "\n" in each.name for each in properties)
        if self._tool.strict and (schema.assertions - OBJECT_ASSERTIONS or has_awkward_name):
            reason = "this model writes each argument by its name, so the schema must be a plain object"
            raise RequestError(f"tools cannot be enforced for {self._tool.name}: {reason}", "tools")
        is_open = not properties and not is_closed(schema)
        if not properties and not is_open:
            return quoted(FUNCTION_END)

        order = order_of(properties, is_open)
        choice = rules.reserve_parametric()
        next_parameter = f"{quoted(_NEXT_PARAMETER)} {choice}::_"
        # These follow a value's closing tag, the next parameter's tag and the function's closing tag.
        continuations = [
            rules.parametric(order.continuation(more=next_parameter, end=quoted(_END))),
            rules.parametric(order.more_or_else(more=f"{choice}::_", otherwise=quoted(FUNCTION_END))),
            rules.parametric(order.end_or_else(end='""', otherwise=next_parameter)),
        ]

        def value_and_rest(value: Schema) -> str:
            options = zip(self._value_with_each_ending(value), continuations, strict=True)
            return rules.parametric(" | ".join(f"{start} {rest}" for start, rest in options))

        members = [
            Member(quoted(f"{each.name}>\n"), then=value_and_rest(each.schema), required=each.required)
            for each in properties
        ]
        if is_open:
            members.append(Member(r"/[^<>\n]+>\n/", then=value_and_rest(schema.member("")), repeats=True))
        rules.define(choice, order.choice(members))
        body = f"{quoted(PARAMETER)} {choice}::0x0"
        if not any(each.required for each in properties):
            body += f" | {quoted(FUNCTION_END)}"
        return rules.rule(body)

    def _value_with_each_ending(self, schema: Schema) -> list[str]:
        """Returns expressions for a value with its closing tag, with the next parameter's, and with the function's."""
        rules = self._rules
        rules.budget.check()
        free, listed = _text_patterns(schema)
        if not free and not listed:
            json = self._json(schema)
            return [f"{json} {quoted(ending)}" for ending in (f"\n{PARAMETER_END}", _NEXT_PARAMETER, _END)]
        text = " | ".join(free + listed)
        before_closing_tag = " | ".join([*free, f'({text}) "\\n"'])
        before_other_tag = f'(({text}) "\\n")' + ("?" if may_be_empty(schema) else "")
        return [
            rules.lazy(f"({before_closing_tag}) {quoted(PARAMETER_END)}"),
            rules.lazy(f"{before_other_tag} {quoted(PARAMETER)}"),
            rules.lazy(f"{before_other_tag} {quoted(FUNCTION_END)}"),
        ]

    def _json(self, schema: Schema) -> str:
        if schema.types() == {"boolean"} and schema.assertions == {"type"}:
            return self._rules.rule('"true" | "false" | "True" | "False"')
        try:
            return self._bracketed.value(schema)
        except CannotStandAlone:
            self._bracketed = Bracketed(self._rules, self._values, is_gemma=False)  # Its rules were left unfinished.
            return self._values.json(schema)


def _text_patterns(schema: Schema) -> tuple[list[str], list[str]]:
    """Returns patterns for a value's free text, and for the texts that it lists. A value with neither is JSON."""
    if not schema.assertions:
        return [ANY_TEXT], []
    if not schema.is_text():
        return [], []
    free = []
    listed = ["null", "None"] if "null" in schema.types() else []
    for option in schema.options():
        least, most = option.length_bounds
        if option.listed is not None:
            listed += [text for text in option.listed if isinstance(text, str) and least <= len(text) <= most]
        elif "string" in option.types():
            free += _free_text(least, most)
    endings = (PARAMETER_END, _NEXT_PARAMETER, _END)
    return free, [quoted(text) for text in listed if not any(ending in text for ending in endings)]


def _free_text(least: int, most: float) -> list[str]:
    """A tag does not end a value that is still too short. So none may begin in the characters that are required."""

    def up_to(count: float) -> str:
        return "(?s:.*)" if count == math.inf else f"(?s:.){{0,{int(count)}}}"

    if least == 0:
        return [f"/{up_to(most)}/"]
    patterns = []
    if most >= least:
        patterns.append(rf"/[^<\n]{{{least}}}{up_to(most - least)}/")
    if most >= 2 * least:
        patterns.append(f"/{_BEGINS_NO_TAG}{{{least}}}{up_to(most - 2 * least)}/")
    return patterns
