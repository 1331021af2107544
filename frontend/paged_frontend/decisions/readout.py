"""Answers a closed question from the model's likelihoods, without generating anything.

The prompt is a few worked examples, the state, the question and "The answer is:". Each option's words are scored as
its continuation. Options are not listed, since small models then pick by position. docs/api.md has the measurements.
"""

import asyncio
import bisect
from dataclasses import dataclass

from starlette.requests import Request

from paged_inference_engine.api import RequestError, Sampling

from ..chat.form import Chat, thinking_switch
from ..chat.template import Message
from ..generations.choice import Job
from ..generations.generation import Generation, Terms
from ..pooling.values import softmax
from ..serving.service import Service

WAVE, WAVE_TOKENS = 128, 2**21  # options in flight for one request. Each carries the state's tokens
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
    discount_prior: bool  # subtract each option's score with no state, or short and common words would always win


class Readout:
    def __init__(self) -> None:
        self._priors: dict[int, float] = {}  # by the hash of weights, question and option, oldest first

    async def ask(
        self, service: Service, request: Request, state: str, questions: list[Question], priority: int
    ) -> tuple[list[list[float]], int]:
        """Each question's probabilities, and the tokens read, with the start that all prompts share counted once."""
        scorer = _Scorer(service, request, Terms(priority=priority, streamed=False, in_waves=True))
        pairs = [(question.text, option) for question in questions for option in question.options]
        wanted = [(q.text, option) for q in questions if q.discount_prior for option in q.options]
        while True:
            scores, tokens = await scorer.score(state, pairs)
            weights = scorer.generation.weights
            priors = {pair: prior for pair in wanted if (prior := self._priors.get(hash((weights, pair)))) is not None}
            fresh, _ = await scorer.score(_NO_STATE, [pair for pair in wanted if pair not in priors])
            if len(scorer.weights) <= 1:
                break
            scorer.weights.clear()  # it has moved to other weights, whose scores do not compare with the earlier ones
        scorer.generation.complete()

        priors |= fresh
        self._priors |= {hash((weights, pair)): score for pair, score in fresh.items()}
        for key in list(self._priors)[:-CACHED_PRIORS]:
            del self._priors[key]
        return [
            softmax([scores[q.text, o] - (priors[q.text, o] if q.discount_prior else 0) for o in q.options])
            for q in questions
        ], tokens


class _Scorer:
    """One request's scoring. It is admitted with its first wave."""

    def __init__(self, service: Service, request: Request, terms: Terms) -> None:
        self.generation: Generation
        self.weights: set[str] = set()  # the identities of those that have scored a wave
        self._service, self._request, self._terms = service, request, terms
        self._admitted = False

    async def score(self, state: str, pairs: list[Pair]) -> tuple[dict[Pair, float], int]:
        """The summed logprobs of each pair, and the tokens read."""
        pairs = list(dict.fromkeys(pairs))
        scores: dict[Pair, float] = {}
        read, previous = 0, list[int]()
        while wave := pairs[len(scores) : len(scores) + WAVE]:
            jobs, unshared = await self._prepare(state, wave, previous)
            sums = await self._run(jobs)
            scores.update(zip(wave, sums, strict=False))
            read, previous = read + unshared, jobs[-1].tokens
        return scores, read

    async def _prepare(self, state: str, wave: list[Pair], previous: list[int]) -> tuple[list[Job], int]:
        try:
            return await asyncio.to_thread(self._jobs, state, wave, previous)
        except RequestError as error:
            if self._admitted:
                self.generation.fail(error)
            raise

    async def _run(self, jobs: list[Job]) -> list[float]:
        if self._admitted:
            await self._service.pool.start_wave(self.generation, jobs)
        else:
            self.generation, self._admitted = await self._service.start(self._request, jobs, self._terms), True
        sums = [0.0] * len(jobs)
        for event in await self.generation.collect():
            sums[event.index] += sum(logprob.value for logprob in event.logprobs or ())
        if self.generation.weights:
            self.weights.add(self.generation.weights)
        return sums

    def _jobs(self, state: str, pairs: list[Pair], previous: list[int]) -> tuple[list[Job], int]:
        """For as many of the pairs as a wave holds. Also counts the tokens that each does not share with the last."""
        jobs, total, unshared = [], 0, 0
        prompts: dict[str, list[int]] = {}
        lead = len(self._service.jobs.encode(_LEAD, False))
        for question, option in pairs:
            if question not in prompts:
                prompts[question] = self._prompt(state, question)
            tokens = prompts[question] + self._service.jobs.encode(f"{_LEAD} {option}", False)[lead:]
            jobs.append(Job(tokens, _SCORE_ONLY, score_from=len(prompts[question])))
            unshared += len(tokens) - _shared(previous, tokens)
            previous, total = tokens, total + len(tokens)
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
        return self._service.jobs.encode(self._service.jobs.prompt(chat).text, False)


def _shared(a: list[int], b: list[int]) -> int:
    """The length of the common start, by bisection: comparing slices is far quicker than a loop over a long state."""
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda n: a[:n] != b[:n])
