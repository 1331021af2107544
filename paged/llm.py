"""The engine in your own process, speaking text: no server and no socket."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast, overload

from paged_common.chat.prompt import Prompter
from paged_common.chat_template import Message
from paged_common.model_files import fetch_model
from paged_common.sampling_defaults import sampling_defaults
from paged_common.tokenizer import Tokenizer
from paged_frontend.jobs import JobMaker
from paged_inference_engine import Engine, EngineConfig, RequestError, Sampling, SetupError
from paged_inference_engine.files.decision_head import find_head

from .library.inputs import Options, checked_messages, checked_prompt, checked_text, is_batch, is_one_prompt, naming_row
from .library.results import Result
from .library.row import Row
from .library.running import Runner
from .progress import progress_bar

TEXT_MAX_TOKENS = 256  # as /generate: a bare prompt may never lead to an end token

Prompt = str | list[int] | list[Message]
PerPrompt = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class LLM:
    """A loaded model, for use from one thread. `settings` are the worker's, such as `dtype` or `max_model_len`.

    Each method takes the fields of a chat completion as keywords, with `logprobs` as a count. None means the default.
    """

    def __init__(self, model: str | Path | None = None, *, chat_template: str | Path | None = None, **settings: Any):
        if "tp" in settings:
            settings["tensor_parallel_size"] = settings.pop("tp")
        config = EngineConfig(**settings)
        name = str(model) if model else None
        folder = fetch_model(name, weights=False)
        if find_head(folder):
            remedy = "send /v1/systemone requests to `paged serve` or `paged run-batch`"
            raise SetupError(f"{name} is a Clef decision model, which writes no text: {remedy}")
        tokenizer = Tokenizer(folder)
        self._prompter = Prompter.load(folder, tokenizer, chat_template)
        defaults = sampling_defaults(folder)
        if config.load_format != "dummy":
            Engine.check(folder, config)
            folder = fetch_model(name, weights=True)
        self.engine = Engine.load(folder, config)
        limits = self.engine.info.limits
        self._jobs = JobMaker(tokenizer, self._prompter, lambda asked: Sampling(**defaults | asked), lambda: limits)
        self._runner = Runner(self.engine, folder, tokenizer)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling: PerPrompt = None, *, raw: bool = False, **shared: Any
    ) -> list[Result]:
        """A record for each prompt: a text, a conversation or token ids. One prompt by itself gives a list of one.

        `sampling` is a dict of keywords, or one for each prompt, which add to the `shared` ones or replace them.
        """
        listed = not is_one_prompt(prompts)
        each: list[Any] = list(prompts) if listed else [prompts]
        given: Any = {} if sampling is None else sampling
        owns = list(given) if is_batch(given) else [given] * len(each)
        if len(owns) != len(each) or not all(isinstance(own, Mapping) for own in owns):
            raise RequestError(f"sampling must be a dict, or one for each of the {len(each)} prompts", "sampling")
        rows = []
        for index, (prompt, own) in enumerate(zip(each, owns, strict=True)):
            with naming_row("prompts", index if listed else None):
                rows.append(self._row(checked_prompt(prompt), Options.model_validate({**shared, **own}), raw))
        self._finish(rows)
        return [row.result() for row in rows]

    @overload
    def generate_text(self, prompt: str, *, raw: bool = False, **sampling: Any) -> str: ...
    @overload
    def generate_text(self, prompt: list[str], *, raw: bool = False, **sampling: Any) -> list[str]: ...
    def generate_text(self, prompt: str | list[str], *, raw: bool = False, **sampling: Any) -> str | list[str]:
        """Answer a prompt, or a list of them as one batch. `raw` continues the text, with no chat template."""
        listed, options, rows = is_batch(prompt), _for_text(sampling), []
        for index, text in enumerate(prompt if listed else [prompt]):
            with naming_row("prompt", index if listed else None):
                rows.append(self._row(checked_text(text), options, raw))
        texts = self._texts(rows)
        return texts if listed else texts[0]

    @overload
    def chat(self, messages: list[Message], **sampling: Any) -> str: ...
    @overload
    def chat(self, messages: list[list[Message]], **sampling: Any) -> list[str]: ...
    def chat(self, messages: list[Any], **sampling: Any) -> str | list[str]:
        """The assistant's next turn in a conversation, or in each of a list of them."""
        listed = isinstance(messages, list | tuple) and all(map(is_batch, messages))
        options, rows = _for_text(sampling), []
        for index, conversation in enumerate(messages if listed else [messages]):
            with naming_row("messages", index if listed else None):
                rows.append(self._chat_row(checked_messages(conversation), options))
        texts = self._texts(rows)
        return texts if listed else texts[0]

    def stream(self, prompt: str | list[Message], *, raw: bool = False, **sampling: Any) -> Generator[str, None, None]:
        """What `generate_text` or `chat` would give, piece by piece. Leaving the loop cancels the rest."""
        options = _for_text(sampling)
        if isinstance(prompt, str):
            (run,) = self._row(checked_text(prompt), options, raw).runs
        else:
            (run,) = self._chat_row(checked_messages(prompt), options).runs
        with self._runner.submitted([run]):
            while True:
                ended = run.done  # now, since another call may end it while we yield
                if piece := run.choice.read()[-1].text:
                    yield piece
                elif ended:
                    break
                else:
                    self._runner.step()
        if run.error:
            raise RuntimeError(run.error)

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _row(self, prompt: Prompt, options: Options, raw: bool) -> Row:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return self._chat_row(cast(list[Message], prompt), options)
        if options.max_tokens is None:
            options = options.model_copy(update={"max_tokens": TEXT_MAX_TOKENS})
        if isinstance(prompt, str) and self._prompter and not raw:
            return self._chat_row([{"role": "user", "content": prompt}], options)
        if options.tools:
            raise RequestError("tools need a chat template, so they cannot go with a raw prompt", "tools")
        jobs = self._jobs.for_texts([cast(str | list[int], prompt)], options.all_controls(), options.output())
        return Row(options, list(map(self._runner.prepare, jobs)), None)

    def _chat_row(self, messages: list[Message], options: Options) -> Row:
        if not self._prompter:
            raise RequestError("this model has no chat template: pass chat_template, or use generate_text", "messages")
        jobs, syntax = self._jobs.for_chat(options.chat_of(messages), options.all_controls())
        return Row(options, list(map(self._runner.prepare, jobs)), syntax)

    def _finish(self, rows: Sequence[Row]) -> None:
        with self._runner.submitted([run for row in rows for run in row.runs]), progress_bar(len(rows) < 2) as bar:
            for row in bar.track(rows, description="Generating"):
                while not all(run.done for run in row.runs):
                    self._runner.step()

    def _texts(self, rows: Sequence[Row]) -> list[str]:
        self._finish(rows)
        runs = [row.runs[0] for row in rows]
        if error := next((run.error for run in runs if run.error), None):
            raise RuntimeError(error)
        return [run.choice.read()[-1].text for run in runs]


def _for_text(keywords: dict[str, Any]) -> Options:
    options = Options.model_validate(keywords)
    if options.n > 1 or options.prompt_logprobs is not None:
        param = "n" if options.n > 1 else "prompt_logprobs"
        raise RequestError(f"this call gives only one text: use generate for {param}", param)
    return options
