"""Serves the tokenizer over HTTP, in vLLM's shapes. None of these routes needs a worker."""

from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from paged_common.text.tokenizer import SPECIAL_NAMES
from paged_inference_engine.api import RequestError

from ..chat.form import MAX_TOOLS, Chat, Effort
from ..http.output import json_response
from ..http.pieces import lazy
from ..http.route import JsonRoute, over_body
from ..jobs.maker import MAX_TOKENIZED
from ..serving.catalog import service_for
from ..threads.cancellation import in_thread
from .openai.chat import AnyTool, ChatMessage, functions
from .shared.body import Body, Items, JsonObject
from .shared.content import image_sources
from .shared.fields import TEMPLATE_FIELDS, TokenIds

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(Body):
    """Give `prompt` or `messages`."""

    REFUSED = TEMPLATE_FIELDS

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="For messages, the default is false.")
    messages: Items[ChatMessage] = []
    tools: Items[AnyTool] = Field([], max_length=MAX_TOOLS)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Effort | None = None
    return_token_strs: bool = False

    def chat(self) -> Chat:
        chat = Chat(
            messages=[message.message() for message in self.messages],
            tools=functions(self.tools),
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            prefill=self.continue_final_message,
        )
        return replace(chat, image_sources=image_sources(self, chat))


class Tokenized(TypedDict):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds = Field(max_length=MAX_TOKENIZED)


class Detokenized(TypedDict):
    prompt: str


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    service = service_for(request, body.model)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("give either prompt or messages", "prompt")
    prompt = await over_body(request, body.chat) if body.prompt is None else body.prompt
    framed = body.add_special_tokens if "add_special_tokens" in body.model_fields_set else None
    tokens = await service.tokenize(prompt, framed)
    pieces = lazy(map(service.tokenizer.piece, tokens)) if body.return_token_strs else None
    longest = service.limits.max_model_len if service.limits else None
    return json_response(Tokenized(count=len(tokens), max_model_len=longest, tokens=tokens, token_strs=pieces))


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Detokenized:
    service = service_for(request, body.model)
    size = (service.limits or service.tokenizer).vocab_size  # the model's can be larger, with ids that have no text
    if max(body.tokens, default=0) >= size:
        raise RequestError(f"tokens has an id outside 0 to {size - 1}", "tokens")
    return {"prompt": await in_thread(service.tokenizer.decode, body.tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request, model: str | None = None) -> dict[str, Any]:
    """Returns the special tokens and the chat template."""
    service = service_for(request, model)
    return {
        "tokenizer_class": service.tokenizer.config.get("tokenizer_class"),
        **{name: service.tokenizer.special_tokens.get(name) for name in SPECIAL_NAMES},
        "chat_template": service.prompter.template.source if service.prompter else None,
    }
