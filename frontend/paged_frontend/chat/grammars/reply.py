"""Output formats and tool calls as a grammar, which the worker enforces.

Every schema and pattern is tried here first, so a bad one gets its 400 before anything is generated.
"""

import json

from llguidance import regex_to_lark

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError

from ..cursor import BLANK
from ..form import Chat, OutputFormat, Tool
from ..formats import Dialect, Thinking
from ..prompting.prompt import Prompt
from .arguments import arguments_rule
from .client import client_rule
from .lark import ANY_TEXT, Rules, checked, json_rule, quoted
from .schemas import check_cost, within_doubles

MAX_TOOL_SCHEMAS = 2**20  # characters of all the tools' schemas together


def output_grammar(output: OutputFormat, tokenizer: Tokenizer) -> str:
    """For a plain completion."""
    rules = Rules(tokenizer.added_ids)
    return rules.grammar(_output(rules, output, tokenizer.adds_space), output.value)


def chat_grammar(chat: Chat, prompt: Prompt, tokenizer: Tokenizer) -> str:
    tools = chat.callable_tools()
    schemas = [tool.parameters for tool in tools]
    if len(json.dumps(schemas)) > MAX_TOOL_SCHEMAS:
        raise RequestError(f"tools has more than {MAX_TOOL_SCHEMAS} characters of schemas to enforce", "tools")
    rules, thinking = Rules(tokenizer.added_ids), prompt.thinking
    spaced = tokenizer.adds_space and not prompt.continues
    space = '" "?' if spaced else ""
    calls = _Calls(rules, chat, tools, prompt.dialect)
    header = rules.literal(thinking.answer_begin) if thinking.channels and prompt.place != "answer" else ""

    if chat.tool_choice == "required":
        answer = f"{space} {calls.at_start()}"
    elif chat.output:
        answer = f"{header} ({_output(rules, chat.output, spaced)})"
        answer += f" | {space} {calls.at_start()}" if tools else ""
    elif thinking.channels:
        answer = f"{header} {rules.lexeme(ANY_TEXT)} | {calls.at_start()}"
    else:
        answer = calls.or_prose(thinking)

    thought = _thought(rules, prompt, space) if may_think(chat, prompt, tokenizer) else ""
    return rules.grammar(f"{thought} ({answer})", [schemas, chat.output and chat.output.value])


def may_think(chat: Chat, prompt: Prompt, tokenizer: Tokenizer) -> bool:
    """Ahead of an exact reply, a model may open a thought only if it has tokens for that. It may always close one."""
    if prompt.place == "start":
        return not chat.is_exact or prompt.thinking.channels or prompt.thinking.end in tokenizer.added_ids
    return prompt.place != "answer"


def _thought(rules: Rules, prompt: Prompt, space: str) -> str:
    """The rest of the one that the prompt has opened, or else a whole one or none."""
    thinking = prompt.thinking
    rest = f"{rules.text_until(thinking.end)} {rules.literal(thinking.gap)}"
    if prompt.place != "start":
        return rest
    if thinking.end in rules.added:
        return f"({space} {rules.literal(thinking.begin)} {rest})?"
    return f"({rules.lexeme(f'{space} {quoted(thinking.begin)}')} {rest})?"


