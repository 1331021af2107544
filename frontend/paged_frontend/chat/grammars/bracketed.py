"""A schema as a grammar for JSON, or for Gemma's notation, whose objects take their members in any order.

llguidance's own JSON rule keeps properties in the schema's order. A model that starts with a later one could then
never write the earlier ones. So objects get rules of ours, and llguidance's serves for the values inside them.
"""

import math
from typing import NamedTuple

from paged_common.text.json_text import to_json
from paged_inference_engine.api import RequestError

from ..form import Tool
from ..notations import GemmaNotation
from ..schema import Schema
from .any_order import AnyOrder, Member
from .lark import ANY_TEXT, Rules, json_rule, quoted
from .schemas import standing_alone

MAX_NATIVE_DEPTH = 32  # Values that lie deeper inside others, through references too, are left to llguidance's JSON.

OBJECT_ASSERTIONS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_ASSERTIONS = {"type", "items", "minItems", "maxItems"}


class CannotStandAlone(Exception):
    """llguidance refuses a value's schema by itself, though it takes the tool's whole schema."""


class Values:
    """Writes the values of one tool as llguidance's JSON, which every notation falls back on."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._tool = tool

    def json(self, schema: Schema, exact: bool = False) -> str:
        """A value that nothing fits can hide in the whole schema if it is optional. `exact` raises for it."""
        rule = json_rule(standing_alone(schema), lenient=not self._tool.strict)
        if reason := self._rules.problem(rule):
            if exact:
                raise CannotStandAlone
            if self._tool.strict:
                raise RequestError(f"tools cannot be enforced for {self._tool.name}: {reason}", "tools")
            rule = json_rule({})
        return self._rules.rule(rule)


class Property(NamedTuple):
    name: str
    schema: Schema
    required: bool


def properties_of(schema: Schema) -> list[Property]:
    described = schema.node.get("properties", {})
    required = dict.fromkeys(schema.node.get("required", []))
    names = (name for name in described | required if described.get(name) is not False or name in required)
    return [Property(name, schema.member(name), required=name in required) for name in names]


def order_of(properties: list[Property], is_open: bool) -> AnyOrder:
    required = sum(each.required for each in properties)
    return AnyOrder(required=required, optional=len(properties) - required, is_open=is_open)


def is_closed(schema: Schema) -> bool:
    """Says whether its members are known by name. Leaving out those that it merely permits never breaks it."""
    others = schema.node.get("additionalProperties", True)
    properties = schema.node.get("properties", {})
    if others is False:
        return properties.keys() >= set(schema.node.get("required", []))
    return others is True and bool(properties)


def _string_patterns(schema: Schema) -> list[str]:
    """Returns patterns for the strings that a schema allows. It must be one that `is_text`."""
    patterns = []
    for option in schema.options():
        least, most = option.length_bounds
        if option.listed is not None:
            texts = (value for value in option.listed if isinstance(value, str))
            patterns += [quoted(text) for text in texts if least <= len(text) <= most]
        elif "string" in option.types():
            upper_bound = "" if most == math.inf else int(most)
            patterns.append(f"/(?s:.){{{least},{upper_bound}}}/")
    return patterns


class Bracketed:
    """Writes JSON, or Gemma's notation, which differs from it only in its keys, strings and spaces."""

    def __init__(self, rules: Rules, values: Values, is_gemma: bool) -> None:
        self._rules = rules
        self._values = values
        self._is_gemma = is_gemma
        self._comma = '","' if is_gemma else '", "'
        self._colon = '":"' if is_gemma else '": "'
        self._names: dict[int, tuple[str, Schema]] = {}  # The key is a node's identity, which its schema keeps taken.

    def value(self, schema: Schema, depth: int = 0) -> str:
        if id(schema.node) not in self._names:
            self._rules.budget.check()
            name = self._rules.reserve()
            self._names[id(schema.node)] = (name, schema)
            self._rules.define(name, self._body(schema, depth))
        return self._names[id(schema.node)][0]

    def _body(self, schema: Schema, depth: int) -> str:
        options = schema.options() if depth < MAX_NATIVE_DEPTH else []
        if len(options) == 1 and options[0].node is schema.node:
            return self._option(schema, depth + 1)
        has_native = any(self._is_gemma or self._is_object(each) or _is_array(each) for each in options)
        if not has_native:
            return self._json(schema)
        return " | ".join(self.value(option, depth) for option in options)

    def _option(self, schema: Schema, depth: int) -> str:
        null = ' | "null"' if "null" in schema.types() else ""
        if self._is_gemma:
            if not schema.assertions:
                return f"{self._gemma_string([ANY_TEXT])} | {self._json(schema)}"
            if schema.is_text() and (patterns := _string_patterns(schema)):
                return self._gemma_string(patterns) + null
        if self._is_object(schema):
            return self._object(schema, depth) + null
        if _is_array(schema):
            return self._array(schema, depth) + null
        return self._json(schema)

    def _json(self, schema: Schema) -> str:
        return self._values.json(schema, exact=not self._is_gemma)

    def _gemma_string(self, patterns: list[str]) -> str:
        quote = GemmaNotation.QUOTE
        return f"{self._rules.literal(quote)} {self._rules.text_until(quote, ' | '.join(patterns))}"

    def _is_object(self, schema: Schema) -> bool:
        if schema.types() - {"null"} != {"object"} or not schema.assertions <= OBJECT_ASSERTIONS:
            return False
        return is_closed(schema) if self._is_gemma else bool(schema.node.get("properties"))

    def _object(self, schema: Schema, depth: int) -> str:
        rules = self._rules
        properties = properties_of(schema)
        is_open = not self._is_gemma and schema.node.get("additionalProperties") is not False
        if not properties and not is_open:
            return '"{" "}"'

        choice = rules.reserve_parametric()
        rest = rules.reserve_parametric()
        members = []
        for each in properties:
            pair = f"{self._key(each.name)} {self._colon} {self.value(each.schema, depth)}"
            members.append(Member(pair, then=rest, required=each.required))
        if is_open:
            named = " | ".join(self._key(name) for name in [*schema.node["properties"], *(p.name for p in properties)])
            other_key = rules.lexeme(rf'/"[^"\\\x00-\x1f]*"/ & ~({named})')
            other_value = self.value(schema.child(schema.node.get("additionalProperties")), depth)
            members.append(Member(f"{other_key} {self._colon} {other_value}", then=rest, repeats=True))
        order = order_of(properties, is_open)
        rules.define(choice, order.choice(members))
        rules.define(rest, order.continuation(more=f"{self._comma} {choice}::_", end='"}"'))
        may_be_empty = not any(each.required for each in properties)
        return f'"{{" {choice}::0x0' + (' | "{" "}"' if may_be_empty else "")

    def _key(self, name: str) -> str:
        return self._rules.literal(GemmaNotation().key(name)) if self._is_gemma else quoted(to_json(name))

    def _array(self, schema: Schema, depth: int) -> str:
        item = self.value(schema.child(schema.node.get("items")), depth)
        least = int(schema.node.get("minItems", 0))
        most = schema.node.get("maxItems")
        items = item
        if most != 1:
            upper_bound = "" if most is None else int(most) - 1
            items += f" ({self._comma} {item}){{{max(least - 1, 0)},{upper_bound}}}"
        return f'"[" {items} "]"' if least else f'"[" ({items})? "]"'


def _is_array(schema: Schema) -> bool:
    if schema.types() - {"null"} != {"array"} or not schema.assertions <= _ARRAY_ASSERTIONS:
        return False
    has_room = schema.node.get("maxItems", math.inf) >= max(schema.node.get("minItems", 0), 1)
    return has_room and isinstance(schema.node.get("items", {}), dict)
