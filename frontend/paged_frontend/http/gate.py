"""What every request passes through: an id, the API key, a checked body, one error handler, and hang-up detection.

It is plain ASGI, because anything more would be paid for on every token.
"""

import asyncio
import hmac
import re
import secrets
from functools import partial

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .body import check_size, read_body
from .errors import ApiError, error_response

OPEN_PATHS = {"/", "/health", "/live", "/metrics", "/version"}  # and /static/*. Everything else needs the key
ID_HEADERS = ("x-request-id", "request-id", "x-typesafe-request-id")  # one for each SDK
USABLE_ID = re.compile(r"[\w.,:;=+/@|-]{1,200}", re.ASCII)  # one word in a log line, and safe in a header
SMALL_BODY = 64 * 1024  # quicker to check at once than to hand to a thread
# A request takes several turns of the event loop to reach a worker. If a whole burst took each turn together, the GPU
# would idle until the last had been parsed. With much fewer, a frontend that is busy streaming would starve new ones.
ARRIVALS_PER_TURN = 64


class Gate:
    def __init__(self, app: ASGIApp, api_keys: list[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]
        self._arrivals = asyncio.Semaphore(ARRIVALS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        given_id = headers.get("x-request-id", "")
        scope["request_id"] = id = given_id if USABLE_ID.fullmatch(given_id) else secrets.token_hex(12)
        root = scope.get("root_path", "")
        path = scope["path"][len(root) :] if scope["path"].startswith(f"{root}/") else scope["path"]
        scope["path"] = root + path  # whether or not a proxy has taken the prefix off: static files need it
        started = False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], *((name.encode(), id.encode()) for name in ID_HEADERS)]
            await send(message)

        try:
            if self._keys and path not in OPEN_PATHS and not path.startswith("/static/"):
                _check_key(headers, self._keys)
            if scope["method"] != "POST":
                await self._app(scope, receive, send_with_id)
            elif await _read_json(scope, receive, self._arrivals):
                await self._run_until_hang_up(scope, receive, send_with_id)
        except Exception as error:
            if started:
                raise
            await error_response(path, error)(scope, receive, send_with_id)

    async def _run_until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The route runs in a task of its own, and `Pool.start` ends a generation when that task ends."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": b"{}"})  # a `JsonRoute` takes the real one from the scope
        route = asyncio.ensure_future(self._app(scope, inbox.get, send))
        hang_up = asyncio.ensure_future(receive())  # with the body read, all that can come is the disconnect
        try:
            await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            hang_up.cancel()


def _check_key(headers: Headers, keys: list[bytes]) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(candidate.encode("latin-1"), key) for candidate in offered for key in keys):
        raise ApiError(401, "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `X-Api-Key`")


async def _read_json(scope: Scope, receive: Receive, arrivals: asyncio.Semaphore) -> bool:
    """Puts the body in the scope, parsed and checked. False if the client left before sending it all."""
    headers = MutableHeaders(scope=scope)
    media = headers.get("content-type", "").lower()
    if media.startswith("multipart/"):
        raise ApiError(400, "multipart bodies are not supported: this server takes only text, as JSON")
    if "origin" in headers and not media.startswith("application/json"):  # any web page may send these, unasked
        raise ApiError(415, "add the header `Content-Type: application/json`")
    headers["content-type"] = "application/json"  # plain `curl -d` calls its body a form

    body, more = bytearray(), True
    check_size(int(headers.get("content-length", 0)))
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return False
        body += message.get("body", b"")
        check_size(len(body))
        more = message.get("more_body", False)
    await arrivals.acquire()
    asyncio.get_running_loop().call_soon(arrivals.release)
    encoding = headers.get("content-encoding", "").lower()
    scope["is_large"] = bool(encoding) or len(body) > SMALL_BODY
    read = partial(read_body, bytes(body), encoding)
    del body
    scope["json"] = await asyncio.to_thread(read) if scope["is_large"] else read()
    return True
