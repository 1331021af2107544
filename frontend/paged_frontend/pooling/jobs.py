"""Turns texts and pairs into pooling jobs, tokenized as in training. One that is too long is refused by its place."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Limits, PoolingParams, PromptTooLong, RequestError, Sampling
from paged_inference_engine.families.rerankers import TURN_END, TURN_START
from paged_inference_engine.files.task import Embedder

from ..generations.choice import Job
from ..jobs.long_text import encode_each
from ..jobs.maker import MAX_PROMPT_TOKENS, MAX_TOKENIZED
from ..threads.cancellation import check_cancelled
from .inputs import Input, Side, truncated
from .recipe import Recipe
from .templates import Wording, load_wordings

CHARACTERS_PER_TOKEN = 4  # in ordinary text


@dataclass(frozen=True, slots=True, kw_only=True)
class InputOptions:
    """Says how a request wants its texts turned into tokens, whatever its API calls each option."""

    param: str  # the field that lists the texts, for errors
    query_param: str = "query"  # likewise for the first texts of pairs
    prompt: str = ""
    truncate_to: int | None = None  # -1 is all that the model takes
    truncation_side: Side = "right"
    most_in_query: int | None = None  # tokens
    most_in_text: int | None = None
    add_special_tokens: bool = True
    variables: dict[str, Any] = field(default_factory=dict)  # for a template
    cache_salt: str = ""

    @property
    def may_truncate(self) -> bool:
        return bool(self.truncate_to or self.most_in_text)


class PoolingMaker:
    def __init__(
        self,
        folder: Path,
        recipe: Recipe,
        tokenizer: Tokenizer,
        chat_template: str | Path | None,
        limits: Callable[[], Limits],
        most_tokens: int | None = MAX_PROMPT_TOKENS,
    ) -> None:
        """`most_tokens` bounds all the inputs of one call together."""
        self.recipe = recipe
        self._most_tokens = most_tokens
        self._tokenizer = tokenizer
        self._limits = limits
        self._wordings = load_wordings(folder, recipe, tokenizer, chat_template)
        self._ids = list(range(tokenizer.vocab_size))  # Prompts share these objects, and take a fifth of the memory.

    @property
    def longest(self) -> int:
        """Returns the most tokens that one input may have."""
        context = self._limits().context
        return min(self.recipe.tokenizing.longest or context, context)

    def prompt(self, given: str | None, name: str | None, usual: Sequence[str] = ()) -> str:
        """Returns the prompt that a request gave or named, or else one with a `usual` name, or else the default."""
        prompts = self.recipe.prompts
        if name is not None and name not in prompts:
            known = f"it has {', '.join(map(repr, prompts))}" if prompts else "it has none"
            raise RequestError(f"the model has no prompt named {name[:200]!r}: {known}", "prompt_name")
        if given is not None and name is not None:
            raise RequestError("give either instruction or prompt_name", "instruction")
        if given is not None:
            return given
        named = (prompts[each] for each in (name, *usual) if each in prompts)
        return next(named, self.recipe.default_prompt)

    def for_texts(self, texts: Sequence[str] | Sequence[list[int]], options: InputOptions) -> list[Job]:
        """Returns a job for each text. Token ids are taken as they are."""
        strings = [text for text in texts if isinstance(text, str)]
        if not strings:
            return self._jobs((Input(last=ids) for ids in texts if isinstance(ids, list)), options)
        if wording := self._wordings.for_texts:
            return self._jobs(self._worded(wording, [(None, text) for text in strings], options), options)

        self._check_repeated(len(options.prompt) * (len(strings) - 1), options)
        opening, ending = self.recipe.tokenizing.text_frame(self._tokenizer) if options.add_special_tokens else ([], [])
        encoded = self._encode((options.prompt + text for text in strings), options)
        inputs = (
            Input(opening=opening, last=truncated(tokens, options.most_in_text), ending=ending) for tokens in encoded
        )
        skipped = 0
        if options.prompt and isinstance(self.recipe.task, Embedder) and not self.recipe.task.includes_prompt:
            skipped = len(opening) + len(self._encode_one(options.prompt, options))
        return self._jobs(inputs, options, lambda _: PoolingParams(skipped=skipped))

    def for_pairs(self, pairs: Sequence[tuple[str, str]], options: InputOptions) -> list[Job]:
        """Returns a job for each query with its document."""
        if wording := self._wordings.for_pairs:
            return self._jobs(self._worded(wording, pairs, options), options)

        self._check_repeated(len(options.prompt) * (len(_queries_of(pairs)) - 1), options)
        frame = self.recipe.tokenizing.pair_frame(self._tokenizer)
        marks_second = frame.marks_second and self.recipe.reads_token_types

        @lru_cache(maxsize=1)  # Either all the pairs have one query, or each has its own.
        def query_tokens(query: str) -> list[int]:
            return truncated(self._encode_one(options.prompt + query, options), options.most_in_query)

        def params_of(pair: Input) -> PoolingParams:
            return PoolingParams(second_text=pair.last_starts_at if marks_second else None)

        documents = self._encode((document for _, document in pairs), options)
        inputs = (
            Input(
                opening=frame.opening,
                first=query_tokens(query),
                between=frame.between,
                last=truncated(document, options.most_in_text),
                ending=frame.ending,
            )
            for (query, _), document in zip(pairs, documents, strict=True)
        )
        return self._jobs(inputs, options, params_of)

    def _worded(
        self, wording: Wording, pairs: Sequence[tuple[str | None, str]], options: InputOptions
    ) -> Iterator[Input]:
        """Tokenizes each input whole, as in training, and then finds its text by the lengths of what is around it."""

        @lru_cache(maxsize=1)
        def shortened(query: str | None) -> str | None:
            if query is None or options.most_in_query is None or _is_worded(query):
                return query
            return self._tokenizer.decode(truncated(self._encode_one(query, options), options.most_in_query))

        @lru_cache(maxsize=1)
        def around(query: str | None) -> tuple[str, str]:
            return wording.around(options.prompt, shortened(query), options.variables)

        @lru_cache(maxsize=2)  # One entry is for what comes before the text, and one for what comes after.
        def length(text: str) -> int:
            return len(self._encode_one(text, options))

        def whole(query: str | None, text: str) -> str:
            if _is_worded(query):
                return f"{query}{text}"
            return wording.render(options.prompt, shortened(query), text, options.variables)

        repeated = len(options.prompt) + len(json.dumps(options.variables, ensure_ascii=False, default=str))
        if len(queries := _queries_of(pairs)) == 1:
            repeated += len(shortened(queries[0]) or "")
        self._check_repeated(repeated * (len(pairs) - 1), options)

        encoded = self._encode((whole(query, text) for query, text in pairs), options)
        for (query, text), tokens in zip(pairs, encoded, strict=True):
            before, after = (str(query), _from_last_turn_end(text)) if _is_worded(query) else around(query)
            start = length(before.rstrip(" "))  # A space goes with the word after it.
            end = max(len(tokens) - length(after), start)
            own_tokens = truncated(tokens[start:end], options.most_in_text)
            yield Input(opening=tokens[:start], last=own_tokens, ending=tokens[end:])

    def _check_repeated(self, characters: int, options: InputOptions) -> None:
        """Bounds the text that is sent once and tokenized for each input, since truncation hides it from the total."""
        if self._most_tokens and characters > (most := CHARACTERS_PER_TOKEN * self._most_tokens):
            problem = f"the instruction or query is read again for each input, which makes {characters} characters"
            raise RequestError(f"{problem}, and the limit is {most}: shorten it, or send fewer inputs", options.param)

    def _jobs(
        self,
        inputs: Iterable[Input],
        options: InputOptions,
        params_of: Callable[[Input], PoolingParams] = lambda _: PoolingParams(),
    ) -> list[Job]:
        sampling = Sampling(max_tokens=0, cache_salt=options.cache_salt)
        limits = self._limits()
        most = self.longest if options.truncate_to in (None, -1) else min(options.truncate_to, self.longest)
        jobs: list[Job] = []
        total = 0
        try:
            for each in inputs:
                check_cancelled()
                fitted = _fitted(each, most, options)
                tokens = fitted.tokens
                pooling = params_of(fitted)
                limits.check(tokens, sampling)
                pooling.check(len(tokens))
                self._check_positions(tokens)
                total += len(tokens)
                if self._most_tokens and total > self._most_tokens:
                    raise RequestError(f"the inputs so far come to more than {self._most_tokens} tokens", "prompt")
                shared = [self._ids[token] if token < len(self._ids) else token for token in tokens]
                jobs.append(Job(shared, sampling, pooling=pooling))
        except RequestError as error:
            raise _placed(error, options.param, len(jobs)) from None
        return jobs

    def _check_positions(self, tokens: list[int]) -> None:
        padding = self.recipe.positionless_token
        if padding is not None and padding in tokens:
            spelling = self._tokenizer.special_tokens.get("pad_token", "<pad>")
            problem = f"the padding token {spelling} (id {padding}) is not supported inside this model's input"
            raise RequestError(f"{problem}: remove it", "prompt")

    def _encode(self, texts: Iterable[str], options: InputOptions) -> Iterator[list[int]]:
        may_be_long = options.may_truncate or options.most_in_query
        most = max(self.longest, MAX_TOKENIZED) if may_be_long else self.longest
        if self.recipe.tokenizing.lowercases:
            texts = map(str.lower, texts)
        return encode_each(self._tokenizer, texts, most)

    def _encode_one(self, text: str, options: InputOptions) -> list[int]:
        return next(self._encode([text], options))


def _queries_of(pairs: Sequence[tuple[str | None, str]]) -> list[str | None]:
    """Returns the queries, without any that repeats the one before it."""
    return [query for query, _ in groupby(query for query, _ in pairs)]


def _is_worded(query: str | None) -> bool:
    """vLLM joins a pair with nothing between, so its clients write a reranker's wording into the texts themselves."""
    return query is not None and query.startswith(TURN_START)


def _from_last_turn_end(text: str) -> str:
    return text[text.rindex(TURN_END) :] if TURN_END in text else ""


def _fitted(whole: Input, most: int, options: InputOptions) -> Input:
    if whole.length <= most:
        return whole
    if not options.may_truncate:
        remedy = "shorten it, or set truncate_prompt_tokens"
        raise PromptTooLong(f"{whole.length} tokens, but the model takes {most}: {remedy}")
    if whole.fixed_length >= most:
        raise PromptTooLong(f"the {whole.fixed_length} tokens that cannot be cut leave no room in {most}")
    return whole.truncated_to(most, options.truncation_side)


def _placed(error: RequestError, param: str, index: int) -> RequestError:
    """Adds the input's place to an error. The class stays, so that clients still know a prompt that is too long."""
    if error.param in ("prompt", "pooling"):
        error.args = (f"{param}[{index}]: {error}",)
        error.param = f"{param}.{index}"
    return error
