"""The Responses API's tools. A model knows only a flat list of functions, so each kind is shown to it as one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Tag

from ...chat.form import Tool
from ..shared.body import Body, Items, JsonObject
from ..shared.content import HostedTool, by_type
from ..shared.fields import ToolName

CUSTOM_INPUT = "input"  # the one argument of a custom tool's function
SEARCH = "tool_search"


class FunctionTool(Body):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False
    defer_loading: bool = False


class CustomTool(Body):
    """It takes free text. The model is shown the text's grammar, which is not enforced."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: JsonObject = {"type": "text"}
    defer_loading: bool = False
    strict: ClassVar[bool] = False

    @property
    def parameters(self) -> JsonObject:
        grammar = f" It must fit this grammar:\n{self.format['definition']}" if "definition" in self.format else ""
        text = {"type": "string", "description": f"The tool's whole input.{grammar}"}
        return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}


class SearchTool(Body):
    """Finds deferred tools. This server runs no search, so unless the client does, they are all shown at once."""

    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: JsonObject | None = None


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[
        Annotated[
            Annotated[FunctionTool, Tag("function")]
            | Annotated[CustomTool, Tag("custom")]
            | Annotated[HostedTool, Tag("other")],
            Discriminator(by_type("function", "custom")),
        ]
    ]


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[SearchTool, Tag("tool_search")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("other")],
    Discriminator(by_type("function", "custom", "tool_search", "namespace")),
]


@dataclass(frozen=True, slots=True)
class Offered:
    """A tool as the model sees it, and how the client wants to hear of a call to it."""

    tool: Tool
    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str | None = None
    deferred: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offered(tools: Iterable[AnyTool], namespace: Namespace | None = None) -> Iterator[Offered]:
    space, preface = (namespace.name, namespace.description) if namespace else (None, "")
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from offered(tool.tools, tool)
        elif isinstance(tool, SearchTool) and tool.execution == "client":
            yield Offered(Tool.of(SEARCH, tool.description, tool.parameters, strict=False), "tool_search_call", SEARCH)
        elif isinstance(tool, FunctionTool | CustomTool):
            description = "\n\n".join(filter(None, [preface, tool.description]))
            preface = ""  # a namespace is described once, in its first tool
            yield Offered(
                tool=Tool.of(flat_name(space, tool.name), description, tool.parameters, tool.strict),
                item_type="function_call" if tool.type == "function" else "custom_tool_call",
                name=tool.name,
                namespace=space,
                deferred=tool.defer_loading,
            )
