"""One client's connection: uvicorn's HTTP/1.1 on httptools, with deadlines and with bounds on what it buffers.

uvicorn has no public hook for either, so pyproject.toml holds it to the minor release that this was tested with.
Its h11 protocol would bound headers and decline upgrades by itself, but it costs a whole frontend about 20% more CPU
for each request (605 us against 505) and 15% more for each event (22.6 us against 19.7). It has no deadlines either.
"""

import asyncio
import time
from http import HTTPStatus
from typing import Any, Literal

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from .errors import ApiError, error_response
from .gate import new_request_id
from .refusals import Refusals

MAX_HEAD_BYTES = 64 * 1024  # a request's first line and headers together. Its trailers get as much
MAX_HEADERS = 256
MAX_PIPELINED = 32  # requests that wait behind the one that is being answered

Deadline = Literal["request", "reply"]


class Connection(HttpToolsProtocol):
    """Drops a client that sends only part of a request or stops reading. uvicorn would wait for either for ever."""

    def __init__(self, *, client_timeout: float, refusals: Refusals, **for_uvicorn: Any) -> None:
        super().__init__(**for_uvicorn)
        self._client_timeout = client_timeout
        self._refusals = refusals
        self._deadlines: dict[Deadline, asyncio.TimerHandle] = {}
        self._answering: RequestResponseCycle | None = None  # `cycle` is the last that was read, which may be waiting
        self._last_used_at = time.monotonic()
        self._has_partial_request = False
        self._is_refused = False
        self._head_bytes = 0  # given to the parser since it last finished a head, or a piece of a body

    @property
    def idle_since(self) -> float | None:
        """The time since which closing it would cut no reply short, or None if it would."""
        if self._owes_reply or self.transport.get_write_buffer_size():
            return None
        return self._last_used_at

    @property
    def _owes_reply(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    # The transport calls these.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_request()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if not self._owes_reply:  # the keep-alive timer is off, and these bytes may never make a request
            self._expect_request()
        while data and not self._is_refused:
            try:
                data = self._parse_some(data)
            except ApiError as error:
                self._refuse(error)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(unsent_before=None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_deadline("reply")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_deadline("request")
        self._cancel_deadline("reply")
        if self._answering and not self._answering.response_complete:  # uvicorn tells only the last of a pipeline
            self._answering.disconnected = True
            self._answering.message_event.set()

    # The parser and uvicorn call these.

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._has_partial_request = True
        self._expect_request()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if len(self.headers) > MAX_HEADERS:
            raise _head_too_large()
        if len(self.pipeline) >= MAX_PIPELINED:
            raise _bad_http(f"more than {MAX_PIPELINED} requests are pipelined")
        super().on_headers_complete()
        if self.pipeline:
            self.flow.resume_reading()  # or a hang-up would go unnoticed

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._has_partial_request = False
        self._cancel_deadline("request")
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._last_used_at = time.monotonic()
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting on a request that offers another protocol. `_parse_some` reads that again."""
        return True

    # Parsing.

    def _parse_some(self, data: bytes) -> bytes:
        """Gives the parser no more than a head has room for, and returns the rest."""
        room = MAX_HEAD_BYTES - self._head_bytes
        piece = data[:room]
        self._head_bytes += len(piece)
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as offer:
            end_of_head = offer.args[0]
            return self._decline_upgrade() + data[end_of_head:]
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, ApiError):  # one of our callbacks raised it
                raise error.__context__ from None
            raise _bad_http("the request is not valid HTTP/1.1") from None
        if self._head_bytes == MAX_HEAD_BYTES:
            raise _head_too_large()
        return data[room:]

    def _decline_upgrade(self) -> bytes:
        """Returns the head without its offer, for a new parser. httptools would skip the body of `curl --http2`."""
        method = self.parser.get_method()
        if method == b"CONNECT":
            raise _bad_http("this server is not a proxy")
        lines = [b"%b %b HTTP/1.1" % (method, self.url)]
        lines += [b"%b: %b" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets up its own
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _refuse(self, error: ApiError) -> None:
        """Answers what cannot be read as a request, and parses no more."""
        self._is_refused = True
        self._has_partial_request = False
        self.headers = []
        request_id = new_request_id()
        self._refusals.report(error, request_id=request_id)
        if self.pipeline or (self._owes_reply and self.cycle.response_started):
            self.transport.abort()  # the error would land inside another reply
            return
        self.transport.write(_written(error, request_id))
        if self._owes_reply:
            self.cycle.disconnected = True
            self.transport.close()
            return
        # Closing on a client that is still sending would reset the connection, and it would never read the error.
        self._expect_request()
        if self.transport.can_write_eof():
            self.transport.write_eof()

    # Deadlines.

    def _expect_request(self) -> None:
        if "request" not in self._deadlines:
            self._deadlines["request"] = self.loop.call_later(self._client_timeout, self._give_up_on_request)

    def _give_up_on_request(self) -> None:
        if self._has_partial_request:  # browsers and pools open connections that they may never use
            self._refusals.report_dropped("slow_request")
        self.transport.abort()

    def _expect_reading(self, unsent_before: int | None) -> None:
        """Lets a slow client take any time over a large reply, as long as some of it keeps going out."""
        unsent = self.transport.get_write_buffer_size()
        if unsent == unsent_before:
            self._refusals.report_dropped("reply_unread")
            self.transport.abort()
        else:
            self._deadlines["reply"] = self.loop.call_later(self._client_timeout, self._expect_reading, unsent)

    def _cancel_deadline(self, name: Deadline) -> None:
        if deadline := self._deadlines.pop(name, None):
            deadline.cancel()


def _head_too_large() -> ApiError:
    limits = f"{MAX_HEADERS} headers, and {MAX_HEAD_BYTES >> 10} KiB with its URL"
    return ApiError(431, f"the request's headers are too large: it may have {limits}", reason="headers_too_large")


def _bad_http(message: str) -> ApiError:
    return ApiError(400, message, reason="bad_http")


def _written(error: ApiError, request_id: str) -> bytes:
    """Writes a whole HTTP reply, for an error that never reaches the gate."""
    response = error_response("", error)
    headers = [*response.raw_headers, (b"x-request-id", request_id.encode()), (b"connection", b"close")]
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode()]
    lines += [b"%b: %b" % header for header in headers]
    return b"\r\n".join(lines) + b"\r\n\r\n" + response.body
