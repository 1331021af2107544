"""The turns and tools of a request to Anthropic's Messages API, in the one chat form."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, field_validator

from ...chat.form import Tool, tool_call, tools_loaded
from ...chat.template import Message
from ..shared.body import Body, Items, JsonObject
from ..shared.content import Foreign, HostedTool, Part, Text, TextPart, by_type
from ..shared.fields import ToolName

_BILLING = "x-anthropic-billing-header:"
_STATES = {"failed": "Error: ", "running": "Still running: "}  # of a tool's result, as the model is told


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: JsonObject
    strict: bool = False
    defer_loading: bool = False

    @field_validator("type", mode="before")
    @classmethod
    def _is_custom(cls, type: Any) -> str:
        """Of whatever type, a tool that brings its schema needs nothing from the server."""
        return "custom"


def _tool_kind(tool: Any) -> str:
    hosted = isinstance(tool, dict) and tool.get("type") not in (None, "custom") and "input_schema" not in tool
    return "hosted" if hosted else "client"


AnyTool = Annotated[
    Annotated[ClientTool, Tag("client")] | Annotated[HostedTool, Tag("hosted")], Discriminator(_tool_kind)
]


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolReference(Foreign):
    """What a tool search found. The deferred tool of that name is shown from now on."""

    tool_name: str

    def as_text(self) -> str:
        return tools_loaded([self.tool_name])


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str
        | Items[
            Annotated[
                Annotated[ToolReference, Tag("tool_reference")] | Annotated[Part, Tag("other")],
                Discriminator(by_type("tool_reference")),
            ]
        ]
    ) = ""
    is_error: bool = False
    status: str = "completed"

    def message(self) -> Message:
        text = self.content if isinstance(self.content, str) else "\n".join(part.as_text() for part in self.content)
        state = _STATES.get("failed" if self.is_error else self.status, "")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": state + text}


class ChangedTool(Body):
    """One of the request's by its name, or a new one."""

    name: str = ""
    definition: AnyTool | None = None


class ToolChangeBlock(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


ContentBlock = Annotated[
    Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ThinkingBlock, Tag("redacted_thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
    | Annotated[ToolChangeBlock, Tag("tool_addition")]
    | Annotated[ToolChangeBlock, Tag("tool_removal")]
    | Annotated[Part, Tag("other")],
    Discriminator(
        by_type(
            *("thinking", "redacted_thinking", "tool_use", "tool_result"),
            *("tool_reference", "tool_addition", "tool_removal"),
        )
    ),
]


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    @property
    def blocks(self) -> list[ContentBlock]:
        return [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def conversation(system: Text, turns: list[Turn]) -> list[Message]:
    """Two things in a request from Claude Code would keep each of its conversations from the prefix cache.

    Its first system block is a billing line that changes, and is left out. And it describes the machine in a system
    turn after the first question, so system turns from before the first reply join the system prompt.
    """
    first_reply = next((index for index, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
    opening, rest = turns[:first_reply], turns[first_reply:]
    texts = [system] if isinstance(system, str) else [part.as_text() for part in system]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    prompt = "\n".join(filter(None, texts))
    ordered = [Turn(role="system", content=prompt)] if prompt else []
    ordered += [turn for turn in opening if turn.role == "system"]
    ordered += [turn for turn in opening if turn.role != "system"] + rest
    runs = groupby(ordered, lambda turn: turn.role)  # this API joins neighbours of one role
    return [each for role, run in runs for each in _messages(role, [block for turn in run for block in turn.blocks])]


def shown_tools(tools: list[AnyTool], turns: list[Turn], chosen: str | None) -> list[Tool]:
    """A deferred tool stays out of the prompt until the conversation or `tool_choice` brings it in.

    This server runs no search, so if the client has no tool to search with, none is deferred.
    """
    own = [tool for tool in tools if isinstance(tool, ClientTool)]
    can_search = not any(tool.type.startswith("tool_search") for tool in tools if isinstance(tool, HostedTool))
    can_search &= not all(tool.defer_loading for tool in own)
    shown = {tool.name for tool in own if not (tool.defer_loading and can_search) or tool.name == chosen}
    defined: dict[str, ClientTool] = {}
    for block in _all_blocks(turns):
        if isinstance(block, ToolReference):
            shown.add(block.tool_name)
        elif isinstance(block, ToolChangeBlock):
            name = block.tool.name
            if isinstance(new := block.tool.definition, ClientTool):
                defined[new.name], name = new, new.name
            if block.type == "tool_addition":
                shown.add(name)
            else:
                shown.discard(name)
    own = [*(tool for tool in own if tool.name not in defined), *defined.values()]
    return [Tool.of(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own if tool.name in shown]


def _all_blocks(turns: list[Turn]) -> Iterator[ContentBlock]:
    for block in (block for turn in turns if isinstance(turn.content, list) for block in turn.content):
        yield block
        if isinstance(block, ToolResultBlock) and isinstance(block.content, list):
            yield from block.content


def _messages(role: str, blocks: list[ContentBlock]) -> list[Message]:
    """Each tool result is a message of its own, ahead of the rest."""
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    calls = [tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
    thought = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    text = "\n".join(block.as_text() for block in blocks if isinstance(block, TextPart | Foreign))
    if not text and not calls and (results or role == "system"):
        return results
    return [*results, {"role": role, "content": text, "reasoning_content": thought or None, "tool_calls": calls}]
