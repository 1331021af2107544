"""Shows each kind of tool in the Responses API as a function, since a model knows only a flat list of those."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, field_validator

from ...chat.form import CUSTOM_INPUT, Tool
from ..shared.body import Body, Items, JsonObject
from ..shared.content import HostedTool, by_type, is_container
from ..shared.fields import ToolName
from .defined_tools import DEFINITIONS, DefinedType

SEARCH = "tool_search"


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False
    defer_loading: bool = False


class CustomTool(Body):
    """This tool takes free text. If the text has a grammar, the model is shown it and held to it."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: JsonObject = {"type": "text"}
    defer_loading: bool = False

    @field_validator("format")
    @classmethod
    def _has_known_syntax(cls, format: JsonObject) -> JsonObject:
        is_known = format.get("syntax") in ("lark", "regex") and isinstance(format.get("definition"), str)
        if "definition" in format and not is_known:
            raise ValueError('a grammar needs the syntax "lark" or "regex", and a string as its definition')
        return format

    @property
    def lark(self) -> str | None:
        return self.format.get("definition") if self.format.get("syntax") == "lark" else None

    @property
    def strict(self) -> bool:
        return self.format.get("syntax") == "regex" and "definition" in self.format

    @property
    def parameters(self) -> JsonObject:
        grammar = f" It must fit this grammar:\n{self.format['definition']}" if "definition" in self.format else ""
        text = {"type": "string", "description": f"The tool's whole input.{grammar}"}
        if self.strict:
            text["pattern"] = f"^(?:{self.format['definition']})$"
        return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


class SearchTool(Body):
    """This tool finds deferred ones. This server runs no search, so unless the client does, all are shown at once."""

    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: JsonObject | None = None


class DefinedTool(Body):
    """The API defines this tool, and the client runs it."""

    type: DefinedType


def _tool_kind(tool: Any) -> str:
    """Picks a tool's branch in a union. A shell in a container is one that the server would have to run."""
    kind = by_type("function", "custom", "tool_search", "namespace", *DEFINITIONS)(tool)
    if kind not in DEFINITIONS:
        return kind
    is_hosted = isinstance(tool, dict) and is_container(tool.get("environment"))
    return "other" if is_hosted else "defined"


NamespacedTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[HostedTool, Tag("other")],
    Discriminator(by_type("function", "custom")),
]


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[NamespacedTool]


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[SearchTool, Tag("tool_search")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[DefinedTool, Tag("defined")]
    | Annotated[HostedTool, Tag("other")],
    Discriminator(_tool_kind),
]


@dataclass(frozen=True, slots=True, kw_only=True)
class CallForm:
    """Says how the client wants to hear of a call to one tool."""

    item_type: str  # such as "function_call" or "shell_call"
    name: str
    namespace: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Offered:
    tool: Tool  # the model sees this
    form: CallForm
    deferred: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offered(tools: Iterable[AnyTool], namespace: Namespace | None = None) -> Iterator[Offered]:
    """Flattens the tools that the client runs."""
    namespace_name = namespace.name if namespace else None
    preface = namespace.description if namespace else ""
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from offered(tool.tools, tool)
        elif isinstance(tool, SearchTool) and tool.execution == "client":
            function = Tool.of(SEARCH, tool.description, tool.parameters, strict=False)
            yield Offered(tool=function, form=CallForm(item_type="tool_search_call", name=SEARCH))
        elif isinstance(tool, DefinedTool):
            function = DEFINITIONS[tool.type].tool(tool.type)
            yield Offered(tool=function, form=CallForm(item_type=f"{tool.type}_call", name=tool.type))
        elif isinstance(tool, FunctionTool | CustomTool):
            description = "\n\n".join(filter(None, [preface, tool.description]))
            preface = ""  # a namespace is described once, in its first tool
            item_type = "function_call" if tool.type == "function" else "custom_tool_call"
            function = Tool.of(flat_name(namespace_name, tool.name), description, tool.parameters, strict=tool.strict)
            yield Offered(
                tool=replace(function, lark=tool.lark) if isinstance(tool, CustomTool) else function,
                form=CallForm(item_type=item_type, name=tool.name, namespace=namespace_name),
                deferred=tool.defer_loading,
            )
