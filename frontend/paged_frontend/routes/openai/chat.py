"""Serves OpenAI's `POST /v1/chat/completions`."""

from typing import Annotated, Any, Literal, NotRequired, Self

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Field, ModelWrapValidatorHandler, PrivateAttr, Tag, field_validator, model_validator
from typing_extensions import TypedDict

from paged_inference_engine.api import LOGPROBS_CEILING, Count, RequestError

from ...chat.form import MAX_TOOLS, Chat, Effort, Tool, tool_call
from ...chat.template import Message
from ...generations.choice import Event
from ...generations.logprobs import Logprobs, with_alternatives
from ...generations.reply import Delta, Reply
from ...http.output import STREAMS, EventStream, json_response
from ...http.pieces import later, lazy
from ...http.route import JsonRoute, over_body
from ...serving.catalog import service_for
from ..shared.body import Body, Items, JsonObject
from ..shared.content import HostedTool, Text, by_type, text_of
from ..shared.fields import ChatFields, ToolName
from ..shared.media import OLLAMA_IMAGES, ONLY_TEXT
from .choices import (
    ChoiceFields,
    Envelope,
    PromptLogprobs,
    TokenLogprob,
    Usage,
    envelopes,
    prompt_logprobs,
    stream_choices,
    token_logprobs,
    usage_of,
)

router = APIRouter(route_class=JsonRoute)


