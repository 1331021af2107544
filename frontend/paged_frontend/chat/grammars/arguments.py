"""A tool's schema as a grammar for its arguments, in the notation that the model uses."""

import math
from collections.abc import Iterator
from typing import Any

from paged_inference_engine.api import RequestError

from ..form import Tool
from ..notations import GemmaNotation, Notation, XmlNotation
from ..schema import Schema
from .lark import ANY_TEXT, Rules, checked, json_rule, problem, quoted
from .schemas import check_cost, enforceable_part, standing_alone, within_doubles

MAX_GRAMMAR = 8 * 2**20  # characters. A value with a $ref takes a copy of its tool's schema
MAX_NATIVE_DEPTH = 32  # of values inside values, through references too. Deeper ones are written as JSON

_SIMPLE_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_OF_OBJECT = {"type", "properties", "required", "additionalProperties"}
_OF_ARRAY = {"type", "items", "minItems", "maxItems"}


def arguments_rule(rules: Rules, tool: Tool, notation: Notation) -> str:
    schema = _checked_schema(tool)
    if isinstance(notation, XmlNotation):
        return rules.rule(_Xml(rules, tool).arguments(Schema.of(schema)))
    if isinstance(notation, GemmaNotation):
        return _Gemma(rules, tool).value(Schema.of(schema))
    return rules.rule(json_rule(schema, lenient=not tool.strict))


def _checked_schema(tool: Tool) -> dict[str, Any]:
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    properties, required = schema.get("properties"), schema.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required)
    if listed and schema.keys() <= _SIMPLE_KEYWORDS:  # a function has no use for arguments that it did not list
        schema["additionalProperties"] = False
    check_cost(schema, "tools")
    schema = within_doubles(schema, "tools") if tool.strict else enforceable_part(schema)
    checked(json_rule(schema, lenient=not tool.strict), "tools")
    return schema


