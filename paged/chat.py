"""`paged chat`: a terminal client of the chat API."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from paged_common.settings import HttpSettings
from paged_inference_engine.api import SetupError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal


class _Refused(Exception):
    """The server's own reason."""


def chat(
    *,
    url: str | None = None,
    api_key: str | None = None,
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
    system
        A system prompt.
    temperature
        0 always takes the likeliest token. Default: the model's own.
    max_tokens
        The longest reply.
    """
    local = HttpSettings()
    client, model = _connect(url or f"http://127.0.0.1:{local.port}", api_key or local.api_key)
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
                if reply := _show(_chunks(client, body | {"messages": [*messages, question]})):
                    messages += [question, {"role": "assistant", "content": reply}]
            except (_Refused, httpx.HTTPError, ValueError) as error:  # the last: what JSON cannot carry
                if not interactive:
                    raise SetupError(str(error)) from error
                _note(f"error: {error}")


def _connect(url: str, api_key: str | None) -> tuple[httpx.Client, str]:
    """A client of the server, and the name of its model."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {b"Authorization": f"Bearer {api_key}".encode()} if api_key else {}
    try:
        remote = not re.match(r"http://(127\.0\.0\.1|localhost|\[::1])(:|/|$)", url)  # no proxy could reach these
        client = httpx.Client(base_url=url, headers=headers, timeout=httpx.Timeout(None, connect=5), trust_env=remote)
        return client, _checked(client.get("/v1/models", timeout=10)).json()["data"][0]["id"]
    except _Refused as error:
        raise SetupError(f"{url} refused: {error}") from error
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, ImportError) as error:
        raise SetupError(f"no server answers at {url} ({error}): start `paged serve`, or give --url") from error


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


def _chunks(client: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        rest = ""
        for text in _checked(response).iter_text():  # iter_lines would also split at a U+2028 inside the JSON
            *lines, rest = (rest + text).split("\n")
            for chunk in (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")):
                if "error" in chunk:
                    raise _Refused(chunk["error"]["message"])
                yield chunk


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


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code == 401:
        raise _Refused("it needs its API key, in --api-key or PAGED_API_KEY")
    if response.is_error:
        with suppress(ValueError, LookupError, TypeError):  # a proxy's errors have another form
            raise _Refused(json.loads(response.read())["error"]["message"])
        raise _Refused(f"HTTP {response.status_code}")
    return response


def _note(text: str) -> None:
    text = CONTROL.sub("", text)
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, file=sys.stderr)
