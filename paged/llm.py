"""The engine in your own process, speaking text: no server and no socket."""

from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar, cast, overload

from paged_common.settings.images import ImageSettings
from paged_common.sources.adapters import Adapter, check_bases, fetch_adapters, parse_adapters
from paged_common.sources.model_files import Variant
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.prompting.prompt import Prompter
from paged_frontend.chat.template import Message
from paged_frontend.generations.generation import Unavailable
from paged_frontend.images.reader import ImageReader
from paged_frontend.jobs.maker import JobMaker
from paged_frontend.jobs.sampling_policy import SamplingPolicy
from paged_frontend.pooling.jobs import PoolingMaker
from paged_frontend.pooling.recipe import read_recipe
from paged_frontend.pooling.values import best_first
from paged_frontend.pooling.work import Work
from paged_inference_engine import EngineConfig, RequestError, Sampling, SetupError
from paged_inference_engine.api import LogprobsMode
from paged_inference_engine.files.decision_head import find_head
from paged_inference_engine.files.task import Embedder
from paged_worker.loading import ModelLoader
from paged_worker.weight_files import WeightFiles

from .library.images import with_images_read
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
    naming_item,
)
from .library.keywords import refuse_unknown
from .library.prompts import PreparedPrompt
from .library.results import Ranked, Result
from .library.running import LocalChoice, LocalWorker
from .library.upkeep import Level, LocalUpkeep, Tag
from .progress import progress_bar

TEXT_MAX_TOKENS = 256  # A bare prompt may never lead to an end token. /generate has the same default.

