"""Every request passes through the gate. It gives the request an id, decides who gets in, reads a bounded body,
watches for a hang-up, and turns any failure into a reply.

It is plain ASGI, because anything more would be paid for on every token.
"""

import asyncio
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import AllowedHosts, ApiKeys
from .body import check_size
from .errors import ApiError, as_api_error, error_response
from .exchange import SCOPE_KEY, Exchange
from .refusals import Refusals

OPEN_PATHS = {"/", "/health", "/live", "/metrics", "/version"}  # and /static/*. Everything else needs the key
ID_HEADERS = ("x-request-id", "request-id", "x-typesafe-request-id")  # one for each SDK
FINGERPRINT_HEADER = "x-system-fingerprint"  # names the weights that answered, on every route
USABLE_ID = re.compile(r"[\w.,:;=+/@|-]{1,200}", re.ASCII)  # one word in a log line, and safe in a header
SMALL_BODY = 64 * 1024  # quicker to check at once than to hand to a thread
# A request takes several turns of the event loop to reach a worker. If a whole burst took each turn together, the GPU
# would idle until the last had been parsed. With much fewer, a frontend that is busy streaming would starve new ones.
ARRIVALS_PER_TURN = 64


def new_request_id() -> str:
    return secrets.token_hex(12)


class Gate:
    def __init__(self, app: ASGIApp, *, keys: ApiKeys, hosts: AllowedHosts, refusals: Refusals) -> None:
        self._app = app
        self._keys = keys
        self._hosts = hosts
        self._refusals = refusals
        self._arrivals = asyncio.Semaphore(ARRIVALS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        exchange = self._open_exchange(headers)
        scope[SCOPE_KEY] = exchange
        scope["request_id"] = exchange.request_id  # routes name their replies after it
        path = _settle_path(scope)
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                message["headers"] = [*message["headers"], *_reply_headers(exchange, message["status"])]
            await send(message)

        try:
            self._check_access(path, headers, exchange)
            if scope["method"] == "POST":
                await self._serve_post(scope, receive, send_with_headers, exchange)
            else:
                await self._app(scope, receive, send_with_headers)
        except Exception as cause:
            if has_started:
                raise
            error = as_api_error(cause)
            self._report(error, scope, exchange)
            await error_response(path, error)(scope, receive, send_with_headers)

    def _open_exchange(self, headers: Headers) -> Exchange:
        given_id = headers.get("x-request-id", "")
        return Exchange(
            request_id=given_id if USABLE_ID.fullmatch(given_id) else new_request_id(),
            caller=self._keys.caller(headers),
        )

    def _check_access(self, path: str, headers: Headers, exchange: Exchange) -> None:
        if not self._keys.are_required and path != "/live":  # it tells nothing, and a balancer may ask under any name
            self._hosts.check(headers)
        is_open = path in OPEN_PATHS or path.startswith("/static/")
        if not (exchange.caller.is_authorized or is_open):
            raise _wrong_key()

    async def _serve_post(self, scope: Scope, receive: Receive, send: Send, exchange: Exchange) -> None:
        if not exchange.caller.is_authorized:  # no open path takes a body, so a stranger's is never read
            raise _wrong_key()
        headers = Headers(scope=scope)
        exchange.media_type = headers.get("content-type", "").lower()
        _check_not_cross_site(headers, exchange.media_type)
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # plain `curl -d` calls its body a form
        if not await _receive_body(headers, receive, exchange):
            return
        await self._arrivals.acquire()
        asyncio.get_running_loop().call_soon(self._arrivals.release)
        await self._run_until_hang_up(scope, receive, send)
        if exchange.stream_error:
            self._report(exchange.stream_error, scope, exchange)

    async def _run_until_hang_up(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the route in a task of its own. Its generation, and its work in threads, end when that task does."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": b"{}"})  # a `JsonRoute` takes the real one from the exchange
        route = asyncio.ensure_future(self._app(scope, inbox.get, send))
        hang_up = asyncio.ensure_future(receive())  # with the body read, all that can come is the disconnect
        try:
            await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            hang_up.cancel()

    def _report(self, error: ApiError, scope: Scope, exchange: Exchange) -> None:
        route = scope["route"].path if "route" in scope else None
        self._refusals.report(error, request_id=exchange.request_id, route=route, tenant=exchange.caller.tenant)
        was_for_the_model = scope["method"] == "POST" and route is not None and error.status != 405
        if was_for_the_model and exchange.generation is None:
            self._refusals.count_unadmitted(error, exchange.model_name)


def _settle_path(scope: Scope) -> str:
    """Returns the path without --root-path. The scope's path gains that prefix, which static files need, whether or
    not a proxy has taken it off."""
    root = scope.get("root_path", "")
    path: str = scope["path"]
    if path.startswith(f"{root}/"):
        path = path.removeprefix(root)
    scope["path"] = root + path
    return path


def _reply_headers(exchange: Exchange, status: int) -> list[tuple[bytes, bytes]]:
    headers = dict.fromkeys(ID_HEADERS, exchange.request_id)
    generation = exchange.generation
    # A stream may start before it has a worker, so only a reply that is already whole can name its weights.
    if status == 200 and generation and generation.ended and generation.weights:
        headers[FINGERPRINT_HEADER] = generation.weights
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _wrong_key() -> ApiError:
    return ApiError(401, "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `X-Api-Key`")


def _check_not_cross_site(headers: Headers, media_type: str) -> None:
    """Any web page may POST a form or plain text to any server. Its browser adds `Origin` to those, and sends JSON
    only after a preflight, which passes only for --allowed-origins."""
    if "origin" in headers and not media_type.startswith("application/json"):
        raise ApiError(415, "add the header `Content-Type: application/json`", reason="cross_site")


async def _receive_body(headers: Headers, receive: Receive, exchange: Exchange) -> bool:
    """Puts the body in the exchange. Returns False if the client left before sending all of it."""
    check_size(int(headers.get("content-length", 0)))
    body = bytearray()
    has_more = True
    while has_more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return False
        body += message.get("body", b"")
        check_size(len(body))
        has_more = message.get("more_body", False)
    exchange.body = bytes(body)
    exchange.is_large = len(body) > SMALL_BODY or "content-encoding" in headers
    return True
