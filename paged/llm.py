"""The engine in your own process, speaking text: no server and no socket."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, cast, overload

from paged_common.sources.adapters import Adapter, check_bases, fetch_adapters, parse_adapters
from paged_common.sources.model_files import Variant, fetch_model, model_name
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.prompting.prompt import Prompter
from paged_frontend.chat.template import Message
from paged_frontend.generations.generation import Unavailable
from paged_frontend.jobs.maker import JobMaker
from paged_frontend.jobs.sampling_defaults import sampling_defaults
from paged_frontend.pooling.jobs import PoolingMaker
from paged_frontend.pooling.recipe import Recipe, read_recipe
from paged_frontend.pooling.values import best_first
from paged_frontend.pooling.work import Work
from paged_inference_engine import Engine, EngineConfig, RequestError, Sampling, SetupError
from paged_inference_engine.files.decision_head import find_head
from paged_inference_engine.files.task import Embedder

from .library.inputs import (
    EmbeddingOptions,
    Options,
    RerankOptions,
    checked_messages,
    checked_prompt,
    checked_text,
    checked_texts,
    is_batch,
    is_one_prompt,
    naming_row,
)
from .library.results import Ranked, Result
from .library.row import Row
from .library.running import Run, Runner
from .progress import progress_bar

TEXT_MAX_TOKENS = 256  # as /generate: a bare prompt may never lead to an end token

T = TypeVar("T")
Prompt = str | list[int] | list[Message]
PerPrompt = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class LLM:
    """A loaded model, for use from one thread. `settings` are the worker's, such as `dtype` or `max_model_len`.

    Each method takes the fields of a chat completion as keywords, with `logprobs` as a count. None means the default.
    `model` picks one of `lora_modules`, which are sources by name, or the values of that flag.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        chat_template: str | Path | None = None,
        lora_modules: Mapping[str, str | Path] | Sequence[str] = (),
        hf_overrides: dict[str, Any] | None = None,
        **settings: Any,
    ):
        if "tp" in settings:
            settings["tensor_parallel_size"] = settings.pop("tp")
        config = EngineConfig(**settings)
        name, variant = str(model) if model else None, Variant(config_overrides=hf_overrides)
        folder = fetch_model(name, weights=False, variant=variant)
        if find_head(folder):
            remedy = "send /v1/systemone requests to `paged serve` or `paged run-batch`"
            raise SetupError(f"{name} is a Clef decision model, which writes no text: {remedy}")
        tokenizer, recipe = Tokenizer(folder), read_recipe(folder)
        self._prompter = None if recipe else Prompter.load(folder, tokenizer, chat_template)
        self._pooling_maker = (
            PoolingMaker(folder, recipe, tokenizer, chat_template, lambda: limits, most_tokens=None) if recipe else None
        )
        self._calls = _calls_for(recipe)
        defaults = sampling_defaults(folder)
        adapters = _adapters_in(lora_modules)
        adapter_configs = fetch_adapters(adapters, weights=False)
        check_bases(adapters, adapter_configs, model_name(name))
        if config.load_format != "dummy":
            Engine.check(folder, config, adapter_configs)
            folder = fetch_model(name, weights=True, variant=variant)
        self.engine = Engine.load(folder, config, fetch_adapters(adapters, weights=True))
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
        self._finish([row.runs for row in rows])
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

    @overload
    def embed(self, texts: str, **options: Any) -> list[float]: ...
    @overload
    def embed(self, texts: Iterable[str], **options: Any) -> list[list[float]]: ...
    def embed(self, texts: str | Iterable[str], **options: Any) -> list[float] | list[list[float]]:
        """A text's vector, or a list of them as one batch. `options` are the fields of /v1/embeddings."""
        maker, fields = self._maker_for("embed"), EmbeddingOptions.model_validate(options)
        vectors = list(self._run_pooling(fields.embed(maker, checked_texts(texts, "texts"), "texts"), fields.model))
        return vectors if is_batch(texts) else vectors[0]

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> list[Ranked]:
        """The documents, best first. `options` are the fields of /v1/rerank, such as `top_n`."""
        maker, fields = self._maker_for("rerank"), RerankOptions.model_validate(options)
        texts = checked_texts(documents, "documents")
        scores = self._run_pooling(fields.score(maker, [checked_text(query, "query")], texts), fields.model)
        return [Ranked(index=i, score=scores[i], document=texts[i]) for i in best_first(scores, fields.top_n)]

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_can(self, call: str) -> None:
        if call not in self._calls:
            remedy = " or ".join(self._calls) or "/classify, with `paged serve` or `paged run-batch`"
            raise RequestError(f"this model cannot {call}: use {remedy}", "model")

    def _maker_for(self, call: str) -> PoolingMaker:
        self._check_can(call)
        assert self._pooling_maker
        return self._pooling_maker

    def _run_pooling(self, work: Work[T], adapter: str | None) -> T:
        runs = [self._runner.prepare(job, adapter) for job in work.jobs]
        self._finish([[run] for run in runs], "Reading")
        _raise_any_error(runs)
        try:
            return work.finish([run.choice.pooled for run in runs])
        except Unavailable as error:
            raise RuntimeError(str(error)) from None

    def _row(self, prompt: Prompt, options: Options, raw: bool) -> Row:
        self._check_can("generate")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return self._chat_row(cast(list[Message], prompt), options)
        if options.max_tokens is None:
            options = options.model_copy(update={"max_tokens": TEXT_MAX_TOKENS})
        if isinstance(prompt, str) and self._prompter and not raw:
            return self._chat_row([{"role": "user", "content": prompt}], options)
        if options.tools:
            raise RequestError("tools need a chat template, so they cannot go with a raw prompt", "tools")
        jobs = self._jobs.for_texts([cast(str | list[int], prompt)], options.all_controls(), options.output())
        return Row(options, [self._runner.prepare(job, options.model) for job in jobs], None)

    def _chat_row(self, messages: list[Message], options: Options) -> Row:
        self._check_can("generate")
        if not self._prompter:
            raise RequestError("this model has no chat template: pass chat_template, or use generate_text", "messages")
        jobs, syntax = self._jobs.for_chat(options.chat_of(messages), options.all_controls())
        return Row(options, [self._runner.prepare(job, options.model) for job in jobs], syntax)

    def _finish(self, rows: Sequence[list[Run]], doing: str = "Generating") -> None:
        with self._runner.submitted([run for runs in rows for run in runs]), progress_bar(len(rows) < 2) as bar:
            for runs in bar.track(rows, description=doing):
                while not all(run.done for run in runs):
                    self._runner.step()

    def _texts(self, rows: Sequence[Row]) -> list[str]:
        self._finish([row.runs for row in rows])
        runs = [row.runs[0] for row in rows]
        _raise_any_error(runs)
        return [run.choice.read()[-1].text for run in runs]


def _adapters_in(given: Mapping[str, str | Path] | Sequence[str]) -> list[Adapter]:
    if isinstance(given, Mapping):
        return parse_adapters({"name": name, "path": str(source)} for name, source in given.items())
    return parse_adapters(given if is_batch(given) else [given])


def _calls_for(recipe: Recipe | None) -> tuple[str, ...]:
    if recipe is None:
        return ("generate",)
    if isinstance(recipe.task, Embedder):
        return "embed", "rerank"
    return ("rerank",) if len(recipe.labels) == 1 else ()


def _raise_any_error(runs: Sequence[Run]) -> None:
    if error := next((run.error for run in runs if run.error), None):
        raise RuntimeError(error)


def _for_text(keywords: dict[str, Any]) -> Options:
    options = Options.model_validate(keywords)
    if options.n > 1 or options.prompt_logprobs is not None:
        param = "n" if options.n > 1 else "prompt_logprobs"
        raise RequestError(f"this call gives only one text: use generate for {param}", param)
    return options
