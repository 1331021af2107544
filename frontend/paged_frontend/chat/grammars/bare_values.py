"""The parts of a grammar for arguments that stand between tags, where strings have neither quotes nor escapes."""

import math

from paged_inference_engine.api import RequestError

from ..form import Tool
from ..schema import Schema
from .bracketed import OBJECT_ASSERTIONS, Bracketed, CannotStandAlone, Values, properties_of
from .lark import ANY_TEXT, Rules, quoted

_BEGINS_NO_TAG = r"([^<\n]|<[^\/<\n]|\n[^<\n])"  # This matches one or two characters.


def check_is_plain_object(tool: Tool, schema: Schema, not_in_names: tuple[str, ...]) -> None:
    """Refuses a strict tool whose arguments cannot be written one by one, each under its bare name."""
    has_awkward_name = any(sign in each.name for each in properties_of(schema) for sign in not_in_names)
    if tool.strict and (schema.assertions - OBJECT_ASSERTIONS or has_awkward_name):
        reason = "this model writes each argument by its name, so the schema must be a plain object"
        raise RequestError(f"tools cannot be enforced for {tool.name}: {reason}", "tools")


class JsonValues:
    """Makes the expressions for those of a tool's arguments that are not text."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules = rules
        self._values = Values(rules, tool)
        self._bracketed = Bracketed(rules, self._values, is_gemma=False)

    def value(self, schema: Schema) -> str:
        if schema.types() == {"boolean"} and schema.assertions == {"type"}:
            return self._rules.rule('"true" | "false" | "True" | "False"')
        try:
            return self._bracketed.value(schema)
        except CannotStandAlone:
            self._bracketed = Bracketed(self._rules, self._values, is_gemma=False)  # Its rules were left unfinished.
            return self._values.json(schema)


def text_patterns(schema: Schema, endings: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Returns patterns for a value's free text, and for the texts that it lists. A value with neither is JSON.

    A listed text is left out if it holds one of the `endings`, since it could not be read back.
    """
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
