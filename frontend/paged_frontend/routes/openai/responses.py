"""Serves OpenAI's `POST /v1/responses`. Nothing is stored, so each request carries its whole history."""

from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Field, Tag

from paged_inference_engine.api import LOGPROBS_CEILING, Count, RequestError

from ...chat.form import Chat, Effort, one_turn
from ...chat.template import Message
from ...generations.reply import Reply
from ...http.output import STREAMS, EventStream, json_response
from ...http.route import JsonRoute, over_body
from ...serving.catalog import service_for
from ..shared.body import Body, Items, JsonObject
from ..shared.content import HostedTool, by_type
from ..shared.fields import ChatFields, ToolName
from ..shared.formats import ResponseFormat
from .defined_tools import DEFINITIONS, DefinedType
from .responses_input import Item, MessageItem, Reasoning, SettingsItem, ToolsItem
from .responses_output import ModelResponse, ResponseWriter
from .responses_tools import SEARCH, AnyTool, Offered, flat_name, offered

router = APIRouter(route_class=JsonRoute)


class NamedTool(Body):
    """A client may repeat the tool's whole definition here, but only the one in `tools` counts."""

    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False
    mode: ClassVar[Literal["required"]] = "required"

    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


class NamedByType(Body):
    """This chooses a tool that the API defines."""

    type: DefinedType | Literal["tool_search"]
    mode: ClassVar[Literal["required"]] = "required"

    def flat_name(self) -> str:
        return self.type


def _choice_kind(tool: Any) -> str:
    kind = by_type("function", "custom", SEARCH, *DEFINITIONS)(tool)
    return "by_type" if kind == SEARCH or kind in DEFINITIONS else kind


AllowedTool = Annotated[
    Annotated[NamedTool, Tag("function")]
    | Annotated[NamedTool, Tag("custom")]
    | Annotated[NamedByType, Tag("by_type")]
    | Annotated[HostedTool, Tag("other")],
    Discriminator(_choice_kind),
]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[AllowedTool]


class TextConfig(Body):
    format: ResponseFormat | None = None
    verbosity: str = Field("medium", description="Ignored: Codex sends it with every request.")


class ResponsesRequest(ChatFields):
    REFUSED = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), "nothing is stored, so send all as input"),
        "background": "nothing is stored, so wait for the reply or stream it",
        "context_management": "shorten the input yourself",
        "moderation": "this server has no moderation model",
        **dict.fromkeys(("previous_input_messages", "enable_response_messages"), "use the items of input and output"),
    }

    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[AnyTool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool | NamedByType | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=LOGPROBS_CEILING)
    metadata: JsonObject = {}

    @cached_property
    def shown(self) -> list[Offered]:
        """The model sees these tools. A deferred one is among them once a search or `tool_choice` has named it."""
        given = self._given
        loaded: dict[str, Offered] = {}
        for item in self._items():
            if isinstance(item, ToolsItem):
                loaded |= {each.tool.name: each for each in offered(item.tools)}
        can_search = any(each.form.item_type == "tool_search_call" for each in [*given, *loaded.values()])
        if can_search:
            chosen = set(self._chosen() or ())
            given = [each for each in given if not each.deferred or each.tool.name in chosen]
        names = {each.tool.name for each in given}
        return given + [each for name, each in loaded.items() if name not in names]

    @cached_property
    def deferred(self) -> list[Offered]:
        """These tools stay out of the prompt."""
        names = {each.tool.name for each in self.shown}
        return [each for each in self._given if each.tool.name not in names]

    def chat(self) -> Chat:
        choice = self.tool_choice
        chat = Chat(
            messages=self._messages(),
            tools=[each.tool for each in self.shown],
            deferred_tools=[each.tool for each in self.deferred],
            tool_choice=choice if isinstance(choice, str) else choice.mode,
            allowed_tools=self._chosen(),
            parallel=self.parallel_tool_calls and not isinstance(choice, NamedTool | NamedByType),
            output=self.output(self.text.format.output("text.format") if self.text.format else None),
            effort=self._effort(),
            variables=self.chat_template_kwargs,
        )
        return self.with_images(chat)

    @cached_property
    def _given(self) -> list[Offered]:
        return list(offered(self.tools))

    def _effort(self) -> Effort | None:
        """An item of the history may change the request's effort, and the last such item counts."""
        for item in reversed(self._items()):
            if isinstance(item, SettingsItem) and item.reasoning.effort:
                return item.reasoning.effort
        return self.reasoning.effort

    def _chosen(self) -> list[str] | None:
        """Returns the names to which `tool_choice` limits calls, if it does."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return None
        if not isinstance(choice, AllowedTools):
            return [choice.flat_name()]
        given = {each.tool.name for each in self._given}
        by_name = [tool.flat_name() for tool in choice.tools if isinstance(tool, NamedTool)]
        # A shell or a search may be a hosted one, which was left out.
        by_types = [tool.type for tool in choice.tools if isinstance(tool, NamedByType) and tool.type in given]
        return by_name + by_types

    def _items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _messages(self) -> list[Message]:
        """The items of one assistant turn (reasoning, text, calls) become one message."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        of_items = [message for item in self._items() if (message := item.message())]
        for role, run in groupby(of_items, itemgetter("role")):
            parts = list(run)
            if role == "assistant":
                messages.append(one_turn(parts))
            else:
                messages += parts
        if not messages:
            raise RequestError("input has no message", "input")
        return messages

    def repeated(self) -> dict[str, Any]:
        """Returns the settings that a response repeats. Hosted tools were left out, so they are not among them."""
        names = {"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls", "reasoning", "top_logprobs"}
        sampling = dict.fromkeys(("temperature", "top_p"))
        sampling |= self.model_dump(include=set(sampling), exclude_unset=True)
        tools = [tool.model_dump() for tool in self.tools if not isinstance(tool, HostedTool)]
        return self.model_dump(include=names) | sampling | {"tools": tools, "metadata": self.metadata}


@router.post("/v1/responses", response_model=ModelResponse, responses=STREAMS)
async def responses(body: ResponsesRequest, request: Request) -> Response:
    """Answers in OpenAI's Responses API, and stores nothing."""
    service = service_for(request, body.model)
    scored = body.top_logprobs or "message.output_text.logprobs" in body.include
    limit = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    controls = body.controls(max_tokens=limit, logprobs=body.top_logprobs if scored else None)
    generation, syntax, _ = await service.converse(request, await over_body(request, body.chat), controls)
    settings = {"id": f"resp_{generation.request_id}", "model": service.name, **await over_body(request, body.repeated)}
    forms = {each.tool.name: each.form for each in [*body.deferred, *body.shown]}
    writer = ResponseWriter(generation, Reply(syntax), tokenizer=service.tokenizer, forms=forms, settings=settings)
    if body.stream:
        return EventStream(writer.stream(), writer.failed)
    return json_response(await writer.whole())