class _Unquoted:
    """What the notations that are not JSON share. Each writes as JSON any value that it cannot enforce its own way."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self.rules, self.tool = rules, tool

    def json(self, schema: Schema) -> str:
        if self.rules.size > MAX_GRAMMAR:
            raise RequestError("tools has too many values with a $ref to enforce in this model's notation", "tools")
        rule = json_rule(standing_alone(schema), lenient=not self.tool.strict)
        if reason := problem(rule):  # no value fits it, which the whole schema can hide if it is optional
            if self.tool.strict:
                raise RequestError(f"tools cannot be enforced for {self.tool.name}: {reason}", "tools")
            rule = json_rule({})
        return self.rules.rule(rule)

    def strings(self, schema: Schema) -> list[str]:
        """Patterns for the strings that a schema allows, which `is_text`."""
        patterns = []
        for option in schema.options():
            least, most = int(option.node.get("minLength", 0)), option.node.get("maxLength", math.inf)
            if option.listed is not None:
                texts = (value for value in option.listed if isinstance(value, str))
                patterns += [quoted(text) for text in texts if least <= len(text) <= most]
            elif "string" in option.types():
                patterns.append(f"/(?s:.){{{least},{'' if most == math.inf else int(most)}}}/")
        return patterns

    def members(self, schema: Schema) -> Iterator[tuple[str, Schema, bool]]:
        """Each name, its schema, and whether it is required."""
        properties, required = schema.node.get("properties", {}), schema.node.get("required", [])
        for name in dict.fromkeys([*properties, *required]):
            if properties.get(name) is not False:
                yield name, schema.member(name), name in required

    def is_closed(self, schema: Schema) -> bool:
        """Its members are known by name. Leaving out those that it merely permits never breaks it."""
        others, properties = schema.node.get("additionalProperties", True), schema.node.get("properties", {})
        if others is False:
            return properties.keys() >= set(schema.node.get("required", []))
        return others is True and bool(properties)


class _Xml(_Unquoted):
    def arguments(self, schema: Schema) -> str:
        rules, xml = self.rules, XmlNotation
        members = list(self.members(schema))
        if self.tool.strict and (schema.assertions - _OF_OBJECT or any(set(name) & set(">\n") for name, *_ in members)):
            reason = "this model writes each argument by its name, so the schema must be a plain object"
            raise RequestError(f"tools cannot be enforced for {self.tool.name}: {reason}", "tools")
        parts = [
            f'({quoted(f"{xml.OPEN}{name}>")} "\\n" {self._value(member)} "\\n"){"" if required else "?"}'
            for name, member, required in members
        ]
        if not members and not self.is_closed(schema):
            parts.append(f'(/{xml.OPEN}[^>\\n]+>/ "\\n" {self._value(schema.member(""))} "\\n")*')
        return " ".join([*parts, rules.literal(xml.END)])

    def _value(self, schema: Schema) -> str:
        """With its closing tag."""
        close, types = XmlNotation.CLOSE, schema.types()
        if not schema.assertions:
            return self.rules.text_until(close, ANY_TEXT, before_end="\n")
        nulls = ['"null"', '"None"'] if "null" in types else []
        if schema.is_text() and (texts := self.strings(schema) + nulls):
            return self.rules.text_until(close, " | ".join(texts), before_end="\n")
        python = ' | "True" | "False"' if types == {"boolean"} and schema.assertions == {"type"} else ""
        return f'({self.json(schema)}{python}) "\\n" {self.rules.literal(close)}'


class _Gemma(_Unquoted):
    def __init__(self, rules: Rules, tool: Tool) -> None:
        super().__init__(rules, tool)
        self._names: dict[int, tuple[str, Schema]] = {}  # by the node's identity, which keeping the schema reserves

    def value(self, schema: Schema, depth: int = 0) -> str:
        if id(schema.node) not in self._names:
            self._names[id(schema.node)] = (name := self.rules.reserve()), schema
            options = schema.options() if depth < MAX_NATIVE_DEPTH else []
            bodies = [self._option(option, depth + 1) for option in options] or [self.json(schema)]
            self.rules.define(name, " | ".join(bodies))
        return self._names[id(schema.node)][0]

    def _option(self, schema: Schema, depth: int) -> str:
        types, assertions = schema.types(), schema.assertions
        null = ' | "null"' if "null" in types else ""
        if not assertions:
            return f"{self._string([ANY_TEXT])} | {self.json(schema)}"
        if schema.is_text() and (strings := self.strings(schema)):
            return self._string(strings) + null
        if types - {"null"} == {"object"} and assertions <= _OF_OBJECT and self.is_closed(schema):
            return self._object(schema, depth) + null
        plain_items = isinstance(schema.node.get("items", {}), dict) and schema.node.get("maxItems") != 0
        if types - {"null"} == {"array"} and assertions <= _OF_ARRAY and plain_items:
            return self._array(schema, depth) + null
        return self.json(schema)

    def _string(self, patterns: list[str]) -> str:
        quote = GemmaNotation.QUOTE
        return f"{self.rules.literal(quote)} {self.rules.text_until(quote, ' | '.join(patterns))}"

    def _object(self, schema: Schema, depth: int) -> str:
        """In the order of the alphabet, in which the template shows the model both its tools and its calls."""
        rules = self.rules
        first = later = '"}"'  # all that is left: when no member has come yet, and when one has
        for name, member, required in sorted(self.members(schema), key=lambda each: each[0].lower(), reverse=True):
            pair = f'{rules.literal(GemmaNotation().key(name))} ":" {self.value(member, depth)}'
            first = rules.rule(f"{pair} {later}" + ("" if required else f" | {first}"))
            later = rules.rule(f'("," {pair}){"" if required else "?"} {later}')
        return f'"{{" {first}'

    def _array(self, schema: Schema, depth: int) -> str:
        item = self.value(schema.child(schema.node.get("items")), depth)
        least, most = int(schema.node.get("minItems", 0)), schema.node.get("maxItems")
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}' if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'
