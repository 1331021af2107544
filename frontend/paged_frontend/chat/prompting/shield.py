"""Keeps a special token that a user or a tool wrote from becoming that token, with which it could forge a turn.

Before the template runs, a mark is put inside each such spelling. So whatever the template does with the text, the
spellings that are whole in the prompt are its own, or those of the system or the assistant. They become the
tokenizer's aliases, and then the marks are taken out.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from paged_common.text.plain_text import pattern_for_any
from paged_common.text.tokenizer import Tokenizer

from ..form import QUOTES_TOOLS, Chat, Tool
from ..template import Message

_TRUSTED_ROLES = "system", "developer", "assistant"
_MARK = str(10**15 + secrets.randbelow(9 * 10**15))  # digits, which no template escapes or changes the case of


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


class Shield:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._aliases = tokenizer.aliases
        special = pattern_for_any(self._aliases)
        self._special = re.compile(special)
        self._first_character = re.compile(f"(?={special}).", re.DOTALL)  # also of spellings that overlap
        self._unmarked_special = re.compile(f"{special}(?!{_MARK})")

    def marked(self, chat: Chat) -> Chat:
        """Returns a copy in which the special tokens of users, tools and documents are marked.

        In a chat with images, so are their placeholder and the image token, wherever they were typed. Any placeholder
        that is whole is then the template's.
        """
        variables = dict(chat.variables)
        if "documents" in variables:
            variables["documents"] = self._data(variables["documents"])
        messages = [self._message(message) for message in chat.messages]
        if chat.images:
            for spelling in {chat.images.placeholder, chat.images.image_token}:
                messages, variables = _each_text((messages, variables), partial(_with_mark_in, spelling))
        return replace(
            chat,
            messages=messages,
            tools=[self._tool(tool) for tool in chat.tools],
            variables=variables,
        )

    def hides_any(self, prompt: str) -> bool:
        """Says whether a marked chat's prompt would have more special tokens without its marks."""
        if _MARK not in prompt:
            return False
        return self._unmarked_special.findall(prompt) != self._special.findall(unmarked(prompt))

    def aliased(self, prompt: str) -> str:
        """Turns a marked chat's prompt into the text that the tokenizer must encode as `plain`."""
        return unmarked(self._unmarked_special.sub(lambda match: self._aliases[match[0]], prompt))

    def _message(self, message: Message) -> Message:
        if message["role"] not in _TRUSTED_ROLES:
            return {key: self._data(value) for key, value in message.items()}
        if message.get(QUOTES_TOOLS):
            return message | {"content": self._data(message["content"])}
        return message

    def _tool(self, tool: Tool) -> Tool:
        name = self._text(tool.name)
        return replace(tool, name=name, parameters=self._data(tool.parameters), shown=self._data(tool.shown))

    def _data(self, value: Any) -> Any:
        return _each_text(value, self._text)

    def _text(self, text: str) -> str:
        if not self._special.search(f"<{text}></{text}>"):
            return text
        text = self._first_character.sub(rf"\g<0>{_MARK}", text)
        # Some templates write a schema's keys as XML tags, so the key `|im_end|` would be completed to a token.
        if self._unmarked_special.search(f"<{text}></{text}>"):
            text = f"{text[:1]}{_MARK}{text[1:]}{_MARK}"
        return text


def _with_mark_in(spelling: str, text: str) -> str:
    return text.replace(spelling, f"{spelling[:1]}{_MARK}{spelling[1:]}")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of the data with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_each_text(each, change) for each in value]
    if isinstance(value, tuple):  # `LLM` may be given these
        return tuple(_each_text(each, change) for each in value)
    return value
