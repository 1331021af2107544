"""Turns texts and chats into jobs for an engine. The server and `LLM` both use it. Every method blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from paged_common.link.messages import ThoughtBudget
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Limits, RequestError, Sampling

from ..chat.form import Chat, OutputFormat
from ..chat.formats import Dialect
from ..chat.grammars.custom.arguments import parameters_as_written
from ..chat.grammars.reply import chat_grammar, may_think, output_grammar
from ..chat.parsing.calls import Calling
from ..chat.parsing.detokenizer import Decoding
from ..chat.prompting.prompt import Prompt, Prompter
from ..generations.choice import Job
from ..generations.generation import MAX_HELD_VALUES, Terms
from ..generations.reply import Syntax
from ..threads.cancellation import check_cancelled
from .long_text import check_written_size, encode_within
from .placed_images import check_images_whole, place_images
from .token_filter import thought_budget, token_filter

MAX_TOKENIZED = 2**18  # tokens in a text that is counted or truncated, if the context is shorter
MAX_PROMPT_TOKENS = 2**22  # in one request, counted once for each choice
MAX_PROMPT_LOGPROBS = 2**21  # in one request, alternatives included. All are held in memory


@dataclass(frozen=True, slots=True)
class Controls:
    """Holds what a request says about its prompts and replies, whatever its API calls it."""

    sampling: dict[str, Any]  # only the fields that it set
    stop: Sequence[str] = ()
    keep_stop: bool = False  # the stop string or token stays in the text
    skip_special_tokens: bool = True
    n: int = 1
    terms: Terms = field(default_factory=Terms)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    thinking_budget: int | None = None  # a chat's thought is closed after this many tokens
    add_special_tokens: bool | None = None  # None adds them to a text, but not to a chat, whose template writes them
    truncate_to: int | None = None  # -1 keeps whatever leaves room for the reply
    truncation_side: Literal["left", "right"] = "left"
    echo_logprobs: bool = False  # score the prompt as the reply is scored
    prompt_logprobs: int | None = None  # score it with this many alternatives


class JobMaker:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompter: Prompter | None,
        settle: Callable[[dict[str, Any]], Sampling],
        limits: Callable[[], Limits],
    ) -> None:
        """`settle` adds the defaults to the sampling fields that a request set."""
        self._tokenizer = tokenizer
        self._prompter = prompter
        self._settle = settle
        self._limits = limits
        self._ids = list(range(tokenizer.vocab_size))  # prompts share these, at a fifth of the memory

    def encode(self, text: str, add_special_tokens: bool = True, most: int = 0, plain: bool = False) -> list[int]:
        """Tokenizes a text, and soon refuses one far beyond `most` tokens, which is the context by default.

        In a `plain` text, a special token's spelling stays text.
        """
        text.encode()  # refuses a lone surrogate by name, which the tokenizer would not
        most = most or self._limits().context
        tokens = encode_within(self._tokenizer, text, add_special_tokens=add_special_tokens, most=most, plain=plain)
        return [self._ids[token] if token < len(self._ids) else token for token in tokens]

    def encode_chat(self, chat: Chat, add_special_tokens: bool = False, most: int = 0) -> list[int]:
        """Tokenizes a chat's prompt. Special tokens that users or tools wrote stay text."""
        return self._encode_prompt(self.prompt(chat), add_special_tokens, most)

    def prompt(self, chat: Chat) -> Prompt:
        if not self._prompter:
            raise RequestError("this model has no chat template: use /v1/completions, or --chat-template", "messages")
        check_written_size([*chat.messages, *(tool.shown for tool in chat.tools), chat.variables])
        return self._prompter.prompt(chat)

    def for_texts(
        self, prompts: Sequence[str | list[int]], controls: Controls, output: OutputFormat | None = None
    ) -> list[Job]:
        """Returns `controls.n` jobs in a row for each prompt, which continue it."""
        if controls.thinking_budget is not None:
            message = "thinking_token_budget needs a chat, whose template says how a thought is written"
            raise RequestError(message, "thinking_token_budget")
        tokens = self._encode_all(prompts, controls, add_special_tokens=controls.add_special_tokens is not False)
        grammar = output_grammar(output, self._tokenizer) if output else None
        decoding = Decoding(opens_text=bool(output))  # a format describes a whole text
        return self._jobs(tokens, controls, decoding=decoding, grammar=grammar, output=output, exact=bool(output))

    def for_chat(self, chat: Chat, controls: Controls) -> tuple[list[Job], Syntax]:
        """Returns `controls.n` jobs that answer the chat, and how to read their replies."""
        tools = chat.callable_tools()
        if chat.output and chat.prefill and chat.messages[-1]["content"]:
            param = chat.output.param
            raise RequestError(f"{param} describes a whole reply, so it cannot continue an assistant message", param)
        prompt = self.prompt(chat)
        tokens = self._encode_all([prompt], controls, add_special_tokens=bool(controls.add_special_tokens))
        grammar = chat_grammar(chat, prompt, self._tokenizer) if chat.needs_grammar else None
        if not may_think(chat, prompt, self._tokenizer):  # what looks like a thought is then the format's own text
            prompt = replace(prompt, place="answer")
        if tools:
            controls = self._stopping_at(prompt.dialect.stop, controls)
        calling = calling_for(chat, prompt.dialect, enforced=bool(grammar))
        end_of_thought = self._tokenizer.added_ids.get(prompt.thinking.end)
        decoding = prompt.decoding(self._tokenizer, calls=bool(tools))
        budget = thought_budget(
            controls.thinking_budget,
            thinking=prompt.thinking,
            place=prompt.place,
            may_call=bool(tools),
            room=self._room_for_reply(tokens[0], controls),
        )
        jobs = self._jobs(
            tokens, controls, decoding=decoding, grammar=grammar, output=chat.output, exact=chat.is_exact, budget=budget
        )
        if chat.images:
            if controls.truncate_to:
                encode = partial(self.encode, add_special_tokens=False)
                check_images_whole(prompt.images, tokens[0], chat.images.token_id, encode)
            placed = place_images(prompt.images, tokens[0], chat.images.token_id)
            files = {image.digest: image.file for image in prompt.images}
            jobs = [replace(job, images=placed, files=files) for job in jobs]
        syntax = Syntax(calling=calling, thinking=prompt.thinking, place=prompt.place, end_of_thought=end_of_thought)
        return jobs, syntax

    def _room_for_reply(self, prompt: list[int], controls: Controls) -> int:
        """Returns the most tokens that the reply can have."""
        room = self._limits().context - len(prompt)
        return min(room, controls.sampling.get("max_tokens") or room)

    def _stopping_at(self, token: str, controls: Controls) -> Controls:
        """Makes a token end the reply as the model's own end tokens do, if the vocabulary has it as a special one."""
        id = self._tokenizer.added_ids.get(token)
        if id not in self._tokenizer.special_ids or controls.sampling.get("ignore_eos"):
            return controls
        stops = {id, *controls.sampling.get("stop_token_ids", ())}
        return replace(controls, sampling=controls.sampling | {"stop_token_ids": tuple(stops)})

    def _encode_prompt(self, prompt: Prompt, add_special_tokens: bool, most: int) -> list[int]:
        if prompt.aliased is None:
            return self.encode(prompt.text, add_special_tokens, most)
        return self.encode(prompt.aliased, add_special_tokens, most, plain=True)

    def _encode_all(
        self, prompts: Sequence[Prompt | str | list[int]], controls: Controls, add_special_tokens: bool
    ) -> list[list[int]]:
        """Tokenizes and truncates the prompts, and stops at the first one that cannot be served."""
        context = self._limits().context
        most = max(context, MAX_TOKENIZED) if controls.truncate_to else context
        encoded = []
        total = 0
        for prompt in prompts:
            check_cancelled()
            if isinstance(prompt, Prompt):
                tokens = self._encode_prompt(prompt, add_special_tokens, most)
            elif isinstance(prompt, str):
                tokens = self.encode(prompt, add_special_tokens, most)
            else:
                tokens = prompt
            kept = self._truncated(tokens, controls, framed=add_special_tokens and not isinstance(prompt, list))
            encoded.append(kept)
            total += len(tokens) + (controls.n - 1) * len(kept)
            if len(kept) > context:
                break  # `Limits.check` words this refusal
            if total > MAX_PROMPT_TOKENS:
                raise RequestError(f"the prompts times n come to more than {MAX_PROMPT_TOKENS} tokens", "n")
        return encoded

    def _truncated(self, tokens: list[int], controls: Controls, framed: bool) -> list[int]:
        """If the text is `framed` by the tokenizer's special tokens, those stay as long as there is room for them."""
        most = controls.truncate_to
        if most == -1:
            most = self._limits().context - (controls.sampling.get("max_tokens") or 1)
            if most < 1:
                raise RequestError("max_tokens leaves no room for a prompt in the context", "max_tokens")
        if most is None or len(tokens) <= most:
            return tokens
        before, after = self._tokenizer.special_tokens_around() if framed else ([], [])
        if len(before) + len(after) > most:
            before = after = []
        text = tokens[len(before) : len(tokens) - len(after)]
        room = most - len(before) - len(after)
        kept = text[len(text) - room :] if controls.truncation_side == "left" else text[:room]
        return before + kept + after

    def _jobs(
        self,
        prompts: list[list[int]],
        controls: Controls,
        decoding: Decoding,
        grammar: str | None,
        output: OutputFormat | None,
        exact: bool,
        budget: ThoughtBudget | None = None,
    ) -> list[Job]:
        """If the reply is `exact`, all of it has a format, so one that ends with "stop" must be complete."""
        sampling = self._settle(controls.sampling)
        if grammar and sampling.min_tokens:
            raise RequestError("min_tokens cannot be kept under an output format or enforced tool calls", "min_tokens")
        if exact and not self._tokenizer.special_ids.issuperset(sampling.stop_token_ids):
            raise RequestError("stop_token_ids would cut the output format short", "stop_token_ids")
        scored = controls.echo_logprobs or controls.prompt_logprobs is not None
        if scored:
            sampling = _scoring(sampling, controls, prompts)
        if not controls.terms.streamed:
            sampling = self._holdable(sampling, prompts, controls.n)
        samplings = [_for_choice(sampling, index) for index in range(controls.n)]
        vocab_size = self._limits().vocab_size
        job = partial(
            Job,
            stop=tuple(controls.stop),
            stop_finish="length" if exact else "stop",
            skip_special_tokens=controls.skip_special_tokens,
            decoding=replace(decoding, keep_stop=controls.keep_stop),
            grammar=grammar,
            token_filter=token_filter(
                controls.allowed_token_ids, controls.bad_words, self._tokenizer, vocab_size=vocab_size, budget=budget
            ),
            grammar_param=_constraining_param(controls, grammar, output),
            score_from=1 if scored else None,
        )
        return [job(tokens, sampling) for tokens in prompts for sampling in samplings]

    def _holdable(self, sampling: Sampling, prompts: list[list[int]], n: int) -> Sampling:
        """A reply that is not streamed is kept until it is whole. With no limit of its own, it gets what fits."""
        values_per_token = 1 if sampling.logprobs is None else 2 + sampling.logprobs
        most = MAX_HELD_VALUES // (len(prompts) * n * values_per_token)
        longest = self._limits().context - min(map(len, prompts))
        if sampling.max_tokens is not None:
            longest = min(longest, sampling.max_tokens)
        if longest <= most:
            return sampling
        if sampling.max_tokens is None and sampling.min_tokens <= most:
            return sampling.model_copy(update={"max_tokens": most})
        problem = f"the reply could hold more than {MAX_HELD_VALUES} tokens and logprobs"
        raise RequestError(f"{problem}: stream it, or set max_tokens to {most} or less", "max_tokens")


