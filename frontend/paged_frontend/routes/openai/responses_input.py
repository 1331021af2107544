"""Translates the items of a Responses request's history into messages."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag, model_validator

from paged_common.text.json_text import to_json

from ...chat.form import CUSTOM_INPUT, QUOTES_TOOLS, Effort, tool_call, tools_loaded
from ...chat.template import Message
from ..shared.body import Body, Items, JsonObject
from ..shared.content import Foreign, Text, by_type, text_of
from ..shared.media import OLLAMA_IMAGES
from .defined_tools import DEFINITIONS
from .responses_tools import SEARCH, AnyTool, flat_name, offered

_STORED = "item_reference", "compaction", "compaction_trigger"


class MessageItem(Body):
    REFUSED = OLLAMA_IMAGES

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


class DefinedCallItem(Body):
    """The model called a tool that the API defines."""

    type: Literal["shell_call", "local_shell_call", "apply_patch_call"]
    call_id: str
    action: JsonObject = {}
    operation: JsonObject = {}

    def message(self) -> Message:
        name = self.type.removesuffix("_call")
        return _calling(self.call_id, name, DEFINITIONS[name].arguments_in(self.action or self.operation))


class DefinedOutputItem(Body):
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output"]
    call_id: str = ""
    id: str = ""  # `local_shell` may give the call's id here instead
    status: str = "completed"
    output: str | Items[JsonObject] = ""  # `shell` gives an object for each command

    def message(self) -> Message:
        text = self.output if isinstance(self.output, str) else to_json(self.output)
        if self.status == "failed":
            text = f"Error: {text}"
        elif not text and self.type == "apply_patch_call_output":
            text = "Done."
        return {"role": "tool", "tool_call_id": self.call_id or self.id, "content": text}


class ToolsItem(Body):
    """The tools in this item join those of the request."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: Items[AnyTool]

    def message(self) -> Message | None:
        if self.type != "tool_search_output":
            return None
        names = [each.tool.name for each in offered(self.tools)]
        return {"role": "tool", "tool_call_id": self.call_id, "content": tools_loaded(names)}


class Reasoning(Body):
    effort: Effort | None = None


class SettingsItem(Body):
    REFUSED = dict.fromkeys(("text", "tools"), "set it in the request itself")

    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()

    def message(self) -> None:
        return None


class OtherItem(Foreign):
    """Any other item, such as what a hosted tool did on another server, goes into the prompt as JSON."""

    @model_validator(mode="before")
    @classmethod
    def _needs_no_store(cls, item: Any) -> Any:
        if isinstance(item, dict) and item.get("type") in _STORED:
            raise ValueError(f"{item['type']} is not supported: nothing is stored, so send all as input")
        return item

    def message(self) -> Message:
        role = "assistant" if self.type.endswith("_call") else "user"
        return {"role": role, "content": self.as_text(), QUOTES_TOOLS: True}


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[DefinedCallItem, Tag("shell_call")]
    | Annotated[DefinedCallItem, Tag("local_shell_call")]
    | Annotated[DefinedCallItem, Tag("apply_patch_call")]
    | Annotated[DefinedOutputItem, Tag("shell_call_output")]
    | Annotated[DefinedOutputItem, Tag("local_shell_call_output")]
    | Annotated[DefinedOutputItem, Tag("apply_patch_call_output")]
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
            *("shell_call", "local_shell_call", "apply_patch_call"),
            *("shell_call_output", "local_shell_call_output", "apply_patch_call_output"),
            "configuration_update",
            absent="message",
        )
    ),
]


def _calling(id: str, name: str, arguments: str | JsonObject) -> Message:
    return {"role": "assistant", "tool_calls": [tool_call(id, name, arguments)]}
