"""A custom tool's Lark grammar as a grammar for its call's one argument, in the notation that the model uses.

A notation with raw strings gets the text raw, as one lexeme that never holds what would end it early for the reader.
A recursive grammar cannot be one lexeme, so every notation has its text written as a JSON string.
"""

from typing import Any

from paged_common.text.json_text import to_json
from paged_inference_engine.api import RequestError

from ...cursor import BLANK
from ...form import CUSTOM_INPUT, Tool
from ...notations import GemmaNotation, Notation, PairsNotation, XmlNotation
from ...notations.qwen_xml import FUNCTION_END, PARAMETER, PARAMETER_END
from ..client import check_lark
from ..lark import ANY_TEXT, LINE_BREAK, Rules, containing, quoted
from .json_string import json_string
from .lark_reader import read_lark
from .lexemes import RawLexemes
from .tree import Grammar, Unenforceable


def custom_arguments_rule(rules: Rules, name: str, lark: str, notation: Notation) -> str:
    subject = f"the grammar of the tool {name}"
    check_lark(lark, rules.budget, subject=subject, param="tools")
    rules.may_force = False  # Forty rules can force a trillion characters.
    try:
        return rules.rule(_arguments(rules, read_lark(lark), notation))
    except Unenforceable as reason:
        raise RequestError(f"{subject} cannot be enforced: {reason}", "tools") from None
    except RecursionError:
        raise RequestError(f"{subject} cannot be enforced: its rules are nested too deeply", "tools") from None


def parameters_as_written(tool: Tool) -> dict[str, Any] | None:
    """Returns the schema by which a tool's calls are read. A `pattern` tells the reader that a string has quotes."""
    if tool.lark is None or not read_lark(tool.lark).recursive_rules:
        return tool.parameters
    return {"type": "object", "properties": {CUSTOM_INPUT: {"type": "string", "pattern": ""}}}


def _arguments(rules: Rules, grammar: Grammar, notation: Notation) -> str:
    if isinstance(notation, XmlNotation):
        opening = quoted(f"{PARAMETER}{CUSTOM_INPUT}>\n")
        return f"{opening} ({_xml_value_and_end(rules, grammar)})"
    if isinstance(notation, PairsNotation):
        key = f"{rules.literal(notation.key_begin)} {quoted(CUSTOM_INPUT)} {rules.literal(notation.key_end)}"
        value_begin = f"{LINE_BREAK} {rules.literal(notation.value_begin)}" if notation.value_begin else ""
        value = _closed_pair_value(rules, grammar, notation)
        return f"{LINE_BREAK} {key} {value_begin} {value} {LINE_BREAK} {rules.literal(notation.end)}"
    if isinstance(notation, GemmaNotation):
        return f'"{{" {quoted(CUSTOM_INPUT)} ":" {_gemma_string(rules, grammar)} "}}"'
    return f'"{{" {quoted(to_json(CUSTOM_INPUT))} ": " {json_string(rules, grammar)} "}}"'


def _gemma_string(rules: Rules, grammar: Grammar) -> str:
    if grammar.recursive_rules:
        return json_string(rules, grammar)
    text = RawLexemes(rules).lexeme(grammar.start)
    return f"{rules.literal(GemmaNotation.QUOTE)} {rules.text_until(GemmaNotation.QUOTE, text)}"


def _closed_pair_value(rules: Rules, grammar: Grammar, notation: PairsNotation) -> str:
    closing = notation.value_end
    if grammar.recursive_rules:
        return f"{json_string(rules, grammar)} {rules.literal(closing)}"
    text = RawLexemes(rules).lexeme(grammar.start)
    if closing in rules.added:
        return rules.text_until(closing, text)
    call_goes_on = f"{quoted(closing)} /{BLANK}*/ ({quoted(notation.key_begin)} | {quoted(notation.end)})"
    return rules.lazy(f"({text} & ~({ANY_TEXT} {call_goes_on} {ANY_TEXT})) {quoted(closing)}")


def _xml_value_and_end(rules: Rules, grammar: Grammar) -> str:
    """As in other calls, a model may leave out the closing tag, or the line break before it."""
    end = quoted(f"\n{FUNCTION_END}")
    closing = quoted(PARAMETER_END)
    if grammar.recursive_rules:
        return f'{json_string(rules, grammar)} "\\n" {closing} {end}'
    tags = PARAMETER, FUNCTION_END
    starts_with_tag = f"({' | '.join(map(quoted, tags))}) {ANY_TEXT}"
    has_tag_on_new_line = containing(*(f"\n{tag}" for tag in tags))
    unreadable = f"{starts_with_tag} | {has_tag_on_new_line} | {ANY_TEXT} {closing}"
    text = rules.lexeme(f"{RawLexemes(rules).lexeme(grammar.start)} & ~({unreadable})")
    closed = rules.lazy(f'({text} "\\n" | {text} & ~({ANY_TEXT} "\\n")) {closing}')
    return f"{closed} {end} | {rules.lazy(f'{text} {end}')}"
