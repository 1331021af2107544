"""Learns what a chat template can and cannot write, by giving it small conversations and reading the prompts."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, Literal, NamedTuple

from paged_common.text.json_text import to_json
from paged_inference_engine.api import RequestError

from ..form import Chat, Effort, Tool, thinking_switch, tool_call
from ..formats import DEEPSEEK_FENCED, DIALECTS, GRANITE_THINK, KIMI, PHI, PLAIN, THINK, THINKINGS, Dialect, Thinking
from ..parsing.calls import Calling, CallReader, Found
from ..template import ChatTemplate, Message
from . import reshape
from .efforts import effort_variables, learn_efforts
from .reshape import Reshape, reshaped
from .tracer import Tracer

_NAME = "look_up"
_ARGUMENTS = {"word": "sextant"}
_THOUGHT = "Pondering"
_WORD = {"word": {"type": "string", "description": "A word."}}
_TOOL = Tool.of(_NAME, "Looks.", {"type": "object", "properties": _WORD, "required": ["word"]}, strict=False)
_THINKING_ON = thinking_switch(True)

SYSTEM = {"role": "system", "content": "Rules."}
DEVELOPER = {"role": "developer", "content": "More rules."}
USER = {"role": "user", "content": "Question?"}
REPLY = {"role": "assistant", "content": "Answer."}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [tool_call("call_1", _NAME, _ARGUMENTS)]}
RESULT = {"role": "tool", "content": "Found.", "tool_call_id": "call_1"}
TEXT_AND_CALL = CALL | {"content": "Looking."}
TWO_CALLS = CALL | {"tool_calls": [tool_call(id, _NAME, _ARGUMENTS) for id in ("call_1", "call_2")]}
BROKEN_CALL = CALL | {"tool_calls": [tool_call("call_1", _NAME, "{")]}

ToolsPlace = Literal["variable", "system_field", "words"]


@dataclass(frozen=True, slots=True)
class Habits:
    dialect: Dialect
    thinking: Thinking
    efforts: Mapping[Effort, str]  # each effort becomes the nearest one that the template knows
    tools_place: ToolsPlace
    writes_calls: bool  # its model knows the calls and results that it writes, even if it lists no tools
    knows_developer: bool
    opens_after_result: bool  # its generation prompt also comes after a tool's result
    text_beside_calls_is_thought: bool  # it then drops that text from earlier turns on purpose
    spelling: Sequence[Reshape]  # these change every conversation, after any other steps
    remedies: Sequence[Reshape]  # these change a conversation that it does not write whole

    def all_in_words(self) -> list[Reshape]:
        return [partial(reshape.calls_in_words, dialect=self.dialect), reshape.results_in_words]

    def last_resort(self) -> list[Reshape]:
        """Returns steps that leave nothing but a user and an assistant who take turns."""
        system = [reshape.late_system_as_user, reshape.system_as_user]
        return [*system, *self.all_in_words(), reshape.no_empty_replies, reshape.alternating_turns]


def learn(template: ChatTemplate, vocabulary: Container[str]) -> Habits:
    """Examines a template. `vocabulary` has the tokens that the tokenizer never splits."""
    return _Examination(template, vocabulary).habits()


class _Trial(NamedTuple):
    """A trial has conversations of one awkward kind, and cures for a template that fails on them, mildest first."""

    conversations: list[list[Message]]
    cures: list[Reshape]


def _trials(dialect: Dialect, thinking: Thinking, developer: Message, knows_tools: bool) -> list[_Trial]:
    in_words = partial(reshape.calls_in_words, dialect=dialect)
    all_in_words: Reshape = partial(reshaped, steps=[in_words, reshape.results_in_words])
    loop = [USER, CALL, RESULT]
    with_text = [USER, TEXT_AND_CALL, RESULT]
    return [
        _Trial(
            [[USER, USER], [USER, REPLY, REPLY, USER], [REPLY, USER]],
            [reshape.user_first, reshape.joined_turns, reshape.alternating_turns],
        ),
        _Trial([[*loop, USER]], [reshape.alternating_turns]),
        _Trial([[USER, REPLY | {"content": ""}, USER]], [reshape.no_empty_replies]),
        _Trial([[REPLY]], [reshape.some_user_turn]),
        # A template that knows no tools may print any role's name, but its model has never seen a tool's turn.
        _Trial([loop], [in_words, all_in_words] if knows_tools else [all_in_words]),
        _Trial([[CALL, RESULT, USER]], [reshape.user_first]),
        _Trial([[USER, RESULT], [USER, CALL, USER, RESULT]], [reshape.stray_results_in_words]),
        _Trial(
            [with_text, [*with_text, REPLY, USER]],
            [partial(in_words, only_beside_text=True), reshape.text_before_calls],
        ),
        _Trial([[USER, TWO_CALLS, RESULT, RESULT | {"tool_call_id": "call_2"}]], [reshape.one_call_each]),
        _Trial([[USER, BROKEN_CALL, RESULT]], [reshape.arguments_as_objects]),
        _Trial(
            [[SYSTEM, USER], [SYSTEM, *loop], [SYSTEM, USER, REPLY]],
            [reshape.system_as_user_unless_user_is_last, reshape.system_as_user],
        ),
        _Trial([[SYSTEM, USER, REPLY, late, USER] for late in (SYSTEM, developer)], [reshape.late_system_as_user]),
        _Trial([[SYSTEM, second, USER] for second in (SYSTEM, developer)], [reshape.one_system_message]),
        _Trial(
            [[USER, REPLY | {"content": thinking.write(_THOUGHT, "Answer.")}, USER]],
            [partial(reshape.thoughts_out_of_text, thinking=thinking)],
        ),
    ]


class _Examination:
    """Each finding is used in the renderings that lead to the next, so their order matters."""

    def __init__(self, template: ChatTemplate, vocabulary: Container[str]) -> None:
        self._template = template
        self._vocabulary = vocabulary
        self._tools = [_TOOL]
        self._spelling: list[Reshape] = []
        self._tools_place = self._find_tools_place()
        if self._tools_place != "variable":
            self._tools = []
        self._spelling = self._find_call_spelling()
        self._spelling = self._find_thought_spelling() + self._spelling
        self._dialect = self._find_dialect()
        self._writes_calls = bool(self._tools) or self._dialect not in (PLAIN, PHI)

        opens_after_user = self._opens([USER])
        self._opens_after_result = self._opens([USER, CALL, RESULT]) or not opens_after_user or self._writes_calls
        now = self._prompt([USER, TEXT_AND_CALL, RESULT])
        later = self._prompt([USER, TEXT_AND_CALL, RESULT, REPLY, USER])
        self._text_is_thought = "Looking." in now and bool(later) and "Looking." not in later

    def habits(self) -> Habits:
        dialect = self._dialect
        thinking = self._find_thinking(self._vocabulary)
        knows_developer = self._knows_developer()
        developer = DEVELOPER if knows_developer else SYSTEM
        trials = _trials(dialect, thinking, developer=developer, knows_tools=self._writes_calls)
        return Habits(
            dialect=dialect,
            thinking=thinking,
            efforts=learn_efforts(self._prompt_with_effort, self._template.source),
            tools_place=self._tools_place,
            writes_calls=self._writes_calls,
            knows_developer=knows_developer,
            opens_after_result=self._opens_after_result,
            text_beside_calls_is_thought=self._text_is_thought,
            spelling=self._spelling,
            remedies=self._find_remedies(trials),
        )

    def _find_remedies(self, trials: list[_Trial]) -> list[Reshape]:
        """A cure is applied ahead of those found before it, which thus mend whatever it leaves."""
        remedies: list[Reshape] = []
        for conversations, cures in trials:
            candidates = remedies, *([cure, *remedies] for cure in cures)
            passing = [steps for steps in candidates if all(self._is_whole(each, steps) for each in conversations)]
            remedies = max(passing, key=partial(_results_kept, conversations[0]), default=remedies)
        return remedies

    def _find_tools_place(self) -> ToolsPlace:
        if _NAME in self._prompt([USER]):
            return "variable"
        return "system_field" if _NAME in self._prompt([SYSTEM | {"tools": _NAME}, USER]) else "words"

    def _find_call_spelling(self) -> list[Reshape]:
        """Finds the fewest changes with which a call comes out readable, or failing that, comes out at all."""
        changes = reshape.nine_character_ids, reshape.null_beside_calls, reshape.arguments_as_text, reshape.numbered_ids
        spellings: list[list[Reshape]] = [list(some) for n in range(4) for some in combinations(changes, n)]
        prompts = [(spelling, self._prompt([USER, CALL, RESULT], spelling)) for spelling in spellings]
        readable = [spelling for spelling, prompt in prompts if _dialect_in(prompt)]
        written = [spelling for spelling, prompt in prompts if _ARGUMENTS["word"] in prompt]
        return next(iter(readable + written), [])

    def _find_thought_spelling(self) -> list[Reshape]:
        conversation = [USER, CALL | {"reasoning_content": _THOUGHT}, RESULT]
        spellings: list[list[Reshape]] = [[], [reshape.thought_as_field], [reshape.thought_as_block]]
        prompts = ((spelling, self._prompt(conversation, spelling)) for spelling in spellings)
        # In quotes, it is part of a list that the template printed without understanding it.
        return next((steps for steps, prompt in prompts if _THOUGHT in prompt and repr(_THOUGHT) not in prompt), [])

    def _find_dialect(self) -> Dialect:
        """Finds the dialect in which the template writes calls, or else the one that it tells the model to use."""
        if self._tools_place == "system_field":
            return PHI
        told = self._prompt([USER]) if self._tools else ""
        named = (dialect for dialect in DIALECTS if dialect.markers[0] in told)
        written = _dialect_in(self._prompt([USER, CALL, RESULT]))
        if written is DEEPSEEK_FENCED and written.markers[0] not in self._vocabulary:
            return PLAIN  # R1's distilled models have its template, but neither its tokens nor its calls.
        if not written and self._tools and KIMI.markers[0] in self._vocabulary:
            return KIMI  # Some of its templates list tools, but can write no calls.
        return written or next(named, PLAIN)

    def _find_thinking(self, vocabulary: Container[str]) -> Thinking:
        """Finds the marks of a thought that the template writes or asks for, or else those that are tokens."""
        conversation = [USER, CALL | {"reasoning_content": _THOUGHT}, RESULT, REPLY, USER]
        prompts = [self._prompt(conversation[:length], variables=_THINKING_ON) for length in (1, 3, 5)]
        written = "".join(prompts) + self._prompt([USER], variables=_THINKING_ON, with_tools=False)
        written = written.replace(GRANITE_THINK.answer_begin + RESULT["content"], "")  # MiniMax marks a result so.
        by_template = [each for each in THINKINGS if each.begin in written and each.answer_begin in written]
        by_vocabulary = [each for each in reversed(THINKINGS) if all(tag in vocabulary for tag in each.tags)]
        return next(iter(by_template + by_vocabulary), THINK)

    def _knows_developer(self) -> bool:
        """Printing the role's name, as it would any other, is not knowing it."""
        prompt = self._prompt([DEVELOPER, USER])
        invented = self._prompt([DEVELOPER | {"role": "bystander"}, USER])
        return DEVELOPER["content"] in prompt and prompt != invented.replace("bystander", "developer")

    def _prompt_with_effort(self, effort: str) -> str:
        return self._prompt([USER], variables=_THINKING_ON | effort_variables(effort))

    def _opens(self, messages: list[Message]) -> bool:
        return self._prompt(messages) != self._prompt(messages, opened=False)

    def _is_whole(self, messages: list[Message], steps: list[Reshape]) -> bool:
        tracer = Tracer(Chat(messages), self._text_is_thought)
        prompt = self._prompt(tracer.chat.messages, steps)
        if not awaits_reply(reshaped(messages, steps), tracer, prompt, self._opens_after_result):
            return False
        return not tracer.lost(prompt) and bool(self._prompt(messages, steps))

    def _prompt(
        self,
        messages: list[Message],
        steps: Iterable[Reshape] = (),
        *,
        variables: dict[str, Any] | None = None,
        opened: bool = True,
        with_tools: bool = True,
    ) -> str:
        """Renders the messages after these steps. The result is empty if the template refuses them."""
        tools = [tool.shown for tool in self._tools] if with_tools else []
        messages = reshaped(messages, [*steps, *self._spelling])
        try:
            return self._template.render(messages, tools=tools, add_generation_prompt=opened, variables=variables)
        except RequestError:
            return ""


def awaits_reply(messages: list[Message], tracer: Tracer, prompt: str, opens_after_result: bool) -> bool:
    """Says whether the prompt leaves the model to speak next.

    After a result, a template may open no turn, or write the text from beside the call and close the turn.
    """
    after_result = bool(messages) and messages[-1]["role"] == "tool"
    return not after_result or (opens_after_result and tracer.last_speaker(prompt) == "tool")


def _results_kept(messages: list[Message], steps: list[Reshape]) -> int:
    """Counts the results that stay results. A cure that turns them into words is not mild, wherever it is listed."""
    return sum(message["role"] == "tool" for message in reshaped(messages, steps))


def _dialect_in(prompt: str) -> Dialect | None:
    """Finds the dialect in which the sample call reads back.

    The parser takes a bare call only at the start of a text, so such a one is looked for as it would be written.
    """
    turn = prompt.partition(USER["content"])[2]
    for dialect in DIALECTS:
        found = CallReader(Calling(dialect, {_NAME: _TOOL.parameters})).feed(turn, last=True)
        if Found("arguments", to_json(_ARGUMENTS)) in found:
            return dialect
        if dialect.bare and dialect.write([(_NAME, _ARGUMENTS)]) in turn:
            return dialect
    return None
