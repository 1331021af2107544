"""`paged chat`: a terminal client of the chat API."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from paged_common.settings import HttpSettings
from paged_inference_engine.api import SetupError

CHAT = "/v1/chat/completions"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


class _Refused(Exception):
    """The server's own reason, or why its reply did not arrive."""


class _Server:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._api_key = api_key
        is_local = re.match(r"https?://(127\.0\.0\.1|localhost|\[::1])(:|/|$)", self.url)  # no proxy could reach these
        self._opener = build_opener(ProxyHandler({} if is_local else None))

    def open(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> HTTPResponse:
        data = json.dumps(body, allow_nan=False).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._api_key:  # in UTF-8, since urllib sends Latin-1
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}".encode().decode("latin-1"))
        try:
            return self._opener.open(request, timeout=timeout)
        except HTTPError as refusal:
            raise _Refused(_reason(refusal)) from None


def chat(
    *,
    url: str | None = None,
    api_key: str | None = None,
    model: str | None = None,
    system: str | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
) -> None:
    """From a pipe, the whole input is one message, and only the reply goes to stdout.

    Parameters
    ----------
    url
        The server. Default: this machine, on PAGED_PORT or 8000.
    api_key
        The server's key, if it has one. Default: PAGED_API_KEY.
    model
        One of the server's LoRA adapters. Default: the model itself.
    system
        A system prompt.
    temperature
        0 always takes the likeliest token. Default: the model's own.
    max_tokens
        The longest reply.
    """
    local = HttpSettings()
    server = _Server(url or f"http://127.0.0.1:{local.port}", api_key or next(iter(local.api_keys), None))
    served = _model_of(server)
    model = model or served
    body = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    interactive = sys.stdin.isatty()
    if interactive:
        _note(f"{model}. Ctrl-C stops a reply, /clear starts over, Ctrl-D leaves.")
    for line in _typed_lines() if interactive else [_piped_text()]:
        if line.strip() == "/clear":
            messages = list(opening)
        elif line.strip():
            question = {"role": "user", "content": line.rstrip("\r\n")}
            try:
                if reply := _show(_chunks(server, body | {"messages": [*messages, question]})):
                    messages += [question, {"role": "assistant", "content": reply}]
            except (_Refused, ValueError) as error:  # the last: what JSON cannot carry
                if not interactive:
                    raise SetupError(str(error)) from error
                _note(f"error: {error}")


def _model_of(server: _Server) -> str:
    try:
        with server.open("/v1/models", timeout=10) as reply:
            model = json.load(reply)["data"][0]
            name, routes = model["id"], model.get("routes", [CHAT])
    except _Refused as error:
        raise SetupError(f"{server.url} refused: {error}") from error
    except (OSError, HTTPException, ValueError, LookupError) as error:
        raise SetupError(f"no server answers at {server.url} ({error}): start `paged serve`, or give --url") from error
    if CHAT not in routes:
        raise SetupError(CONTROL.sub("", f"{name} cannot chat: it answers {', '.join(routes)}"))
    return name


def _piped_text() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError("the input is not UTF-8 text: save it again as UTF-8") from None


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("\n> ")
    print()


def _chunks(server: _Server, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    try:
        with server.open(CHAT, body) as lines:
            for line in lines:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line.removeprefix(b"data: "))):
                        raise _Refused(chunk["error"]["message"])
                    yield chunk
    except (OSError, HTTPException) as error:
        raise _Refused(f"the connection to {server.url} failed ({error})") from error
    raise _Refused("the server closed the connection before the reply was complete")


def _show(chunks: Iterator[dict[str, Any]]) -> str:
    """Print a reply as it comes, then its speed. Returns as much of it as there was."""
    reply, first, summary = "", 0.0, "stopped"
    start = time.monotonic()
    try:
        with suppress(KeyboardInterrupt):
            for chunk in chunks:
                for choice in chunk["choices"]:
                    if piece := choice["delta"].get("content") or choice["delta"].get("reasoning_content"):
                        first = first or time.monotonic()
                        reply += choice["delta"].get("content") or ""
                        print(CONTROL.sub("", piece), end="", flush=True)
                if chunk.get("usage"):
                    tokens, now = chunk["usage"]["completion_tokens"], time.monotonic()
                    summary = f"{tokens} tokens, the first in {(first or now) - start:.2f} s"
                    summary += f", then {(tokens - 1) / (now - first):.1f} tokens/s" if first and tokens > 1 else ""
    finally:
        print()
    _note(summary)
    return reply


def _reason(refusal: HTTPError) -> str:
    if refusal.code == 401:
        return "it needs its API key, in --api-key or PAGED_API_KEY"
    with suppress(ValueError, LookupError, TypeError):  # a proxy's errors have another form
        return json.load(refusal)["error"]["message"]
    return f"HTTP {refusal.code}"


def _note(text: str) -> None:
    text = CONTROL.sub("", text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, file=sys.stderr)
