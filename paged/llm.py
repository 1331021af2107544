"""The engine in your own process, speaking text: no server and no socket."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, overload

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paged_common.chat.form import Chat, tool_call
from paged_common.chat.prompt import Prompter
from paged_common.chat_template import Message
from paged_common.detokenizer import Detokenizer
from paged_common.model_files import fetch_model
from paged_common.sampling_defaults import sampling_defaults
from paged_common.tokenizer import Tokenizer
from paged_inference_engine import Engine, EngineConfig, Request, RequestError, Sampling
from paged_inference_engine.interrupts import holding_ctrl_c

TEXT_DEFAULTS = {"max_tokens": 256}  # as /generate: a bare prompt may never lead to an end token


@dataclass(slots=True)
class _Reply:
    detokenizer: Detokenizer
    unread: str = ""
    done: bool = False
    error: str | None = None


_Job = tuple[Request, _Reply]


class LLM:
    """A loaded model, for use from one thread. `settings` are the worker's, such as `dtype` or `max_model_len`.

    Each method takes the fields of `Sampling` as keywords, `stop` (one string or several) and
    `chat_template_kwargs`. None means the default.
    """

    def __init__(self, model: str | Path | None = None, *, chat_template: str | Path | None = None, **settings: Any):
        if "tp" in settings:
            settings["tensor_parallel_size"] = settings.pop("tp")
        config = EngineConfig(**settings)
        name = str(model) if model else None
        folder = fetch_model(name, weights=False)
        self._tokenizer = Tokenizer(folder)
        self._prompter = Prompter.load(folder, self._tokenizer, chat_template)
        self._defaults = sampling_defaults(folder)
        self._ids = map(str, itertools.count())
        self._open: dict[str, _Reply] = {}  # every stream's, since one step advances them all
        if config.load_format != "dummy":
            Engine.check(folder, config)
            folder = fetch_model(name, weights=True)
        self.engine = Engine.load(folder, config)

    @overload
    def generate_text(self, prompt: str, *, raw: bool = False, **sampling: Any) -> str: ...
    @overload
    def generate_text(self, prompt: list[str], *, raw: bool = False, **sampling: Any) -> list[str]: ...
    def generate_text(self, prompt: str | list[str], *, raw: bool = False, **sampling: Any) -> str | list[str]:
        """Answer a prompt, or a list of them as one batch. `raw` continues the text, with no chat template."""
        batch = _is_batch(prompt)
        texts = self._complete([self._job(_text(text), sampling, raw) for text in (prompt if batch else [prompt])])
        return texts if batch else texts[0]

    @overload
    def chat(self, messages: list[Message], **sampling: Any) -> str: ...
    @overload
    def chat(self, messages: list[list[Message]], **sampling: Any) -> list[str]: ...
    def chat(self, messages: list[Any], **sampling: Any) -> str | list[str]:
        """The assistant's next turn in a conversation, or in each of a list of them."""
        batch = isinstance(messages, list | tuple) and all(map(_is_batch, messages))
        texts = self._complete([self._job(_messages(each), sampling) for each in (messages if batch else [messages])])
        return texts if batch else texts[0]

    def stream(self, prompt: str | list[Message], *, raw: bool = False, **sampling: Any) -> Generator[str, None, None]:
        """What `generate_text` or `chat` would give, piece by piece. Leaving the loop cancels the rest."""
        job = self._job(_text(prompt) if isinstance(prompt, str) else _messages(prompt), sampling, raw)
        with self._submitted([job]) as [reply]:
            yield from self._read(reply)

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _job(self, prompt: str | list[Message], keywords: dict[str, Any], raw: bool = False) -> _Job:
        fields = {name: value for name, value in keywords.items() if value is not None}
        stop, variables = fields.pop("stop", []), fields.pop("chat_template_kwargs", {})
        stops = [_text(text, "stop") for text in (stop if _is_batch(stop) else [stop])]
        sampling = Sampling(**self._defaults | (TEXT_DEFAULTS if isinstance(prompt, str) else {}) | fields)
        if isinstance(prompt, str) and (raw or not self._prompter):
            tokens, decoding = self._tokenizer.encode(prompt), None
        elif self._prompter:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            rendered = self._prompter.prompt(Chat(messages, variables=variables))
            tokens = self._tokenizer.encode(_text(rendered.text), add_special_tokens=False)
            decoding = rendered.decoding(self._tokenizer)
        else:
            raise RequestError("this model has no chat template: pass chat_template, or use generate_text", "messages")
        reply = _Reply(Detokenizer(self._tokenizer, stops, sampling.min_tokens, decoding=decoding))
        return Request(next(self._ids), tokens, sampling), reply

    def _complete(self, jobs: list[_Job]) -> list[str]:
        console = Console(stderr=True)
        hidden = len(jobs) < 2 or not (console.is_terminal or console.is_jupyter)
        progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=hidden)
        with self._submitted(jobs) as replies, progress:
            return ["".join(self._read(reply)) for reply in progress.track(replies, description="Generating")]

    @contextmanager
    def _submitted(self, jobs: list[_Job]) -> Iterator[list[_Reply]]:
        """However the block ends, none of these requests stays in the engine."""
        try:
            with holding_ctrl_c():
                for request, reply in jobs:
                    self.engine.add(request)
                    self._open[request.id] = reply
            yield [reply for _, reply in jobs]
        finally:
            with holding_ctrl_c():
                for request, _ in jobs:
                    self.engine.abort(request.id)
                    self._open.pop(request.id, None)

    def _read(self, reply: _Reply) -> Iterator[str]:
        while reply.unread or not reply.done:
            if reply.unread:
                piece, reply.unread = reply.unread, ""
                yield piece
            else:
                with holding_ctrl_c():
                    self._step()
        if reply.error:
            raise RuntimeError(reply.error)

    def _step(self) -> None:
        for update in self.engine.step():
            reply = self._open.get(update.id)
            if reply is None or reply.done:
                continue
            reply.unread += reply.detokenizer.feed(update.tokens[:-1] if update.finish == "stop" else update.tokens)
            if update.finish or reply.detokenizer.stopped:
                reply.unread += reply.detokenizer.flush()
                reply.done, reply.error = True, update.error
                self.engine.abort(update.id)


