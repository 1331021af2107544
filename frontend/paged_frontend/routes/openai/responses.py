"""OpenAI's `POST /v1/responses`: the request. Nothing is stored, so each request carries its whole history."""

from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Field, Tag

from paged_inference_engine.api import MAX_TOP_LOGPROBS, Count, RequestError

from ...chat.form import Chat, one_turn
from ...chat.template import Message
from ...generations.reply import Reply
from ...http.output import STREAMS, EventStream, json_response
from ...http.route import JsonRoute, over_body
from ...serving.service import service_for
from ..shared.body import Body, Items, JsonObject
from ..shared.content import HostedTool, by_type
from ..shared.fields import ChatFields, ToolName
from ..shared.formats import ResponseFormat
from .responses_input import Item, MessageItem, Reasoning, SettingsItem, ToolsItem
from .responses_output import ModelResponse, ResponseWriter
from .responses_tools import AnyTool, Offered, flat_name, offered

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


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[
        Annotated[
            Annotated[NamedTool, Tag("function")]
            | Annotated[NamedTool, Tag("custom")]
            | Annotated[HostedTool, Tag("other")],
            Discriminator(by_type("function", "custom")),
        ]
    ]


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
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: JsonObject = {}

    @cached_property
    def offered(self) -> list[Offered]:
        """The tools that the model sees. A deferred one is among them once a search or `tool_choice` has named it."""
        given = list(offered(self.tools))
        loaded = {e.tool.name: e for item in self._items() if isinstance(item, ToolsItem) for e in offered(item.tools)}
        if any(each.item_type == "tool_search_call" for each in [*given, *loaded.values()]):
            given = [each for each in given if not each.deferred or each.tool.name in (self._chosen() or ())]
        names = {each.tool.name for each in given}
        return given + [each for name, each in loaded.items() if name not in names]

    def chat(self) -> Chat:
        choice = self.tool_choice
        updates = (item.reasoning.effort for item in reversed(self._items()) if isinstance(item, SettingsItem))
        return Chat(
            messages=self._messages(),
            tools=[each.tool for each in self.offered],
            tool_choice=choice if isinstance(choice, str) else choice.mode,
            allowed_tools=self._chosen(),
            parallel=self.parallel_tool_calls and not isinstance(choice, NamedTool),
            output=self.output(self.text.format.output("text.format") if self.text.format else None),
            effort=next(filter(None, updates), self.reasoning.effort),
            variables=self.chat_template_kwargs,
        )

    def _chosen(self) -> list[str] | None:
        if isinstance(choice := self.tool_choice, str):
            return None
        tools = choice.tools if isinstance(choice, AllowedTools) else [choice]
        return [flat_name(tool.namespace, tool.name) for tool in tools if isinstance(tool, NamedTool)]

    def _items(self) -> list[Item]:
        return [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def _messages(self) -> list[Message]:
        """The items of one assistant turn (reasoning, text, calls) become one message."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for role, run in groupby(filter(None, (item.message() for item in self._items())), itemgetter("role")):
            parts = list(run)
            messages += [one_turn(parts)] if role == "assistant" else parts
        if not messages:
            raise RequestError("input has no message", "input")
        return messages

    def repeated(self) -> dict[str, Any]:
        """The settings that a response repeats. Hosted tools were left out, so they are not among them."""
        names = {"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls", "reasoning", "top_logprobs"}
        given = {
            name: getattr(self, name) if name in self.model_fields_set else None for name in ("temperature", "top_p")
        }
        tools = [tool.model_dump() for tool in self.tools if not isinstance(tool, HostedTool)]
        return self.model_dump(include=names) | given | {"tools": tools, "metadata": self.metadata}


@router.post("/v1/responses", response_model=ModelResponse, responses=STREAMS)
async def responses(body: ResponsesRequest, request: Request) -> Response:
    """OpenAI's Responses API, stateless."""
    service = service_for(request, body.model)
    scored = body.top_logprobs or "message.output_text.logprobs" in body.include
    limit = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    controls = body.controls(max_tokens=limit, logprobs=body.top_logprobs if scored else None)
    generation, syntax, _ = await service.converse(request, await over_body(request, body.chat), controls)
    settings = {"id": f"resp_{generation.request_id}", "model": service.name, **await over_body(request, body.repeated)}
    writer = ResponseWriter(generation, Reply(syntax), service.tokenizer, body.offered, settings)
    if body.stream:
        return EventStream(writer.stream(), writer.failed)
    return json_response(await writer.whole())
