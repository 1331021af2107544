"""Output formats and tool calls as a grammar, which the worker enforces.

Every schema and pattern is tried first, and then the whole grammar, all within one budget for the request. So one that
is bad or costly gets its 400 before anything is generated.
"""

from llguidance import regex_to_lark

from paged_common.text.json_text import to_json
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError

from ..cursor import BLANK
from ..form import Chat, OutputFormat, Tool
from ..formats import Dialect, Thinking
from ..prompting.prompt import Prompt
from .arguments import arguments_rule
from .budget import Budget
from .client import client_rule
from .lark import ANY_TEXT, LINE_BREAK, Rules, containing, json_rule, quoted
from .schemas import check_size, within_doubles, without_annotations

MAX_TOOL_SCHEMAS = 2**20  # All the tools' schemas together have at most this many characters.

_ANY_NAME = "/[A-Za-z0-9_.-]{1,128}/"
_UNLISTED_TOOL = Tool.of("unlisted", None, {"type": "object"}, strict=False)


def output_grammar(output: OutputFormat, tokenizer: Tokenizer) -> str:
    """Returns the grammar for a plain completion."""
    rules = Rules(tokenizer.added_ids, Budget(output.param))
    start = _output(rules, output, spaced=tokenizer.adds_space)
    return rules.grammar(start, source=output.value, param=output.param)


def chat_grammar(chat: Chat, prompt: Prompt, tokenizer: Tokenizer) -> str:
    tools = chat.callable_tools()
    schemas = [tool.parameters for tool in tools]
    if len(to_json(schemas)) > MAX_TOOL_SCHEMAS:
        raise RequestError(f"tools has more than {MAX_TOOL_SCHEMAS} characters of schemas to enforce", "tools")
    param = chat.output.param if chat.output and not tools else "tools"
    rules = Rules(tokenizer.added_ids, Budget(param))
    thinking = prompt.thinking
    spaced = tokenizer.adds_space and not prompt.continues
    space = '" "?' if spaced else ""
    calls = _Calls(rules, chat, tools, prompt.dialect)
    header = rules.literal(thinking.answer_begin) if thinking.channels and prompt.place != "answer" else ""

    if chat.tool_choice == "required":
        answer = f"{space} {calls.at_start()}"
    elif chat.output:
        answer = f"{header} ({_output(rules, chat.output, spaced)})"
        if tools:
            answer += f" | {space} {calls.at_start()}"
    elif thinking.channels:
        answer = f"{header} {rules.lexeme(ANY_TEXT)} | {calls.at_start()}"
    else:
        answer = calls.or_prose(thinking)

    if may_think(chat, prompt, tokenizer):
        answer = _thought_before(rules.rule(answer), rules, prompt, space, calls)
    source = [[without_annotations(schema or {}) for schema in schemas], chat.output and chat.output.value]
    return rules.grammar(answer, source, param)


def may_think(chat: Chat, prompt: Prompt, tokenizer: Tokenizer) -> bool:
    """Ahead of an exact reply, a model may open a thought only if it has tokens for that. It may always close one."""
    if prompt.place == "start":
        return not chat.is_exact or prompt.thinking.channels or prompt.thinking.end in tokenizer.added_ids
    return prompt.place != "answer"


def _thought_before(answer: str, rules: Rules, prompt: Prompt, space: str, calls: "_Calls") -> str:
    """Returns an expression for the rest of the prompt's thought, or else a whole one or none, and then the answer."""
    thinking = prompt.thinking
    gap = rules.literal(thinking.gap)
    if prompt.dialect.loose_lines:
        space = f"{space} {LINE_BREAK}"
        gap = r"/\n{1,3}/?"
    closed = f"{rules.text_until(thinking.end)} {gap} {answer}"
    rest = " | ".join([closed, *calls.in_thought(thinking)])
    if prompt.place != "start":
        return rest
    if thinking.end in rules.added:
        begin = f"{space} {rules.literal(thinking.begin)}"
    else:
        begin = rules.lexeme(f"{space} {quoted(thinking.begin)}")
    return f"{begin} ({rest}) | {answer}"