def _is_batch(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _text(text: object, param: str = "prompt") -> str:
    if not isinstance(text, str):
        advice = ": use chat for messages" if param == "prompt" else ""
        raise RequestError(f"{param} must be a string, not {type(text).__name__}{advice}", param)
    text.encode()  # a lone surrogate raises UnicodeEncodeError, which is a ValueError
    return text


def _messages(messages: Any) -> list[Message]:
    """In the form that the server's routes give them: text parts joined, and calls with their arguments as objects.

    A tool's result may be any data, which some templates write as JSON.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(one, dict) and "role" in one for one in messages):
        raise RequestError('a conversation is a list of dicts such as {"role": "user", "content": "Hello"}', "messages")

    def joined(message: Message) -> Any:
        content = message.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            return "\n".join(_text(part.get("text"), "text") for part in content)
        return content if content is None or message["role"] == "tool" else _text(content, "content")

    def fields(message: Message) -> Message:
        calls = [_call(call) for call in message.get("tool_calls") or []]
        thought = message.get("reasoning_content") or message.get("reasoning")
        return {"content": joined(message), "tool_calls": calls, "reasoning_content": thought}

    return [message | fields(message) for message in messages]


def _call(call: Any) -> dict[str, Any]:
    """Transformers also takes a call whose name and arguments are not under `function`."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError('a call is a dict such as {"function": {"name": "add", "arguments": {}}}', "messages")
    return tool_call(str(call.get("id") or ""), function["name"], function.get("arguments") or {})
