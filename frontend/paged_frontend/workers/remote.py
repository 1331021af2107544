"""A worker as one frontend sees it: its state, the link to it, and what it says of our choices."""

import logging
import time
from array import array
from collections import OrderedDict
from collections.abc import Container
from typing import Literal, Protocol

from paged_common.link.messages import (
    Abort,
    Accepted,
    AdaptersInUse,
    Attach,
    CheckWeights,
    Detach,
    Draining,
    FilesRead,
    Goodbye,
    Hello,
    LinkMessage,
    LinkUpdate,
    Proceed,
    ReadAdapter,
    Refused,
    Report,
    Returned,
    Switches,
    WeightsInUse,
    Welcome,
)
from paged_common.link.wire import BadMessage

from ..generations.generation import Unavailable
from .link import DRAINING, LOADING, NO_ANSWER, STRANGER, WRONG_SECRET, Link, Loss
from .ticket import Assignment, Ticket
from .workload import Workload

log = logging.getLogger("paged.link")

FIRST_RETRY_SECONDS = 0.05
LAST_RETRY_SECONDS = 0.4
SURE_AFTER = 3  # A worker that is dying may fail a check of its secret or its user, but not this often in a row.


class Owner(Protocol):
    """Places choices with a `Remote`, and hears what becomes of them."""

    def check(self, welcome: Welcome) -> None:
        """Raises `BadMessage` for a worker that is of no use."""

    def joined(self, remote: "Remote") -> None: ...

    def began_draining(self, remote: "Remote") -> None: ...

    def lost(self, remote: "Remote") -> None: ...

    def switched(self, remote: "Remote") -> None: ...

    def changed(self, remote: "Remote") -> None:
        """Hears that a worker has fallen asleep, has woken, or has other weights."""

    def read_files(self, remote: "Remote", answer: FilesRead) -> None: ...

    def reported(self, remote: "Remote", takeovers: int) -> None: ...

    def finished(self, assignment: Assignment) -> None: ...

    def returned(self, assignments: list[Assignment], yielded: bool = False) -> None:
        """Takes back choices that are open, and that no worker has any more."""

    def has_larger(self, remote: "Remote", assignment: Assignment) -> bool:
        """Says whether a worker with the same weights for this choice has a longer context."""


