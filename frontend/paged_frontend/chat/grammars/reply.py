"""Output formats and tool calls as a grammar, which the worker enforces.

Every schema and pattern is tried first, and then the whole grammar, all within one budget for the request. So one that
is bad or costly gets its 400 before anything is generated.
"""

from llguidance import regex_to_lark

from paged_common.text.json_text import to_json
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError

from ..form import Chat, OutputFormat
from ..formats import STARTS
from ..prompting.prompt import Prompt
from .budget import Budget
from .calls import AddressedCalls, Calls
from .client import client_rule
from .lark import ANY_TEXT, LINE_BREAK, Rules, json_rule, quoted
from .schemas import check_size, within_doubles, without_annotations

MAX_TOOL_SCHEMAS = 2**20  # All the tools' schemas together have at most this many characters.


def output_grammar(output: OutputFormat, tokenizer: Tokenizer) -> str:
    """Returns the grammar for a plain completion."""
    rules = Rules(tokenizer.added_ids, Budget(output.param))
    start = _output(rules, output, spaced=tokenizer.adds_space)
    return rules.grammar(start, source=output.value, param=output.param)


def chat_grammar(chat: Chat, prompt: Prompt, tokenizer: Tokenizer) -> str:
    tools = chat.callable_tools()
    unchecked = chat.unchecked_tools
    schemas = [tool.parameters for tool in tools if tool.name not in unchecked]
    if len(to_json(schemas)) > MAX_TOOL_SCHEMAS:
        raise RequestError(f"tools has more than {MAX_TOOL_SCHEMAS} characters of schemas to enforce", "tools")
    param = chat.output.param if chat.output and not tools else "tools"
    rules = Rules(tokenizer.added_ids, Budget(param))
    thinking = prompt.thinking
    spaced = tokenizer.adds_space and not prompt.continues
    space = '" "?' if spaced else ""
    calls = AddressedCalls(rules, chat, tools, prompt) if thinking.addressed else Calls(rules, chat, tools, prompt)
    header = rules.literal(thinking.answer_begin) if thinking.has_headers and prompt.place != "answer" else ""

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
    if prompt.place in STARTS:
        return not chat.is_exact or prompt.thinking.channels or prompt.thinking.end in tokenizer.added_ids
    return prompt.place != "answer"


def _thought_before(answer: str, rules: Rules, prompt: Prompt, space: str, calls: Calls) -> str:
    """Returns an expression for the rest of the prompt's thought, or else a whole one or none, and then the answer."""
    thinking = prompt.thinking
    gap = rules.literal(thinking.gap)
    if prompt.dialect.loose_lines and not thinking.has_headers:
        space = f"{space} {LINE_BREAK}"
        gap = r"/\n{1,3}/?"
    closed = f"{rules.text_until(thinking.end)} {gap} {answer}"
    rest = " | ".join([closed, *calls.in_thought(thinking)])
    if prompt.place not in STARTS:
        return rest
    if thinking.end in rules.added:
        begin = f"{space} {rules.literal(thinking.begin)}"
    else:
        begin = rules.lexeme(f"{space} {quoted(thinking.begin)}")
    return f"{begin} ({rest}) | {answer}"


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
