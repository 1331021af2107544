"""Serves Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import AsyncIterator
from itertools import chain
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from paged_common.text.json_text import json_object
from paged_inference_engine.api import Count, RequestError

from ...chat.form import Chat, Effort, OutputFormat, thinking_switch
from ...generations.generation import Generation
from ...generations.reply import Block, Reply
from ...http.output import STREAMS, EventStream, json_response, named
from ...http.pieces import Pieces
from ...http.route import JsonRoute, over_body
from ...serving.catalog import service_for
from ..shared.body import Body, Items
from ..shared.content import Text
from ..shared.fields import ChatFields, Stops, ToolName
from ..shared.formats import ResponseFormat
from .messages_input import AnyTool, Turn, conversation, sorted_tools

router = APIRouter(route_class=JsonRoute)

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class ToolMode(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**31)


class OutputConfig(Body):
    format: ResponseFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class CountTokensRequest(ChatFields):
    REFUSED = dict.fromkeys(("container", "mcp_servers"), "this server runs no tools of its own")

    messages: Items[Turn] = Field(min_length=1)
    system: Text = ""
    tools: Items[AnyTool] = []
    tool_choice: ToolMode = ToolMode(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = Field(None, description="Another spelling of output_config.format.")

    def chat(self) -> Chat:
        if not (messages := conversation(self.system, self.messages)):
            raise RequestError("messages has no text", "messages")
        mode = self.tool_choice
        is_named = mode.type == "tool"
        if is_named and not mode.name:
            raise RequestError("tool_choice of the type tool needs a name", "tool_choice.name")
        shown, deferred = sorted_tools(self.tools, self.messages, chosen=mode.name)
        switch = thinking_switch(self.thinking.type != "disabled") if self.thinking else {}
        chat = Chat(
            messages=messages,
            tools=shown,
            deferred_tools=deferred,
            tool_choice="required" if mode.type == "any" or mode.type == "tool" else mode.type,
            allowed_tools=[mode.name] if is_named and mode.name else None,
            parallel=not (mode.disable_parallel_tool_use or is_named),
            output=self.output(self._own_output()),
            effort=self._effort(),
            variables=switch | self.chat_template_kwargs,
            prefill=messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
        )
        return self.with_images(chat)

    def _own_output(self) -> OutputFormat | None:
        if self.output_config.format:
            return self.output_config.format.output("output_config.format")
        return self.output_format.output("output_format") if self.output_format else None

    def _effort(self) -> Effort | None:
        """Some templates have no switch for thinking, so switching it off also asks for the least effort."""
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    stop_sequences: Stops = []


class MessageUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int


class AnthropicMessage(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: str | None
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountTokensRequest, request: Request) -> TokenCount:
    service = service_for(request, body.model)
    return {"input_tokens": len(await service.tokenize(await over_body(request, body.chat)))}


@router.post("/v1/messages", response_model=AnthropicMessage, responses=STREAMS)
async def messages(body: MessagesRequest, request: Request) -> Response:
    """Answers in Anthropic's Messages API. A last message from the assistant is continued."""
    service = service_for(request, body.model)
    budget = body.thinking.budget_tokens if body.thinking else None
    controls = body.controls(stop=body.stop_sequences, thinking_budget=budget, logprobs=None)
    generation, syntax, _ = await service.converse(request, await over_body(request, body.chat), controls)
    reply = Reply(syntax)
    limits = service.limits

    def message() -> AnthropicMessage:
        context_is_full = limits is not None and generation.choices[0].length >= limits.context
        stop_reason = _stop_reason(reply, context_is_full)
        return {
            "id": f"msg_{request.scope['request_id']}",
            "type": "message",
            "role": "assistant",
            "model": service.name,
            "content": [_block(block, block.text) for block in reply.blocks],
            "stop_reason": stop_reason,
            "stop_sequence": reply.stop if stop_reason == "stop_sequence" else None,
            "usage": _usage(generation),
        }

    async def stream() -> AsyncIterator[Pieces]:
        index = -1  # of the open block
        started = False
        async for events in generation:
            out: list[Pieces] = []
            if events and not started:  # only now is it known how much of the prompt was cached
                out.append(named("message_start", message=message()))
                started = True
            for block, text, opens in (delta for event in events for delta in reply.take(event)):
                if opens:
                    if index >= 0:
                        out.append(named("content_block_stop", index=index))
                    index += 1
                    out.append(named("content_block_start", index=index, content_block=_block(block, "")))
                kind, key = _DELTAS[block.kind]
                out.append(named("content_block_delta", index=index, delta={"type": kind, key: text}))
            yield chain(*out)
        last = message()
        ending = {"stop_reason": last["stop_reason"], "stop_sequence": last["stop_sequence"]}
        closing = named("content_block_stop", index=index) if index >= 0 else ()
        yield chain(closing, named("message_delta", delta=ending, usage=last["usage"]), named("message_stop"))

    if body.stream:
        return EventStream(stream(), lambda error: named("error", error=error))
    for event in await generation.collect():
        reply.take(event)
    return json_response(message())


def _stop_reason(reply: Reply, context_is_full: bool) -> str | None:
    if reply.finish == "stop" and reply.stop:
        return "stop_sequence"
    if reply.finish == "length" and context_is_full:
        return "model_context_window_exceeded"
    return _STOP_REASONS[reply.finish] if reply.finish else None


def _block(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "call":  # its arguments are unfinished if the reply ran out of tokens
        arguments = json_object(text, unfinished=True) or {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _usage(generation: Generation) -> MessageUsage:
    (choice,) = generation.choices
    return {
        "input_tokens": choice.prompt_tokens - choice.cached_tokens,
        "output_tokens": choice.completion_tokens,
        "cache_read_input_tokens": choice.cached_tokens,
        "cache_creation_input_tokens": 0,
    }
