"""Admits a frontend's requests, and sees each through whatever happens to the workers."""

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

from paged_common.link.messages import FilesRead, WeightsOrder, Welcome
from paged_common.settings import FrontendSettings
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Info, Limits, RequestError, Stats

from ..generations.choice import Job
from ..generations.generation import Generation, Terms, Unavailable
from ..telemetry.metrics import Metrics, WorkerState
from ..telemetry.registry import Registry
from ..tenants.quotas import Quotas
from .adapters import Adapters
from .compatibility import Compatibility
from .discovery import Discovery
from .dispatch import Dispatcher
from .readings import Readings
from .remote import Remote
from .roster import Roster
from .switchboard import Switchboard
from .ticket import Assignment, Ticket
from .weights import Weights

log = logging.getLogger("paged.pool")

TICK_SECONDS = 0.05
FIRST_CONTACT_SECONDS = 0.5
NUDGE_SECONDS = 0.5
PREPARING_SECONDS = 10.0  # A stream with a grammar or images has its start held back for this long while it is queued.
CHECKED_AT_ONCE = 2**18  # After checking this many prompt tokens, the event loop runs its other work.
NO_WEIGHTS = "the weights that are to be served cannot be read, so an admin must update them again"
NO_STATS = Stats(free_blocks=0, total_blocks=0, waiting=0, running=0)