class Function(Body):
    name: ToolName
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class ChatTool(Body):
    type: Literal["function"] = "function"
    function: Function
    _sent: JsonObject = PrivateAttr()

    @field_validator("type", mode="before")
    @classmethod
    def _is_not_custom(cls, type: Any) -> Any:
        if type == "custom":
            raise ValueError("custom tools are not supported here: make it a function, or use /v1/responses")
        return type

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Templates print a tool whole, so its keys and their order are part of the prompt."""
        tool = validate(data)
        tool._sent = data
        return tool

    def tool(self) -> Tool:
        function = self.function
        return Tool(name=function.name, parameters=function.parameters, strict=function.strict, shown=self._sent)


def _tool_kind(tool: Any) -> str:
    """A custom tool goes to `ChatTool`, whose refusal says where such a tool is supported."""
    kind = by_type("function", "custom", absent="function")(tool)
    return "other" if kind == "other" else "function"


AnyTool = Annotated[
    Annotated[ChatTool, Tag("function")] | Annotated[HostedTool, Tag("other")], Discriminator(_tool_kind)
]


def functions(tools: list[AnyTool]) -> list[Tool]:
    return [tool.tool() for tool in tools if isinstance(tool, ChatTool)]


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Items[AnyTool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class FunctionCall(Body):
    name: str
    arguments: str | JsonObject = "{}"


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Body):
    REFUSED = {"function_call": "use tool_calls", "audio": ONLY_TEXT, **OLLAMA_IMAGES}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    refusal: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"content is required in a {self.role} message")
        return self

    def message(self) -> Message:
        return {
            "role": self.role,
            "content": text_of(self.content) or self.refusal,
            "name": self.name,
            "tool_calls": [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }


class ConversationFields(ChatFields):
    """These fields hold all that goes into a `Chat` but its messages."""

    tools: Items[AnyTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_of(self, messages: list[Message]) -> Chat:
        choice = self.tool_choice
        is_named = isinstance(choice, ChatTool)
        allowed = None
        if isinstance(choice, ChatTool):
            allowed = [choice.function.name]
            choice = "required"
        elif isinstance(choice, AllowedToolsChoice):
            allowed = [tool.name for tool in functions(choice.allowed_tools.tools)]
            choice = choice.allowed_tools.mode
        return Chat(
            messages=messages,
            tools=functions(self.tools),
            tool_choice=choice,
            allowed_tools=allowed,
            parallel=self.parallel_tool_calls and not is_named,
            output=self.output(),
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            prefill=self.continue_final_message,
        )


class ChatRequest(ConversationFields, ChoiceFields):
    REFUSED = {
        "functions": "use tools",
        "function_call": "use tool_choice",
        "audio": "this server writes only text",
        "web_search_options": "search in a tool of your own",
        "moderation": "this server has no moderation model",
        "echo": "join the last message and the reply yourself",
    }

    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=LOGPROBS_CEILING)
    modalities: Items[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"

    def chat(self) -> Chat:
        return self.with_images(self.chat_of([message.message() for message in self.messages]))


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str
    reasoning_content: str
    tool_calls: list[dict[str, Any]]


class ChatChoice(TypedDict):
    index: int
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: dict[Literal["content"], list[TokenLogprob]] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    token_ids: NotRequired[list[int]]


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: NotRequired[list[int]]
    prompt_logprobs: NotRequired[PromptLogprobs]


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=STREAMS)
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    """Answers in OpenAI's chat completions API."""
    service = service_for(request, body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    alternatives = body.top_logprobs if body.logprobs else None
    controls = body.controls(body.n, prompt_logprobs=body.prompt_logprobs, max_tokens=limit, logprobs=alternatives)
    generation, syntax, prompt = await service.converse(request, await over_body(request, body.chat), controls)
    replies = [Reply(syntax) for _ in range(body.n)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    envelope = envelopes(f"chatcmpl-{request.scope['request_id']}", kind, service.name, generation)
    prompt_ids = {"prompt_token_ids": prompt} if body.return_token_ids else {}
    scores: Logprobs | None = None  # of the prompt

    def choice_of(event: Event) -> ChatChoice | None:
        nonlocal scores
        if event.scored:
            scores = event.logprobs
            if not event.finish:
                return None
            event = Event(event.index, finish=event.finish)
        reply = replies[event.index]
        message = _message(reply.take(event), body.stream)
        reply.forget_text()
        choice = ChatChoice(index=event.index, logprobs=None, finish_reason=reply.finish)
        if body.stream:
            choice["delta"] = message
        else:
            choice["message"] = {
                "role": "assistant",
                "content": None if reply.calls else "",
                "refusal": None,
                **message,
            }
        if body.logprobs:
            logprobs = with_alternatives(event.logprobs, body.top_logprobs)
            by_id = body.names_tokens_by_id(service)
            choice["logprobs"] = {"content": token_logprobs(service.tokenizer, event.tokens, logprobs, by_id)}
        if body.return_token_ids:
            choice["token_ids"] = event.tokens
        return choice if message or reply.finish or body.logprobs or body.return_token_ids else None

    def usage() -> Usage:
        details = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in replies)}
        return {**usage_of(generation, body.n), "completion_tokens_details": details}

    if body.stream:
        start = AssistantMessage(role="assistant", content="")
        opening = [
            {"choices": [ChatChoice(index=i, delta=start, logprobs=None, finish_reason=None)], **prompt_ids}
            for i in range(body.n)
        ]
        options = body.stream_options
        chunks = stream_choices(generation, envelope, options, opening=opening, choice_of=choice_of, usage=usage)
        return EventStream(chunks)
    choices = lazy(filter(None, map(choice_of, await generation.collect())), at_once=1)
    whole = {**envelope(), "choices": choices, "usage": later(usage), **prompt_ids}
    if (most := body.prompt_logprobs) is not None:
        whole["prompt_logprobs"] = later(lambda: prompt_logprobs(service.tokenizer, prompt, scores, most))
    return json_response(whole)


def _message(deltas: list[Delta], stream: bool) -> AssistantMessage:
    """Joins deltas into a message. A call's id and name go out once, since the SDK joins whatever is repeated."""
    message = AssistantMessage()
    if texts := [delta.text for delta in deltas if delta.block.kind == "text"]:
        message["content"] = "".join(texts)
    if thoughts := [delta.text for delta in deltas if delta.block.kind == "reasoning"]:
        message["reasoning"] = "".join(thoughts)
        message["reasoning_content"] = message["reasoning"]  # clients differ on its name
    calls: dict[int, dict[str, Any]] = {}
    for block, text, opens in deltas:
        if block.kind != "call":
            continue
        call = calls.setdefault(block.call_index, {"function": {"arguments": ""}})
        call["function"]["arguments"] += text
        if opens:
            call |= {"id": f"call_{block.id}", "type": "function"}
            call["function"]["name"] = block.name
        if stream:
            call["index"] = block.call_index
    if calls:
        message["tool_calls"] = list(calls.values())
    return message