T = TypeVar("T")
Prompt = str | list[int] | list[Message]
PerPrompt = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class LLM:
    """A loaded model, for use from one thread. `settings` are the worker's, such as `dtype`, and those for images.

    Each method takes the fields of a chat completion as keywords, with `logprobs` as a count. None means the default.
    `model` picks one of `lora_modules`, which are sources by name, or the values of that flag.
    `seed` seeds the prompts that bring no seed of their own, so the same calls in the same order repeat a run.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        *,
        revision: str | None = None,
        tokenizer: str | Path | None = None,
        tokenizer_revision: str | None = None,
        seed: int | None = None,
        logprobs_mode: LogprobsMode = "raw_logprobs",
        chat_template: str | Path | None = None,
        lora_modules: Mapping[str, str | Path] | Sequence[str] = (),
        hf_overrides: dict[str, Any] | None = None,
        draft: str | Path | None = None,
        **settings: Any,
    ):
        refuse_unknown(settings)
        checked = Sampling(seed=seed, logprobs_mode=logprobs_mode)
        if "tp" in settings:
            settings["tensor_parallel_size"] = settings.pop("tp")
        for_images = {name: settings.pop(name) for name in ImageSettings.model_fields if name in settings}
        image_settings = ImageSettings(**for_images)
        if not image_settings.most_images():
            settings["language_model_only"] = True
        config = EngineConfig(**settings)
        variant = Variant(
            revision=revision,
            tokenizer=str(tokenizer) if tokenizer else None,
            tokenizer_revision=tokenizer_revision,
            config_overrides=hf_overrides,
        )
        loader = ModelLoader(
            str(model) if model else None,
            variant=variant,
            adapters=_adapters_in(lora_modules),
            config=config,
            draft=str(draft) if draft else None,
        )
        # Whatever the small files can rule out comes before the weights.
        folder = loader.folder
        if find_head(folder):
            remedy = "send /v1/systemone requests to `paged serve` or `paged run-batch`"
            raise SetupError(f"{loader.name} is a Clef decision model, which writes no text: {remedy}")
        loaded_tokenizer = Tokenizer(folder)
        recipe = read_recipe(folder)
        self._recipe = recipe
        self._prompter = None if recipe else Prompter.load(folder, loaded_tokenizer, chat_template)
        self._pooling_maker = (
            PoolingMaker(folder, recipe, loaded_tokenizer, chat_template, lambda: limits, most_tokens=None)
            if recipe
            else None
        )
        policy = SamplingPolicy(folder, seed=checked.seed, logprobs_mode=checked.logprobs_mode)
        self._image_reader = ImageReader(folder, image_settings)

        loader.fetch_weights()
        files = WeightFiles.at(loader.folder)
        self.engine = loader.load()
        self._upkeep = LocalUpkeep(self.engine, files, variant)
        self._model_name = loader.name
        limits = self.engine.info.limits
        self._jobs = JobMaker(loaded_tokenizer, self._prompter, policy.settle, lambda: limits)
        self._worker = LocalWorker(self.engine, loader.folder, loaded_tokenizer)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], sampling: PerPrompt = None, *, raw: bool = False, **shared: Any
    ) -> list[Result]:
        """Returns a record for each prompt: a text, a conversation or token ids. A lone prompt gives a list of one.

        `sampling` is a dict of keywords, or one for each prompt, which add to the `shared` ones or replace them.
        """
        listed = not is_one_prompt(prompts)
        items: list[Any] = list(prompts) if listed else [prompts]
        given: Any = {} if sampling is None else sampling
        owns = list(given) if is_batch(given) else [given] * len(items)
        if len(owns) != len(items) or not all(isinstance(own, Mapping) for own in owns):
            raise RequestError(f"sampling must be a dict, or one for each of the {len(items)} prompts", "sampling")
        prepared = []
        for index, (prompt, own) in enumerate(zip(items, owns, strict=True)):
            with naming_item("prompts", index if listed else None):
                prepared.append(self._prepare(checked_prompt(prompt), Options.model_validate({**shared, **own}), raw))
        self._finish([each.choices for each in prepared])
        return [each.result() for each in prepared]

    @overload
    def generate_text(self, prompt: str, *, raw: bool = False, **sampling: Any) -> str: ...
    @overload
    def generate_text(self, prompt: list[str], *, raw: bool = False, **sampling: Any) -> list[str]: ...
    def generate_text(self, prompt: str | list[str], *, raw: bool = False, **sampling: Any) -> str | list[str]:
        """Answers a prompt, or a list of them as one batch. `raw` continues the text, with no chat template."""
        listed = is_batch(prompt)
        options = _for_text(sampling)
        prepared = []
        for index, text in enumerate(prompt if listed else [prompt]):
            with naming_item("prompt", index if listed else None):
                prepared.append(self._prepare(checked_text(text), options, raw))
        texts = self._texts(prepared)
        return texts if listed else texts[0]

    @overload
    def chat(self, messages: list[Message], **sampling: Any) -> str: ...
    @overload
    def chat(self, messages: list[list[Message]], **sampling: Any) -> list[str]: ...
    def chat(self, messages: list[Any], **sampling: Any) -> str | list[str]:
        """Returns the assistant's next message in a conversation, or in each of a list of them."""
        listed = isinstance(messages, list | tuple) and all(map(is_batch, messages))
        options = _for_text(sampling)
        prepared = []
        for index, conversation in enumerate(messages if listed else [messages]):
            with naming_item("messages", index if listed else None):
                prepared.append(self._prepare_chat(checked_messages(conversation), options))
        texts = self._texts(prepared)
        return texts if listed else texts[0]

    def stream(self, prompt: str | list[Message], *, raw: bool = False, **sampling: Any) -> Generator[str, None, None]:
        """Yields what `generate_text` or `chat` would give, piece by piece. Leaving the loop cancels the rest."""
        options = _for_text(sampling)
        if isinstance(prompt, str):
            (local,) = self._prepare(checked_text(prompt), options, raw).choices
        else:
            (local,) = self._prepare_chat(checked_messages(prompt), options).choices
        with self._worker.submitted([local]):
            while True:
                ended = local.done  # This is read first, since another call may end it while we yield.
                if piece := local.choice.read()[-1].text:
                    yield piece
                elif ended:
                    break
                else:
                    self._worker.step()
        _raise_any_error([local])

    @overload
    def embed(self, texts: str, **options: Any) -> list[float]: ...
    @overload
    def embed(self, texts: Iterable[str], **options: Any) -> list[list[float]]: ...
    def embed(self, texts: str | Iterable[str], **options: Any) -> list[float] | list[list[float]]:
        """Returns a text's vector, or a list of them as one batch. `options` are the fields of /v1/embeddings."""
        maker = self._maker_for("embed")
        fields = EmbeddingOptions.model_validate(options)
        vectors = list(self._run_pooling(fields.embed(maker, checked_texts(texts, "texts"), "texts"), fields.model))
        return vectors if is_batch(texts) else vectors[0]

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> list[Ranked]:
        """Returns the documents, best first. `options` are the fields of /v1/rerank, such as `top_n`."""
        maker = self._maker_for("rerank")
        fields = RerankOptions.model_validate(options)
        texts = checked_texts(documents, "documents")
        scores = self._run_pooling(fields.score(maker, [checked_text(query, "query")], texts), fields.model)
        return [Ranked(index=i, score=scores[i], document=texts[i]) for i in best_first(scores, fields.top_n)]

    def reset_prefix_cache(self) -> bool:
        """Keeps later calls from finding anything that earlier ones have cached. Open streams carry on.

        It cannot fail, so it always returns True, which is how vLLM reports success.
        """
        self._worker.reset_prefix_cache()
        return True

    def update_weights_from_disk(self, model_path: str | Path) -> None:
        """Swaps in another checkpoint of the model, and drops the prefix cache. A bad one changes nothing.

        Open streams first run to their end on the old weights, and can still be read afterwards.
        """
        self._worker.finish_open()
        self._upkeep.update(str(model_path))

    def sleep(self, level: Level = 1) -> None:
        """Frees the GPU's memory until `wake_up`. Level 1 keeps the weights in host memory, and 2 reads them again.

        On a GPU it needs `enable_sleep_mode=True`. Open streams first run to their end.
        """
        self._worker.finish_open()
        self._upkeep.sleep(level)

    def wake_up(self, tags: Collection[Tag] | None = None) -> None:
        """Takes back the memory for "weights", for "kv_cache", or by default for both."""
        self._upkeep.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._upkeep.is_asleep

    def load_lora_adapter(self, lora_name: str, lora_path: str | Path, *, base_model_name: str = "") -> None:
        """Lets `model=lora_name` pick this adapter. It needs `max_lora_rank`, and a bad adapter changes nothing.

        If the name is in use, open streams finish on its old content. `base_model_name` overrules the adapter's config.
        """
        adapters = parse_adapters([{"name": lora_name, "path": str(lora_path), "base_model_name": base_model_name}])
        folders = fetch_adapters(adapters, weights=True)
        check_bases(adapters, folders, self._model_name, remedy=f"add base_model_name={self._model_name!r}")
        self._worker.adapters[lora_name] = self.engine.read_adapter(lora_name, folders[lora_name])

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Takes an adapter's name away. Open streams finish with it."""
        if self._worker.adapters.pop(lora_name, None) is None:
            raise RequestError(f"no adapter is named {lora_name!r}", "lora_name")

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _calls(self) -> tuple[str, ...]:
        """Names what this model can do. The engine knows its task, and the recipe knows what it pools for."""
        if self.engine.info.task == "generate":
            return ("generate",)
        assert self._recipe
        if isinstance(self._recipe.task, Embedder):
            return ("embed", "rerank")
        return ("rerank",) if len(self._recipe.labels) == 1 else ()

    def _check_can(self, call: str) -> None:
        self._upkeep.check_awake()
        calls = self._calls()
        if call not in calls:
            remedy = " or ".join(calls) or "/classify, with `paged serve` or `paged run-batch`"
            raise RequestError(f"this model cannot {call}: use {remedy}", "model")

    def _maker_for(self, call: str) -> PoolingMaker:
        self._check_can(call)
        assert self._pooling_maker
        return self._pooling_maker

    def _run_pooling(self, work: Work[T], adapter: str | None) -> T:
        choices = self._worker.prepare(work.jobs, adapter)
        self._finish([[local] for local in choices], "Reading")
        _raise_any_error(choices)
        try:
            return work.finish([local.choice.pooled for local in choices])
        except Unavailable as error:
            raise RuntimeError(str(error)) from None

    def _prepare(self, prompt: Prompt, options: Options, raw: bool) -> PreparedPrompt:
        self._check_can("generate")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return self._prepare_chat(cast(list[Message], prompt), options)
        if options.max_tokens is None:
            options = options.model_copy(update={"max_tokens": TEXT_MAX_TOKENS})
        if isinstance(prompt, str) and self._prompter and not raw:
            return self._prepare_chat([{"role": "user", "content": prompt}], options)
        if options.tools:
            raise RequestError("tools need a chat template, so they cannot go with a raw prompt", "tools")
        jobs = self._jobs.for_texts([cast(str | list[int], prompt)], options.all_controls(), options.output())
        return PreparedPrompt(options, self._worker.prepare(jobs, options.model), syntax=None)

    def _prepare_chat(self, messages: list[Message], options: Options) -> PreparedPrompt:
        self._check_can("generate")
        if not self._prompter:
            raise RequestError("this model has no chat template: pass chat_template, or use generate_text", "messages")
        chat = options.chat(messages)
        if chat.image_sources:
            chat = with_images_read(chat, self._image_reader, has_tower=self.engine.info.images is not None)
        jobs, syntax = self._jobs.for_chat(chat, options.all_controls())
        return PreparedPrompt(options, self._worker.prepare(jobs, options.model), syntax)

    def _finish(self, by_prompt: Sequence[list[LocalChoice]], doing: str = "Generating") -> None:
        """Steps the engine until all of these choices are done. The progress bar counts prompts."""
        everything = [local for choices in by_prompt for local in choices]
        with self._worker.submitted(everything), progress_bar(hidden=len(by_prompt) < 2) as bar:
            for choices in bar.track(by_prompt, description=doing):
                while not all(local.done for local in choices):
                    self._worker.step()

    def _texts(self, prepared: Sequence[PreparedPrompt]) -> list[str]:
        self._finish([each.choices for each in prepared])
        choices = [each.choices[0] for each in prepared]
        _raise_any_error(choices)
        return [local.choice.read()[-1].text for local in choices]


def _adapters_in(given: Mapping[str, str | Path] | Sequence[str]) -> list[Adapter]:
    if isinstance(given, Mapping):
        return parse_adapters({"name": name, "path": str(source)} for name, source in given.items())
    return parse_adapters(given if is_batch(given) else [given])


def _raise_any_error(choices: Sequence[LocalChoice]) -> None:
    for local in choices:
        if local.error:
            raise RuntimeError(local.error)


def _for_text(keywords: dict[str, Any]) -> Options:
    options = Options.model_validate(keywords)
    if options.n > 1 or options.prompt_logprobs is not None:
        param = "n" if options.n > 1 else "prompt_logprobs"
        raise RequestError(f"this call gives only one text: use generate for {param}", param)
    return options