class Pool:
    """Holds a frontend's workers for one model. Use it inside `async with`, from one event loop."""

    def __init__(
        self, settings: FrontendSettings, model_dir: Path, tokenizer: Tokenizer, *, registry: Registry, quotas: Quotas
    ) -> None:
        self.settings = settings
        self.metrics = Metrics(registry, settings.model_names[0], self.workers)
        self.was_ready = asyncio.Event()
        self._tokenizer = tokenizer
        self._quotas = quotas
        self._compatibility = Compatibility(settings, model_dir)
        self._roster = Roster(settings.resume_timeout)
        new_remote = partial(Remote, secret=settings.link_secret, owner=self)
        self._discovery = Discovery(self._roster, new_remote, on_forget=self.metrics.forget)
        self._dispatcher = Dispatcher(self._roster)
        self.switchboard = Switchboard(
            self._roster,
            settings.model_names[0],
            resume_timeout=settings.resume_timeout,
            on_new_weights=self._hold_for_new_weights,
        )
        self._readings = Readings(self._roster, settings.resume_timeout)
        named = [adapter.name for adapter in settings.adapters]
        self.adapters = Adapters(self._roster, self.switchboard, self._readings, named=named)
        self.weights = Weights(self._roster, self.switchboard, self._readings, settings.resume_timeout)
        self._tickets: dict[Generation, Ticket] = {}
        self._image_bytes: Counter[str] = Counter()  # The files of each tenant's open requests take so many.
        self._arrivals = count()
        self._stranded: dict[Ticket, float] = {}  # No worker may serve these. The earliest deadline is first.
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._tend())]
        self._tasks += [asyncio.create_task(self._discovery.follow(each)) for each in self.settings.endpoints]
        with suppress(TimeoutError):  # Without this wait, the first requests would get 503 although workers are up.
            await asyncio.wait_for(self.was_ready.wait(), FIRST_CONTACT_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        self.fail_all()
        for remote in self._roster.remotes.values():
            remote.close()

    # Routes call the following.

    @property
    def info(self) -> Info:
        """Describes the worker with the longest context, which may be down for the moment. Any thread may ask."""
        if (info := self._roster.info) is None:
            raise Unavailable(503, "no worker is ready yet: see /health")
        return info

    @property
    def limits(self) -> Limits:
        return self.info.limits

    def workers(self) -> list[WorkerState]:
        return [_state_of(remote) for remote in self._roster.remotes.values()]

    def fingerprints(self, adapter: str | None) -> set[str]:
        """Returns the fingerprints with which the ready workers would answer for this adapter."""
        choice = self.adapters.choice_for(adapter)
        return {weights for remote in self._roster.ready if (weights := remote.welcome.weights_with(choice))}

    def problem(self) -> str | None:
        """Says why no request could run right now, or returns None if one could."""
        if any(not remote.welcome.condition.weights_problem for remote in self._roster.ready):
            return None
        if self._roster.ready:
            return f"no worker is ready: {NO_WEIGHTS}"
        reasons = "; ".join(sorted({remote.loss.reason for remote in self._roster.remotes.values() if remote.loss}))
        return f"no worker is ready: {reasons or 'none has an address yet'}"

    async def start(
        self,
        request_id: str,
        jobs: Sequence[Job],
        terms: Terms,
        on_admitted: Callable[[Generation], object] | None = None,
    ) -> Generation:
        """Admits all of the jobs or none. The generation ends with the calling task, if not before."""
        await self._check_jobs(jobs)
        if terms.adapter:
            self.adapters.check_served(terms.adapter)
        self._check_queue(len(jobs), terms.tenant_name)
        image_bytes = sum(map(len, jobs[0].files.values()))  # A request's jobs share their images.
        self._check_image_bytes(image_bytes, terms.tenant_name)
        if terms.tenant:
            self._quotas.take(terms.tenant)
        generation = Generation(request_id, terms, self._tokenizer, self.metrics)
        if on_admitted:
            on_admitted(generation)
        ticket = Ticket(generation, self._arrivals, self.adapters.choice_for(terms.adapter))
        ticket.image_bytes = image_bytes
        self._image_bytes[ticket.tenant] += image_bytes
        self._tickets[generation] = ticket
        generation.on_end = partial(self._withdraw, ticket)
        task = asyncio.current_task()
        assert task
        task.add_done_callback(lambda _: generation.cancel())
        self._take_on(ticket, jobs)
        if jobs[0].needs_preparing:
            await self._await_acceptance(ticket)
        return generation

    async def start_wave(self, generation: Generation, jobs: Sequence[Job]) -> None:
        """Adds jobs to a request that has been admitted, and whose earlier ones are done."""
        try:
            await self._check_jobs(jobs)
        except RequestError as error:
            generation.fail(error)
        generation.check()
        self._take_on(self._tickets[generation], jobs)

    def fail_all(self) -> None:
        for generation in list(self._tickets):
            generation.fail(Unavailable(503, "the server is shutting down"))

    # Remotes call the following, which `Owner` describes.

    def check(self, welcome: Welcome) -> None:
        self._compatibility.check(welcome)

    def joined(self, remote: Remote) -> None:
        self.switchboard.compare_with(remote)  # This comes before any request is sent to it.
        self._readings.forget_questions_to(remote)
        self.metrics.count_engine(remote.address, None)
        self.was_ready.set()
        for ticket in self._tickets.values():
            for assignment in ticket.assignments:
                assignment.crashes.pop(remote.boot, None)  # If we knew this boot, then only the link was lost.
        self._review(time.monotonic())

    def began_draining(self, remote: Remote) -> None:
        self._review(time.monotonic())
        if staying := self._relieve(remote):
            log.info("Worker %s is draining; requests that only it can finish: %d", remote.address, staying)

    def lost(self, remote: Remote) -> None:
        self._review(time.monotonic())

    def switched(self, remote: Remote) -> None:
        self.switchboard.compare_with(remote)

    def changed(self, remote: Remote) -> None:
        self._queue_all()

    def read_files(self, remote: Remote, answer: FilesRead) -> None:
        self._readings.take_answer(remote, answer)

    def reported(self, remote: Remote, takeovers: int) -> None:
        if takeovers > 0:
            self.metrics.takeovers.inc(takeovers)
        self.metrics.count_engine(remote.address, remote.workload.stats)
        self._dispatcher.run_soon()

    def finished(self, assignment: Assignment) -> None:
        assignment.ticket.placed.discard(assignment)
        self._dispatcher.line.update(assignment.ticket)

    def returned(self, assignments: list[Assignment], yielded: bool = False) -> None:
        for assignment in assignments:
            ticket = assignment.ticket
            if ticket.generation.ended:
                continue
            if yielded:
                self.metrics.yields.inc()
            else:
                self.metrics.resumes.inc()
                ticket.generation.note_resume(assignment.choice, assignment.address)
            ticket.enqueue([assignment])
            self._queue(ticket)
        self._dispatcher.run_soon()

    def has_larger(self, remote: Remote, assignment: Assignment) -> bool:
        return self._roster.has_larger(remote, assignment.ticket)

    async def _check_jobs(self, jobs: Sequence[Job]) -> None:
        limits = self.limits
        checked = 0
        for job in jobs:
            limits.check(job.tokens, job.sampling)
            checked += len(job.tokens)
            if checked > CHECKED_AT_ONCE:
                checked = 0
                await asyncio.sleep(0)

    def _check_queue(self, choices: int, tenant: str) -> None:
        """Refuses a newcomer if too many choices would go before its own.

        Requests alternate, so none counts with more choices than the newcomer has. Tenants alternate too, so none
        counts with more than the newcomer's tenant would have.
        """
        workloads = [remote.workload for remote in self._roster.ready]
        limit = self.settings.max_queued_requests + sum(workload.free_slots for workload in workloads)
        if self._dispatcher.line.choices + sum(len(workload.waiting) for workload in workloads) < limit:
            return
        placed = Counter(assignment.ticket for workload in workloads for assignment in workload.waiting.values())
        waiting: Counter[str] = Counter()
        for ticket in self._tickets.values():
            waiting[ticket.tenant] += min(ticket.queued + placed.get(ticket, 0), choices)
        ahead = sum(min(count, waiting[tenant] + choices) for count in waiting.values())
        if ahead >= limit:
            raise Unavailable(429, f"the queue is full, with {ahead} requests waiting: try again shortly")

    def _check_image_bytes(self, more: int, tenant: str) -> None:
        """Bounds the memory that open requests' images take.

        A tenant that holds none always passes, so that no other can lock it out.
        """
        if not more or not self._image_bytes[tenant]:
            return
        if self._image_bytes.total() + more > self.settings.max_queued_image_bytes:
            raise Unavailable(429, "the images of open requests fill --max-queued-image-bytes: try again shortly")

    def _take_on(self, ticket: Ticket, jobs: Sequence[Job]) -> None:
        ticket.generation.take_on(jobs)
        ticket.take_on_choices()
        self._queue(ticket)
        self._dispatcher.run()

    async def _await_acceptance(self, ticket: Ticket) -> None:
        """Waits until a worker has prepared a choice, so that a bad grammar or image is an error before any stream.

        The wait for a worker may take minutes, and only a stream that has started can be kept alive.
        """
        generation = ticket.generation
        while not (ticket.accepted or generation.ended or ticket in self._stranded):
            if not ticket.placed and time.monotonic() - generation.created_at > PREPARING_SECONDS:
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
        self._image_bytes[ticket.tenant] -= ticket.image_bytes
        if tenant := ticket.generation.terms.tenant:
            self._quotas.release(tenant)
        self._stranded.pop(ticket, None)
        self._dispatcher.withdraw(ticket)

    def _review(self, now: float) -> None:
        """Takes in any change among the workers."""
        if self._roster.refresh(now):
            self._queue_all()

    def _queue_all(self) -> None:
        for ticket in self._tickets.values():
            self._queue(ticket)
        self._dispatcher.run_soon()

    def _hold_for_new_weights(self, replaced: WeightsOrder) -> None:
        """Leaves only the requests that have started on the weights that are being replaced."""
        self._roster.ordered_digest = self.switchboard.weights.digest
        started = [ticket for ticket in self._tickets.values() if ticket.generation.started_at]
        self.weights.note_open_replies(started, replaced)
        for ticket in self._tickets.values():
            if not ticket.generation.started_at:
                self._dispatcher.recall(ticket)
        self._queue_all()

    def _extend_deadlines(self, now: float, *, also_of_started: bool) -> None:
        """Has the wait for a worker count only from now. The earliest deadline stays first."""
        for ticket in list(self._stranded):
            if also_of_started or not ticket.generation.started_at:
                del self._stranded[ticket]
                self._stranded[ticket] = now + self.settings.resume_timeout

    def _relieve(self, remote: Remote) -> int:
        """Leaves a draining worker only the requests that no ready one can carry on, and returns their number."""
        started = [ticket for ticket in self._tickets.values() if ticket.generation.started_at]
        staying = {ticket for ticket in started if remote in self._roster.eligible(ticket)}
        if staying:
            remote.relieve(staying)
        else:
            remote.let_go()
        return len(staying)

    def _fail_the_overdue(self, now: float) -> None:
        while self._stranded:
            ticket, deadline = next(iter(self._stranded.items()))
            if deadline > now:
                return
            reason = f"no worker became ready within {self.settings.resume_timeout:g} s"
            if self._roster.ready and self.problem():
                reason += f": {NO_WEIGHTS}"
            elif self._roster.ready and not ticket.may_change_weights:
                reason += " with the weights that began this reply, and it cannot go on with others: send it again"
            ticket.generation.fail(Unavailable(503, reason))

    async def _tend(self) -> None:
        """Does everything that happens by the clock."""
        nudged_at = 0.0
        while True:
            now = time.monotonic()
            self._discovery.tick(now)
            self._review(now)
            for remote in self._roster.draining:
                self._relieve(remote)
            self.weights.tell_of_use()
            if self.switchboard.is_paused or self.switchboard.is_asleep:
                self._extend_deadlines(now, also_of_started=True)
            else:
                if self.weights.are_changing:  # A reply without a worker must end, or the update waits for ever.
                    self._extend_deadlines(now, also_of_started=False)
                self._dispatcher.rebalance(time.monotonic())
                self._fail_the_overdue(now)
            self.metrics.set_load(
                parked=self._dispatcher.line.choices,
                waiting_at_workers=sum(len(remote.workload.waiting) for remote in self._roster.linked),
                running=sum(len(remote.workload.running) for remote in self._roster.linked),
            )
            if now - nudged_at >= NUDGE_SECONDS:
                nudged_at = now
                self.metrics.flush()
                self.adapters.tell_of_use(ticket.adapter for ticket in self._tickets.values())
                for generation in list(self._tickets):
                    generation.tend()
            await asyncio.sleep(TICK_SECONDS)


def _state_of(remote: Remote) -> WorkerState:
    return WorkerState(
        address=remote.address,
        state=remote.state,
        pid=remote.welcome.pid if remote.linked else None,
        stats=remote.workload.stats if remote.linked else NO_STATS,
        block_size=remote.welcome.info.limits.block_size if remote.linked else 0,
        boot=remote.boot,
        reason=remote.loss.reason if remote.loss else None,
        standby_pid=remote.standby_pid or None,
    )
