"""OpenAI's `POST /v1/responses`: the request. Nothing is stored, so each request carries its whole history."""

from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Field, Tag

from paged_common.chat_template import Message
from paged_inference_engine.api import MAX_TOP_LOGPROBS, Count

from ..chat.form import Chat, Tool, thinking, tool_call
from ..chat.reply import Reply
from ..http.output import STREAMS, EventStream, json_response
from ..service import service_for
from .fields import MAX_TOOLS, Body, ChatFields, Effort, Items, JsonObject, ResponseFormat, Text, ToolName, text_of
from .responses_output import ModelResponse, ResponseWriter

router = APIRouter()


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def message(self) -> Message:
        return {"role": self.role, "content": text_of(self.content)}


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def message(self) -> Message:
        return {"role": "assistant", "tool_calls": [tool_call(self.call_id, self.name, self.arguments)]}


class CallOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Text

    def message(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": text_of(self.output)}


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def message(self) -> Message:
        return {"role": "assistant", "reasoning_content": text_of(self.content or self.summary)}


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(
        lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None,
        custom_error_type="item_type",
        custom_error_message="type must be message, function_call, function_call_output or reasoning",
    ),
]


class FunctionTool(Body):
    """Tools that the server would run are not supported."""

    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class AllowedFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]


class TextConfig(Body):
    format: ResponseFormat | None = None
    verbosity: Literal["medium"] = "medium"


class Reasoning(Body):
    effort: Effort | None = None


class ResponsesRequest(ChatFields):
    REFUSED = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), "nothing is stored, so send all as input"),
        "background": "nothing is stored, so wait for the reply or stream it",
        "context_management": "shorten the input yourself",
        "moderation": "this server has no moderation model",
    }

    input: str | Annotated[Items[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedFunctions = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: JsonObject = {}

    def chat(self) -> Chat:
        choice, allowed = self.tool_choice, None
        named = isinstance(choice, FunctionTool)
        if isinstance(choice, FunctionTool):
            allowed, choice = [choice.name], "required"
        elif isinstance(choice, AllowedFunctions):
            allowed, choice = [tool.name for tool in choice.tools], choice.mode
        return Chat(
            self._messages(),
            [Tool.of(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools],
            choice,
            allowed,
            self.parallel_tool_calls and not named,
            self.text.format.output("text.format") if self.text.format else self.output(),
            thinking(self.reasoning.effort) | self.chat_template_kwargs,
        )

    def _messages(self) -> list[Message]:
        """The items of one assistant turn (reasoning, text, calls) become one message."""
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for role, run in groupby((item.message() for item in items), itemgetter("role")):
            parts = list(run)
            messages += [_one_turn(parts)] if role == "assistant" else parts
        return messages

    def repeated(self) -> dict[str, Any]:
        """The settings that a response repeats."""
        names = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "metadata"}
        given = {
            name: getattr(self, name) if name in self.model_fields_set else None for name in ("temperature", "top_p")
        }
        return self.model_dump(include=names | {"reasoning", "top_logprobs"}) | given


@router.post("/v1/responses", response_model=ModelResponse, responses=STREAMS)
async def responses(body: ResponsesRequest, request: Request) -> Response:
    """OpenAI's Responses API, stateless."""
    service = service_for(request, body.model)
    scored = body.top_logprobs or "message.output_text.logprobs" in body.include
    limit = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    controls = body.controls(max_tokens=limit, logprobs=body.top_logprobs if scored else None)
    generation, syntax, _ = await service.converse(request, body.chat(), controls)
    settings = {"id": f"resp_{request.scope['request_id']}", "model": service.name, **body.repeated()}
    writer = ResponseWriter(generation, Reply(syntax), service.tokenizer, settings)
    if body.stream:
        return EventStream(writer.stream(), writer.failed)
    return json_response(await writer.whole())


def _one_turn(parts: list[Message]) -> Message:
    text, thought = ("\n".join(p[key] for p in parts if p.get(key)) for key in ("content", "reasoning_content"))
    calls = [call for part in parts for call in part.get("tool_calls", [])]
    return {"role": "assistant", "content": text, "reasoning_content": thought or None, "tool_calls": calls}
