"""One client's connection: uvicorn's HTTP/1.1, with deadlines, and with offers of another protocol declined.

uvicorn has no public hook for either, so pyproject.toml holds it to the minor release that this was tested with.
"""

import asyncio
import socket
import sys
from typing import Any

from httptools import HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .gate import ARRIVALS_PER_TURN


def entrances(listener: socket.socket) -> list[socket.socket]:
    """The socket and copies of it, to serve on. uvloop accepts one connection a turn from each, and with one alone
    a burst of clients waits for seconds while long turns go to the open streams."""
    return [listener, *(listener.dup() for _ in range(ARRIVALS_PER_TURN - 1))]


class Connection(HttpToolsProtocol):
    """Drops a client that sends only part of a request or stops reading. uvicorn would wait for either for ever."""

    seconds: float

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._deadlines: dict[str, asyncio.TimerHandle] = {}
        self._expect_request()

    def data_received(self, data: bytes) -> None:
        if self.cycle and self.cycle.response_complete:  # any byte cancels uvicorn's keep-alive timer
            self._expect_request()
        self._unread = data
        while self._unread:
            self._reading, self._unread = self._unread, b""
            super().data_received(self._reading)
        self._reading = b""

    def _should_upgrade(self) -> bool:
        """So that uvicorn starts nothing for a request with an offer, and leaves it to the next method."""
        return True

    def handle_websocket_upgrade(self) -> None:
        """Read it again without the offer. httptools skips the body after one, as with `curl --http2`."""
        if self.parser.get_method() == b"CONNECT":
            return self.send_400_response("This server is not a proxy.")
        lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        end_of_head = sys.exception().args[0]  # type: ignore[union-attr]
        self._unread = b"\r\n".join([*lines, b"", self._reading[end_of_head:]])
        self.parser = HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets up its own

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_request()

    def on_message_complete(self) -> None:
        self._stop("request")
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._expect_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop("reply")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop("request")
        self._stop("reply")

    def _expect_request(self) -> None:
        if "request" not in self._deadlines:
            self._deadlines["request"] = self.loop.call_later(self.seconds, self.transport.abort)

    def _expect_reading(self, unsent_before: int | None) -> None:
        """A large reply may take a slow client any time, as long as some of it goes out."""
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._deadlines["reply"] = self.loop.call_later(self.seconds, self._expect_reading, unsent)

    def _stop(self, name: str) -> None:
        if deadline := self._deadlines.pop(name, None):
            deadline.cancel()
