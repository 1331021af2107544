"""Writes JSON replies and server-sent events straight from plain dicts."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import chain
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .errors import ErrorObject, as_api_error
from .exchange import SCOPE_KEY
from .pieces import Pieces, json_pieces

WRITE_BYTES = 2**18  # others get a turn after this much, which takes about 10 ms to make if it is logprobs
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": waiting\n\n"
QUIET_SECONDS = 0.9  # a stream that has been silent for this long sends `KEEP_ALIVE`
STREAMS: dict[int | str, dict[str, Any]] = {  # for the OpenAPI docs
    200: {"description": "The reply, or its events if `stream` is true.", "content": {"text/event-stream": {}}}
}


def json_response(body: object) -> Response:
    """Makes a JSON reply, which goes out in chunks if it is too long for a single write."""
    pieces = iter(json_pieces(body))
    start = _next_write(pieces)
    if len(start) < WRITE_BYTES:
        return Response(start, media_type="application/json")
    return _Chunked(_writes(chain([start], pieces)), media_type="application/json")


def data(payload: object) -> Pieces:
    """Writes an event that has no name, as OpenAI's chats and completions do."""
    return json_pieces(payload, b"data: %b\n\n")


def named(type: str, /, **fields: object) -> Pieces:
    """Writes an event that is named after its type, as the Messages and Responses APIs do."""
    return json_pieces({"type": type, **fields}, b"event: " + type.encode() + b"\ndata: %b\n\n")


def _error_event(error: ErrorObject) -> Pieces:
    return data({"error": error})


class _Chunked(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # the gate already listens for a hang-up


class EventStream(_Chunked):
    """A stream whose last event is its failure, written by `failed`. One that just ended would pass for whole."""

    def __init__(self, turns: AsyncIterator[Pieces], failed: Callable[[ErrorObject], Pieces] = _error_event) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # the second is for nginx
        super().__init__(_kept_alive(turns), headers=headers, media_type="text/event-stream")
        self._failed = failed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except Exception as error:
            failure = as_api_error(error)
            scope[SCOPE_KEY].stream_error = failure
            last_event = self._failed(failure.as_object())
            await send({"type": "http.response.body", "body": b"".join(last_event)})


async def _kept_alive(turns: AsyncIterator[Pieces]) -> AsyncIterator[bytes]:
    """Fills a silence, which a proxy would cut. A route's turns are empty while it has no worker or holds text back."""
    sent_at = time.monotonic()
    async for turn in turns:
        now = time.monotonic()
        pieces = iter(turn)
        chunk = _next_write(pieces)
        if chunk or now - sent_at > QUIET_SECONDS:
            sent_at = now
            yield chunk or KEEP_ALIVE
        if len(chunk) >= WRITE_BYTES:
            async for chunk in _writes(pieces):
                yield chunk


async def _writes(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := _next_write(pieces):
        yield chunk
        await asyncio.sleep(0)


def _next_write(pieces: Iterator[bytes]) -> bytes:
    """Joins pieces for one write, which is shorter than `WRITE_BYTES` only if it is the last."""
    taken = []
    size = 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= WRITE_BYTES:
            break
    return b"".join(taken)
