"""`paged chat` is a terminal client of the chat API."""

import asyncio
import base64
import mimetypes
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

from paged_common.settings import HttpSettings
from paged_inference_engine.api import SetupError

from .client import CallFailed, Client, Refused, root_url

CHAT = "/v1/chat/completions"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not drive the terminal
LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1])(:|$)")
LIST_MODELS_SECONDS = 10

Connect = Callable[..., Client]
Json = dict[str, Any]


@dataclass(slots=True)
class _Reply:
    """A reply so far, which is printed as it grows."""

    text: str = ""
    summary: str = "stopped"  # the usage replaces this, at the reply's end
    asked_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None

    def add(self, chunk: dict[str, Any]) -> None:
        for choice in chunk["choices"]:
            content = choice["delta"].get("content") or ""
            thought = choice["delta"].get("reasoning_content") or ""
            if thought or content:
                self.first_token_at = self.first_token_at or time.monotonic()
                self.text += content
                print(CONTROL.sub("", thought + content), end="", flush=True)
        if chunk.get("usage"):
            self._sum_up(chunk["usage"]["completion_tokens"])

    def _sum_up(self, tokens: int) -> None:
        now = time.monotonic()
        wait = (self.first_token_at or now) - self.asked_at
        self.summary = f"{tokens} tokens, the first in {wait:.2f} s"
        if self.first_token_at and tokens > 1:
            rate = (tokens - 1) / (now - self.first_token_at)
            self.summary += f", then {rate:.1f} tokens/s"


def chat(
    *,
    url: str | None = None,
    api_key: str | None = None,
    model: str | None = None,
    system: str | None = None,
    image: list[Path] | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
) -> None:
    """Chats with a server. From a pipe, the whole input is one message, and only the reply goes to stdout.

    Parameters
    ----------
    url
        The server. Default: this machine, on PAGED_PORT or 8000.
    api_key
        The server's key, if it has one. Default: PAGED_API_KEY.
    model
        One of the server's models or LoRA adapters. Default: the first that can chat.
    system
        A system prompt.
    image
        An image to send with the first message. Repeat it for several.
    temperature
        0 always takes the likeliest token. Default: the model's own.
    max_tokens
        The longest reply.
    """
    settings = HttpSettings()
    url = root_url(url or f"127.0.0.1:{settings.port}")
    api_key = api_key or next(iter(settings.api_keys), None)
    connect = partial(Client, url, api_key=api_key, proxy=_proxy_for(url))
    images = [_image_part(path) for path in image or ()]
    served = asyncio.run(_find_chat_model(connect))
    model = model or served
    fields = {"model": model, "temperature": temperature, "max_tokens": max_tokens}
    opening = [{"role": "system", "content": system}] if system else []
    if sys.stdin.isatty():
        _note(f"{model}. Ctrl-C stops a reply, /image FILE adds an image, /clear starts over, Ctrl-D leaves.")
        _converse(connect, fields, opening, images)
        return
    text = _read_piped_text()
    if text.strip() or images:
        try:
            _ask(connect, fields | {"messages": [*opening, _user_message(text, images)]})
        except CallFailed as error:
            raise SetupError(_describe(error)) from error


def _converse(connect: Connect, fields: dict[str, Any], opening: list[Json], images: list[Json]) -> None:
    """`images` go with the next question. If it fails they are dropped, since they may have been the cause."""
    messages = list(opening)
    for line in _read_typed_lines():
        if line.strip() == "/clear":
            messages = list(opening)
            images = []
        elif line.startswith("/image "):
            try:
                images = [*images, _image_part(_typed_path(line.removeprefix("/image ")))]
            except SetupError as error:
                _note(f"error: {error}")
        elif line.strip():
            question = _user_message(line, images)
            images = []
            try:
                if answer := _ask(connect, fields | {"messages": [*messages, question]}):
                    messages += [question, {"role": "assistant", "content": answer}]
            except CallFailed as error:
                _note(f"error: {_describe(error)}")


def _ask(connect: Connect, body: dict[str, Any]) -> str:
    """Prints a reply as it comes, and then its speed. Returns its text, or as much as came before Ctrl-C."""
    reply = _Reply()

    async def receive() -> None:
        async with connect() as client:
            async for chunk in client.stream(CHAT, body):
                reply.add(chunk)

    try:
        with suppress(KeyboardInterrupt):
            asyncio.run(receive())
    finally:
        print()
    _note(reply.summary)
    return reply.text


async def _find_chat_model(connect: Connect) -> str:
    """Returns the name of the first model that can chat, once it is clear that the server answers and has one."""
    async with connect(silence_seconds=LIST_MODELS_SECONDS) as client:
        try:
            model = await client.first_model(CHAT)
        except Refused as error:
            raise SetupError(f"{client.url} refused: {_describe(error)}") from error
        except CallFailed as error:
            cause = error.__cause__ or error
            remedy = "start `paged serve`, or give --url"
            raise SetupError(f"no server answers at {client.url} ({cause}): {remedy}") from error
    routes = model.get("routes", [CHAT])  # other servers do not list theirs
    if CHAT not in routes:
        raise SetupError(CONTROL.sub("", f"{model['id']} cannot chat: it answers {', '.join(routes)}"))
    return model["id"]


def _proxy_for(url: str) -> str | None:
    """Returns the proxy that the environment names for this server. No proxy could reach our own loopback."""
    scheme, _, rest = url.partition("://")
    host = rest.partition("/")[0]
    if LOOPBACK.match(host) or proxy_bypass(host):
        return None
    return getproxies().get(scheme)


def _user_message(text: str, images: list[Json]) -> Json:
    text = text.rstrip("\r\n")
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def _image_part(path: Path) -> Json:
    try:
        data = base64.b64encode(path.expanduser().read_bytes()).decode()
    except (OSError, RuntimeError) as error:  # The second is for a ~ that names no user.
        raise SetupError(f"cannot read the image {path}: {error}") from None
    media_type = mimetypes.guess_type(path)[0] or "image/png"
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}


def _typed_path(text: str) -> Path:
    """Reads a path as it is typed, or as a terminal writes a file that is dropped on it: quoted or escaped."""
    with suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            return Path(words[0])
    return Path(text.strip())


def _read_piped_text() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SetupError("the input is not UTF-8 text: save it again as UTF-8") from None


def _read_typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("\n> ")
    print()


def _describe(error: CallFailed) -> str:
    if isinstance(error, Refused) and error.status == HTTPStatus.UNAUTHORIZED:
        return "it needs its API key, in --api-key or PAGED_API_KEY"
    return CONTROL.sub("", str(error))


def _note(text: str) -> None:
    """Writes to stderr, dimmed on a terminal, so that stdout holds only replies."""
    text = CONTROL.sub("", text)
    if sys.stderr.isatty():
        text = f"\x1b[2m{text}\x1b[0m"
    print(text, file=sys.stderr)
