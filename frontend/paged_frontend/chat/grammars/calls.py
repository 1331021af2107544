"""The grammar of a reply's tool calls in their dialect, and of the prose that may stand before them."""

from ..cursor import BLANK
from ..form import Chat, Tool
from ..formats import CALL_NUMBER, Thinking
from ..parsing.headers import BODY_TAG
from ..prompting.prompt import Prompt
from .arguments import any_arguments_rule, arguments_rule
from .lark import ANY_TEXT, LINE_BREAK, Rules, containing, quoted

_ANY_NAME = "/[A-Za-z0-9_.-]{1,128}/"


def _under_doubled_names(arguments: dict[str, str], chat: Chat) -> dict[str, str]:
    """Returns each tool's rule under NAME.NAME, wherever the parser would read that as NAME."""
    described = {tool.name for tool in (*chat.tools, *chat.deferred_tools)}
    doubled = {f"{name}.{name}": rule for name, rule in arguments.items() if "." not in name}
    return {name: rule for name, rule in doubled.items() if name not in described}


class Calls:
    def __init__(self, rules: Rules, chat: Chat, tools: list[Tool], prompt: Prompt) -> None:
        dialect = prompt.dialect
        self._rules = rules
        self._prompt = prompt
        self._dialect = dialect
        unchecked = chat.unchecked_tools
        anything = any_arguments_rule(rules, dialect.notation) if unchecked or chat.may_call_unlisted else ""
        self._arguments = {
            tool.name: anything if tool.name in unchecked else arguments_rule(rules, tool, dialect.notation)
            for tool in tools
        }
        if dialect.doubles_names:
            self._arguments |= _under_doubled_names(self._arguments, chat)
        self._unlisted = anything if chat.may_call_unlisted else ""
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
        heads = [f"{self._head(opening, name)} {rule}" for name, rule in self._arguments.items()]
        if self._unlisted:
            heads.append(f"{self._head_matching(opening, self._unlisted_name())} {self._unlisted}")
        line_break = LINE_BREAK if self._dialect.loose_lines else ""
        return self._rules.rule(f"({' | '.join(heads)}) {self._literal(self._dialect.tail)} {line_break}")

    def _head(self, opening: str, name: str) -> str:
        if self._dialect.numbered:
            return self._head_matching(opening, quoted(name))
        return self._literal(opening + name + self._dialect.after_name)

    def _head_matching(self, opening: str, name_pattern: str) -> str:
        number = f" /{CALL_NUMBER}/" if self._dialect.numbered else ""
        return self._rules.between(opening, name_pattern + number, self._dialect.after_name)

    def _unlisted_name(self, *reserved: str) -> str:
        taken = map(quoted, [*self._arguments, *reserved])
        return self._rules.lexeme(f"{_ANY_NAME} & ~({' | '.join(taken)})")

    def _literal(self, text: str) -> str:
        return self._rules.literal(text, self._like_json)


class AddressedCalls(Calls):
    """Each call is a message of its own, whose header names the tool as the recipient."""

    def at_start(self) -> str:
        ends_answer = self._next_message() if self._prompt.place == "answer" else ""
        return f"{ends_answer} {self._messages()}"

    def or_prose(self, thinking: Thinking) -> str:
        rules = self._rules
        prose = rules.lexeme(f"{ANY_TEXT} & ~({containing(*self._dialect.markers, *thinking.tags)})")
        answer = f"{prose} ({self._next_message()} {self._messages()})?"
        if self._prompt.place == "answer":
            return answer
        return f"{rules.literal(thinking.answer_begin)} {answer} | {self._messages()}"

    def _messages(self) -> str:
        dialect = self._dialect
        opening = BODY_TAG + dialect.begin + dialect.before_name
        calls = [
            f"{self._literal(f' to={name}{opening}{name}{dialect.after_name}')} {rule}"
            for name, rule in self._arguments.items()
        ]
        if self._unlisted:
            name = self._unlisted_name("self", "user")
            header = self._rules.between(" to=", name, BODY_TAG)
            head = self._rules.between(dialect.begin + dialect.before_name, name, dialect.after_name)
            calls.append(f"{header} {head} {self._unlisted}")
        message = self._rules.rule(f"({' | '.join(calls)}) {LINE_BREAK} {self._literal(dialect.end)}")
        return message if self._most == 1 else f"{message} ({self._next_message()} {message})*"

    def _next_message(self) -> str:
        thinking = self._prompt.thinking
        return self._literal(thinking.end + thinking.gap)
