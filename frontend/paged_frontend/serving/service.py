"""Gives routes one served model: texts and chats go in, and generations come out. Slow work runs in threads."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Self, TypeVar

from starlette.requests import Request

from paged_common.settings import FrontendSettings
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Limits, RequestError
from paged_inference_engine.files.decision_head import find_head

from ..chat.form import Chat, OutputFormat
from ..chat.images import ChatImages, ImageSource
from ..chat.prompting.prompt import Prompter
from ..generations.choice import Job
from ..generations.generation import Generation, Terms, Unavailable
from ..generations.reply import Syntax
from ..http.exchange import exchange_of
from ..images.reader import ImageReader
from ..jobs.maker import MAX_TOKENIZED, Controls, JobMaker
from ..jobs.sampling_policy import SamplingPolicy
from ..pooling.jobs import PoolingMaker
from ..pooling.recipe import read_recipe
from ..pooling.values import Values
from ..pooling.work import Work
from ..telemetry.registry import Registry
from ..tenants.quotas import Quotas
from ..threads.cancellation import in_thread
from ..workers.pool import Pool

T = TypeVar("T")

GRAMMAR_THREADS = 8


class Service:
    def __init__(self, settings: FrontendSettings, model_dir: Path, *, registry: Registry, quotas: Quotas) -> None:
        self.names = settings.model_names
        self.name = self.names[0]  # replies carry this one
        self.is_named_by_location = _is_named_by_location(settings)
        self.adapter: str | None = None
        self._max_logprobs = settings.max_logprobs
        self.names_tokens_by_id = settings.return_tokens_as_token_ids  # in logprobs, unless a request says otherwise
        self.started = datetime.now(UTC)
        self.tokenizer = Tokenizer(model_dir)
        self.recipe = read_recipe(model_dir)
        self.has_decision_head = self.recipe is None and find_head(model_dir) is not None
        self.prompter: Prompter | None = None
        self._pooling_maker: PoolingMaker | None = None
        template = settings.chat_template
        variables = settings.default_chat_template_kwargs
        if self.recipe:
            recipe = replace(self.recipe, template_variables=self.recipe.template_variables | (variables or {}))
            self._pooling_maker = PoolingMaker(model_dir, recipe, self.tokenizer, template, lambda: self.pool.limits)
        else:
            self.prompter = Prompter.load(model_dir, self.tokenizer, template, variables)
        self._language_model_only = settings.language_model_only
        self._image_reader = ImageReader(model_dir, settings)
        self.pool = Pool(settings, model_dir, self.tokenizer, registry=registry, quotas=quotas)
        policy = SamplingPolicy(
            model_dir,
            seed=settings.seed,
            logprobs_mode=settings.logprobs_mode,
            generation_config=settings.generation_config,
            overrides=settings.override_generation_config,
        )
        self.jobs = JobMaker(self.tokenizer, self.prompter, settle=policy.settle, limits=lambda: self.pool.limits)
        # Requests with grammars have threads of their own, so that the others never wait for them.
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammar")

    @property
    def limits(self) -> Limits | None:
        """The limits as clients are told them, or None until a worker has reported.

        Their `max_model_len` is what a request can really use, which is less than the model's if the KV pool is small.
        """
        try:
            limits = self.pool.limits
        except Unavailable:
            return None
        longest = self._pooling_maker.longest if self._pooling_maker else limits.context
        return replace(limits, max_model_len=longest)

    @property
    def takes_images(self) -> bool:
        return self._image_reader.takes_images and self._may_have_tower()

    @property
    def adapters(self) -> list[str]:
        return [name for name in self.pool.adapters.names if name not in self.names]

    def with_adapter(self, adapter: str) -> Self:
        """Returns a view of the service that answers with one of its adapters."""
        view = copy.copy(self)
        view.name = adapter
        view.adapter = adapter
        return view

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        """Tokenizes a prompt so that it can be counted. It may therefore be longer than the context."""
        most = max(MAX_TOKENIZED, self.limits.context if self.limits else 0)
        if isinstance(prompt, str):
            return await in_thread(self.jobs.encode, prompt, add_special_tokens is not False, most)
        return await in_thread(self.jobs.encode_chat, await self._with_images(prompt), bool(add_special_tokens), most)

    async def complete(
        self,
        request: Request,
        prompts: Sequence[str | list[int]],
        controls: Controls,
        output: OutputFormat | None = None,
    ) -> tuple[Generation, list[list[int]]]:
        """Continues each prompt `controls.n` times. Also returns the prompts as tokens."""
        self._check_logprobs(controls, param="logprobs")
        executor = self._grammar_threads if output else None
        jobs = await in_thread(self.jobs.for_texts, prompts, controls, output, executor=executor)
        generation = await self.start(request, jobs, controls.terms)
        return generation, [job.tokens for job in jobs[:: controls.n]]

    async def converse(self, request: Request, chat: Chat, controls: Controls) -> tuple[Generation, Syntax, list[int]]:
        """Answers a chat `controls.n` times. Also returns how to read the replies, and the prompt as tokens."""
        self._check_logprobs(controls, param="top_logprobs")
        chat = await self._with_images(chat)
        executor = self._grammar_threads if chat.needs_grammar else None
        jobs, syntax = await in_thread(self.jobs.for_chat, chat, controls, executor=executor)
        generation = await self.start(request, jobs, controls.terms)
        return generation, syntax, jobs[0].tokens

    async def run_pooling(
        self, request: Request, plan: Callable[[PoolingMaker], Work[T]], terms: Terms
    ) -> tuple[T, int]:
        """Does the work that `plan` gives. Also returns the number of tokens read."""
        assert self._pooling_maker
        work = await in_thread(plan, self._pooling_maker)
        generation = await self.start(request, work.jobs, terms)
        await generation.collect()
        rows: list[Values] = [choice.pooled for choice in generation.choices]
        return await in_thread(work.finish, rows), work.tokens

    async def start(self, request: Request, jobs: list[Job], terms: Terms) -> Generation:
        """Every route's jobs reach the pool through here, and so get the adapter and the caller's terms.

        The generation ends with the request's task, which the gate cancels when the client hangs up.
        """
        exchange = exchange_of(request)
        tenant = exchange.caller.tenant
        terms = replace(
            terms,
            priority=max(terms.priority, tenant.min_priority) if tenant else terms.priority,
            adapter=self.adapter,
            tenant=tenant,
            cache_scope=exchange.caller.cache_scope,
        )
        return await self.pool.start(exchange.request_id, jobs, terms, on_admitted=exchange.note_admitted)

    async def read_images(self, sources: dict[str, ImageSource]) -> ChatImages:
        """Reads images that belong to no chat."""
        return await self._image_reader.read_sources(sources, has_tower=self._may_have_tower())

    async def _with_images(self, chat: Chat) -> Chat:
        if not chat.image_sources:
            return chat
        return await self._image_reader.read(chat, has_tower=self._may_have_tower())

    def _may_have_tower(self) -> bool:
        """Says whether the workers have a vision tower. It is assumed until one reports, so tokens can be counted."""
        if self._language_model_only:
            return False
        try:
            return self.pool.info.images is not None
        except Unavailable:
            return True

    def _check_logprobs(self, controls: Controls, param: str) -> None:
        """Holds a request to --max-logprobs. `param` is its API's name for the number of a reply's alternatives."""
        asked = {param: controls.sampling.get("logprobs"), "prompt_logprobs": controls.prompt_logprobs}
        for name, count in asked.items():
            if count and count > self._max_logprobs:
                raise RequestError(f"{name} is above the server's --max-logprobs of {self._max_logprobs}", name)


def _is_named_by_location(settings: FrontendSettings) -> bool:
    """Says whether the model's name only tells in which folder or bucket it is kept."""
    name = settings.model_names[0]
    return not settings.served_model_name and ("://" in name or Path(name).expanduser().exists())
