"""The served model as routes see it: text and chats in, generations out. Slow work runs off the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request

from paged_common.chat.calls import Calling
from paged_common.chat.form import Chat, OutputFormat
from paged_common.chat.prompt import Prompt, Prompter
from paged_common.detokenizer import Decoding
from paged_common.settings import FrontendSettings
from paged_common.tokenizer import Tokenizer
from paged_inference_engine.api import Limits, RequestError, Sampling

from .chat.grammar import chat_grammar, may_think, output_grammar
from .chat.reply import Syntax
from .choice import Job
from .generation import MAX_HELD_VALUES, Generation, Terms, Unavailable
from .http.errors import ApiError
from .long_text import check_written_size, encode_within
from .sampling_policy import SamplingPolicy
from .workers.pool import Pool

MAX_TOKENIZED = 2**18  # tokens that /tokenize and count_tokens will count, if the context is shorter
MAX_PROMPT_TOKENS = 2**22  # in one request, counted once for each choice
MAX_PROMPT_LOGPROBS = 2**21  # in one request, alternatives included. All are held in memory


@dataclass(frozen=True, slots=True)
class Controls:
    """What a request says about its replies, whatever its API calls it."""

    sampling: dict[str, Any]  # only the fields that it set
    stop: Sequence[str] = ()
    skip_special_tokens: bool = True
    n: int = 1
    terms: Terms = field(default_factory=Terms)


class Service:
    def __init__(self, settings: FrontendSettings, model_dir: Path) -> None:
        self.names = settings.model_names
        self.name = self.names[0]
        self.started = datetime.now(UTC)
        self.tokenizer = Tokenizer(model_dir)
        variables = settings.default_chat_template_kwargs
        self.prompter = Prompter.load(model_dir, self.tokenizer, settings.chat_template, variables)
        self.pool = Pool(settings, model_dir, self.tokenizer)
        self._ids = list(range(self.tokenizer.vocab_size))  # prompts share these, at a fifth of the memory
        self._sampling = SamplingPolicy(settings, model_dir)
        self._compilers = ThreadPoolExecutor(8, "grammar")  # their own threads, so that tokenizing never waits for them

    @property
    def limits(self) -> Limits | None:
        """None until a worker has told them."""
        try:
            return self.pool.limits
        except Unavailable:
            return None

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"the model {name[:200]!r} is not served here: use {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def encode(self, text: str, add_special_tokens: bool = True, most: int = 0) -> list[int]:
        """Blocks, so call it in a thread. Text far beyond `most` tokens (the context) is refused after a few slices."""
        tokens = encode_within(self.tokenizer, text, add_special_tokens, most or self.pool.limits.context)
        return [self._ids[token] if token < len(self._ids) else token for token in tokens]

    def prompt(self, chat: Chat) -> Prompt:
        """Blocks too."""
        if not self.prompter:
            raise RequestError("this model has no chat template: use /v1/completions, or --chat-template", "messages")
        check_written_size([*chat.messages, *(tool.shown for tool in chat.tools), chat.variables])
        return self.prompter.prompt(chat)

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """For counting, so the prompt may be longer than the context."""
        most = max(MAX_TOKENIZED, self.limits.context if self.limits else 0)
        if isinstance(prompt, Chat):
            prompt, add_special_tokens = (await asyncio.to_thread(self.prompt, prompt)).text, False
        return await asyncio.to_thread(self.encode, prompt, add_special_tokens, most)

    async def complete(
        self,
        request: Request,
        prompts: Sequence[str | list[int]],
        controls: Controls,
        output: OutputFormat | None = None,
        score_from: int | None = None,
    ) -> tuple[Generation, list[list[int]]]:
        """Continue each prompt `controls.n` times. Also returns the prompts as tokens."""
        tokens = await asyncio.to_thread(self._encode_all, prompts, controls.n)
        grammar = await self._compile(output_grammar, output, self.tokenizer) if output else None
        decoding = Decoding(opens_text=bool(output))  # a format describes a whole text
        jobs = self._jobs(tokens, controls, decoding, grammar, output, exact=bool(output), score_from=score_from)
        return await self.start(request, jobs, controls.terms), tokens

    async def converse(self, request: Request, chat: Chat, controls: Controls) -> tuple[Generation, Syntax, list[int]]:
        """Answer a chat `controls.n` times. Also returns how to read the replies, and the prompt as tokens."""
        tools, added = chat.callable_tools(), self.tokenizer.added_ids
        if chat.output and chat.prefill and chat.messages[-1]["content"]:
            param = chat.output.param
            raise RequestError(f"{param} describes a whole reply, so it cannot continue an assistant message", param)

        def encoded() -> tuple[Prompt, list[int]]:
            prompt = self.prompt(chat)
            return prompt, self._encode_all([prompt.text], controls.n, False)[0]

        prompt, tokens = await asyncio.to_thread(encoded)
        grammar = None
        if chat.is_exact or any(tool.strict for tool in tools):
            grammar = await self._compile(chat_grammar, chat, prompt, self.tokenizer)
        if not may_think(chat, prompt, self.tokenizer):  # what looks like a thought is then the format's own text
            prompt = replace(prompt, place="answer")
        if tools:
            controls = self._stopping_at(prompt.dialect.stop, controls)
        calling = Calling(
            dialect=prompt.dialect,
            tools={tool.name: tool.parameters for tool in tools},
            parallel=chat.parallel,
            enforced=bool(grammar),
            formatted=bool(chat.output),
        )
        syntax = Syntax(calling, prompt.thinking, prompt.place, end_of_thought=added.get(prompt.thinking.end))
        decoding = prompt.decoding(self.tokenizer, calls=bool(tools))
        jobs = self._jobs([tokens], controls, decoding, grammar, chat.output, chat.is_exact)
        return await self.start(request, jobs, controls.terms), syntax, tokens

    async def start(self, request: Request, jobs: list[Job], terms: Terms) -> Generation:
        """The generation ends with the request's task, which the gate cancels when the client hangs up."""
        return await self.pool.start(request.scope["request_id"], jobs, terms)

    def _stopping_at(self, token: str, controls: Controls) -> Controls:
        """If the vocabulary has it as a special token, it ends a reply as the model's own end tokens do."""
        id = self.tokenizer.added_ids.get(token)
        if id not in self.tokenizer.special_ids or controls.sampling.get("ignore_eos"):
            return controls
        stops = {id, *controls.sampling.get("stop_token_ids", ())}
        return replace(controls, sampling=controls.sampling | {"stop_token_ids": tuple(stops)})

    def _encode_all(
        self, prompts: Sequence[str | list[int]], n: int, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """Stops at the first prompt that cannot be served."""
        encoded, total = [], 0
        for prompt in prompts:
            encoded.append(self.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt)
            total += n * len(encoded[-1])
            if len(encoded[-1]) > self.pool.limits.context:
                break  # the pool words this refusal
            if total > MAX_PROMPT_TOKENS:
                raise RequestError(f"the prompts times n come to more than {MAX_PROMPT_TOKENS} tokens", "n")
        return encoded

    async def _compile(self, build: Callable[..., str], *arguments: object) -> str:
        return await asyncio.get_running_loop().run_in_executor(self._compilers, build, *arguments)

    def _jobs(
        self,
        prompts: list[list[int]],
        controls: Controls,
        decoding: Decoding,
        grammar: str | None,
        output: OutputFormat | None,
        exact: bool,
        score_from: int | None = None,
    ) -> list[Job]:
        """`exact`: the whole reply has a format, so one that ends with "stop" must be complete."""
        sampling = self._sampling.settle(controls.sampling)
        if grammar and sampling.min_tokens:
            raise RequestError("min_tokens cannot be kept under an output format or enforced tool calls", "min_tokens")
        if exact and not self.tokenizer.special_ids.issuperset(sampling.stop_token_ids):
            raise RequestError("stop_token_ids would cut the output format short", "stop_token_ids")
        if score_from and sum(map(len, prompts)) * controls.n * (1 + (sampling.logprobs or 0)) > MAX_PROMPT_LOGPROBS:
            raise RequestError(f"echo with logprobs would return more than {MAX_PROMPT_LOGPROBS} values", "logprobs")
        if not controls.terms.streamed:
            sampling = self._holdable(sampling, prompts, controls.n)
        samplings = [sampling] * controls.n
        if sampling.seed is not None:
            seeds = ((sampling.seed + i + 2**63) % 2**64 - 2**63 for i in range(controls.n))
            samplings = [sampling.model_copy(update={"seed": seed}) for seed in seeds]
        job = partial(
            Job,
            stop=tuple(controls.stop),
            stop_finish="length" if exact else "stop",
            skip_special_tokens=controls.skip_special_tokens,
            decoding=decoding,
            grammar=grammar,
            grammar_param=output.param if output else "tools",
            score_from=score_from,
        )
        return [job(tokens, sampling) for tokens in prompts for sampling in samplings]

    def _holdable(self, sampling: Sampling, prompts: list[list[int]], n: int) -> Sampling:
        """A reply that is not streamed is kept until it is whole. With no limit of its own, it gets what fits."""
        values_per_token = 1 if sampling.logprobs is None else 2 + sampling.logprobs
        most = MAX_HELD_VALUES // (len(prompts) * n * values_per_token)
        longest = self.pool.limits.context - min(map(len, prompts))
        if longest <= most or (sampling.max_tokens is not None and sampling.max_tokens <= most):
            return sampling
        if sampling.max_tokens is None and sampling.min_tokens <= most:
            return sampling.model_copy(update={"max_tokens": most})
        problem = f"the reply could hold more than {MAX_HELD_VALUES} tokens and logprobs"
        raise RequestError(f"{problem}: stream it, or set max_tokens to {most} or less", "max_tokens")


def service_for(request: Request, model: str | None = None) -> Service:
    service: Service = request.app.state.service
    service.check_model(model)
    return service
