"""Describes a conversation, free of any one API's spelling."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from paged_common.text.json_text import json_object
from paged_inference_engine.api import RequestError

from .images import ChatImages, ImageSource
from .template import Message

MAX_TOOLS = 512
CUSTOM_INPUT = "input"  # the one argument of a custom tool's function

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)  # from the least thinking to the most

# An assistant's message has this key if its text holds what a tool returned, as a hosted search on another server did.
QUOTES_TOOLS = "quotes_tools"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None
    strict: bool  # the arguments must fit `parameters` even when the model is free not to call
    shown: dict[str, Any]  # the whole tool in OpenAI's chat spelling, which templates expect
    lark: str | None = None  # a custom tool's input must fit this grammar

    @classmethod
    def of(cls, name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool) -> "Tool":
        function = {"name": name, "description": description or "", "parameters": parameters or {}}
        return cls(name=name, parameters=parameters, strict=strict, shown={"type": "function", "function": function})

    def completed(self) -> "Tool":
        """Adds the fields that a client may leave out, and that some templates take for granted."""
        parameters = {"type": "object", "properties": {}} | (self.parameters or {})
        return Tool.of(self.name, self.shown["function"].get("description"), parameters, strict=self.strict)


@dataclass(frozen=True, slots=True)
class OutputFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON Schema, a pattern, a list of strings, or GBNF or Lark
    param: str  # the request's field, for errors


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    deferred_tools: list[Tool] = field(default_factory=list)  # they are not in the prompt, but a model may guess one
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: list[str] | None = None  # a named tool is "required" with one name here, and not parallel
    parallel: bool = True
    output: OutputFormat | None = None
    effort: Effort | None = None  # the template is given the nearest one that it knows
    variables: dict[str, Any] = field(default_factory=dict)  # the template gets these as they are
    add_generation_prompt: bool = True
    prefill: bool = False  # the reply continues the last message
    # A mark stands for each image in the messages' text. `ImageReader` turns the first of these into the second.
    image_sources: dict[str, ImageSource] = field(default_factory=dict)
    images: ChatImages | None = None

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools has more than {MAX_TOOLS} entries", "tools")
        if self.prefill and self.messages[-1].get("tool_calls"):
            raise RequestError("the last message has tool calls, so it cannot be continued", "messages")

    @property
    def shown_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" or self.allowed_tools == [] else self.tools

    @property
    def is_exact(self) -> bool:
        """The whole answer has a set form, with no room for prose."""
        return bool(self.output) or self.tool_choice == "required"

    @property
    def needs_grammar(self) -> bool:
        return self._enforces_schemas or any(tool.lark is not None for tool in self.callable_tools())

    @property
    def unchecked_tools(self) -> frozenset[str]:
        """These tools may have any arguments. A Lark grammar by itself holds no other tool to its schema.

        Codex sends one with every request, beside MCP tools whose schemas may be too many or too large to enforce.
        """
        if self._enforces_schemas:
            return frozenset()
        return frozenset(tool.name for tool in self.tools if tool.lark is None)

    @property
    def _enforces_schemas(self) -> bool:
        """A grammar also keeps the model from the tools that it is shown but may not call."""
        if self.is_exact:
            return True
        tools = self.callable_tools()
        return len(tools) < len(self.shown_tools) or any(tool.strict for tool in tools)

    @property
    def may_call_unlisted(self) -> bool:
        """A grammar that steered such a call to a listed name would make the client run the wrong tool.

        But a client relies on the names if it has limited them, or if all of its tools are strict.
        """
        if self.is_exact or self.allowed_tools is not None:
            return False
        return bool(self.deferred_tools) or not all(tool.strict for tool in self.tools)

    def callable_tools(self) -> list[Tool]:
        names = {tool.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise RequestError("tools has two of the same name", "tools")
        allowed = names if self.allowed_tools is None else set(self.allowed_tools)
        if missing := allowed - names:
            raise RequestError(f"tool_choice names {min(missing)}, which is not in tools", "tool_choice")
        if self.tool_choice == "required" and not allowed:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        return [tool for tool in self.shown_tools if tool.name in allowed]


def tool_call(id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Builds a call for the history. Templates want the arguments as an object, but text that is not one stays text."""
    parsed = json_object(arguments or "{}") if isinstance(arguments, str) else arguments
    function = {"name": name, "arguments": arguments if parsed is None else parsed}
    return {"id": id, "type": "function", "function": function}


def one_turn(messages: list[Message], gap: str = "\n") -> Message:
    """Joins neighbouring messages of one role into one."""

    def joined(key: str) -> str:
        return gap.join(message[key] for message in messages if message.get(key))

    turn = messages[0] | {
        "content": joined("content"),
        "reasoning_content": joined("reasoning_content") or None,
        "tool_calls": [call for message in messages for call in message.get("tool_calls") or []],
    }
    if any(message.get(QUOTES_TOOLS) for message in messages):
        turn[QUOTES_TOOLS] = True
    return turn


def tools_loaded(names: list[str]) -> str:
    """Words the result of a tool search. What it found is described along with the other tools."""
    return f"You can now call: {', '.join(names)}" if names else "No tool was found."


def thinking_switch(on: bool) -> dict[str, Any]:
    """Returns the template variables that switch a model's thinking on or off. The second is Granite's name."""
    return {"enable_thinking": on, "thinking": on}
