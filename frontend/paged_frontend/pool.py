"""All the workers of one frontend: finding them, admitting requests, and finding each request a worker again.

Every open choice is in exactly one place: with a `Remote`, or parked here until a worker that it fits is ready.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from paged_common.endpoints import Endpoint
from paged_common.messages import Welcome, fingerprint
from paged_common.settings import FrontendSettings
from paged_common.tokenizer import Tokenizer
from paged_inference_engine.api import Info, Limits, RequestError

from .generation import Choice, Generation, Job, Unavailable, outcome_of
from .metrics import Metrics
from .remote import Remote
from .routing import choose

log = logging.getLogger("paged.pool")

TICK_SECONDS = 0.05
FIRST_CONTACT_SECONDS = 0.5
NUDGE_SECONDS = 0.5
RESOLVE_SECONDS = 1.0
FORGET_SECONDS = 10.0  # DNS may list only some workers each time, so an address outlasts the answer that named it


class Pool:
    """Use it inside `async with`, from one event loop."""

    def __init__(self, settings: FrontendSettings, model_dir: Path, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.fingerprint = fingerprint(model_dir)
        self.remotes: dict[str, Remote] = {}
        self.parked: dict[Choice, float] = {}  # with its deadline, earliest first
        self.metrics = Metrics(self)
        self.was_ready = asyncio.Event()
        self._tokenizer = tokenizer
        self._info: Info | None = None
        self._seen_at: dict[str, float] = {}  # when each address was last in DNS, or ready
        self._generations: list[Generation] = []
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks = [
            asyncio.create_task(job) for job in (self._tend(), *map(self._discover, self.settings.endpoints))
        ]
        with suppress(TimeoutError):  # or the first requests would get 503 from a frontend whose workers are up
            await asyncio.wait_for(self.was_ready.wait(), FIRST_CONTACT_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        self.fail_all()
        for remote in self.remotes.values():
            remote.close()

    @property
    def ready(self) -> list[Remote]:
        return [remote for remote in self.remotes.values() if remote.welcome]

    @property
    def info(self) -> Info:
        """Of the ready worker with the longest context, or the last such while none is ready. Safe in any thread."""
        if self._info is None:
            raise Unavailable(503, "no worker is ready yet: see /health")
        return self._info

    @property
    def limits(self) -> Limits:
        return self.info.limits

    def problem(self) -> str | None:
        """Why no request could run right now, if none could."""
        if self.ready:
            return None
        reasons = "; ".join(sorted({remote.problem for remote in self.remotes.values()}))
        return f"no worker is ready: {reasons or 'none has an address yet'}"

    def start(self, request_id: str, jobs: Sequence[Job]) -> Generation:
        """Start all of the jobs or none. The caller must `cancel` the result if it stops listening."""
        try:
            limits = self.limits
            for job in jobs:
                limits.check(job.tokens, job.sampling)
            self._check_queue()
        except (RequestError, Unavailable) as error:
            self.metrics.count_request(outcome_of(error))
            log.info("Request %s", outcome_of(error), extra={"request_id": request_id})
            raise
        generation = Generation(request_id, jobs, self._tokenizer, self.metrics)
        self._generations.append(generation)
        self._place(generation.choices)
        return generation

    def resume(self, choices: list[Choice]) -> None:
        """These have lost their worker."""
        self._update_info()
        choices = [choice for choice in choices if choice in choice.generation.open]
        for choice in choices:
            choice.generation.resumes += 1
        self.metrics.resumes.inc(len(choices))
        self._place(choices)

    def greet(self, welcome: Welcome) -> None:
        """A worker has become ready. If we knew this boot, then only the link was lost and nothing crashed it."""
        self._update_info()
        self.was_ready.set()
        for generation in self._generations:
            for choice in generation.open:
                choice.crashes.discard(welcome.boot)
        self._place(list(self.parked))

    def fail_all(self) -> None:
        for generation in self._generations:
            generation.fail(Unavailable(503, "the server is shutting down"))

    def _update_info(self) -> None:
        infos = [remote.welcome.info for remote in self.remotes.values() if remote.welcome]
        self._info = max(infos, key=lambda info: info.limits.context, default=self._info)

    def _check_queue(self) -> None:
        """A group enters whole while there is any room, so that a large one is not refused for ever."""
        room = sum(remote.room for remote in self.ready) - len(self.parked)
        if room + self.settings.max_queued_requests <= 0:
            raise Unavailable(429, f"the queue is full, with {-room} requests waiting: try again shortly")

    def _place(self, choices: list[Choice]) -> None:
        ready = self.ready
        for choice in choices:
            if fitting := [remote for remote in ready if remote.fits(choice)]:
                self.parked.pop(choice, None)
                choose(fitting, choice).submit(choice)
            elif choice not in self.parked:
                self.parked[choice] = time.monotonic() + self.settings.resume_timeout
                choice.withdraw = partial(self.parked.pop, choice, None)

    async def _tend(self) -> None:
        """Everything that happens by the clock."""
        nudged_at = 0.0
        while True:
            now = time.monotonic()
            for address, remote in list(self.remotes.items()):
                try:
                    remote.tick(now)
                except Exception:  # such as running out of descriptors: the other workers and the deadlines go on
                    log.exception("Cannot reach worker %s", address)
                if remote.welcome:
                    self._seen_at[address] = now
                elif now - self._seen_at[address] > FORGET_SECONDS:
                    remote.close()
                    del self.remotes[address], self._seen_at[address]
            while self.parked and self.parked[choice := next(iter(self.parked))] <= now:
                reason = f"no worker became ready within {self.settings.resume_timeout:g} s"
                choice.generation.fail(Unavailable(503, reason))
            if now - nudged_at >= NUDGE_SECONDS:
                nudged_at = now
                self.metrics.flush()
                self._generations = [generation for generation in self._generations if generation.open]
                for generation in self._generations:
                    generation.wake()  # an idle one then gives its route an empty turn
            await asyncio.sleep(TICK_SECONDS)

    async def _discover(self, endpoint: Endpoint) -> None:
        """DNS only suggests workers. One that answers is kept, whatever DNS says."""
        failing = False
        while True:
            try:
                addresses, failing = await asyncio.to_thread(endpoint.resolve), False
            except (OSError, UnicodeError) as error:
                if not failing:
                    log.warning("Cannot resolve %s (%s); still trying", endpoint.host, error)
                addresses, failing = [], True
            for address in addresses:
                self._seen_at[address] = time.monotonic()
                if address not in self.remotes:
                    self.remotes[address] = Remote(address, self)
            await asyncio.sleep(RESOLVE_SECONDS)
