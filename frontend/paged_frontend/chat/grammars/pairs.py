"""A tool's schema as a grammar for pairs of a key and a value between tags. A line break between tags is optional."""

from ..form import Tool
from ..notations import PairsNotation
from ..schema import Schema
from .any_order import Member
from .bare_values import JsonValues, check_is_plain_object, text_patterns
from .bracketed import is_closed, order_of, properties_of
from .lark import LINE_BREAK, Rules, quoted

_ANY_KEY = r'/[^<>"\n]+/'


class Pairs:
    def __init__(self, rules: Rules, tool: Tool, notation: PairsNotation) -> None:
        self._rules = rules
        self._tool = tool
        self._notation = notation
        self._json = JsonValues(rules, tool)

    def arguments(self, schema: Schema) -> str:
        rules = self._rules
        notation = self._notation
        check_is_plain_object(self._tool, schema, not_in_names=("<", notation.key_end, "\n"))
        properties = properties_of(schema)
        is_open = not properties and not is_closed(schema)
        end = rules.literal(notation.end)
        if not properties and not is_open:
            return rules.rule(f"{LINE_BREAK} {end}")

        order = order_of(properties, is_open)
        choice = rules.reserve_parametric()
        key_begin = rules.literal(notation.key_begin)
        rest = rules.parametric(order.continuation(more=f"{key_begin} {choice}::_", end=end))

        def member(key: str, value: Schema, *, required: bool = False, repeats: bool = False) -> Member:
            text = f"{key} {self._after_key()} {self._closed_value(value)} {LINE_BREAK}"
            return Member(text, then=rest, required=required, repeats=repeats)

        members = [member(quoted(each.name), each.schema, required=each.required) for each in properties]
        if is_open:
            members.append(member(_ANY_KEY, schema.member(""), repeats=True))
        rules.define(choice, order.choice(members))
        body = f"{key_begin} {choice}::0x0"
        if not any(each.required for each in properties):
            body += f" | {end}"
        return rules.rule(f"{LINE_BREAK} ({body})")

    def _after_key(self) -> str:
        key_end = self._rules.literal(self._notation.key_end)
        value_begin = self._rules.literal(self._notation.value_begin)
        return f"{key_end} {LINE_BREAK} {value_begin}" if value_begin else key_end

    def _closed_value(self, schema: Schema) -> str:
        """Returns an expression for a value and its closing tag. Text never holds that tag, as a token or spelt out."""
        rules = self._rules
        rules.budget.check()
        closing = self._notation.value_end
        free, listed = text_patterns(schema, endings=(closing,))
        if not free and not listed:
            return f"{self._json.value(schema)} {rules.literal(closing)}"
        text = " | ".join(free + listed)
        if closing in rules.added:
            return rules.text_until(closing, text)
        return rules.lazy(f"({text}) {quoted(closing)}")
