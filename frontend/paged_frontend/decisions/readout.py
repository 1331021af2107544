"""Answers a closed question from the model's likelihoods, without generating anything.

The prompt is a few worked examples, the state, the question and "The answer is:". Each option's words are scored as
its continuation. Options are not listed, since small models then pick by position.
"""

import bisect
from collections import OrderedDict
from dataclasses import dataclass

from starlette.requests import Request

from paged_inference_engine.api import RequestError, Sampling

from ..chat.form import Chat, thinking_switch
from ..chat.template import Message
from ..generations.choice import Job
from ..generations.generation import Generation, Terms
from ..pooling.values import softmax
from ..serving.service import Service
from ..threads.cancellation import check_cancelled, in_thread

# Each option is a job that carries the state and its question, so one request has only so many in flight.
WAVE = 128
WAVE_TOKENS = 2**21
MAX_CHARACTERS = 2**28  # in all the jobs of one request
CACHED_PRIORS = 16_384  # options

YES_OR_NO = "Answer Yes or No."
_LEAD = "The answer is:"
_NO_STATE = "N/A"
_EXAMPLES = [
    ("The museum is closed on Mondays.", f"Is the museum open every day? {YES_OR_NO}", "No"),
    ("She plays the violin in an orchestra.", "What is her job?", "musician"),
    ("Heavy rain flooded the road overnight.", f"Is the text about the weather? {YES_OR_NO}", "Yes"),
    ("The tortoise took an hour to cross the lawn.", "How fast was it?", "Slow"),
]
_SCORE_ONLY = Sampling(max_tokens=0, logprobs=0)

Pair = tuple[str, str]  # a question and an option


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    options: list[str]
    discount_prior: bool  # Subtract each option's score with no state, or short and common words would always win.


class Readout:
    """Keeps options' priors between requests. API keys share none, since a hit is visibly faster."""

    def __init__(self) -> None:
        self._priors: OrderedDict[int, float] = OrderedDict()  # The one that was used least recently comes first.

    async def ask(
        self, service: Service, request: Request, state: str, questions: list[Question], priority: int
    ) -> tuple[list[list[float]], int]:
        """Returns each question's probabilities, and the tokens read, with a start that prompts share counted once."""
        pairs = [(question.text, option) for question in questions for option in question.options]
        _check_size(state, pairs)
        discounted = [(each.text, option) for each in questions if each.discount_prior for option in each.options]
        scorer = _Scorer(service, request, Terms(priority=priority, streamed=False, in_waves=True))
        while True:
            scores, tokens = await scorer.score(state, pairs)
            generation = scorer.generation
            keys = {pair: hash((generation.weights, generation.terms.cache_scope, pair)) for pair in discounted}
            priors = {pair: self._priors[key] for pair, key in keys.items() if key in self._priors}
            fresh, _ = await scorer.score(_NO_STATE, [pair for pair in discounted if pair not in priors])
            if len(scorer.weights) <= 1:
                break
            scorer.weights.clear()  # It has moved to other weights, whose scores do not compare with the earlier ones.
        generation.complete()

        priors |= fresh
        for pair, prior in priors.items():
            self._remember(keys[pair], prior)
        return [_probabilities(question, scores, priors) for question in questions], tokens

    def _remember(self, key: int, prior: float) -> None:
        self._priors[key] = prior
        self._priors.move_to_end(key)
        if len(self._priors) > CACHED_PRIORS:
            self._priors.popitem(last=False)


def _check_size(state: str, pairs: list[Pair]) -> None:
    characters = sum(len(state) + len(question) + len(option) for question, option in pairs)
    if characters > MAX_CHARACTERS:
        problem = f"the state and a question are read again for each option, which makes {characters} characters"
        raise RequestError(f"{problem}, and the limit is {MAX_CHARACTERS}: ask fewer questions at once", "questions")


def _probabilities(question: Question, scores: dict[Pair, float], priors: dict[Pair, float]) -> list[float]:
    pairs = [(question.text, option) for option in question.options]
    if question.discount_prior:
        return softmax([scores[pair] - priors[pair] for pair in pairs])
    return softmax([scores[pair] for pair in pairs])


class _Scorer:
    """Scores one request's options in waves. The request is admitted with its first wave."""

    def __init__(self, service: Service, request: Request, terms: Terms) -> None:
        self.generation: Generation
        self.weights: set[str] = set()  # the fingerprints of the models that have scored a wave
        self._service = service
        self._request = request
        self._terms = terms
        self._admitted = False

    async def score(self, state: str, pairs: list[Pair]) -> tuple[dict[Pair, float], int]:
        """Returns the summed logprobs of each pair, and the tokens read."""
        pairs = list(dict.fromkeys(pairs))
        scores: dict[Pair, float] = {}
        read = 0
        previous: list[int] = []
        while wave := pairs[len(scores) : len(scores) + WAVE]:
            jobs, unshared = await self._prepare(state, wave, previous)
            sums = await self._run(jobs)
            scores.update(zip(wave, sums, strict=False))
            read += unshared
            previous = jobs[-1].tokens
        return scores, read

    async def _prepare(self, state: str, wave: list[Pair], previous: list[int]) -> tuple[list[Job], int]:
        try:
            return await in_thread(self._jobs, state, wave, previous)
        except RequestError as error:
            if self._admitted:
                self.generation.fail(error)
            raise

    async def _run(self, jobs: list[Job]) -> list[float]:
        if self._admitted:
            await self._service.pool.start_wave(self.generation, jobs)
        else:
            self.generation = await self._service.start(self._request, jobs, self._terms)
            self._admitted = True
        sums = [0.0] * len(jobs)
        for event in await self.generation.collect():
            sums[event.index] += sum(logprob.value for logprob in event.logprobs or ())
        if self.generation.weights:
            self.weights.add(self.generation.weights)
        return sums

    def _jobs(self, state: str, pairs: list[Pair], previous: list[int]) -> tuple[list[Job], int]:
        """Makes as many jobs as a wave holds, and counts the tokens that each does not share with the one before."""
        jobs = []
        total = 0
        unshared = 0
        prompts: dict[str, list[int]] = {}
        lead = len(self._service.jobs.encode(_LEAD, add_special_tokens=False))
        for question, option in pairs:
            check_cancelled()
            if question not in prompts:
                prompts[question] = self._prompt(state, question)
            answer = self._service.jobs.encode(f"{_LEAD} {option}", add_special_tokens=False, plain=True)
            tokens = prompts[question] + answer[lead:]
            jobs.append(Job(tokens, _SCORE_ONLY, score_from=len(prompts[question])))
            unshared += len(tokens) - _common_prefix_length(previous, tokens)
            previous = tokens
            total += len(tokens)
            if total >= WAVE_TOKENS:
                break
        return jobs, unshared

    def _prompt(self, state: str, question: str) -> list[int]:
        messages: list[Message] = []
        for text, asked, answer in [*_EXAMPLES, (state, question, "")]:
            messages.append({"role": "user", "content": f"Text: {text}\n\nQuestion: {asked}"})
            messages.append({"role": "assistant", "content": f"{_LEAD} {answer}".rstrip()})
        if not self._service.prompter:
            return self._service.jobs.encode("\n\n".join(message["content"] for message in messages))
        chat = Chat(messages, variables=thinking_switch(False), prefill=True)
        return self._service.jobs.encode_chat(chat)


def _common_prefix_length(a: list[int], b: list[int]) -> int:
    """Bisects, because comparing slices is far quicker than a loop over a long state."""
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: a[:length] != b[:length])
