"""Translates the turns and tools of a request to Anthropic's Messages API into the one chat form."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, model_validator

from ...chat.form import QUOTES_TOOLS, Tool, tool_call, tools_loaded
from ...chat.images import joined_parts
from ...chat.template import Message
from ..shared.body import Body, Items, JsonObject
from ..shared.content import Foreign, HostedTool, ImagePart, Part, Text, TextPart, by_type, text_of
from ..shared.fields import ToolName
from ..shared.media import OLLAMA_IMAGES
from .defined_tools import definition

_BILLING = "x-anthropic-billing-header:"
_STATES = {"failed": "Error: ", "running": "Still running: "}  # a tool's result starts with these words


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: JsonObject
    strict: bool = False
    defer_loading: bool = False

    @model_validator(mode="before")
    @classmethod
    def _as_custom(cls, tool: Any) -> Any:
        """A tool of any type may bring its own schema. One that the API defines otherwise gets ours."""
        if not isinstance(tool, dict):
            return tool
        given = {name: value for name, value in tool.items() if value is not None}
        return (definition(tool) or {}) | given | {"type": "custom"}

    def tool(self) -> Tool:
        return Tool.of(self.name, self.description, self.input_schema, strict=self.strict)


def _tool_kind(tool: Any) -> str:
    if not isinstance(tool, dict) or tool.get("type") in (None, "custom"):
        return "client"
    return "client" if "input_schema" in tool or definition(tool) else "hosted"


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
    """A tool search found this tool. The deferred tool of that name is shown from now on."""

    tool_name: str

    def as_text(self) -> str:
        return tools_loaded([self.tool_name])


ResultPart = Annotated[
    Annotated[ToolReference, Tag("tool_reference")] | Annotated[Part, Tag("other")],
    Discriminator(by_type("tool_reference")),
]


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultPart] = ""
    is_error: bool = False
    status: str = "completed"

    def message(self) -> Message:
        text = text_of(self.content)
        state = _STATES.get("failed" if self.is_error else self.status, "")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": state + text}


class ChangedTool(Body):
    """This names one of the request's tools, or defines a new one."""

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
    REFUSED = OLLAMA_IMAGES

    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    @property
    def blocks(self) -> list[ContentBlock]:
        return [TextPart(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def conversation(system: Text, turns: list[Turn]) -> list[Message]:
    """Translates the system prompt and the turns into messages.

    Two things in a request from Claude Code would keep each of its conversations from the prefix cache.
    Its first system block is a billing line that changes, and is left out. And it describes the machine in a system
    turn after the first question, so system turns from before the first reply join the system prompt.
    """
    first_reply = next((index for index, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
    opening = turns[:first_reply]
    texts = [system] if isinstance(system, str) else [part.as_text() for part in system]
    texts = [text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts]
    prompt = joined_parts(filter(None, texts))
    ordered = [Turn(role="system", content=prompt)] if prompt else []
    ordered += [turn for turn in opening if turn.role == "system"]
    ordered += [turn for turn in opening if turn.role != "system"]
    ordered += turns[first_reply:]
    messages = []
    for role, run in groupby(ordered, lambda turn: turn.role):  # this API joins neighbours of one role
        messages += _messages(role, [block for turn in run for block in turn.blocks])
    return messages


def sorted_tools(tools: list[AnyTool], turns: list[Turn], chosen: str | None) -> tuple[list[Tool], list[Tool]]:
    """Returns the tools that the prompt shows, and those that it does not.

    A deferred tool stays out of the prompt until the conversation or `tool_choice` brings it in. This server runs no
    search, so if the client has no tool to search with, none is deferred.
    """
    own = [tool for tool in tools if isinstance(tool, ClientTool)]
    search_is_hosted = any(tool.type.startswith("tool_search") for tool in tools if isinstance(tool, HostedTool))
    can_search = not search_is_hosted and not all(tool.defer_loading for tool in own)
    shown = {tool.name for tool in own if not (tool.defer_loading and can_search) or tool.name == chosen}
    added: dict[str, ClientTool] = {}
    for block in _all_blocks(turns):
        if isinstance(block, ToolReference):
            shown.add(block.tool_name)
        elif isinstance(block, ToolChangeBlock):
            name = block.tool.name
            if isinstance(block.tool.definition, ClientTool):
                name = block.tool.definition.name
                added[name] = block.tool.definition
            if block.type == "tool_addition":
                shown.add(name)
            else:
                shown.discard(name)
    every = [tool.tool() for tool in own if tool.name not in added] + [tool.tool() for tool in added.values()]
    return [tool for tool in every if tool.name in shown], [tool for tool in every if tool.name not in shown]


def _all_blocks(turns: list[Turn]) -> Iterator[ContentBlock]:
    for turn in turns:
        for block in turn.blocks:
            yield block
            if isinstance(block, ToolResultBlock) and isinstance(block.content, list):
                yield from block.content


def _messages(role: str, blocks: list[ContentBlock]) -> list[Message]:
    """Each tool result is a message of its own, ahead of the rest."""
    results = [block.message() for block in blocks if isinstance(block, ToolResultBlock)]
    calls = [tool_call(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
    thought = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
    text = joined_parts(block.as_text() for block in blocks if isinstance(block, TextPart | ImagePart | Foreign))
    if not text and not calls and (results or role == "system"):
        return results
    message: Message = {"role": role, "content": text, "reasoning_content": thought or None, "tool_calls": calls}
    if any(isinstance(block, Foreign) for block in blocks):
        message[QUOTES_TOOLS] = True
    return [*results, message]
