"""Output formats and tool calls as a grammar in llguidance's Lark syntax, which the worker enforces.

Every schema and pattern is tried here first, so a bad one gets its 400 before anything is generated.
"""

import json
import math
import re
from collections.abc import Collection
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from paged_inference_engine.api import RequestError

from .dialects import END_THINK, THINK, Dialect, has_thought_tokens
from .form import Chat, OutputFormat, Tool
from .schemas import check_cost, within_doubles

MAX_SCHEMA = 256 * 1024  # characters of one schema or list of choices
MAX_TOOL_SCHEMAS = 2**20  # characters of all the tools' schemas together
MAX_FORCED = 50_000  # characters. Looking through 200,000 took 80 ms for each token

_ANY_TEXT = "/(?s:.*)/"
_MARKERS = r"</?tool_call>|\[TOOL_CALLS\]|\[ARGS\]"
_JSON_LEXEMES = r'"[^"]*"|[:,] |[\[\]{}]'
# Free whitespace would let a model write nothing else until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SIMPLE_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


def output_grammar(output: OutputFormat, added: Collection[str] = ()) -> str:
    """For a plain completion. `added` has the tokens that a tokenizer never splits."""
    return _grammar({"start": _output(output)}, forcing=not _mentions(output.value, added))


def chat_grammar(chat: Chat, tools: list[Tool], dialect: Dialect, added: dict[str, int], in_thought: bool) -> str:
    """For a reply that may call `tools`. `added` has the ids of the tokens that a tokenizer never splits."""
    schemas = [tool.parameters for tool in tools]
    if len(json.dumps(schemas)) > MAX_TOOL_SCHEMAS:
        raise RequestError(f"tools has more than {MAX_TOOL_SCHEMAS} characters of schemas to enforce", "tools")
    rules = {f"arguments{i}": _arguments(tool) for i, tool in enumerate(tools)}
    # The lexer takes the longest match and never goes back. So where a call competes with prose, its opening is one
    # lexeme; where it competes with JSON, it is cut into lexemes as JSON is.
    cuts = f"{_MARKERS}|{_JSON_LEXEMES}" if chat.output else _MARKERS

    def literal(text: str) -> str:
        """A marker that is one token must be written as that token, which the same letters do not match."""
        parts = filter(None, re.split(f"({cuts})", text))
        return " ".join(f"<[{added[part]}]>" if part in added else json.dumps(part) for part in parts)

    def call(before: str) -> str:
        heads = (f"{literal(before + dialect.head % tool.name)} arguments{i}" for i, tool in enumerate(tools))
        return f"({' | '.join(heads)}) {literal(dialect.tail)}"

    def calls(begin: str) -> str:
        more = f"({call(dialect.between)}){dialect.repeat}" if chat.parallel else ""
        return f"{call(begin)} {more} {literal(dialect.end)}"

    if chat.tool_choice == "required":
        answer = calls(dialect.begin)
    elif chat.output:
        answer = _output(chat.output) + (f" | {calls(dialect.begin)}" if tools else "")
    elif dialect.bare:
        rules["PROSE"] = f"{_ANY_TEXT} & ~({json.dumps(dialect.opening)} {_ANY_TEXT})"
        answer = f"PROSE | {calls(dialect.begin)}"
    else:  # prose, and calls after it once it has the marker
        rules["PROSE"] = f"{_ANY_TEXT} & ~({_ANY_TEXT} {json.dumps(dialect.marker)} {_ANY_TEXT})"
        if dialect.marker in added:
            rules["lead"] = f"PROSE {literal(dialect.marker)}"
        else:
            rules["lead[lazy]"] = f"{_ANY_TEXT} {literal(dialect.marker)}"
        answer = f"PROSE | lead {calls(dialect.begin.removeprefix(dialect.marker))}"
    thought = ""
    if has_thought_tokens(added):
        rest = rf'{_ANY_TEXT} <[{added[END_THINK]}]> "\n\n"'
        thought = rest if in_thought else f"(<[{added[THINK]}]> {rest})?"
    rules["start"] = f"{thought} ({answer})"
    return _grammar(rules, forcing=not _mentions([schemas, chat.output and chat.output.value], added))


def _mentions(value: Any, added: Collection[str]) -> bool:
    """Forcing would write the letters `<think>` as that one token, which the grammar then refuses."""
    text = json.dumps(value, ensure_ascii=False).replace("\\", "")  # a regex escapes some of them
    return any(token in text for token in added)


def _grammar(rules: dict[str, str], forcing: bool = True) -> str:
    """Text that a grammar leaves no choice about is forced in its usual tokens, without which small models derail.

    But each mask then looks through all such text, which for `(a{1000}){1000}` stops the step loop for seconds.
    """
    text = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
    repeats = re.findall(r'(?:\{|"minItems": )0*([1-9]\d{0,8})', text)
    longest = math.log(len(text)) + sum(math.log(int(count)) for count in repeats)
    return text if forcing and longest < math.log(MAX_FORCED) else f'%llguidance {{"no_forcing": true}}\n{text}'


def _output(output: OutputFormat) -> str:
    if output.kind == "json":
        return _json(output.value, output.param)
    if output.kind == "choice":
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in output.value)
        return _checked(f"({choices})".replace("\x7f", r"\u007f"), output.param)  # JSON may hold DEL raw; Lark may not
    check_cost({"pattern": output.value}, output.param)
    return _checked(f"/{regex_to_lark(output.value, '')}/", output.param)


def _arguments(tool: Tool) -> str:
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    properties, required = schema.get("properties"), schema.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and all(str(n) in properties for n in required)
    if listed and schema.keys() <= _SIMPLE_KEYWORDS:  # a function has no use for arguments that it did not list
        schema["additionalProperties"] = False
    return _json(schema, "tools", lenient=not tool.strict)


def _json(schema: dict[str, Any], param: str, lenient: bool = False) -> str:
    """Unless `lenient`, a keyword that cannot be enforced is an error."""
    check_cost(schema, param)
    return _checked(
        "%json " + json.dumps(within_doubles(schema, param) | {"x-guidance": _LAYOUT | {"lenient": lenient}}), param
    )


def _checked(rule: str, param: str) -> str:
    if len(rule) > MAX_SCHEMA:
        raise RequestError(f"{param} is longer than {MAX_SCHEMA} characters", param)
    if problem := _problem(rule):
        raise RequestError(f"{param} cannot be enforced: {problem}", param)
    return rule


@lru_cache(maxsize=256)
def _problem(rule: str) -> str:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(_bytes_vocabulary(), _grammar({"start": rule}), log_level=0, limits=limits)
    matcher.compute_bitmask()  # a schema that only refers to itself compiles, and then allows no first byte
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "no output can match it"
    return re.sub(r"^at \d+\(\d+\): |\s+\d+ \| .*", "", error, flags=re.DOTALL)[:500]  # without the quoted grammar


@cache
def _bytes_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")
