"""Texts and pairs as jobs, tokenized as sentence-transformers would. One that is too long is refused by its place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Limits, PoolingParams, PromptTooLong, RequestError, Sampling
from paged_inference_engine.files.task import Embedder

from ..generations.choice import Job
from ..jobs.long_text import encode_each, special_tokens_around
from ..jobs.maker import MAX_PROMPT_TOKENS, MAX_TOKENIZED
from .inputs import Input, Side, kept
from .recipe import Recipe
from .templates import TURN_END, TURN_START, Wording, wordings


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """How a request wants its texts read, whatever its API calls that."""

    param: str  # the field that lists them, for errors
    query_param: str = "query"  # likewise for the first texts of pairs
    prompt: str = ""
    truncate_to: int | None = None  # -1: all that the model takes
    truncation_side: Side = "right"
    most_in_query: int | None = None  # tokens
    most_in_text: int | None = None
    add_special_tokens: bool = True
    variables: dict[str, Any] = field(default_factory=dict)  # for a template
    cache_salt: str = ""

    @property
    def may_cut(self) -> bool:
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
        """`most_tokens` is for all the inputs of one call."""
        self.recipe, self._most_tokens = recipe, most_tokens
        self._tokenizer, self._limits = tokenizer, limits
        self._text_wording, self._pair_wording = wordings(folder, recipe, tokenizer, chat_template)
        self._ids = list(range(tokenizer.vocab_size))  # prompts share these, at a fifth of the memory

    @property
    def longest(self) -> int:
        """The tokens that one input may have."""
        context = self._limits().context
        return min(self.recipe.longest or context, context)

    def prompt(self, given: str | None, name: str | None, usual: Sequence[str] = ()) -> str:
        """The text that a request gave, or the one that it named, or one of the `usual` names, or the default."""
        prompts = self.recipe.prompts
        if name is not None and name not in prompts:
            known = f"it has {', '.join(map(repr, prompts))}" if prompts else "it has none"
            raise RequestError(f"the model has no prompt named {name[:200]!r}: {known}", "prompt_name")
        if given is not None and name is not None:
            raise RequestError("give either instruction or prompt_name", "instruction")
        named = (prompts[each] for each in (name, *usual) if each in prompts)
        return next(named, self.recipe.default_prompt) if given is None else given

    def for_texts(self, texts: Sequence[str] | Sequence[list[int]], reading: Reading) -> list[Job]:
        """Token ids are taken as they are."""
        words = [text for text in texts if isinstance(text, str)]
        if not words:
            return self._jobs((Input(last=ids) for ids in texts if isinstance(ids, list)), reading)
        if self._text_wording:
            return self._jobs(self._worded(self._text_wording, [(None, text) for text in words], reading), reading)
        opening, ending = special_tokens_around(self._tokenizer) if reading.add_special_tokens else ([], [])
        encoded = self._encode((reading.prompt + text for text in words), reading)
        inputs = (Input(opening=opening, last=kept(tokens, reading.most_in_text), ending=ending) for tokens in encoded)
        task, skipped = self.recipe.task, 0
        if reading.prompt and isinstance(task, Embedder) and not task.includes_prompt:
            skipped = len(opening) + len(self._encode_one(reading.prompt, reading))
        return self._jobs(inputs, reading, lambda _: PoolingParams(skipped=skipped))

    def for_pairs(self, pairs: Sequence[tuple[str, str]], reading: Reading) -> list[Job]:
        """A job for each query with its document."""
        if self._pair_wording:
            return self._jobs(self._worded(self._pair_wording, pairs, reading), reading)
        frame = self._tokenizer.pair_frame()
        first = cache(lambda query: kept(self._encode_one(reading.prompt + query, reading), reading.most_in_query))
        documents = self._encode((document for _, document in pairs), reading)
        inputs = (
            Input(
                opening=frame.opening,
                first=first(query),
                between=frame.between,
                last=kept(document, reading.most_in_text),
                ending=frame.ending,
            )
            for (query, _), document in zip(pairs, documents, strict=True)
        )
        is_marked = frame.marks_second and self.recipe.model_type == "bert"
        return self._jobs(
            inputs, reading, lambda pair: PoolingParams(second_text=pair.last_starts_at if is_marked else None)
        )

    def _worded(self, wording: Wording, pairs: Sequence[tuple[str | None, str]], reading: Reading) -> Iterator[Input]:
        """Each is tokenized whole, as in training, and then its text is found by the lengths of what is around it."""
        shortened = cache(lambda query: self._shortened(query, reading))
        length = cache(lambda text: len(self._encode_one(text, reading)))
        around = cache(lambda query: wording.around(reading.prompt, shortened(query), reading.variables))

        def is_worded(query: str | None) -> bool:
            """vLLM joins a pair with nothing between, so its clients write Qwen3-Reranker's wording themselves."""
            return query is not None and query.startswith(TURN_START)

        def whole(query: str | None, text: str) -> str:
            if is_worded(query):
                return f"{query}{text}"
            return wording.render(reading.prompt, shortened(query), text, reading.variables)

        for (query, text), tokens in zip(pairs, self._encode((whole(*pair) for pair in pairs), reading), strict=True):
            before, after = (str(query), _from_last_turn_end(text)) if is_worded(query) else around(query)
            start = length(before.rstrip(" "))  # a space goes with the word after it
            end = max(len(tokens) - length(after), start)
            yield Input(opening=tokens[:start], last=kept(tokens[start:end], reading.most_in_text), ending=tokens[end:])

    def _shortened(self, query: str | None, reading: Reading) -> str | None:
        if query is None or reading.most_in_query is None:
            return query
        return self._tokenizer.decode(kept(self._encode_one(query, reading), reading.most_in_query))

    def _jobs(
        self,
        inputs: Iterable[Input],
        reading: Reading,
        params_of: Callable[[Input], PoolingParams] = lambda _: PoolingParams(),
    ) -> list[Job]:
        sampling, limits = Sampling(max_tokens=0, cache_salt=reading.cache_salt), self._limits()
        most = min(reading.truncate_to, self.longest) if reading.truncate_to not in (None, -1) else self.longest
        jobs: list[Job] = []
        total = 0
        try:
            for each in inputs:
                fitted = _fitted(each, most, reading)
                tokens, pooling = fitted.tokens, params_of(fitted)
                limits.check(tokens, sampling)
                pooling.check(len(tokens))
                total += len(tokens)
                if self._most_tokens and total > self._most_tokens:
                    raise RequestError(f"the inputs so far come to more than {self._most_tokens} tokens", "prompt")
                shared = [self._ids[token] if token < len(self._ids) else token for token in tokens]
                jobs.append(Job(shared, sampling, pooling=pooling))
        except RequestError as error:
            raise _placed(error, reading.param, len(jobs)) from None
        return jobs

    def _encode(self, texts: Iterable[str], reading: Reading) -> Iterator[list[int]]:
        may_be_long = reading.may_cut or reading.most_in_query
        most = max(self.longest, MAX_TOKENIZED) if may_be_long else self.longest
        return encode_each(self._tokenizer, map(str.lower, texts) if self.recipe.lowercases else texts, most)

    def _encode_one(self, text: str, reading: Reading) -> list[int]:
        return next(self._encode([text], reading))


def _fitted(whole: Input, most: int, reading: Reading) -> Input:
    length = whole.last_starts_at + len(whole.last) + len(whole.ending)
    if length <= most:
        return whole
    if not reading.may_cut:
        raise PromptTooLong(f"{length} tokens, but the model takes {most}: shorten it, or set truncate_prompt_tokens")
    if whole.fixed_length >= most:
        raise PromptTooLong(f"the {whole.fixed_length} tokens that cannot be cut leave no room in {most}")
    return whole.cut_to(most, reading.truncation_side)


def _from_last_turn_end(text: str) -> str:
    return text[text.rindex(TURN_END) :] if TURN_END in text else ""


def _placed(error: RequestError, param: str, index: int) -> RequestError:
    """Of the same class, so that clients still know a prompt that is too long."""
    if error.param in ("prompt", "pooling"):
        error.args, error.param = (f"{param}[{index}]: {error}",), f"{param}.{index}"
    return error
