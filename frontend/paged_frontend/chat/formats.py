"""How each family of models writes calls and thoughts. One description serves parser, grammar and history."""

import re
from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

from .cursor import BLANK
from .notations import GemmaNotation, JsonNotation, Notation, PairsNotation, XmlNotation

TAG = r"<[^<>\s=]+>|\[/?[A-Z_]+\]"  # A vocabulary may have these parts of a description as single tokens.
TOOL_NAME = re.compile(r"[\w.:-]*")

CALL_NUMBER = r":[0-9]{1,6}"  # See `Dialect.numbered`. Python and llguidance read it alike.

_JSON = JsonNotation()
_FENCE = "```"
_GAP = f"{BLANK}{{0,8}}"  # Without a bound, a model under a grammar could write nothing else.
# This matches a call that is one JSON object, up to the tool's name. Python and llguidance read it alike.
JSON_OPENING = rf'\{{{_GAP}("type":{_GAP}"function",{_GAP})?"name":{_GAP}"'


@dataclass(frozen=True, slots=True)
class Dialect:
    """Calls are written as: begin, then head + arguments + tail for each with `between` between, then end."""

    markers: tuple[str, ...]  # Each announces calls, anywhere in a reply. `begin` has the first, unless `bare`.
    begin: str
    between: str
    end: str
    head: str = '{"name": "%s", "arguments": '
    tail: str = "}"
    notation: Notation = _JSON
    bare: bool = False  # Calls open the reply, and need no marker.
    most: int | None = None  # A grammar allows this many calls in one reply.
    other_tags: tuple[str, ...] = ()  # Models write these around a call, though we do not.
    stop: str = ""  # With this token a model waits for results, if that is not its usual end.
    in_header: bool = False  # The head is part of a message's header, so it is never prose.
    loose_lines: bool = False  # Its models differ in the line breaks around a thought and between calls.
    doubles_names: bool = False  # Its prompt shows each tool as a namespace, so a model may write NAME.NAME for NAME.
    numbered: bool = False  # A colon follows each name, and then the call's number in the conversation.

    @property
    def wrapped(self) -> bool:
        """A call is one JSON object, which holds both the name and the arguments."""
        return self.head.startswith("{")

    @property
    def listed(self) -> bool:
        """The calls are the items of one JSON list. Models often forget the marker before it."""
        return self.end == "]"

    @property
    def may_be_unmarked(self) -> bool:
        return self.bare or self.listed

    @property
    def unmarked_opening(self) -> str:
        """This pattern matches the start of a reply that opens with a call and no marker."""
        bracket = r"\[" if self.listed else ""
        return bracket + _GAP + JSON_OPENING

    @property
    def before_name(self) -> str:
        return self.head.partition("%s")[0]

    @property
    def after_name(self) -> str:
        return self.head.partition("%s")[2]

    @property
    def head_end(self) -> str:
        """This tag or sign comes just before the arguments."""
        tags = re.findall(TAG, self.after_name)
        return tags[-1] if tags else self.after_name.rstrip()

    @property
    def name_endings(self) -> tuple[str, ...]:
        """One of these comes right after a tool's name."""
        if self.head_end:
            return self.head_end, *self.other_tags
        return self.notation.openings if isinstance(self.notation, PairsNotation) else ("{", *self.other_tags)

    @property
    def closing_tags(self) -> tuple[str, ...]:
        tags = re.findall(TAG, " ".join([self.end, *self.other_tags]))
        return (*tags, _FENCE) if _FENCE in self.tail else tuple(tags)

    @property
    def tags(self) -> list[str]:
        parts = *self.markers, self.begin, self.between, self.end, self.head, *self.other_tags, *self.notation.tags
        return re.findall(TAG, " ".join(parts))

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        if self.numbered:
            calls = [(f"{name}:{number}", arguments) for number, (name, arguments) in enumerate(calls)]
        written = (self.head % name + self.notation.write(arguments) + self.tail for name, arguments in calls)
        return self.begin + self.between.join(written) + self.end