def _for_choice(sampling: Sampling, index: int) -> Sampling:
    """Each choice has a seed of its own, which wraps around as a signed 64-bit integer."""
    if sampling.seed is None:
        return sampling
    seed = (sampling.seed + index + 2**63) % 2**64 - 2**63
    return sampling.model_copy(update={"seed": seed})


def _constraining_param(controls: Controls, grammar: str | None, output: OutputFormat | None) -> str:
    """Names the request's field to blame if the worker finds no token that may come next."""
    if output:
        return output.param
    if grammar:
        return "tools"
    return "bad_words" if controls.bad_words else "allowed_token_ids"


def _scoring(sampling: Sampling, controls: Controls, prompts: list[list[int]]) -> Sampling:
    """The engine has one count of alternatives for prompt and reply, so it gets the larger. Readers drop the rest."""
    alternatives = max(sampling.logprobs or 0, controls.prompt_logprobs or 0)
    if sum(map(len, prompts)) * controls.n * (1 + alternatives) > MAX_PROMPT_LOGPROBS:
        problem = f"would return more than {MAX_PROMPT_LOGPROBS} values"
        if controls.prompt_logprobs is None:
            raise RequestError(f"echo with logprobs {problem}", "logprobs")
        raise RequestError(f"prompt_logprobs {problem}", "prompt_logprobs")
    return sampling.model_copy(update={"logprobs": alternatives}) if alternatives else sampling


def calling_for(chat: Chat, dialect: Dialect, enforced: bool) -> Calling:
    """Returns what to expect of the calls that answer a chat. They are `enforced` if it runs under its grammar."""
    return Calling(
        dialect=dialect,
        tools={tool.name: parameters_as_written(tool) for tool in chat.callable_tools()},
        known={tool.name: tool.parameters for tool in [*chat.deferred_tools, *chat.tools]},
        restricted=chat.allowed_tools is not None,
        parallel=chat.parallel,
        enforced=enforced,
        unchecked=chat.unchecked_tools,
        formatted=bool(chat.output),
    )