class Remote:
    def __init__(self, address: str, secret: str | None, owner: Owner) -> None:
        self.address = address
        self.linked = False  # It has welcomed the present link, so it is ready or is finishing its work.
        self.loss: Loss | None = NO_ANSWER  # This says why it is not ready.
        self.lost_at = float("-inf")  # It was last linked at this time.
        self.boot = ""  # This is from its latest welcome.
        self.switches = Switches()  # It last said that these were in force.
        self.standby_pid = 0  # This is from the present link's latest report.
        # These two exist once it has been linked.
        self.welcome: Welcome
        self.workload: Workload
        self.prefixes: OrderedDict[int, None] = OrderedDict()  # These hashes were sent here. The oldest is first.
        self._attached: set[str] = set()  # The present link has carried these groups' images.
        self._adapters_in_use: frozenset[str] = frozenset()  # The present link has last been told of these.
        self._weights_in_use: WeightsInUse | None = None
        self._secret = secret
        self._owner = owner
        self._link: Link | None = None
        self.was_cut_off = False  # The last link ended for another reason than a drain.
        self._failed_checks = 0
        self._retry_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS

    @property
    def ready(self) -> bool:
        return self.loss is None

    @property
    def state(self) -> Literal["ready", "loading", "draining", "down"]:
        if self.loss is None:
            return "ready"
        if self.loss is LOADING:
            return "loading"
        return "draining" if self.loss.draining else "down"

    @property
    def can_serve(self) -> bool:
        condition = self.welcome.condition
        has_lost_weights = condition.weights_problem and not condition.digest
        return not (condition.is_asleep or has_lost_weights)

    @property
    def context(self) -> int:
        return self.welcome.info.limits.context

    def has_weights_of(self, ticket: Ticket) -> bool:
        weights = ticket.generation.weights
        return weights is not None and self.welcome.weights_with(ticket.adapter) == weights

    def submit(self, assignment: Assignment) -> None:
        assert self._link
        group = assignment.ticket.group
        files = assignment.choice.job.files
        if files and group not in self._attached:
            self._attached.add(group)
            for digest, file in files.items():
                self._link.send(Attach(group, digest, file))
        self._link.send(assignment.submit())
        assignment.address = self.address
        assignment.sent_at = time.monotonic()
        self.workload.add(assignment)

    def tell(self, message: Switches | ReadAdapter | AdaptersInUse | CheckWeights | WeightsInUse) -> None:
        if self.linked and self._link:
            self._link.send(message)

    def tell_of_adapters_in_use(self, load_ids: frozenset[str]) -> None:
        if load_ids != self._adapters_in_use:
            self._adapters_in_use = load_ids
            self.tell(AdaptersInUse(load_ids))

    def tell_of_weights_in_use(self, in_use: WeightsInUse) -> None:
        if in_use != self._weights_in_use:
            self._weights_in_use = in_use
            self.tell(in_use)

    def detach(self, ticket: Ticket) -> None:
        """Lets the worker drop the images of a request that has ended, if it was ever sent them."""
        if ticket.group in self._attached and self._link:
            self._attached.remove(ticket.group)
            self._link.send(Detach(ticket.group))

    def take_back(self, assignment: Assignment) -> None:
        """Makes a choice ours again at once. Whatever the worker still says of it is ignored."""
        if self.linked and self._link and self.workload.remove(assignment.id):
            self._link.send(Abort(assignment.id))

    def relieve(self, staying: Container[Ticket]) -> None:
        """Returns every choice to the queue, except those of the requests that are staying."""
        running = [each for each in self.workload.running.values() if each.ticket not in staying]
        waiting = [each for each in self.workload.waiting.values() if each.ticket not in staying]
        for assignment in running:
            assignment.interrupt()
        for assignment in running + waiting:
            self.take_back(assignment)
        self._owner.returned(running + waiting)

    def let_go(self) -> None:
        """Hangs up on a worker that is draining, so that it can exit."""
        self._lose(DRAINING)

    def tick(self, now: float) -> None:
        if self._link:
            if self._link.finds_it_loading(now):
                self.loss = LOADING
            self._link.tick(now)
        if not self._link and now >= self._retry_at:
            self._retry_at = now + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
            hello = Hello(is_returning=self.was_cut_off)
            self._link = Link(self.address, self._secret, on_message=self._receive, on_end=self._lose, hello=hello)

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _receive(self, message: LinkMessage) -> None:
        match message:
            case Report(updates=updates, submits=submits, stats=stats) if self.linked:
                self.workload.stats = stats
                self.workload.counted = submits
                self.standby_pid = message.standby_pid
                self._owner.reported(self, message.takeovers)
                now = time.monotonic()
                for update in updates:
                    self._deliver(update, now)
            case Accepted(id=id) if self.linked:
                self._note_accepted(id)
            case Refused(id=id, reason=reason, param=param) if self.linked:
                if assignment := self.workload.remove(id):
                    assignment.refuse(reason, param)
            case Returned(ids=ids, yielded=yielded) if self.linked:
                self._note_returned(ids, yielded)
            case Switches() if self.linked:
                self.switches = message
                self._owner.switched(self)
            case FilesRead() if self.linked:
                self._owner.read_files(self, message)
            case Draining() if self.ready:
                self.loss = DRAINING
                self._owner.began_draining(self)
            case Goodbye(reason=reason, draining=draining):
                self._lose(Loss(reason, crashed=False, draining=draining))
            case Welcome() if not self.linked:
                self._join(message)
            case Welcome():
                self._note_change(message)
            case _:
                raise BadMessage(f"it sent an unexpected {type(message).__name__}")

    def _note_accepted(self, id: str) -> None:
        if (assignment := self.workload.waiting.get(id)) and self._link:
            assignment.accepted = True
            assignment.ticket.accepted = True
            assignment.ticket.generation.wake()
            if assignment.solo:
                self._link.send(Proceed(id))

    def _note_returned(self, ids: list[str], yielded: bool) -> None:
        assignments = []
        for id in ids:
            if not yielded and id in self.workload.running:
                self.workload.running[id].interrupt()
            if assignment := self.workload.remove(id):
                assignments.append(assignment)
        self._owner.returned(assignments, yielded)

    def _note_change(self, welcome: Welcome) -> None:
        has_other_weights = welcome.weights != self.welcome.weights
        self.welcome = welcome
        if has_other_weights:  # Whatever it holds of ours was sent for the old ones.
            self.prefixes.clear()
            self.relieve(staying=())
        self._owner.changed(self)

    def _deliver(self, update: LinkUpdate, now: float) -> None:
        assignment = self.workload.running.get(update.id) or self._start(update, now)
        if assignment is None:
            return  # It was taken back, and the worker had not heard yet.
        choice = assignment.choice
        generation = assignment.ticket.generation
        tokens = update.tokens
        finish = update.finish
        if tokens and update.index != choice.position:
            raise BadMessage(f"it sent position {update.index} where {choice.position} was due")
        if not (tokens or finish):
            return
        if finish:
            self.workload.remove(update.id)
        if finish == "error":
            if update.fault == "request":
                return assignment.refuse(str(update.error), "grammar")
            return generation.fail(Unavailable(500, str(update.error)))
        if update.pooled is not None:
            choice.pooled = array("f", update.pooled)
        if assignment.crashes:
            assignment.crashes = {}
            assignment.solo = False
        outgrown = finish == "length" and self._has_outgrown_us(assignment, gained=len(tokens))
        generation.receive(choice, tokens, update.logprobs, None if outgrown else finish, now)
        if choice.finish:
            self.take_back(assignment)  # The worker knows nothing of stop strings.
            self._owner.finished(assignment)
        elif outgrown:
            assignment.interrupt()
            self._owner.returned([assignment])

    def _start(self, first_update: LinkUpdate, now: float) -> Assignment | None:
        if assignment := self.workload.remove(first_update.id):
            self.workload.running[first_update.id] = assignment
            assignment.interrupted = False
            if not assignment.choice.started:
                assignment.ticket.generation.note_start(assignment.choice, first_update.cached, now)
        return assignment

    def _has_outgrown_us(self, assignment: Assignment, gained: int) -> bool:
        """Says whether it was only this worker's context that ended the reply."""
        wanted = assignment.choice.sampling.max_tokens
        wants_more = wanted is None or assignment.choice.completion_tokens + gained < wanted
        return wants_more and self._owner.has_larger(self, assignment)

    def _join(self, welcome: Welcome) -> None:
        self._owner.check(welcome)
        self.welcome = welcome
        self.boot = welcome.boot
        self.switches = welcome.switches
        self._adapters_in_use = frozenset()
        self._weights_in_use = None
        self.workload = Workload(welcome.info, welcome.stats)
        self.linked = True
        self.loss = None
        self._retry_seconds = FIRST_RETRY_SECONDS
        log.info("Worker %s is ready (pid %d)", self.address, welcome.pid)
        self._owner.joined(self)

    def _lose(self, loss: Loss) -> None:
        self.close()
        self._failed_checks = self._failed_checks + 1 if loss in (WRONG_SECRET, STRANGER) else 0
        if 0 < self._failed_checks < SURE_AFTER:
            loss = NO_ANSWER
        is_news = loss not in (NO_ANSWER, LOADING, DRAINING, self.loss)
        self.loss = loss
        if self.linked:
            self._give_up_assignments(loss)
        elif is_news:
            log.warning("Cannot use worker %s: %s", self.address, loss.reason)

    def _give_up_assignments(self, loss: Loss) -> None:
        running = list(self.workload.running.values())
        assignments = [*running, *self.workload.waiting.values()]
        suspects = {*running, *self.workload.next_to_start()}
        level = logging.INFO if loss == DRAINING else logging.WARNING
        log.log(level, "Worker %s is gone (%s); requests to resume: %d", self.address, loss.reason, len(assignments))
        self.linked = False
        self.standby_pid = 0
        self.was_cut_off = not loss.draining
        self.lost_at = time.monotonic()
        self.workload = Workload(self.welcome.info, self.welcome.stats)
        self.prefixes.clear()
        self._attached.clear()
        for assignment in running:
            assignment.interrupt()
        if loss.crashed and not self.switches.is_halted:  # It was then computing nothing for any of them.
            for assignment in assignments:
                assignment.blame(self.boot, running=assignment in suspects)
        self._owner.returned(assignments)
        self._owner.lost(self)
