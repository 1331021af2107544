"""What a caller gives to `LLM`, checked, and put in the form that the server's routes give to their own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from pydantic import Field, field_validator

from paged_frontend.chat.form import Chat, tool_call
from paged_frontend.chat.images import joined_parts, new_mark
from paged_frontend.chat.template import Message
from paged_frontend.generations.generation import Terms
from paged_frontend.jobs.maker import Controls
from paged_frontend.routes.openai.chat import ConversationFields
from paged_frontend.routes.retrieval.fields import EmbeddingFields, PairFields
from paged_frontend.routes.shared.fields import MAX_CHOICES
from paged_inference_engine.api import LOGPROBS_CEILING, RequestError

from .images import image_source, is_image_part


class Options(ConversationFields):
    """Checks the keywords of a call, which are the fields of a chat completion with `logprobs` as a count."""

    model_config = ConversationFields.model_config | {"extra": "forbid"}
    REFUSED = {"chat_template": "give it to LLM()"}

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    prompt_logprobs: int | None = Field(None, ge=0, le=LOGPROBS_CEILING)
    stop: list[str] = []  # Unlike a server's, this list has no limit.

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> list[str]:
        return [checked_text(text, "stop") for text in (stop if is_batch(stop) else [stop])]

    @field_validator("stream", "priority")
    @classmethod
    def _is_for_a_server(cls, value: Any) -> Any:
        raise ValueError("only a server takes this")

    def chat(self, messages: list[Message]) -> Chat:
        """Makes a chat of checked messages. Their parts are joined, with a mark in each image's place."""
        sources = {}
        joined = []
        for index, message in enumerate(messages):
            if _has_parts(message["content"]):
                texts = []
                for number, part in enumerate(message["content"]):
                    if is_image_part(part):
                        texts.append(new_mark())
                        sources[texts[-1]] = image_source(part, f"messages.{index}.content.{number}")
                    else:
                        texts.append(checked_text(part.get("text"), "text"))
                message = message | {"content": joined_parts(texts)}
            joined.append(message)
        return self.with_images(self.chat_of(joined), sources)

    def all_controls(self) -> Controls:
        """Returns the controls of a stream, which escape a server's limit on replies. The memory is the caller's."""
        return replace(self.controls(self.n, prompt_logprobs=self.prompt_logprobs), terms=Terms(streamed=True))


class EmbeddingOptions(EmbeddingFields):
    model_config = Options.model_config


class RerankOptions(PairFields):
    model_config = Options.model_config

    top_n: int = Field(0, ge=0)


@contextmanager
def naming_item(name: str, index: int | None) -> Iterator[None]:
    """Names bad input in a list by its place. The index is None for input that is not in a list."""
    try:
        yield
    except ValueError as error:
        if index is None:
            raise
        raise RequestError(f"{name}[{index}]: {error}", getattr(error, "param", name)) from None


def is_batch(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def is_one_prompt(value: object) -> bool:
    """Says whether the value is a text, a conversation or token ids, as against a list of such."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping | Integral)
    return not is_batch(value)


def checked_text(text: object, param: str = "prompt") -> str:
    if not isinstance(text, str):
        advice = ": use chat for messages" if param == "prompt" else ""
        raise RequestError(f"{param} must be a string, not {type(text).__name__}{advice}", param)
    text.encode()  # A lone surrogate raises UnicodeEncodeError, which is a ValueError.
    return text


def checked_texts(texts: Any, param: str) -> list[str]:
    """Returns the texts as a list. One text by itself gives a list of one."""
    checked = []
    for index, text in enumerate(texts if is_batch(texts) else [texts]):
        with naming_item(param, index if is_batch(texts) else None):
            checked.append(checked_text(text, "a text"))
    return checked


def checked_prompt(prompt: Any) -> str | list[int] | list[Message]:
    if isinstance(prompt, str):
        return checked_text(prompt)
    if not isinstance(prompt, list | tuple):
        kinds = "a string, a list of messages or a list of token ids"
        raise RequestError(f"a prompt is {kinds}, not {type(prompt).__name__}", "prompt")
    if all(isinstance(token, Integral) for token in prompt):
        return list(map(int, prompt))
    return checked_messages(prompt)


def checked_messages(messages: Any) -> list[Message]:
    """Returns the messages with their fields checked, and with arguments as objects.

    A tool's result may be any data, which some templates write as JSON.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(one, dict) and "role" in one for one in messages):
        raise RequestError('a conversation is a list of dicts such as {"role": "user", "content": "Hello"}', "messages")

    def checked_content(message: Message) -> Any:
        content = message.get("content")
        if content is None or _has_parts(content):
            return content
        if isinstance(content, list) and (message["role"] != "tool" or any(map(is_image_part, content))):
            raise RequestError("content must be a string, or a list of parts that are text or images", "content")
        return content if message["role"] == "tool" else checked_text(content, "content")

    def fields(message: Message) -> Message:
        if message.get("images"):
            raise RequestError("images is not supported: give each image as a part of the content", "messages")
        calls = [_call(call) for call in message.get("tool_calls") or []]
        thought = message.get("reasoning_content") or message.get("reasoning")
        return {"content": checked_content(message), "tool_calls": calls, "reasoning_content": thought}

    return [message | fields(message) for message in messages]


def _has_parts(content: object) -> bool:
    if not isinstance(content, list):
        return False
    return all(is_image_part(part) or (isinstance(part, dict) and part.get("type") == "text") for part in content)


def _call(call: Any) -> dict[str, Any]:
    """Reads a tool call. As in Transformers, it may be one whose name and arguments are not under `function`."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError('a call is a dict such as {"function": {"name": "add", "arguments": {}}}', "messages")
    return tool_call(str(call.get("id") or ""), function["name"], function.get("arguments") or {})
