"""The one internal request and the one event stream that every route is built on.

A `Choice` holds all the tokens of one engine request, so a worker holds nothing that cannot be rebuilt from it.
Tokens are stored as they arrive, whether or not the client reads: no client can hold up a worker's link.
"""

import asyncio
import logging
import secrets
import time
import weakref
from collections.abc import AsyncIterator, Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Literal

from paged_common.detokenizer import Decoding, Detokenizer
from paged_common.messages import Submit
from paged_common.tokenizer import Tokenizer
from paged_inference_engine.api import Logprob, RequestError, Sampling

from .metrics import Metrics, Outcome

log = logging.getLogger("paged.request")

CRASHES_BEFORE_SOLO = 2
SOLO_CRASHES = 3

Ending = Literal["stop", "length"]


class Unavailable(Exception):
    """A valid request fails: the queue is full (429), no worker is up (503), or it crashes workers (500)."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = None if status == 500 else 1


@dataclass(frozen=True, slots=True)
class Job:
    """One sequence to generate or score."""

    tokens: list[int]
    sampling: Sampling
    stop: Sequence[str] = ()
    stop_finish: Ending = "stop"  # what to report when a stop string ends it
    skip_special_tokens: bool = True
    decoding: Decoding | None = None
    grammar: str | None = None  # for llguidance
    grammar_param: str = "grammar"  # the request's field that it was made from, for errors
    score_from: int | None = None  # also report the logprobs of tokens[score_from:]


@dataclass(slots=True)
class Event:
    """All that one job has gained since its last event: either scored tokens of its prompt, or new ones."""

    index: int  # of the job
    scored: bool = False
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # a stop token is here, but not in the text
    logprobs: list[Logprob] | None = None
    finish: Ending | None = None
    stop: str | None = None  # the stop string that matched


class Choice:
    """A job and its progress."""

    def __init__(self, generation: "Generation", index: int, job: Job, tokenizer: Tokenizer) -> None:
        self.generation: Generation = weakref.proxy(generation)  # a cycle would keep long prompts until a collection
        self.index, self.job = index, job
        self.prompt_tokens = len(job.tokens)
        self.cached_tokens = 0
        self.output: list[int] = []
        self.position = job.score_from or self.prompt_tokens  # of the next token that a worker must send
        self.crashes: set[str] = set()  # the boot ids of workers lost since it last gained a token
        self.solo = False
        self.accepted = False  # by its present worker
        self.withdraw: Callable[[], object] | None = None  # set by whatever holds it: a worker or the pool
        self._started = False
        self._last_token_at = 0.0
        self._text = Detokenizer(tokenizer, job.stop, job.sampling.min_tokens, job.skip_special_tokens, job.decoding)
        seed = job.sampling.seed  # chosen here, so that the next worker draws the same noise
        self._sampling = job.sampling.model_copy(update={"seed": secrets.randbits(63) if seed is None else seed})

    @property
    def completion_tokens(self) -> int:
        return len(self.output)

    def submit(self, id: str) -> Submit:
        """What a worker needs to start, or to carry on from where the last one stopped."""
        self.solo, self.accepted = len(self.crashes) >= CRASHES_BEFORE_SOLO, False
        score_from = self.position if self.position < self.prompt_tokens else None
        tokens = self.job.tokens + self.output
        return Submit(id, tokens, self.prompt_tokens, self._sampling, score_from, self.job.grammar, self.solo)

    def blame(self, boot: str) -> None:
        """Its worker may have crashed. A solo run is to blame only if its turn had come."""
        if self.accepted or not self.solo:
            self.crashes.add(boot)
        if len(self.crashes) >= CRASHES_BEFORE_SOLO + SOLO_CRASHES:
            self.generation.fail(Unavailable(500, f"this request crashed {SOLO_CRASHES} workers while running alone"))

    def refuse(self, reason: str, param: str) -> None:
        """A worker cannot serve it, and says why in the engine's terms."""
        if param == "grammar":
            param, reason = self.job.grammar_param, f"{self.job.grammar_param}: {reason}"
        self.generation.fail(RequestError(reason, param))

    def receive(
        self, tokens: list[int], logprobs: list[Logprob] | None, finish: Ending | None, cached: int, now: float
    ) -> None:
        """Take the update that starts at `position`."""
        generation = self.generation
        if not self._started:
            self._started, self.cached_tokens = True, cached
            generation.note_start(self, now)
        if not tokens and not finish:
            return
        if self.crashes or self.solo:
            self.crashes, self.solo = set(), False
        event = generation.open_event(self.index, self.position < self.prompt_tokens)
        self.position += len(tokens)
        if not event.scored:
            event.text += self._text.feed(tokens[:-1] if finish == "stop" else tokens)
            if self._text.stopped:
                finish, event.stop = self.job.stop_finish, self._text.stopped
                tokens = tokens[: self._text.count - len(self.output)]
            self.output += tokens
            generation.note_tokens(len(tokens), self._last_token_at, now)
            self._last_token_at = now
        event.tokens += tokens
        if logprobs:
            event.logprobs = event.logprobs or []
            event.logprobs += logprobs[: len(tokens)]
        if finish:
            event.text += self._text.flush()
            event.finish = finish
            generation.close(self)


