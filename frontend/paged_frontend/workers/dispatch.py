"""Binds choices to workers as late as it can: a worker gets what it can start now, and a few spares.

The spares are the choices that are due next. One is taken back if a newcomer goes before it, or if it waits while
another worker could run it.
"""

import asyncio
import time
from collections import Counter

from paged_common.link.ordering import QueueKey, Turn, turn_of

from .line import Line
from .remote import Remote
from .roster import Roster
from .routing import PREFIX_WORTH, choose
from .ticket import Assignment, Ticket

SLICE_SECONDS = 0.02  # After this long, the event loop runs its other work before the rest is placed.
PATIENCE_SECONDS = 0.25  # A choice waits this long at a worker that may have its prompt cached, while another is free.


class Dispatcher:
    def __init__(self, roster: Roster) -> None:
        self.line = Line()
        self._roster = roster
        self._due = False

    def run_soon(self) -> None:
        """Has `run` called once, however many messages the event loop reads before then."""
        if self.line.choices and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self.run)

    def run(self) -> None:
        """Goes down the line. A worker that cannot take one request can take none that comes after it."""
        self._due = False
        deadline = time.monotonic() + SLICE_SECONDS
        full: set[Remote] = set()
        passed_over: Counter[str] = Counter()  # This counts tickets, by tenant.
        while self._place_next(full, passed_over):
            if time.monotonic() > deadline:
                return self.run_soon()

    def rebalance(self, now: float) -> None:
        """Moves choices that one worker has passed over to another that can start them."""
        if not any(remote.workload.load < remote.workload.slots for remote in self._roster.ready):
            return
        for remote in self._roster.ready:
            for assignment in list(remote.workload.waiting.values()):
                was_passed_over = assignment.number <= remote.workload.counted
                if not was_passed_over or now - assignment.sent_at < PATIENCE_SECONDS or not _is_movable(assignment):
                    continue
                if free := self._others_that_could_start(assignment, remote):
                    remote.take_back(assignment)
                    choose(free, assignment).submit(assignment)
                if time.monotonic() > now + SLICE_SECONDS:
                    return

    def recall(self, ticket: Ticket) -> None:
        """Puts all of a request's choices back in the line."""
        for assignment in list(ticket.placed):
            self._requeue(assignment)

    def withdraw(self, ticket: Ticket) -> None:
        for assignment in ticket.placed:
            self._roster.remotes[assignment.address].take_back(assignment)
        if ticket.image_bytes:
            for remote in self._roster.remotes.values():
                remote.detach(ticket)
        ticket.close()
        self.line.update(ticket)
        self.run_soon()

    def _place_next(self, full: set[Remote], passed_over: Counter[str]) -> bool:
        """Places one choice, if any can be placed. The workers that turn a request down are added to `full`."""
        workers = len(self._roster.linked)
        for ticket in self.line.due(passed_over):
            remotes = [remote for remote in self._roster.eligible(ticket) if remote not in full]
            if remotes and self._place(ticket, remotes):
                return True
            full.update(remotes)
            if len(full) == workers:
                break
        return False

    def _others_that_could_start(self, assignment: Assignment, holder: Remote) -> list[Remote]:
        ticket = assignment.ticket
        others = [other for other in self._roster.eligible(ticket) if other is not holder]
        without_queue = [other for other in others if other.has_weights_of(ticket) and not other.workload.stats.waiting]
        return [other for other in without_queue if other.workload.could_start(assignment)]

    def _place(self, ticket: Ticket, remotes: list[Remote]) -> bool:
        """Sends the first choice to one of these workers, if any has room or holds a spare that is due later."""
        first = ticket.first
        if any(remote.workload.has_room(first) for remote in remotes):
            # A worker that is only just full may be worth the wait for its cache.
            candidates = [remote for remote in remotes if remote.workload.has_room(first) or _is_just_full(remote)]
            self._send(ticket, choose(candidates, first))
            return True
        later_spares = {remote: spare for remote in remotes if (spare := self._spare_due_after(ticket, remote))}
        if later_spares:
            remote = choose(list(later_spares), first)
            self._requeue(later_spares[remote])
            self._send(ticket, remote)
        return bool(later_spares)

    def _spare_due_after(self, ticket: Ticket, remote: Remote) -> Assignment | None:
        """Returns the worker's last spare, if the ticket goes before it. At an equal turn, another tenant's stays."""
        own_key = ticket.key
        own_turn = turn_of(own_key, self.line.placed(ticket.tenant))
        later: list[tuple[Turn, QueueKey, Assignment]] = []
        for spare in reversed(remote.workload.waiting.values()):
            if spare.solo:
                continue
            key = spare.key
            tenant = spare.ticket.tenant
            if tenant == ticket.tenant:
                turn = turn_of(key, own_turn.held)
                is_later = key > own_key
            else:
                turn = turn_of(key, self.line.placed(tenant) - 1)
                is_later = turn > own_turn
            if is_later:
                later.append((turn, key, spare))
        return max(later, key=lambda entry: entry[:2])[-1] if later else None

    def _send(self, ticket: Ticket, remote: Remote) -> None:
        if not remote.has_weights_of(ticket):
            self.recall(ticket)
            ticket.change_weights(remote.welcome.weights_with(ticket.adapter))
        remote.submit(ticket.place_first())
        self.line.update(ticket)

    def _requeue(self, assignment: Assignment) -> None:
        self._roster.remotes[assignment.address].take_back(assignment)
        assignment.ticket.enqueue([assignment])
        self.line.update(assignment.ticket)


def _is_just_full(remote: Remote) -> bool:
    return len(remote.workload.waiting) < remote.workload.spares + PREFIX_WORTH


def _is_movable(assignment: Assignment) -> bool:
    """Says whether moving a choice loses nothing. One that the worker is still preparing would start that again."""
    return not assignment.solo and (assignment.accepted or not assignment.choice.job.needs_preparing)
