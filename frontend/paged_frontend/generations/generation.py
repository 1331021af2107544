"""The one internal request and the one event stream that every route is built on.

Tokens are stored as they arrive, whether or not the client reads: no client can hold up a worker's link.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Logprob, RequestError

from ..telemetry.metrics import Metrics
from ..telemetry.registry import Outcome
from ..telemetry.tracing import Trace
from ..tenants.tenant import Tenant
from .choice import Choice, Event, Job, NormalFinish

log = logging.getLogger("paged.request")

# One request may have this much waiting to be written. A token with its text, or a logprob, takes about 8 bytes.
MAX_HELD_VALUES = 24 * 2**20
MAX_HELD_BYTES = 240 * 2**20
BYTES_PER_WRITE = 2**15  # A stream that has fallen behind catches up in writes of about this size.


class Unavailable(Exception):
    """A valid request fails: the queue is full (429), no worker is up (503), or the model fails on it (500)."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = None if status == 500 else 1


@dataclass(frozen=True, slots=True)
class Terms:
    """Says how a request is to be served."""

    priority: int = 0  # A lower number goes sooner.
    streamed: bool = True
    adapter: str | None = None  # This is its name.
    tenant: Tenant | None = None
    cache_scope: str = ""  # This stands for the client's tenant or key. Cached blocks are shared only within a scope.
    in_waves: bool = False  # More jobs follow when these are done, until the route calls `Generation.complete`.

    @property
    def tenant_name(self) -> str:
        """Is empty for a request that belongs to no tenant."""
        return self.tenant.name if self.tenant else ""


