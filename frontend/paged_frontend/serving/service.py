"""The served model as routes see it: text and chats in, generations out. Slow work runs off the event loop."""

import asyncio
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
from paged_inference_engine.api import Limits

from ..chat.form import Chat, OutputFormat
from ..chat.prompting.prompt import Prompter
from ..generations.choice import Job
from ..generations.generation import Generation, Terms, Unavailable
from ..generations.reply import Syntax
from ..http.errors import ApiError
from ..jobs.maker import MAX_TOKENIZED, Controls, JobMaker
from ..jobs.sampling_policy import SamplingPolicy
from ..pooling.jobs import PoolingMaker
from ..pooling.recipe import read_recipe
from ..pooling.values import Values
from ..pooling.work import Work
from ..workers.pool import Pool

T = TypeVar("T")


class Service:
    def __init__(self, settings: FrontendSettings, model_dir: Path) -> None:
        self.names = settings.model_names
        self.name = self.names[0]  # that replies carry
        self.adapter: str | None = None
        self._named_adapters = [adapter.name for adapter in settings.adapters]
        self.started = datetime.now(UTC)
        self.tokenizer = Tokenizer(model_dir)
        self.recipe = read_recipe(model_dir)
        self.prompter: Prompter | None = None
        self._pooling_maker: PoolingMaker | None = None
        template, variables = settings.chat_template, settings.default_chat_template_kwargs
        if self.recipe:
            recipe = replace(self.recipe, template_variables=self.recipe.template_variables | (variables or {}))
            self._pooling_maker = PoolingMaker(model_dir, recipe, self.tokenizer, template, lambda: self.pool.limits)
        else:
            self.prompter = Prompter.load(model_dir, self.tokenizer, template, variables)
        self.pool = Pool(settings, model_dir, self.tokenizer)
        settle = SamplingPolicy(settings, model_dir).settle
        self.jobs = JobMaker(self.tokenizer, self.prompter, settle=settle, limits=lambda: self.pool.limits)
        self._compilers = ThreadPoolExecutor(8, "grammar")

    @property
    def limits(self) -> Limits | None:
        """None until a worker has told them."""
        try:
            limits = self.pool.limits
        except Unavailable:
            return None
        return replace(limits, max_model_len=self._pooling_maker.longest) if self._pooling_maker else limits

    @property
    def adapters(self) -> list[str]:
        """Those in the settings, and any more that a worker has."""
        return [name for name in dict.fromkeys(self._named_adapters + self.pool.adapters) if name not in self.names]

    def serving(self, model: str | None) -> Self:
        """For an adapter, a view of the same service that answers with it and under its name."""
        if not model or model in self.names:
            return self
        if model not in self.adapters:
            others = ", or an adapter that /v1/models lists" if self.adapters else ""
            message = f"the model {model[:200]!r} is not served here: use {self.name!r}{others}"
            raise ApiError(404, message, "model", "model_not_found")
        view = copy.copy(self)
        view.name = view.adapter = model
        return view

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool | None = None) -> list[int]:
        """For counting, so the prompt may be longer than the context."""
        most = max(MAX_TOKENIZED, self.limits.context if self.limits else 0)
        framed = isinstance(prompt, str) if add_special_tokens is None else add_special_tokens
        text = prompt if isinstance(prompt, str) else (await asyncio.to_thread(self.jobs.prompt, prompt)).text
        return await asyncio.to_thread(self.jobs.encode, text, framed, most)

    async def complete(
        self,
        request: Request,
        prompts: Sequence[str | list[int]],
        controls: Controls,
        output: OutputFormat | None = None,
    ) -> tuple[Generation, list[list[int]]]:
        """Continue each prompt `controls.n` times. Also returns the prompts as tokens."""
        jobs = await self._in_thread(lambda: self.jobs.for_texts(prompts, controls, output), compiles=bool(output))
        return await self.start(request, jobs, controls.terms), [job.tokens for job in jobs[:: controls.n]]

    async def converse(self, request: Request, chat: Chat, controls: Controls) -> tuple[Generation, Syntax, list[int]]:
        """Answer a chat `controls.n` times. Also returns how to read the replies, and the prompt as tokens."""
        jobs, syntax = await self._in_thread(lambda: self.jobs.for_chat(chat, controls), compiles=chat.needs_grammar)
        return await self.start(request, jobs, controls.terms), syntax, jobs[0].tokens

    async def run_pooling(
        self, request: Request, plan: Callable[[PoolingMaker], Work[T]], terms: Terms
    ) -> tuple[T, int]:
        """Do the work that `plan` gives. Also returns the tokens read."""
        assert self._pooling_maker
        work = await asyncio.to_thread(plan, self._pooling_maker)
        generation = await self.start(request, work.jobs, terms)
        await generation.collect()
        rows: list[Values] = [choice.pooled for choice in generation.choices]
        return await asyncio.to_thread(work.finish, rows), work.tokens

    async def start(self, request: Request, jobs: list[Job], terms: Terms) -> Generation:
        """The generation ends with the request's task, which the gate cancels when the client hangs up."""
        terms = replace(terms, adapter=self.adapter) if self.adapter else terms
        return await self.pool.start(request.scope["request_id"], jobs, terms)

    async def _in_thread(self, work: Callable[[], T], compiles: bool) -> T:
        """Requests with grammars have threads of their own, so that the others never wait for them."""
        return await asyncio.get_running_loop().run_in_executor(self._compilers if compiles else None, work)


def service_for(request: Request, model: str | None = None) -> Service:
    service: Service = request.app.state.service
    return service.serving(model)
