"""Turns a chat into prompt text, for the server and `LLM` alike.

All of the conversation reaches the prompt, or the chat is refused. It is changed only if the template would not write
it whole as it is.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from paged_common.text.json_text import to_json
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError, SetupError

from ..form import Chat, Tool, thinking_switch
from ..formats import Dialect, Place, Thinking
from ..images import ChatImage, images_refused
from ..parsing.detokenizer import Decoding
from ..sandbox import TooMuchWork
from ..template import RESERVED, ChatTemplate, Message
from . import reshape
from .efforts import effort_variables
from .habits import Habits, ToolsPlace, awaits_reply, learn
from .reshape import Reshape, reshaped
from .shield import Shield, unmarked
from .tracer import Tracer

_CUT = secrets.token_hex(16)  # marks the end of a message that the reply continues


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt has its text, and says how to read the reply to it. Tokenize a chat with `JobMaker.encode_chat`."""

    text: str
    dialect: Dialect
    thinking: Thinking
    place: Place
    continues: bool  # the reply carries on from some text, so a space at its start is its own
    aliased: str | None = None  # if some special tokens in `text` must stay text, this is encoded instead, as `plain`
    images: Sequence[ChatImage] = ()  # `text` holds their tokens, in this order

    def decoding(self, tokenizer: Tokenizer, calls: bool = False) -> Decoding:
        """Says how to decode the reply. If `calls` are looked for, their markers must stay in the text too."""
        tags = self.thinking.tags
        if calls or self.thinking.channels:
            tags = tags + self.dialect.tags
        kept = frozenset(tokenizer.added_ids[tag] for tag in tags if tag in tokenizer.added_ids)
        return Decoding(opens_text=not self.continues, kept=kept, thinking=self.thinking, place=self.place)


class _Attempt(NamedTuple):
    """An attempt is one way to fit a chat to a template."""

    steps: Sequence[Reshape]
    tools_place: ToolsPlace
    complete_tools: bool = False


class Prompter:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, variables: dict[str, Any] | None = None) -> None:
        """`variables` are for the template, where a chat does not set them."""
        self.template = template
        self._variables = variables or {}
        if taken := sorted(RESERVED.intersection(self._variables)):
            raise SetupError(f"--default-chat-template-kwargs cannot set {taken[0]}")
        self._habits = {each: learn(each, tokenizer.added_ids) for each in {template, template.for_tools}}
        self._shield = Shield(tokenizer)

    @classmethod
    def load(
        cls,
        folder: Path,
        tokenizer: Tokenizer,
        override: str | Path | None = None,
        variables: dict[str, Any] | None = None,
    ) -> Self | None:
        """Returns None if the model has no chat template."""
        template = ChatTemplate.load(folder, tokenizer, override)
        return cls(template, tokenizer, variables) if template else None

    def prompt(self, chat: Chat) -> Prompt:
        if chat.image_sources:  # No `ImageReader` has read them.
            raise images_refused(chat.image_sources, "this route takes only text")
        chat = replace(chat, variables=self._variables | self._effort_variables(chat) | chat.variables)
        prompt = self._written(self._shield.marked(chat))
        if chat.images:
            chat.images.check_all_among(prompt.images)
        text = unmarked(prompt.text)
        if text == prompt.text:
            return prompt
        if self._shield.hides_any(prompt.text):
            return replace(prompt, text=text, aliased=self._shield.aliased(prompt.text))
        # No mark was needed, and one may have changed how the template sorts or trims.
        return self._written(chat)

    def _template_for(self, chat: Chat) -> ChatTemplate:
        return self.template.for_tools if chat.shown_tools else self.template

    def _effort_variables(self, chat: Chat) -> dict[str, Any]:
        if chat.effort is None:
            return {}
        nearest = self._habits[self._template_for(chat)].efforts[chat.effort]
        return thinking_switch(chat.effort != "none") | effort_variables(nearest)

    def _written(self, chat: Chat) -> Prompt:
        """Builds the prompt, which may end inside an assistant's message that the reply continues."""
        if not chat.prefill or chat.messages[-1]["role"] != "assistant":
            return self._mildest(chat)
        *earlier, last = chat.messages
        prefill = _content(last)
        prompt = _unless_refused(partial(self._mildest, chat))
        if prompt and _ends_with(prompt.text, prefill):
            return prompt
        # Templates drop thoughts from the history, but the one in this message is not history yet.
        opened = self._mildest(replace(chat, messages=earlier, prefill=False, add_generation_prompt=True))
        return _continued(opened, prefill)

    def _mildest(self, chat: Chat) -> Prompt:
        """Returns the prompt that is whole after the fewest changes."""
        template = self._template_for(chat)
        habits = self._habits[template]
        messages = [message | {"content": _content(message)} for message in chat.messages]
        if not habits.knows_developer:
            messages = list(reshape.developer_as_system(messages))
        chat = replace(chat, messages=messages)
        tracer = Tracer(chat, habits.text_beside_calls_is_thought)
        build = partial(_whole_prompt, chat=chat, tracer=tracer, template=template, habits=habits)
        *attempts, last_resort = _attempts(chat, habits)
        for attempt in attempts:
            if prompt := _unless_refused(partial(build, attempt=attempt)):
                return prompt
        return build(attempt=last_resort)


def _unless_refused(build: Callable[[], Prompt]) -> Prompt | None:
    try:
        return build()
    except TooMuchWork:
        raise
    except RequestError:
        return None


