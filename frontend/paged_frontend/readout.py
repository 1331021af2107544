"""Answers a closed question from the model's likelihoods, without generating anything.

The prompt is a few worked examples, the state, the question and "The answer is:". Each option's words are scored as
its continuation. Options are not listed, since small models then pick by position. docs/api.md has the measurements.
"""

import asyncio
import bisect
import math
from dataclasses import dataclass

from starlette.requests import Request

from paged_common.chat.form import Chat, thinking_switch
from paged_common.chat_template import Message
from paged_inference_engine.api import Sampling

from .choice import Job
from .service import Service

WAVE = 128  # options in flight for one request. Each carries the state's tokens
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


@dataclass(frozen=True, slots=True)
class Question:
    text: str
    options: list[str]
    discount_prior: bool  # subtract each option's score with no state, or short and common words would always win


class Readout:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._priors: dict[int, float] = {}  # by the hash of question and option, oldest first

    async def ask(self, request: Request, state: str, questions: list[Question]) -> tuple[list[list[float]], int]:
        """Each question's probabilities, and the tokens read, with the start that all prompts share counted once."""
        pairs = [(question.text, option) for question in questions for option in question.options]
        scores, tokens = await self._score(request, state, pairs)

        wanted = [(q.text, option) for q in questions if q.discount_prior for option in q.options]
        priors = {pair: self._priors[hash(pair)] for pair in wanted if hash(pair) in self._priors}
        fresh, _ = await self._score(request, _NO_STATE, [pair for pair in wanted if pair not in priors])
        priors |= fresh
        self._priors |= {hash(pair): score for pair, score in fresh.items()}
        for key in list(self._priors)[:-CACHED_PRIORS]:
            del self._priors[key]

        return [
            _softmax([scores[q.text, o] - (priors[q.text, o] if q.discount_prior else 0) for o in q.options])
            for q in questions
        ], tokens

    async def _score(
        self, request: Request, state: str, pairs: list[tuple[str, str]]
    ) -> tuple[dict[tuple[str, str], float], int]:
        """The summed logprobs of each (question, option)."""
        pairs = list(dict.fromkeys(pairs))
        scores, read = dict.fromkeys(pairs, 0.0), 0
        previous: list[int] = []
        for start in range(0, len(pairs), WAVE):
            wave = pairs[start : start + WAVE]
            jobs = await asyncio.to_thread(self._jobs, state, wave)
            generation = await self._service.start(request, jobs)
            for event in await generation.collect():
                scores[wave[event.index]] += sum(logprob.value for logprob in event.logprobs or ())
            for job in jobs:
                read += len(job.tokens) - _shared(previous, job.tokens)
                previous = job.tokens
        return scores, read

    def _jobs(self, state: str, pairs: list[tuple[str, str]]) -> list[Job]:
        prompts = {question: self._prompt(state, question) for question in {question for question, _ in pairs}}
        lead = len(self._service.encode(_LEAD, False))
        return [
            Job(
                prompts[question] + self._service.encode(f"{_LEAD} {option}", False)[lead:],
                _SCORE_ONLY,
                score_from=len(prompts[question]),
            )
            for question, option in pairs
        ]

    def _prompt(self, state: str, question: str) -> list[int]:
        messages: list[Message] = []
        for text, asked, answer in [*_EXAMPLES, (state, question, "")]:
            messages.append({"role": "user", "content": f"Text: {text}\n\nQuestion: {asked}"})
            messages.append({"role": "assistant", "content": f"{_LEAD} {answer}".rstrip()})
        if not self._service.prompter:
            return self._service.encode("\n\n".join(message["content"] for message in messages))
        chat = Chat(messages, variables=thinking_switch(False), prefill=True)
        return self._service.encode(self._service.prompt(chat).text, False)


def _shared(a: list[int], b: list[int]) -> int:
    """The length of the common start, by bisection: comparing slices is far quicker than a loop over a long state."""
    return bisect.bisect(range(1, min(len(a), len(b)) + 1), False, key=lambda n: a[:n] != b[:n])


def _softmax(scores: list[float]) -> list[float]:
    weights = [math.exp(score - max(scores)) for score in scores]
    return [weight / sum(weights) for weight in weights]
