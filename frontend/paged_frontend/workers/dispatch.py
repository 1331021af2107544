"""Binds choices to workers as late as it can: a worker gets what it can start now, and a few spares.

The spares are those whose turn is next. One that a newcomer goes before is recalled, as is one that waits while
another worker could run it.
"""

import asyncio
import time

from .line import Line
from .remote import Remote
from .roster import Roster
from .routing import PREFIX_WORTH, choose
from .ticket import Entry, Ticket

TURN_SECONDS = 0.02  # of the event loop's time, after which the rest is placed in its next turn
PATIENCE_SECONDS = 0.25  # that a choice waits at one worker, which may have its prompt cached, while another is free


class Dispatcher:
    def __init__(self, roster: Roster) -> None:
        self.line = Line()
        self._roster = roster
        self._due = False

    def run_soon(self) -> None:
        """Once, however many messages this turn of the event loop has read."""
        if self.line and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self.run)

    def run(self) -> None:
        """Go down the line. A worker that cannot take one request can take none that comes after it."""
        self._due = False
        deadline, place = time.monotonic() + TURN_SECONDS, 0
        full: set[Remote] = set()
        while place < len(self.line) and len(full) < len(self._roster.ready):
            ticket = self.line[place]
            remotes = [remote for remote in self._roster.eligible(ticket) if remote not in full]
            if not (remotes and self._place(ticket, remotes)):
                full.update(remotes)
                place += 1
            elif time.monotonic() > deadline:
                return self.run_soon()

    def rebalance(self, now: float) -> None:
        """Move choices that one worker has passed over to another that can start them."""
        if not any(remote.load < remote.slots for remote in self._roster.ready):
            return
        for remote in self._roster.ready:
            for entry in list(remote.waiting.values()):
                if now - entry.sent_at < PATIENCE_SECONDS or entry.number > remote.counted or not _is_movable(entry):
                    continue
                others = [other for other in self._roster.eligible(entry.ticket) if not other.stats.waiting]
                adapter, weights = entry.ticket.adapter, entry.ticket.generation.weights
                same = [other for other in others if other.welcome.weights_with(adapter) == weights]
                if free := [other for other in same if other is not remote and other.could_start(entry)]:
                    remote.recall(entry)
                    choose(free, entry).submit(entry)
                if time.monotonic() > now + TURN_SECONDS:
                    return

    def withdraw(self, ticket: Ticket) -> None:
        for entry in ticket.placed:
            self._roster.remotes[entry.address].recall(entry)
        ticket.close()
        self.line.update(ticket)
        self.run_soon()

    def _place(self, ticket: Ticket, remotes: list[Remote]) -> bool:
        """Send its first choice to one of these, if any has room or holds a spare whose turn is later."""
        first = ticket.first
        if any(remote.has_room(first) for remote in remotes):
            # One that is just full may be worth the wait for its cache.
            near = [r for r in remotes if r.has_room(first) or len(r.waiting) < r.spares + PREFIX_WORTH]
            self._send(ticket, choose(near, first))
            return True
        turn = ticket.turn
        later = {remote: last for remote in remotes if (last := _last_in_turn(remote)) and turn < last.turn}
        if later:
            remote = choose(list(later), first)
            self._recall(later[remote])
            self._send(ticket, remote)
        return bool(later)

    def _send(self, ticket: Ticket, remote: Remote) -> None:
        if ticket.generation.weights != remote.welcome.weights_with(ticket.adapter):
            for entry in list(ticket.placed):
                self._recall(entry)
            ticket.change_weights(remote.welcome)
        remote.submit(ticket.place_first())
        self.line.update(ticket)

    def _recall(self, entry: Entry) -> None:
        self._roster.remotes[entry.address].recall(entry)
        entry.ticket.enqueue([entry])
        self.line.update(entry.ticket)


def _last_in_turn(remote: Remote) -> Entry | None:
    spares = [entry for entry in reversed(remote.waiting.values()) if not entry.solo]
    return max(spares, key=lambda entry: entry.turn, default=None)


def _is_movable(entry: Entry) -> bool:
    """One whose grammar is still compiling would only start that again."""
    return not entry.solo and (entry.accepted or not entry.choice.job.grammar)
