"""All the workers of one frontend, and the requests that are open on them: finding the former, admitting the latter."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self

from paged_common.link.endpoints import Endpoint
from paged_common.link.messages import Welcome
from paged_common.link.wire import BadMessage
from paged_common.settings import FrontendSettings
from paged_common.sources import identity
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Info, Limits, RequestError

from ..generations.choice import Job
from ..generations.generation import Generation, Terms, Unavailable
from ..telemetry.metrics import Metrics, WorkerState
from .dispatch import Dispatcher
from .remote import Remote
from .roster import Roster
from .ticket import Entry, Ticket

log = logging.getLogger("paged.pool")

TICK_SECONDS = 0.05
FIRST_CONTACT_SECONDS = 0.5
NUDGE_SECONDS = 0.5
GRAMMAR_SECONDS = 10.0  # that a stream's start is held back while it is queued
CHECKED_PER_TURN = 2**18  # prompt tokens, in one turn of the event loop
RESOLVE_SECONDS = 1.0
FORGET_SECONDS = 10.0  # DNS may list only some workers each time, so an address outlasts the answer that named it


class Pool:
    """Use it inside `async with`, from one event loop."""

    def __init__(self, settings: FrontendSettings, model_dir: Path, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.metrics = Metrics(self.workers, settings.model_names[0])
        self.was_ready = asyncio.Event()
        self._tokenizer = tokenizer
        self._traits = identity.traits(model_dir)
        self._roster = Roster(settings.resume_timeout)
        self._dispatcher = Dispatcher(self._roster)
        self._tickets: dict[Generation, Ticket] = {}
        self._arrivals = count()
        self._stranded: dict[Ticket, float] = {}  # no ready worker may serve these. With deadlines, earliest first
        self._seen_at: dict[str, float] = {}  # when each address was last in DNS, or ready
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
        for remote in self._roster.remotes.values():
            remote.close()

    # For routes.

    @property
    def info(self) -> Info:
        """Of the worker with the longest context, which may be down for the moment. Safe in any thread."""
        if (info := self._roster.info) is None:
            raise Unavailable(503, "no worker is ready yet: see /health")
        return info

    @property
    def limits(self) -> Limits:
        return self.info.limits

    @property
    def adapters(self) -> list[str]:
        """Those that some worker has, which may be down for the moment."""
        return self._roster.adapters

    def workers(self) -> list[WorkerState]:
        return [
            WorkerState(
                each.address,
                each.state,
                each.welcome.pid if each.ready else None,
                each.stats,
                each.block_size,
                boot=each.boot,
            )
            for each in self._roster.remotes.values()
        ]

    def fingerprints(self, adapter: str | None) -> set[str]:
        """Returns the fingerprints with which the ready workers would answer for this adapter."""
        welcomes = [remote.welcome for remote in self._roster.ready]
        return {each.weights_with(adapter) for each in welcomes if not adapter or adapter in each.adapters}

    def problem(self) -> str | None:
        """Why no request could run right now, if none could."""
        if self._roster.ready:
            return None
        reasons = "; ".join(sorted({remote.loss.reason for remote in self._roster.remotes.values()}))
        return f"no worker is ready: {reasons or 'none has an address yet'}"

    async def start(
        self,
        request_id: str,
        jobs: Sequence[Job],
        terms: Terms,
        on_admitted: Callable[[Generation], object] | None = None,
    ) -> Generation:
        """Admit all of the jobs or none. The generation ends with the calling task, if not before."""
        await self._check_jobs(jobs)
        if terms.adapter and terms.adapter not in self.adapters:
            raise Unavailable(503, f"no worker has the adapter {terms.adapter}: give it in their --lora-modules")
        self._check_queue(len(jobs))
        generation = Generation(request_id, terms, self._tokenizer, self.metrics)
        if on_admitted:
            on_admitted(generation)
        ticket = self._tickets[generation] = Ticket(generation, self._arrivals)
        generation.on_end = partial(self._withdraw, ticket)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: generation.cancel())
        self._take_on(ticket, jobs)
        if jobs[0].grammar:
            await self._await_grammar(ticket)
        return generation

    async def start_wave(self, generation: Generation, jobs: Sequence[Job]) -> None:
        """More jobs for a request that has been admitted, and whose earlier ones are done."""
        try:
            await self._check_jobs(jobs)
        except RequestError as error:
            generation.fail(error)
        generation.check()
        self._take_on(self._tickets[generation], jobs)

    def fail_all(self) -> None:
        for generation in list(self._tickets):
            generation.fail(Unavailable(503, "the server is shutting down"))

    # For its remotes.

    def check(self, welcome: Welcome) -> None:
        differences = ", ".join(identity.differing(self._traits, welcome.traits))
        if differences:
            problem = f"it serves {welcome.model}, whose config or vocabulary differs from ours ({differences})"
            raise BadMessage(f"{problem}: give the frontend and the worker the same model")

    def joined(self, remote: Remote) -> None:
        """If we knew this boot, then only the link was lost and nothing crashed it."""
        self.metrics.count_engine(remote.address, None)
        self.was_ready.set()
        for ticket in self._tickets.values():
            for entry in ticket.entries:
                entry.crashes.pop(remote.welcome.boot, None)
        self._review(time.monotonic())

    def lost(self, remote: Remote) -> None:
        self._review(time.monotonic())

    def reported(self, remote: Remote) -> None:
        self.metrics.count_engine(remote.address, remote.stats)
        self._dispatcher.run_soon()

    def finished(self, entry: Entry) -> None:
        entry.ticket.placed.discard(entry)
        self._dispatcher.line.update(entry.ticket)

    def returned(self, entries: list[Entry], yielded: bool = False) -> None:
        for entry in entries:
            ticket = entry.ticket
            if not ticket.generation.ended:
                if not yielded:
                    ticket.generation.note_resume(entry.choice, entry.address)
                (self.metrics.yields if yielded else self.metrics.resumes).inc()
                ticket.enqueue([entry])
                self._queue(ticket)
        self._dispatcher.run_soon()

    def has_larger(self, remote: Remote, entry: Entry) -> bool:
        return self._roster.has_larger(remote, entry.ticket)

    async def _check_jobs(self, jobs: Sequence[Job]) -> None:
        limits, checked = self.limits, 0
        for job in jobs:
            limits.check(job.tokens, job.sampling)
            checked += len(job.tokens)
            if checked > CHECKED_PER_TURN:
                checked = 0
                await asyncio.sleep(0)

    def _check_queue(self, choices: int) -> None:
        """Requests take turns, so each counts against a newcomer with no more choices than the newcomer has."""
        ready = self._roster.ready
        limit = self.settings.max_queued_requests + sum(remote.free_slots for remote in ready)
        if self._dispatcher.line.choices + sum(len(remote.waiting) for remote in ready) < limit:
            return
        placed = Counter(entry.ticket for remote in ready for entry in remote.waiting.values())
        ahead = sum(min(ticket.queued + placed.get(ticket, 0), choices) for ticket in self._tickets.values())
        if ahead >= limit:
            raise Unavailable(429, f"the queue is full, with {ahead} requests waiting: try again shortly")

    def _take_on(self, ticket: Ticket, jobs: Sequence[Job]) -> None:
        ticket.generation.take_on(jobs)
        ticket.take_on_choices()
        self._queue(ticket)
        self._dispatcher.run()

    async def _await_grammar(self, ticket: Ticket) -> None:
        """Until a worker has compiled it, so that a bad one is an error before any stream starts.

        The wait for a worker may take minutes, and only a stream that has started can be kept alive.
        """
        generation = ticket.generation
        while not (ticket.accepted or generation.ended or ticket in self._stranded):
            if not ticket.placed and time.monotonic() - generation.created_at > GRAMMAR_SECONDS:
                break
            await generation.news()
        generation.check()

    def _queue(self, ticket: Ticket) -> None:
        self._dispatcher.line.update(ticket)
        if not ticket.queued or self._roster.eligible(ticket):
            self._stranded.pop(ticket, None)
        else:
            self._stranded.setdefault(ticket, time.monotonic() + self.settings.resume_timeout)

    def _withdraw(self, ticket: Ticket) -> None:
        del self._tickets[ticket.generation]
        self._stranded.pop(ticket, None)
        self._dispatcher.withdraw(ticket)

    def _review(self, now: float) -> None:
        """Take in any change among the workers."""
        if self._roster.refresh(now):
            for ticket in self._tickets.values():
                self._queue(ticket)
            self._dispatcher.run_soon()

    async def _tend(self) -> None:
        """Everything that happens by the clock."""
        nudged_at = 0.0
        while True:
            now = time.monotonic()
            for remote in list(self._roster.remotes.values()):
                self._tend_remote(remote, now)
            self._review(now)
            self._dispatcher.rebalance(time.monotonic())
            while self._stranded and self._stranded[ticket := next(iter(self._stranded))] <= now:
                reason = f"no worker became ready within {self.settings.resume_timeout:g} s"
                ticket.generation.fail(Unavailable(503, reason))
            self.metrics.set_load(
                parked=self._dispatcher.line.choices,
                waiting_at_workers=sum(len(remote.waiting) for remote in self._roster.ready),
                running=sum(remote.running for remote in self._roster.ready),
            )
            if now - nudged_at >= NUDGE_SECONDS:
                nudged_at = now
                self.metrics.flush()
                for generation in list(self._tickets):
                    generation.tend()
            await asyncio.sleep(TICK_SECONDS)

    def _tend_remote(self, remote: Remote, now: float) -> None:
        address = remote.address
        try:
            remote.tick(now)
        except Exception:  # such as running out of descriptors: the other workers and the deadlines go on
            log.exception("Cannot reach worker %s", address)
        if remote.ready:
            self._seen_at[address] = now
        elif now - self._seen_at[address] > FORGET_SECONDS:
            remote.close()
            del self._roster.remotes[address], self._seen_at[address]
            self.metrics.forget(address)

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
                if address not in self._roster.remotes:
                    self._roster.remotes[address] = Remote(address, self.settings.link_secret, owner=self)
            await asyncio.sleep(RESOLVE_SECONDS)