class Generation:
    """The jobs of one HTTP request. They fail together and are cancelled together."""

    def __init__(self, request_id: str, jobs: Sequence[Job], tokenizer: Tokenizer, metrics: Metrics) -> None:
        self.request_id = request_id
        self.choices = [Choice(self, index, job, tokenizer) for index, job in enumerate(jobs)]
        self.open = set(self.choices)
        self.resumes = 0
        self._metrics = metrics
        self._events: dict[tuple[int, bool], Event] = {}
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._created_at = time.monotonic()
        self._started_at = self._first_token_at = self._last_token_at = 0.0

    # For routes.

    async def accepted(self, parked: Container[Choice]) -> None:
        """Wait until a worker has compiled every grammar, so that a bad one is an error before any stream starts.

        Those `parked` have no worker, maybe for minutes, and only a stream that has started can be kept alive.
        """
        for choice in self.choices:
            while choice.job.grammar and not choice.accepted and choice in self.open and choice not in parked:
                await self._news()
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """All that has arrived since the last turn. While nothing does, the pool wakes it for an empty turn."""
        while self.open or self._events:
            if not self._events:
                await self._news()
            events, self._events = self._events, {}
            yield list(events.values())
        if self._error:
            raise self._error

    async def collect(self) -> list[Event]:
        """Wait for the end. Gives each job's events merged, in order of job, a scored event before a generated one."""
        while self.open:
            await self._news()
        if self._error:
            raise self._error
        return sorted(self._events.values(), key=lambda event: event.index)

    def cancel(self) -> None:
        """Free whatever is still running. It does not await, so it is safe in the `finally` of a cancelled task."""
        if self.open:
            self._end("cancelled")

    def timings(self) -> dict[str, float]:
        """In seconds: until it left the queue, until its first token, and for each token after that."""
        later_tokens = max(choice.completion_tokens for choice in self.choices) - 1
        return {
            "queued": max(self._started_at - self._created_at, 0.0),
            "first_token": max(self._first_token_at - self._created_at, 0.0),
            "per_token": (self._last_token_at - self._first_token_at) / max(later_tokens, 1),
        }

    # For its choices and the pool.

    def open_event(self, index: int, scored: bool) -> Event:
        """The event that the route will see next, to add to."""
        if (event := self._events.get((index, scored))) is None:
            event = self._events[index, scored] = Event(index, scored)
            self.wake()
        return event

    def note_start(self, choice: Choice, now: float) -> None:
        self._metrics.prompt_tokens.inc(choice.prompt_tokens)
        if not self._started_at:
            self._started_at = now
            self._metrics.queue_time.observe(now - self._created_at)

    def note_tokens(self, count: int, previous_at: float, now: float) -> None:
        self._metrics.tally(count, now - previous_at if previous_at else None)
        self._last_token_at = now
        if not self._first_token_at:
            self._first_token_at = now
            self._metrics.time_to_first_token.observe(now - self._created_at)

    def close(self, choice: Choice) -> None:
        self.open.remove(choice)
        if choice.withdraw:
            choice.withdraw()
        if not self.open:
            self._end("completed")

    def fail(self, error: Unavailable | RequestError) -> None:
        if self.open:
            self._error = error
            self._end(outcome_of(error))

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def _news(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _end(self, outcome: Outcome) -> None:
        while self.open:
            if withdraw := self.open.pop().withdraw:
                withdraw()
        self.wake()
        self._metrics.count_request(outcome)
        facts = {
            "request_id": self.request_id,
            "prompt_tokens": sum(choice.prompt_tokens for choice in self.choices),
            "completion_tokens": sum(choice.completion_tokens for choice in self.choices),
            "seconds": round(time.monotonic() - self._created_at, 3),
            "resumes": self.resumes,
        }
        if isinstance(self._error, Unavailable):  # the text of a RequestError may quote the request
            log.warning("Request %s: %s", outcome, self._error, extra=facts)
        else:
            log.info("Request %s", outcome, extra=facts)


def outcome_of(error: Unavailable | RequestError) -> Outcome:
    outcomes: dict[int, Outcome] = {429: "rejected", 500: "failed", 503: "unavailable"}
    return outcomes[error.status] if isinstance(error, Unavailable) else "invalid"
