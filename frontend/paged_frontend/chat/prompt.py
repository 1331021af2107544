"""A chat as prompt text. Whatever the template can express is left to it; the rest is put into words."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from paged_common.chat_template import ChatTemplate, Message
from paged_inference_engine.api import RequestError

from .dialects import LLAMA, MISTRAL, Dialect, dialect_of
from .form import Chat, Tool

_CUT = secrets.token_hex(16)  # marks the end of a message that the reply continues


def render(chat: Chat, template: ChatTemplate) -> str:
    messages, tools = chat.messages, chat.shown_tools
    template = template.for_tools if tools else template
    dialect = dialect_of(template.source)
    if chat.prefill:
        messages = [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}{_CUT} "}]
    if dialect.marker == MISTRAL.marker:
        messages = [_with_mistral_ids(message) for message in messages]
    if dialect is LLAMA:
        messages = [single for message in messages for single in _one_call_each(message)]
    if "tool_calls" not in template.source:
        messages = list(_calls_in_words(messages, dialect))
    if tools and not re.search(r"\btools\b", template.source):
        messages = _one_system_message([*messages, {"role": "system", "content": _tools_in_words(tools, dialect)}])

    def attempt(messages: list[Message]) -> str:
        shown = [tool.shown for tool in tools]
        text = template.render(messages, shown, chat.add_generation_prompt and not chat.prefill, chat.variables)
        return _until_cut(text) if chat.prefill else text

    try:
        return attempt(messages)
    except RequestError:  # agents send several system messages; Mistral's templates take one, at the start
        return attempt(_one_system_message(messages))


def _until_cut(text: str) -> str:
    """If the template trimmed the space after the mark, then it would have trimmed the message's own too."""
    before, mark, after = text.partition(_CUT)
    if not mark:
        raise RequestError("the chat template leaves out the last message, so it cannot be continued", "messages")
    return before if after.startswith(" ") else before.rstrip()


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message["content"] for message in messages if message["role"] in ("system", "developer")]
    rest = [message for message in messages if message["role"] not in ("system", "developer")]
    return [{"role": "system", "content": "\n\n".join(system)}, *rest] if system else rest


def _one_call_each(message: Message) -> list[Message]:
    """Llama's templates refuse a message with several."""
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls") or []] or [message]


def _with_mistral_ids(message: Message) -> Message:
    """Mistral's templates refuse a call id that is not nine characters long."""

    def shorten(id: str) -> str:
        return id if len(id) == 9 else hashlib.sha256(id.encode()).hexdigest()[:9]

    if id := message.get("tool_call_id"):
        return message | {"tool_call_id": shorten(id)}
    return message | {"tool_calls": [call | {"id": shorten(call["id"])} for call in message.get("tool_calls") or []]}


def _calls_in_words(messages: list[Message], dialect: Dialect) -> Iterator[Message]:
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool":  # without the last sentence, small models call again for ever
            results = "".join(f"The tool returned: {message['content']}\n" for message in run)
            yield {"role": "user", "content": f"{results}Use that to answer me in plain words."}
            continue
        for message in run:
            calls = [call["function"] for call in message.get("tool_calls") or []]
            written = dialect.write([(call["name"], _json(call["arguments"])) for call in calls])
            yield {"role": role, "content": f"{message['content']}\n{written}".lstrip()} if calls else message


def _tools_in_words(tools: list[Tool], dialect: Dialect) -> str:
    listed = "\n".join(_json(tool.shown["function"]) for tool in tools)
    example = dialect.write([("tool name", '{"argument name": "value"}')])
    return f"You have these tools:\n{listed}\n\nTo call tools, reply with nothing but this:\n{example}"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
