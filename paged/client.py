"""The HTTP client of an OpenAI-compatible server, which `paged chat` and `paged bench http` share."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

import aiohttp

CONNECT_SECONDS = 30


class CallFailed(Exception):
    """A call gave no whole reply. The message is the server's own reason, or says what became of the connection."""


class Refused(CallFailed):
    """The server answered with an error status."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Client:
    """Use it inside `async with`. Any number of calls may be open at once."""

    def __init__(
        self, url: str, *, api_key: str | None = None, proxy: str | None = None, silence_seconds: float | None = None
    ) -> None:
        """A call fails if the server sends nothing for `silence_seconds`."""
        self.url = root_url(url)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=silence_seconds),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            proxy=proxy,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def first_model(self, route: str = "/v1/completions") -> dict[str, Any]:
        """Returns the first entry of /v1/models that answers the route or, if none says that it does, the first."""
        async with self._call("GET", "/v1/models") as reply:
            text = await reply.read()
        try:
            models = json.loads(text)["data"]
            return next((model for model in models if route in model.get("routes", ())), models[0])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CallFailed("/v1/models is not a list of models") from None

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Yields the chunks of a completion or a chat completion, the last of which has its usage."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        is_complete = False
        async with self._call("POST", path, body) as reply:
            async for line in reply.content:  # read to the end, so that the connection can be used again
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    is_complete = True
                    continue
                chunk = json.loads(data)
                if "error" in chunk:
                    raise CallFailed(_error_message(data) or str(chunk["error"]))
                yield chunk
        if not is_complete:
            raise CallFailed("the server closed the connection before the reply was complete")

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self.url + path, json=body) as reply:
                if not reply.ok:
                    raise Refused(reply.status, _error_message(await reply.read()) or f"HTTP {reply.status}")
                yield reply
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise CallFailed(f"the connection to {self.url} failed ({str(error) or type(error).__name__})") from error


def root_url(url: str) -> str:
    """Accepts a server's address with or without its scheme, and with or without /v1."""
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def _error_message(text: bytes) -> str | None:
    """Reads an error in OpenAI's form. Returns None for any other, such as a proxy's."""
    try:
        return json.loads(text)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return None
