"""A tool's schema as a grammar for its arguments, in the notation that the model uses."""

from typing import Any

from paged_common.text.json_text import to_json

from ..form import Tool
from ..notations import GemmaNotation, JsonNotation, Notation, PairsNotation, XmlNotation
from ..schema import Schema
from .bracketed import Bracketed, CannotStandAlone, Values
from .custom.arguments import custom_arguments_rule
from .lark import Rules, json_rule
from .pairs import Pairs
from .qwen_xml import Xml
from .schemas import check_size, enforceable_part, within_doubles, without_annotations

_SIMPLE_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_ANY_TOOL = Tool.of("any", None, {"type": "object"}, strict=False)
_GEMMA_KEY = r'/[^{}\[\],:<"\s][^{}\[\],:<"\n]*/'
_JSON_WORD = r"/true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"


def arguments_rule(rules: Rules, tool: Tool, notation: Notation) -> str:
    if tool.lark is not None:
        return custom_arguments_rule(rules, tool.name, tool.lark, notation)
    schema = Schema.of(_checked_schema(rules, tool))
    if isinstance(notation, XmlNotation):
        return Xml(rules, tool).arguments(schema)
    if isinstance(notation, PairsNotation):
        return Pairs(rules, tool, notation).arguments(schema)
    try:
        return Bracketed(rules, Values(rules, tool), is_gemma=isinstance(notation, GemmaNotation)).value(schema)
    except CannotStandAlone:
        return rules.rule(json_rule(schema.node, lenient=not tool.strict))


def any_arguments_rule(rules: Rules, notation: Notation) -> str:
    """Returns a rule for arguments that keep to the notation, and to no schema."""
    if isinstance(notation, JsonNotation):
        return rules.rule(json_rule({"type": "object"}))
    if not isinstance(notation, GemmaNotation):
        return arguments_rule(rules, _ANY_TOOL, notation)
    value = rules.reserve()
    string = rules.rule(f"{rules.literal(notation.QUOTE)} {rules.text_until(notation.QUOTE)}")
    member = rules.rule(f'({_GEMMA_KEY} | {string}) ":" {value}')
    members = rules.rule(f'"{{" ({member} ("," {member})*)? "}}"')
    rules.define(value, f'{string} | {_JSON_WORD} | {members} | "[" ({value} ("," {value})*)? "]"')
    return members


def _checked_schema(rules: Rules, tool: Tool) -> dict[str, Any]:
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    properties = schema.get("properties")
    required = schema.get("required", [])
    is_simple = isinstance(properties, dict) and isinstance(required, list) and schema.keys() <= _SIMPLE_KEYWORDS
    if is_simple and all(str(name) in schema["properties"] for name in required):
        schema["additionalProperties"] = False  # A function has no use for arguments that it did not list.
    schema = without_annotations(schema)
    rules.budget.earn(len(to_json(schema)))
    check_size(schema, "tools")
    schema = within_doubles(schema, "tools") if tool.strict else enforceable_part(schema, rules)
    rules.checked(json_rule(schema, lenient=not tool.strict), "tools")
    return schema
