"""JSON replies and server-sent events, written straight from plain dicts."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import chain
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .errors import ErrorObject, as_api_error
from .pieces import Pieces, json_pieces

WRITE_BYTES = 2**18  # others get a turn after this much, which takes about 10 ms to make if it is logprobs
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE, QUIET_SECONDS = b": waiting\n\n", 0.9
STREAMS: dict[int | str, dict[str, Any]] = {  # for the OpenAPI docs
    200: {"description": "The reply, or its events if `stream` is true.", "content": {"text/event-stream": {}}}
}


def json_response(body: object) -> Response:
    """One that is too long for a single write goes out in chunks."""
    pieces = iter(json_pieces(body))
    start = _next_write(pieces)
    if len(start) < WRITE_BYTES:
        return Response(start, media_type="application/json")
    return _Chunked(_writes(chain([start], pieces)), media_type="application/json")


def data(payload: object) -> Pieces:
    return json_pieces(payload, b"data: %b\n\n")


def named(type: str, /, **fields: object) -> Pieces:
    return json_pieces({"type": type, **fields}, b"event: " + type.encode() + b"\ndata: %b\n\n")


class _Chunked(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # the gate already listens for a hang-up


class EventStream(_Chunked):
    """A failure becomes the last event, spelt by `failed`: a stream that just ends passes for a whole reply."""

    def __init__(
        self, turns: AsyncIterator[Pieces], failed: Callable[[ErrorObject], Pieces] = lambda e: data({"error": e})
    ) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # the second is for nginx
        super().__init__(_kept_alive(turns), headers=headers, media_type="text/event-stream")
        self._failed = failed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        except Exception as error:
            await send({"type": "http.response.body", "body": b"".join(self._failed(as_api_error(error).spelt()))})


async def _kept_alive(turns: AsyncIterator[Pieces]) -> AsyncIterator[bytes]:
    """A route gives an empty turn while it has no worker, or holds text back. A proxy would cut a long silence."""
    sent_at = time.monotonic()
    async for turn in turns:
        pieces, now = iter(turn), time.monotonic()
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
    """Shorter than `WRITE_BYTES` only if it is the last."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= WRITE_BYTES:
            break
    return b"".join(taken)
