"""Writes the response and the events of OpenAI's `POST /v1/responses`. Each block of the reply is one output item."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from itertools import chain, count
from typing import Any, Literal

from typing_extensions import TypedDict

from paged_common.text.json_text import json_object
from paged_common.text.tokenizer import Tokenizer

from ...chat.form import CUSTOM_INPUT
from ...generations.choice import Event
from ...generations.generation import Generation
from ...generations.logprobs import Logprobs
from ...generations.reply import Block, Delta, Reply
from ...http.errors import ErrorObject
from ...http.output import named
from ...http.pieces import Pieces
from .choices import TokenLogprob, token_logprobs
from .defined_tools import DEFINITIONS
from .responses_tools import CallForm

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}

Status = Literal["in_progress", "completed", "incomplete"]
Scored = tuple[list[int], Logprobs]


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseState(TypedDict):
    object: Literal["response"]
    created_at: int
    status: Status
    incomplete_details: dict[str, str] | None
    error: None
    store: Literal[False]
    output: list[dict[str, Any]]
    usage: ResponseUsage | None


class ModelResponse(ResponseState):
    """A response also repeats the request's settings."""

    id: str
    model: str


class ResponseWriter:
    def __init__(
        self,
        generation: Generation,
        reply: Reply,
        tokenizer: Tokenizer,
        forms: dict[str, CallForm],
        settings: dict[str, Any],
    ) -> None:
        """`forms` is by the names under which the model knows the tools. The response repeats the `settings`."""
        self._generation = generation
        self._reply = reply
        self._tokenizer = tokenizer
        self._forms = forms
        self._settings = settings
        self._created = int(time.time())
        self._sequence = count()
        self._open = -1  # the output index of the item being streamed
        self._scored: dict[str, list[Scored]] = defaultdict(list)  # by block id
        self._unplaced: list[Scored] = []  # tokens whose text is still held back

    async def whole(self) -> dict[str, Any]:
        for event in await self._generation.collect():
            self._take(event)
        return self._response()

    async def stream(self) -> AsyncIterator[Pieces]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._response())
        async for events in self._generation:
            placed = [each for event in events for each in self._take(event)]
            yield chain.from_iterable(pieces for delta, scored in placed for pieces in self._advance(delta, scored))
        response = self._response()
        yield chain(*self._close(), self._event(response["status"], response=response))

    def failed(self, error: ErrorObject) -> Pieces:
        """The API puts the fields at the top; the SDK raises only if they are under `error`."""
        flat = {"message": error["message"], "param": error["param"], "code": error["code"]}
        return named("error", sequence_number=next(self._sequence), error=error, **flat)

    def _take(self, event: Event) -> list[tuple[Delta, list[Scored]]]:
        if event.logprobs:
            self._unplaced.append((event.tokens, event.logprobs))
        placed = [(delta, self._place_logprobs(delta.block)) for delta in self._reply.take(event)]
        if event.finish and self._reply.blocks:
            self._place_logprobs(self._reply.blocks[-1])
        return placed

    def _place_logprobs(self, block: Block) -> list[Scored]:
        """Gives the logprobs that have gathered to this block, if it is text. No other kind carries them."""
        if block.kind != "text":
            return []
        scored = self._unplaced
        self._unplaced = []
        self._scored[block.id] += scored
        return scored

    def _logprobs(self, scored: list[Scored]) -> list[TokenLogprob]:
        if not scored:
            return []
        tokens, logprobs = zip(*scored, strict=True)
        return token_logprobs(self._tokenizer, chain(*tokens), chain(*logprobs))

    def _advance(self, delta: Delta, scored: list[Scored]) -> Iterator[Pieces]:
        block = delta.block
        if delta.opens:
            yield from self._close()
            self._open += 1
            yield self._event("output_item.added", output_index=self._open, item=self._item(block, done=False))
            if block.kind != "call":
                yield self._event("content_part.added", **self._place(block), part=self._part(block, done=False))
        if block.kind == "call" and self._form(block).item_type != "function_call":
            return  # what it carries is inside its arguments, and goes out when they are complete
        extra = {"logprobs": self._logprobs(scored)} if block.kind == "text" else {}
        yield self._event(f"{_STREAMS[block.kind]}.delta", **self._place(block), delta=delta.text, **extra)

    def _close(self) -> Iterator[Pieces]:
        if self._open < 0:
            return
        block = self._reply.blocks[self._open]
        place = self._place(block)
        item = self._item(block)
        if item["type"] == "function_call":
            yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
        elif item["type"] == "custom_tool_call":
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        elif block.kind != "call":
            extra = {"logprobs": self._logprobs(self._scored[block.id])} if block.kind == "text" else {}
            yield self._event(f"{_STREAMS[block.kind]}.done", **place, text=block.text, **extra)
            yield self._event("content_part.done", **place, part=self._part(block))
        yield self._event("output_item.done", output_index=self._open, item=item)

    def _form(self, block: Block) -> CallForm:
        """A model may call a tool that the request never had. The client can answer that call with an error."""
        return self._forms.get(block.name) or CallForm(item_type="function_call", name=block.name)

    def _event(self, name: str, /, **fields: object) -> Pieces:
        return named(f"response.{name}", sequence_number=next(self._sequence), **fields)

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": f"{_ID_PREFIXES[block.kind]}_{block.id}", "output_index": self._open}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _part(self, block: Block, done: bool = True) -> dict[str, Any]:
        part = {"type": _STREAMS[block.kind], "text": block.text if done else ""}
        logprobs = self._logprobs(self._scored[block.id]) if done else []
        return {**part, "annotations": [], "logprobs": logprobs} if block.kind == "text" else part

    def _item(self, block: Block, done: bool = True) -> dict[str, Any]:
        cut = self._reply.finish == "length" and block is self._reply.blocks[-1]
        item = {"id": f"{_ID_PREFIXES[block.kind]}_{block.id}", "status": _status(done, cut)}
        if block.kind == "call":
            form = self._form(block)
            if cut and form.item_type == "apply_patch_call":
                item["status"] = "in_progress"  # the API has no other word for an unfinished patch
            return {**item, "call_id": f"call_{block.id}", **_call(form, block.text if done else "")}
        content = [self._part(block)] if done else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _response(self) -> dict[str, Any]:
        (choice,) = self._generation.choices
        finish = self._reply.finish
        usage: ResponseUsage = {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": choice.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.reasoning_tokens},
            "total_tokens": choice.prompt_tokens + choice.completion_tokens,
        }
        state: ResponseState = {
            "object": "response",
            "created_at": self._created,
            "status": _status(done=finish is not None, cut=finish == "length"),
            "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
            "error": None,
            "store": False,
            "output": [self._item(block) for block in self._reply.blocks],
            "usage": usage if finish else None,
        }
        return {**self._settings, **state}


def _status(done: bool, cut: bool) -> Status:
    if not done:
        return "in_progress"
    return "incomplete" if cut else "completed"


def _call(form: CallForm, arguments: str) -> dict[str, Any]:
    """Returns the fields of a call's item that depend on the kind of tool."""
    named = {"type": form.item_type, "name": form.name}
    if form.namespace:
        named["namespace"] = form.namespace
    if form.item_type == "function_call":
        return named | {"arguments": arguments}
    values = json_object(arguments, unfinished=True) or {}
    if form.item_type == "custom_tool_call":
        text = values.get(CUSTOM_INPUT)
        return named | {"input": text if isinstance(text, str) else arguments}
    if form.item_type == "tool_search_call":
        return {"type": form.item_type, "execution": "client", "arguments": values}
    definition = DEFINITIONS[form.name]
    return {"type": form.item_type, definition.field: definition.blank | values}