class _Calls:
    def __init__(self, rules: Rules, chat: Chat, tools: list[Tool], dialect: Dialect) -> None:
        self._rules = rules
        self._dialect = dialect
        self._arguments = {tool.name: arguments_rule(rules, tool, dialect.notation) for tool in tools}
        self._unlisted = arguments_rule(rules, _UNLISTED_TOOL, dialect.notation) if chat.may_call_unlisted else ""
        self._most = dialect.most if chat.parallel else 1
        self._like_json = bool(chat.output) and dialect.bare

    def at_start(self) -> str:
        """Returns an expression for an answer that is nothing but calls."""
        rules = self._rules
        dialect = self._dialect
        if dialect.bare and not self._like_json:
            marker = dialect.markers[0]
            return f"{rules.literal(marker)}? {self._unmarked()}" if marker in rules.added else self._unmarked()
        if dialect.listed and not dialect.bare:
            options = (f"{self._literal(marker)} {self._after(marker)}" for marker in dialect.markers)
            return f"({' | '.join(options)})"
        return self._from(dialect.begin + dialect.before_name)

    def in_thought(self, thinking: Thinking) -> list[str]:
        """Returns expressions for the rest of a thought that ends in calls, and is never closed.

        Only a marker that is a token opens them. Letters may be a mention, and the model must then close its thought.
        """
        rules = self._rules
        tokens = [marker for marker in self._dialect.markers if marker in rules.added]
        if not tokens or not self._arguments:
            return []
        thought = rules.lexeme(f"{ANY_TEXT} & ~({containing(thinking.end, *self._dialect.markers)})")
        return [f"{thought} {rules.literal(marker)} {self._after(marker)}" for marker in tokens]

    def or_prose(self, thinking: Thinking) -> str:
        """Returns an expression for calls, or prose: anything that the parser would not take for a thought or a call.

        So each way in which a model opens a call leads into the grammar's calls, and none can leave as text.
        """
        rules = self._rules
        dialect = self._dialect
        not_first = [quoted(thinking.begin)]
        options = []
        if dialect.may_be_unmarked:  # The parser also looks for such a call behind the answer's own mark.
            mark = f"({quoted(thinking.answer_begin)} /{BLANK}*/)?" if thinking.answer_begin else ""
            not_first.append(f"{mark} /{dialect.unmarked_opening}/")
            options.append(self._unmarked())
        opens_otherwise = f"/{BLANK}*/ ({' | '.join(not_first)}) {ANY_TEXT}"
        text = f"{ANY_TEXT} & ~({opens_otherwise}) & ~({containing(*dialect.markers)})"
        prose = rules.lexeme(text)
        for marker in dialect.markers:
            lead = f"{prose} {rules.literal(marker)}" if marker in rules.added else rules.text_until(marker, text)
            options.append(f"{lead} {self._after(marker)}")
        return " | ".join([prose, *options])

    def _unmarked(self) -> str:
        """Returns an expression for calls without a marker, in any spelling that models have for their opening."""
        opening = self._rules.lexeme(f"/{BLANK}{{0,2}}{self._dialect.unmarked_opening}/")
        return f"{opening} {self._from('')}"

    def _after(self, marker: str) -> str:
        """Returns an expression for the calls after a marker. SentencePiece models put a space before a list."""
        if self._dialect.bare:
            return self._unmarked()
        if self._dialect.listed and not marker.endswith("["):
            return f'" "? "[" {self._from(self._dialect.before_name)}'
        return self._from((self._dialect.begin + self._dialect.before_name).partition(marker)[2])

    def _from(self, opening: str) -> str:
        """Returns a rule for one or more calls. `opening` is what is still to be written before the first name."""
        dialect = self._dialect
        more = ""
        if self._most != 1:
            repeat = "*" if self._most is None else f"{{0,{self._most - 1}}}"
            more = f"({self._call(dialect.between + dialect.before_name)}){repeat}"
        return self._rules.rule(f"{self._call(opening)} {more} {self._literal(dialect.end)}")

    def _call(self, opening: str) -> str:
        after_name = self._dialect.after_name
        heads = [f"{self._literal(opening + name + after_name)} {rule}" for name, rule in self._arguments.items()]
        if self._unlisted:
            other_name = self._rules.lexeme(f"{_ANY_NAME} & ~({' | '.join(map(quoted, self._arguments))})")
            heads.append(f"{self._rules.between(opening, other_name, after_name)} {self._unlisted}")
        line_break = LINE_BREAK if self._dialect.loose_lines else ""
        return self._rules.rule(f"({' | '.join(heads)}) {self._literal(self._dialect.tail)} {line_break}")

    def _literal(self, text: str) -> str:
        return self._rules.literal(text, self._like_json)


def _output(rules: Rules, output: OutputFormat, spaced: bool) -> str:
    """Returns an expression for a format. If `spaced`, the first token may start with a space that is not text."""
    param = output.param
    if output.kind == "json":
        schema = without_annotations(output.value)
        rules.budget.earn(len(to_json(schema)))
        check_size(schema, param)
        rule = rules.checked(json_rule(within_doubles(schema, param)), param)
        return f'" "? {rule}' if spaced else rule
    if output.kind == "grammar":
        rules.may_force = False  # Forty rules can force a trillion characters.
        rule = rules.rule(client_rule(output.value, param, rules.budget))
        return f'" "? {rule}' if spaced else rule
    if output.kind == "choice":
        pattern = " | ".join(map(quoted, output.value))
    else:
        check_size({"pattern": output.value}, param)
        pattern = f"/{regex_to_lark(output.value, '')}/"
    rules.budget.earn(len(pattern))
    text = rules.lexeme(rules.checked(pattern, param, as_lexeme=True))
    return rules.lexeme(f'" " {text} | {text} & ~(" " {ANY_TEXT})') if spaced else text
