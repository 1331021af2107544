"""JSON replies and server-sent events, written straight from plain dicts."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .errors import ErrorObject, as_api_error

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE, QUIET_SECONDS = b": waiting\n\n", 0.9
STREAMS: dict[int | str, dict[str, Any]] = {  # for the OpenAPI docs
    200: {"description": "The reply, or its events if `stream` is true.", "content": {"text/event-stream": {}}}
}


def json_response(body: object) -> Response:
    return Response(to_json(body), media_type="application/json")


def data(payload: object) -> bytes:
    return b"data: %b\n\n" % to_json(payload)


def named(type: str, /, **fields: object) -> bytes:
    return b"event: %b\n%b" % (type.encode(), data({"type": type, **fields}))


class EventStream(StreamingResponse):
    """A failure becomes the last event, spelt by `failed`: a stream that just ends passes for a whole reply."""

    def __init__(
        self, events: AsyncIterator[bytes], failed: Callable[[ErrorObject], bytes] = lambda e: data({"error": e})
    ) -> None:
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # the second is for nginx
        super().__init__(_kept_alive(events), headers=headers, media_type="text/event-stream")
        self._failed = failed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.stream_response(send)  # the gate already listens for a hang-up
        except Exception as error:
            await send({"type": "http.response.body", "body": self._failed(as_api_error(error).spelt())})


async def _kept_alive(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A route gives an empty chunk while it has no worker, or holds text back. A proxy would cut a long silence."""
    sent_at = time.monotonic()
    async for chunk in chunks:
        now = time.monotonic()
        if chunk or now - sent_at > QUIET_SECONDS:
            sent_at = now
            yield chunk or KEEP_ALIVE