class Generation:
    """Holds the jobs of one HTTP request. They fail together and are cancelled together."""

    def __init__(self, request_id: str, terms: Terms, tokenizer: Tokenizer, metrics: Metrics) -> None:
        self.request_id = request_id
        self.terms = terms
        self.tenant_name = terms.tenant_name
        self.choices: list[Choice] = []  # These are of the present wave.
        self.open: set[Choice] = set()
        self.ended = False
        self.on_end: Callable[[], object] | None = None
        self.weights: str | None = None  # This is the fingerprint of the weights that answer, once a worker has it.
        self.has_output = False  # A worker has sent tokens or a finish.
        self.resumes = 0
        self.created_at = time.monotonic()
        self.started_at = 0.0
        self._first_token_at = 0.0
        self._last_token_at = 0.0
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._trace = Trace(request_id, tenant=self.tenant_name, model=metrics.labels.get("model_name"))
        # These two count the tokens of all waves.
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._unread: dict[Choice, None] = {}  # These have news, and the oldest is first.
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    # Routes call the following.

    async def __aiter__(self) -> AsyncIterator[list[Event]]:
        """Yields what has arrived since the last time. While nothing does, the pool wakes it to yield an empty list."""
        while self.open or self._unread:
            await (asyncio.sleep(0) if self._unread else self.news())
            events = []
            size = 0
            while self._unread and size < BYTES_PER_WRITE:
                choice = next(iter(self._unread))
                del self._unread[choice]
                size += choice.unread_bytes
                events += choice.read()
            yield events
        self.check()

    async def collect(self) -> Iterator[Event]:
        """Waits for the end. Gives each job's events in order of job, making each only when it is asked for."""
        while self.open:
            await self.news()
        self.check()
        return (event for choice in self.choices for event in choice.read())

    def check(self) -> None:
        """Raises its error, if it has failed."""
        if self._error:
            raise self._error

    def complete(self) -> None:
        self._end("completed")

    def cancel(self) -> None:
        """Frees whatever is still running. It does not await, so it is safe in the `finally` of a cancelled task."""
        self._end("cancelled")

    def fail(self, error: Unavailable | RequestError) -> None:
        if not self.ended:
            self._error = error
            self._end(outcome_of(error))

    def timings(self) -> dict[str, float]:
        """Returns the seconds until it left the queue, until its first token, and for each token after that."""
        later_tokens = max(choice.completion_tokens for choice in self.choices) - 1
        return {
            "queued": max(self.started_at - self.created_at, 0.0),
            "first_token": max(self._first_token_at - self.created_at, 0.0),
            "per_token": (self._last_token_at - self._first_token_at) / max(later_tokens, 1),
        }

    # The pool calls the following.

    def take_on(self, jobs: Sequence[Job]) -> None:
        self.choices = [Choice(index, job, self._tokenizer, self.terms.cache_scope) for index, job in enumerate(jobs)]
        self.open = set(self.choices)
        self._unread = {}
        self._prompt_tokens += sum(choice.prompt_tokens for choice in self.choices)

    def start_over(self) -> None:
        """Forgets all that the present choices have gained. The client must not have seen any of it."""
        for choice in self.choices:
            self._completion_tokens -= choice.completion_tokens
            choice.start_over()
        self.open = set(self.choices)
        self._unread = {}

    def note_start(self, choice: Choice, cached_tokens: int, now: float) -> None:
        choice.started = True
        choice.cached_tokens = cached_tokens
        self._metrics.count_prompt(self.tenant_name, choice.prompt_tokens)
        if not self.started_at:
            self.started_at = now
            self._metrics.queue_time.observe(now - self.created_at)
            self._trace.enter("prefill")

    def note_resume(self, choice: Choice, lost_worker: str) -> None:
        self.resumes += 1
        self._trace.pause(choice, lost_worker, choice.completion_tokens)

    def receive(
        self, choice: Choice, tokens: list[int], logprobs: list[Logprob] | None, finish: NormalFinish | None, now: float
    ) -> None:
        self.has_output = True
        if self._trace.pauses:
            self._trace.carry_on(choice)
        if gained := choice.receive(tokens, logprobs, finish):
            self._completion_tokens += gained
            self._metrics.tally(self.tenant_name, gained, now - choice.last_token_at if choice.last_token_at else None)
            self._last_token_at = now
            choice.last_token_at = now
            if not self._first_token_at:
                self._first_token_at = now
                self._metrics.time_first_token(now - self.created_at)
                self._trace.enter("decode")
        self._unread[choice] = None
        if choice.finish:
            self.open.remove(choice)
            self._metrics.vllm.count_choice(choice.finish, choice.prompt_tokens, choice.completion_tokens)
            if not (self.open or self.terms.in_waves):
                self.complete()
        if self.terms.streamed or not self.open:
            self.wake()

    def tend(self) -> None:
        """Wakes a stream even with no news, and ends it if its client is too far behind. It runs twice a second."""
        if sum(choice.unread_bytes for choice in self._unread) > MAX_HELD_BYTES:
            problem = f"more than {MAX_HELD_BYTES >> 20} MiB of the reply is waiting to be sent"
            self.fail(RequestError(f"{problem}: stream it and read it as it comes, or ask for less", "stream"))
        self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def news(self) -> asyncio.Future[None]:
        """Returns a future that is done at the next `wake`."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _end(self, outcome: Outcome) -> None:
        if self.ended:
            return
        self.ended = True
        self._report(outcome)
        self.open.clear()
        if self.on_end:
            self.on_end()
        self.on_end = None  # A cycle would keep long prompts until a collection.
        self.wake()

    def _report(self, outcome: Outcome) -> None:
        """Tells the metrics, the trace and the log how the request ended."""
        now = time.monotonic()
        vllm = self._metrics.vllm
        self._metrics.count_request(outcome)
        for choice in self.open:
            vllm.count_choice("error" if self._error else "abort", choice.prompt_tokens, choice.completion_tokens)
        if outcome == "completed":
            first_token_at = self._first_token_at or now  # One that only scores its prompt has none.
            vllm.time_request(
                queue=self.started_at - self.created_at,
                prefill=first_token_at - self.started_at,
                decode=now - first_token_at,
                longest_reply=max(choice.completion_tokens for choice in self.choices),
            )
        self._trace.end(outcome, self._prompt_tokens, self._completion_tokens, failed=self._error is not None)
        facts = {
            "request_id": self.request_id,
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "seconds": round(now - self.created_at, 3),
            "resumes": self.resumes,
            **self._metrics.labels,
        }
        if self.tenant_name:
            facts["tenant"] = self.tenant_name
        if isinstance(self._error, Unavailable):  # The text of a RequestError may quote the request.
            log.warning("Request %s: %s", outcome, self._error, extra=facts)
        else:
            log.info("Request %s", outcome, extra=facts)


def outcome_of(error: Unavailable | RequestError) -> Outcome:
    outcomes: dict[int, Outcome] = {429: "rejected", 500: "failed", 503: "unavailable"}
    return outcomes[error.status] if isinstance(error, Unavailable) else "invalid"