def _ends_with(text: str, ending: str) -> bool:
    """Whitespace is ignored, since templates trim it, and lay it out their own way around a thought."""
    return "".join(text.split()).endswith("".join(ending.split()))


def _continued(opened: Prompt, prefill: str) -> Prompt:
    """A prefill's own thought takes the place of an empty one that the template has started the turn with."""
    text = opened.text
    thinking = opened.thinking
    if prefill.lstrip().startswith(thinking.begin):
        before, begin, thought = text.rpartition(thinking.begin)
        if begin and thought.strip() in ("", thinking.end):
            text = before
    in_thought = thinking.begin if opened.place == "thought_start" else ""
    place = thinking.place_after(in_thought + prefill, prefill)
    return replace(opened, text=text + prefill, place=place, continues=bool(prefill))


def _content(message: Message) -> Any:
    return "" if message.get("content") is None else message["content"]


def _attempts(chat: Chat, habits: Habits) -> Iterator[_Attempt]:
    """Lists the attempts from no change to the most. Templates also stumble over tools, so those change last."""
    shapes = [[], habits.remedies] if habits.remedies else [[]]
    if chat.images and any(message["role"] == "tool" for message in chat.messages):
        shapes.append([reshape.images_after_results, *habits.remedies])
    shapes.append(habits.last_resort())
    yield from (_Attempt(steps, habits.tools_place) for steps in shapes)
    if chat.shown_tools and habits.tools_place == "variable":
        yield from (_Attempt(steps, "variable", complete_tools=True) for steps in shapes)
        yield from (_Attempt(steps, "words") for steps in shapes)


def _whole_prompt(chat: Chat, tracer: Tracer, template: ChatTemplate, habits: Habits, attempt: _Attempt) -> Prompt:
    """Builds the prompt as this attempt would, and raises `RequestError` if anything is missing from it."""
    traced_chat = _fitted(tracer.chat, habits, attempt)
    traced, _ = _render(traced_chat, template)
    if lost := tracer.lost(traced):
        raise RequestError(f"the chat template leaves out {lost}", "messages")
    opens_turn = chat.add_generation_prompt and not chat.prefill
    if opens_turn and not awaits_reply(traced_chat.messages, tracer, traced, habits.opens_after_result):
        raise RequestError("the chat template opens no turn after a tool's result", "messages")
    prefill = chat.messages[-1]["content"] if chat.prefill else ""
    if chat.prefill and chat.messages[-1]["role"] != "assistant":
        place: Place = "answer"
    else:
        place = habits.thinking.place_after(tracer.opening(traced) + prefill, prefill)
    if place == "no_thought" and chat.output:  # Blanks at the start of the reply are then the format's own.
        place = "start"
    text, images = _render(_fitted(chat, habits, attempt), template)
    return Prompt(
        text=text, dialect=habits.dialect, thinking=habits.thinking, place=place, continues=bool(prefill), images=images
    )


def _fitted(chat: Chat, habits: Habits, attempt: _Attempt) -> Chat:
    """Returns the chat as this attempt gives it to the template."""
    messages = chat.messages
    tools = chat.shown_tools
    if chat.prefill:
        messages = [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}{_CUT} "}]
    if attempt.complete_tools:
        tools = [tool.completed() for tool in tools]
    if tools and attempt.tools_place != "variable":
        messages = _taught(messages, tools, dialect=habits.dialect, place=attempt.tools_place)
        tools = []
        if not habits.writes_calls:  # the history must show calls as they were taught
            messages = reshaped(messages, habits.all_in_words())
    return replace(chat, messages=reshaped(messages, [*attempt.steps, *habits.spelling]), tools=tools)


def _taught(messages: list[Message], tools: list[Tool], dialect: Dialect, place: ToolsPlace) -> list[Message]:
    """Puts the tools, and the way to call them, in the system message."""
    functions = [tool.shown["function"] for tool in tools]
    example = dialect.write([("tool name", {"argument name": "value"})])
    lesson = f"To call tools, reply with nothing but this:\n{example}"
    if place == "words":
        listed = "\n".join(map(to_json, functions))
        lesson = f"You have these tools:\n{listed}\n\n{lesson}"
    system, rest = reshape.split_system(messages)
    (first,) = reshape.one_system_message([*system, {"role": "system", "content": lesson}])
    if place == "system_field":
        first = first | {"tools": to_json(functions)}
    return [first, *rest]


def _render(chat: Chat, template: ChatTemplate) -> tuple[str, list[ChatImage]]:
    """Returns the prompt's text, with each image's tokens spelt out, and those images in order."""
    tools = [tool.shown for tool in chat.tools]
    opens_turn = chat.add_generation_prompt and not chat.prefill
    messages, images = chat.images.as_parts(chat.messages) if chat.images else (chat.messages, [])
    text = template.render(messages, tools=tools, add_generation_prompt=opens_turn, variables=chat.variables)
    if chat.images:
        text = chat.images.expanded(text, images)
    return _up_to_cut(text) if chat.prefill else text, images


def _up_to_cut(text: str) -> str:
    before, cut, after = text.partition(_CUT)
    if not cut:
        raise RequestError("the chat template leaves out the last message, so it cannot be continued", "messages")
    # If the template trimmed the space after the cut, then it would have trimmed the message's own too.
    return before if after.startswith(" ") else before.rstrip()