HERMES = Dialect(  # Qwen2.5, Qwen3 and Granite 4.0 write this too.
    markers=("<tool_call>",), begin="<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", end="\n</tool_call>"
)
QWEN_XML = Dialect(
    markers=("<tool_call>", "<function="),  # The Coder models often leave out the first.
    begin=HERMES.begin,
    between=HERMES.between,
    end=HERMES.end,
    head="<function=%s>\n",
    tail="",
    notation=XmlNotation(),
)


def _key_value_pairs(suffix: str = "") -> PairsNotation:
    return PairsNotation(
        key_begin=f"<arg_key{suffix}>",
        key_end=f"</arg_key{suffix}>",
        value_begin=f"<arg_value{suffix}>",
        value_end=f"</arg_value{suffix}>",
        end=f"</tool_call{suffix}>",
    )


def _hy3(suffix: str) -> Dialect:
    return Dialect(
        markers=(f"<tool_calls{suffix}>", f"<tool_call{suffix}>"),
        begin=f"<tool_calls{suffix}>\n<tool_call{suffix}>",
        between=f"<tool_call{suffix}>",
        end=f"</tool_calls{suffix}>",
        head=f"%s<tool_sep{suffix}>",
        tail="",
        notation=_key_value_pairs(suffix),
        loose_lines=True,
    )


def _invocations(section: str, namespace: str) -> Dialect:
    notation = PairsNotation(
        key_begin=f'<{namespace}parameter name="',
        key_end='">',
        value_begin="",
        value_end=f"</{namespace}parameter>",
        end=f"</{namespace}invoke>",
    )
    return Dialect(
        markers=(f"<{section}>", f'<{namespace}invoke name="'),
        begin=f"<{section}>\n",
        between="",
        end=f"</{section}>",
        head=f'<{namespace}invoke name="%s">',
        tail="",
        notation=notation,
        loose_lines=True,
    )


GLM = Dialect(  # Laguna writes this too.
    markers=("<tool_call>",),
    begin="<tool_call>",
    between="<tool_call>",
    end="",
    head="%s",
    tail="",
    notation=_key_value_pairs(),
    loose_lines=True,
)
HY3_PREVIEW = _hy3(suffix="")
HY3 = _hy3(suffix=":opensource")
MINIMAX = _invocations(section="minimax:tool_call", namespace="")
# `ADDRESSED` puts each of these calls in a message.
MUSE = replace(_invocations(section="atem:function_calls", namespace="atem:"), doubles_names=True)
DEEPSEEK = Dialect(  # This is V3.1's.
    markers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    begin="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>",
    between="<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
    end="<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    head="%s<｜tool▁sep｜>",
    tail="",
    loose_lines=True,
)
DEEPSEEK_FENCED = replace(  # This is that of V3 and R1.
    DEEPSEEK,
    between="<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>",
    head=f"function<｜tool▁sep｜>%s\n{_FENCE}json\n",
    tail=f"\n{_FENCE}",
)
KIMI = Dialect(
    markers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    begin="<|tool_calls_section_begin|><|tool_call_begin|>",
    between="<|tool_call_end|><|tool_call_begin|>",
    end="<|tool_call_end|><|tool_calls_section_end|>",
    head="functions.%s<|tool_call_argument_begin|>",
    tail="",
    loose_lines=True,
    numbered=True,
)
LLAMA = Dialect(
    markers=("<|python_tag|>",), begin="", between="; ", end="", head='{"name": "%s", "parameters": ', bare=True
)
MISTRAL = Dialect(markers=("[TOOL_CALLS]",), begin="[TOOL_CALLS][", between=", ", end="]")
MISTRAL_ARGS = Dialect(
    markers=("[TOOL_CALLS]",),
    begin="[TOOL_CALLS]",
    between="[TOOL_CALLS]",
    end="",
    head="%s[ARGS]",
    tail="",
    other_tags=("[CALL_ID]",),
)
GRANITE = Dialect(markers=("<|tool_call|>", "<tool_call>"), begin="<|tool_call|>[", between=", ", end="]")
PHI = Dialect(
    markers=("functools[", "<|tool_call|>"), begin="functools[", between=", ", end="]", other_tags=("<|/tool_call|>",)
)
GEMMA = Dialect(
    markers=("<|tool_call>",),
    begin="<|tool_call>",
    between="<tool_call|><|tool_call>",
    end="<tool_call|>",
    head="call:%s",
    tail="",
    notation=GemmaNotation(),
    stop="<|tool_response>",
)
HARMONY = Dialect(  # The marker is inside a message's header, and `CHANNELS` deals with what comes before it.
    markers=("to=functions.",),
    begin="<|channel|>commentary to=functions.",
    between="<|call|><|start|>assistant<|channel|>commentary to=functions.",
    end="",
    head="%s <|constrain|>json<|message|>",
    tail="",
    most=1,
    stop="<|call|>",
    in_header=True,
)
# The prompt teaches this dialect when the template knows no tools. Such models may never close the list by themselves.
PLAIN = Dialect(markers=("<tool_call>",), begin="[", between=", ", end="]", bare=True, most=4)

