"""The engine in your own process, speaking text: no server and no socket."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, overload

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paged_common.chat_template import ChatTemplate, Message
from paged_common.detokenizer import Detokenizer
from paged_common.model_files import fetch_model
from paged_common.sampling_defaults import sampling_defaults
from paged_common.tokenizer import Tokenizer
from paged_inference_engine import Engine, EngineConfig, Request, RequestError, Sampling

TEXT_DEFAULTS = {"max_tokens": 256}  # as /generate: a bare prompt may never lead to an end token


@dataclass(slots=True)
class _Reply:
    detokenizer: Detokenizer
    unread: str = ""
    done: bool = False
    error: str | None = None


class LLM:
    """A loaded model, for use from one thread. `settings` are the worker's, such as `dtype` or `max_model_len`.

    Each method takes the fields of `Sampling` as keywords, and `stop` (one string or several).
    """

    def __init__(self, model: str | Path | None = None, *, chat_template: str | Path | None = None, **settings: Any):
        if "tp" in settings:
            settings["tensor_parallel_size"] = settings.pop("tp")
        config = EngineConfig(**settings)
        folder = fetch_model(str(model) if model else None, weights=config.load_format != "dummy")
        self._tokenizer = Tokenizer(folder)
        self._template = ChatTemplate.load(folder, self._tokenizer, chat_template)
        self._defaults = sampling_defaults(folder)
        self._ids = map(str, itertools.count())
        self._open: dict[str, _Reply] = {}  # every stream's, since one step advances them all
        self.engine = Engine.load(folder, config)

    @overload
    def generate_text(self, prompt: str, *, raw: bool = False, **sampling: Any) -> str: ...
    @overload
    def generate_text(self, prompt: list[str], *, raw: bool = False, **sampling: Any) -> list[str]: ...
    def generate_text(self, prompt: str | list[str], *, raw: bool = False, **sampling: Any) -> str | list[str]:
        """Answer a prompt, or a list of them as one batch. `raw` continues the text, with no chat template."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        texts = self._complete([self._encode_text(text, raw) for text in prompts], TEXT_DEFAULTS | sampling)
        return texts[0] if isinstance(prompt, str) else texts

    @overload
    def chat(self, messages: list[Message], **sampling: Any) -> str: ...
    @overload
    def chat(self, messages: list[list[Message]], **sampling: Any) -> list[str]: ...
    def chat(self, messages: list[Any], **sampling: Any) -> str | list[str]:
        """The assistant's next turn in a conversation, or in each of a list of them."""
        if messages and isinstance(messages[0], dict):
            return self._complete([self._encode_chat(messages)], sampling)[0]
        return self._complete([self._encode_chat(conversation) for conversation in messages], sampling)

    def stream(self, prompt: str | list[Message], *, raw: bool = False, **sampling: Any) -> Generator[str, None, None]:
        """What `generate_text` or `chat` would give, piece by piece. Leaving the loop cancels the rest."""
        if isinstance(prompt, str):
            tokens, sampling = self._encode_text(prompt, raw), TEXT_DEFAULTS | sampling
        else:
            tokens = self._encode_chat(prompt)
        with self._submitted([tokens], **sampling) as [reply]:
            yield from self._read(reply)

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _encode_text(self, text: str, raw: bool) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"a prompt is a string, not {type(text).__name__}: use chat for messages", "prompt")
        if raw or not self._template:
            return self._tokenizer.encode(text)
        return self._encode_chat([{"role": "user", "content": text}])

    def _encode_chat(self, messages: list[Message]) -> list[int]:
        if not self._template:
            raise RequestError("this model has no chat template: pass chat_template, or use generate_text", "messages")
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise RequestError('each message is a dict such as {"role": "user", "content": "Hello"}', "messages")
        return self._tokenizer.encode(self._template.render(messages), add_special_tokens=False)

    def _complete(self, prompts: list[list[int]], sampling: dict[str, Any]) -> list[str]:
        console = Console(stderr=True)
        hidden = len(prompts) < 2 or not (console.is_terminal or console.is_jupyter)
        progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=hidden)
        with self._submitted(prompts, **sampling) as replies, progress:
            return ["".join(self._read(reply)) for reply in progress.track(replies, description="Generating")]

    @contextmanager
    def _submitted(
        self, prompts: list[list[int]], stop: str | Sequence[str] | None = None, **fields: Any
    ) -> Iterator[list[_Reply]]:
        """However the block ends, none of these requests stays in the engine."""
        sampling = Sampling(**self._defaults | fields)
        stops = [stop] if isinstance(stop, str) else stop or []
        requests = [Request(next(self._ids), tokens, sampling) for tokens in prompts]
        try:
            for request in requests:
                self.engine.add(request)
                self._open[request.id] = _Reply(Detokenizer(self._tokenizer, stops, sampling.min_tokens))
            yield [self._open[request.id] for request in requests]
        finally:
            for request in requests:
                self.engine.abort(request.id)
                self._open.pop(request.id, None)

    def _read(self, reply: _Reply) -> Iterator[str]:
        while reply.unread or not reply.done:
            if reply.unread:
                piece, reply.unread = reply.unread, ""
                yield piece
            else:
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