class _Calls:
    def __init__(self, rules: Rules, chat: Chat, tools: list[Tool], dialect: Dialect) -> None:
        self._rules, self._dialect = rules, dialect
        self._arguments = {tool.name: arguments_rule(rules, tool, dialect.notation) for tool in tools}
        self._most = dialect.most if chat.parallel else 1
        self._like_json = bool(chat.output) and dialect.bare
        self._before_name, self._after_name = dialect.head.split("%s")

    def at_start(self) -> str:
        rules, dialect = self._rules, self._dialect
        if dialect.bare and not self._like_json:
            marker = dialect.markers[0]
            return f"{rules.literal(marker)}? {self._unmarked()}" if marker in rules.added else self._unmarked()
        if dialect.listed and not dialect.bare:
            return f"({' | '.join(f'{self._literal(marker)} {self._after(marker)}' for marker in dialect.markers)})"
        return self._from(dialect.begin + self._before_name)

    def or_prose(self, thinking: Thinking) -> str:
        """Prose may be anything that the parser would not take for a thought or a call.

        So each way in which a model opens a call leads into the grammar's calls, and none can leave as text.
        """
        rules, dialect = self._rules, self._dialect
        not_first, options = [quoted(thinking.begin)], []
        if dialect.bare or dialect.listed:  # the parser also looks for such a call behind the answer's own mark
            mark = f"({quoted(thinking.answer_begin)} /{BLANK}*/)?" if thinking.answer_begin else ""
            not_first.append(f"{mark} /{dialect.unmarked_opening}/")
            options.append(self._unmarked())
        opens_otherwise = f"/{BLANK}*/ ({' | '.join(not_first)}) {ANY_TEXT}"
        has_marker = f"{ANY_TEXT} ({' | '.join(map(quoted, dialect.markers))}) {ANY_TEXT}"
        text = f"{ANY_TEXT} & ~({opens_otherwise}) & ~({has_marker})"
        prose = rules.lexeme(text)
        for marker in dialect.markers:
            lead = f"{prose} {rules.literal(marker)}" if marker in rules.added else rules.text_until(marker, text)
            options.append(f"{lead} {self._after(marker)}")
        return " | ".join([prose, *options])

    def _unmarked(self) -> str:
        """In any of the spellings that models have for the first call's opening."""
        return f"{self._rules.lexeme(f'/{BLANK}{{0,2}}{self._dialect.unmarked_opening}/')} {self._from('')}"

    def _after(self, marker: str) -> str:
        """The calls that follow a marker. SentencePiece models put a space between it and a list."""
        if self._dialect.bare:
            return self._unmarked()
        if self._dialect.listed and not marker.endswith("["):
            return f'" "? "[" {self._from(self._before_name)}'
        return self._from((self._dialect.begin + self._before_name).partition(marker)[2])

    def _from(self, opening: str) -> str:
        """One or more calls. `opening` is what is still to be written before the first one's name."""
        dialect, more = self._dialect, ""
        if self._most != 1:
            repeat = "*" if self._most is None else f"{{0,{self._most - 1}}}"
            more = f"({self._call(dialect.between + self._before_name)}){repeat}"
        return self._rules.rule(f"{self._call(opening)} {more} {self._literal(dialect.end)}")

    def _call(self, opening: str) -> str:
        heads = (f"{self._literal(opening + name + self._after_name)} {rule}" for name, rule in self._arguments.items())
        return self._rules.rule(f"({' | '.join(heads)}) {self._literal(self._dialect.tail)}")

    def _literal(self, text: str) -> str:
        return self._rules.literal(text, self._like_json)


def _output(rules: Rules, output: OutputFormat, spaced: bool) -> str:
    """`spaced`: the first token may start with a space, which is then no part of the text."""
    param = output.param
    if output.kind == "json":
        check_cost(output.value, param)
        rule = checked(json_rule(within_doubles(output.value, param)), param)
        return f'" "? {rule}' if spaced else rule
    if output.kind == "grammar":
        rules.may_force = False  # forty rules can force a trillion characters
        rule = rules.rule(client_rule(output.value, param))
        return f'" "? {rule}' if spaced else rule
    if output.kind == "choice":
        pattern = " | ".join(map(quoted, output.value))
    else:
        check_cost({"pattern": output.value}, param)
        pattern = f"/{regex_to_lark(output.value, '')}/"
    text = rules.lexeme(checked(pattern, param, as_lexeme=True))
    return rules.lexeme(f'" " {text} | {text} & ~(" " {ANY_TEXT})') if spaced else text