PAIR_DIALECTS = GLM, HY3, HY3_PREVIEW, MINIMAX, MUSE
SECTION_DIALECTS = DEEPSEEK, DEEPSEEK_FENCED, KIMI  # Each call has tags of its own, inside those of all the calls.
DIALECTS = (
    *(HERMES, QWEN_XML, MISTRAL, MISTRAL_ARGS, GRANITE, PHI, GEMMA, HARMONY),
    *PAIR_DIALECTS,
    *SECTION_DIALECTS,
    *(LLAMA, PLAIN),
)

# A prompt leaves the model before anything, just after a thought's opening, further into one, or in the answer.
# "no_thought" is a start too, just after the closing tag with which a template switches thinking off.
Place = Literal["start", "no_thought", "thought_start", "thought", "answer"]
STARTS: tuple[Place, ...] = "start", "no_thought"


@dataclass(frozen=True, slots=True)
class Thinking:
    """A reply is: begin + thought + end + gap, if it has a thought; then calls, or the answer in its marks."""

    begin: str
    end: str
    gap: str = ""
    answer_begin: str = ""
    answer_end: str = ""
    channels: bool = False  # A reply is any number of messages, each with a header that says what it is.
    addressed: bool = False  # Likewise, but a header only names a recipient: the model itself, the user or a tool.

    @property
    def has_headers(self) -> bool:
        return self.channels or self.addressed

    @property
    def tags(self) -> list[str]:
        return re.findall(TAG, " ".join(part for part in astuple(self) if isinstance(part, str)))

    def write(self, thought: str, answer: str) -> str:
        return self.begin + thought + self.end + self.gap + self.answer_begin + answer + self.answer_end

    def place_after(self, opening: str, prefill: str) -> Place:
        """Says where the model is left. `opening` is the prompt after the last message that it did not write."""
        _, begin, thought = opening.rpartition(self.begin)
        if begin and self.end not in thought:
            return "thought" if thought.strip() else "thought_start"
        in_channel = self.has_headers and opening.endswith(self.answer_begin + prefill)
        if prefill.strip() or in_channel:
            return "answer"
        return "no_thought" if opening.endswith(self.end) and not self.has_headers else "start"


THINK = Thinking(begin="<think>", end="</think>", gap="\n\n")
GRANITE_THINK = Thinking(begin="<think>", end="</think>", answer_begin="<response>", answer_end="</response>")
HY3_THINK = Thinking(begin="<think:opensource>", end="</think:opensource>")
MISTRAL_THINK = Thinking(begin="[THINK]", end="[/THINK]")
GEMMA_THINK = Thinking(begin="<|channel>thought", end="<channel|>")
CHANNELS = Thinking(
    begin="<|channel|>analysis<|message|>",
    end="<|end|>",
    gap="<|start|>assistant",
    answer_begin="<|channel|>final<|message|>",
    channels=True,
)
ADDRESSED = Thinking(  # Muse Glimmer
    begin=" to=self<|message|>",
    end="<|eom|>",
    gap="<|start|>assistant",
    answer_begin=" to=user<|message|>",
    addressed=True,
)

THINKINGS = CHANNELS, ADDRESSED, GEMMA_THINK, MISTRAL_THINK, HY3_THINK, GRANITE_THINK, THINK
