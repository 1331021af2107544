"""Finds out whether a template writes all of a conversation.

Looking for the texts themselves would not do: templates trim and escape them, and a short one is found by chance.
So a copy of the conversation is rendered, in which each text, call and tool carries a mark of its own.
"""

import re
import secrets
from dataclasses import replace
from typing import Any, NamedTuple

from ..form import Chat, Tool
from ..images import without_marks
from ..template import Message
from .reshape import SYSTEM_ROLES, calls_of
from .shield import unmarked

_KEY = str(10**23 + secrets.randbelow(10**23))  # digits, which no template escapes or changes the case of
_MARK = re.compile(rf"{_KEY}\d{{8}}")


class _Traced(NamedTuple):
    role: str
    description: str


class Tracer:
    def __init__(self, chat: Chat, text_beside_calls_is_thought: bool = False) -> None:
        self._traced: dict[str, _Traced] = {}
        self._text_beside_calls_is_thought = text_beside_calls_is_thought
        messages = [self._message(message) for message in chat.messages]
        tools = [self._tool(tool) for tool in chat.shown_tools]
        self.chat = replace(chat, messages=messages, tools=tools)

    def lost(self, prompt: str) -> str | None:
        """Describes the first thing that is missing from the copy's prompt, if anything is."""
        found = set(_MARK.findall(prompt))
        return next((traced.description for mark, traced in self._traced.items() if mark not in found), None)

    def last_speaker(self, prompt: str) -> str | None:
        roles = [self._traced[mark].role for mark in _MARK.findall(prompt) if mark in self._traced]
        return next((role for role in reversed(roles) if role not in SYSTEM_ROLES), None)

    def opening(self, prompt: str) -> str:
        """Returns what the template itself wrote after the last message, or ahead of the one to be continued."""
        *before, after = _MARK.split(prompt)
        continued = self.chat.prefill and _MARK.search(self.chat.messages[-1]["content"])
        return before[-1] if continued else after

    def _mark(self, role: str, description: str) -> str:
        mark = f"{_KEY}{len(self._traced):08}"
        self._traced[mark] = _Traced(role, description)
        return mark

    def _message(self, message: Message) -> Message:
        role = message["role"]
        content = message["content"]
        calls = calls_of(message)
        text = content if isinstance(content, str) else ""  # for `LLM`, a result may be any data
        is_thought = bool(calls) and self._text_beside_calls_is_thought
        if role == "tool" or (text.strip() and not is_thought):
            mark = self._mark(role, f"the {role} message {without_marks(unmarked(text))[:40]!r}")
            content = mark if role == "assistant" else text + mark  # thoughts inside its text may go on purpose
        return message | {"content": content, "tool_calls": list(map(self._call, calls))}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        mark = self._mark("assistant", f"the call to {name[:128]}")
        marked = arguments | {"mark": mark} if isinstance(arguments, dict) else mark
        return call | {"function": {"name": name, "arguments": marked}}

    def _tool(self, tool: Tool) -> Tool:
        name = tool.name + self._mark("system", f"the tool {unmarked(tool.name)}")
        return replace(tool, name=name, shown=tool.shown | {"function": tool.shown["function"] | {"name": name}})
