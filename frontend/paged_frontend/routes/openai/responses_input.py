"""The items of a Responses request's history, as messages."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, model_validator

from ...chat.form import Effort, tool_call, tools_loaded
from ...chat.template import Message
from ..shared.body import Body, Items, JsonObject
from ..shared.content import Foreign, Text, by_type, text_of
from .responses_tools import CUSTOM_INPUT, SEARCH, AnyTool, flat_name, offered

_STORED = "item_reference", "compaction", "compaction_trigger"


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def message(self) -> Message:
        return {"role": self.role, "content": text_of(self.content)}


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def message(self) -> Message:
        return {"role": "assistant", "reasoning_content": text_of(self.content or self.summary)}


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def message(self) -> Message:
        return _calling(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def message(self) -> Message:
        return _calling(self.call_id, flat_name(self.namespace, self.name), {CUSTOM_INPUT: self.input})


class SearchCallItem(Body):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: str | JsonObject = {}

    def message(self) -> Message:
        return _calling(self.call_id, SEARCH, self.arguments)


class OutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Text

    def message(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": text_of(self.output)}


class ToolsItem(Body):
    """Its tools join those of the request."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: Items[AnyTool]

    def message(self) -> Message | None:
        names = [each.tool.name for each in offered(self.tools)]
        result = {"role": "tool", "tool_call_id": self.call_id, "content": tools_loaded(names)}
        return result if self.type == "tool_search_output" else None


class Reasoning(Body):
    effort: Effort | None = None


class SettingsItem(Body):
    REFUSED = dict.fromkeys(("text", "tools"), "set it in the request itself")

    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()

    def message(self) -> None:
        return None


class OtherItem(Foreign):
    """Such as what a hosted tool did on another server. It goes into the prompt as JSON."""

    @model_validator(mode="before")
    @classmethod
    def _needs_no_store(cls, item: Any) -> Any:
        if isinstance(item, dict) and item.get("type") in _STORED:
            raise ValueError(f"{item['type']} is not supported: nothing is stored, so send all as input")
        return item

    def message(self) -> Message:
        return {"role": "assistant" if self.type.endswith("_call") else "user", "content": self.as_text()}


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[OutputItem, Tag("custom_tool_call_output")]
    | Annotated[ToolsItem, Tag("tool_search_output")]
    | Annotated[ToolsItem, Tag("additional_tools")]
    | Annotated[SettingsItem, Tag("configuration_update")]
    | Annotated[OtherItem, Tag("other")],
    Discriminator(
        by_type(
            *("message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"),
            *("function_call_output", "custom_tool_call_output", "tool_search_output", "additional_tools"),
            "configuration_update",
            absent="message",
        )
    ),
]


def _calling(id: str, name: str, arguments: str | JsonObject) -> Message:
    return {"role": "assistant", "tool_calls": [tool_call(id, name, arguments)]}
