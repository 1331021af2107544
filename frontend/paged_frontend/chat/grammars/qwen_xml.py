"""A tool's schema as a grammar for Qwen's XML, in which strings have neither quotes nor escapes.

A text value ends at the first tag that can end one, so that a model which leaves out its closing tag never writes
markup into it. A tag that comes too early or too late cannot be taken back. The grammar then forces the right one after
it, and the reader passes over the wrong one.

Text is a lazy lexeme. Ruling the tags out by intersection exhausts llguidance's lexer if the length is limited.
"""

from ..form import Tool
from ..notations.qwen_xml import FUNCTION_END, PARAMETER, PARAMETER_END, may_be_empty
from ..schema import Schema
from .any_order import Member
from .bare_values import JsonValues, check_is_plain_object, text_patterns
from .bracketed import is_closed, order_of, properties_of
from .lark import Rules, quoted

_NEXT_PARAMETER = f"\n{PARAMETER}"
_END = f"\n{FUNCTION_END}"


class Xml:
    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._tool = tool
        self._json = JsonValues(rules, tool)
        if PARAMETER_END in rules.added or FUNCTION_END in rules.added:
            rules.may_force = False  # The grammar spells these tags, and forcing would write their tokens.

    def arguments(self, schema: Schema) -> str:
        rules = self._rules
        properties = properties_of(schema)
        check_is_plain_object(self._tool, schema, not_in_names=(">", "\n"))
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
        free, listed = text_patterns(schema, endings=(PARAMETER_END, _NEXT_PARAMETER, _END))
        if not free and not listed:
            json = self._json.value(schema)
            return [f"{json} {quoted(ending)}" for ending in (f"\n{PARAMETER_END}", _NEXT_PARAMETER, _END)]
        text = " | ".join(free + listed)
        before_closing_tag = " | ".join([*free, f'({text}) "\\n"'])
        before_other_tag = f'(({text}) "\\n")' + ("?" if may_be_empty(schema) else "")
        return [
            rules.lazy(f"({before_closing_tag}) {quoted(PARAMETER_END)}"),
            rules.lazy(f"{before_other_tag} {quoted(PARAMETER)}"),
            rules.lazy(f"{before_other_tag} {quoted(FUNCTION_END)}"),
        ]
