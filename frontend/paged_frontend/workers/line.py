"""The requests that have choices queued, in the order in which they are due. Each tenant has a lane of its own."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from paged_common.link.ordering import QueueKey, Turn, turn_of

from .ticket import Ticket


class _Filing(NamedTuple):
    """Says how a ticket stood when it was last filed."""

    key: QueueKey | None  # It has none while no choice of it is queued.
    queued: int
    placed: int


_NOT_FILED = _Filing(key=None, queued=0, placed=0)


class _Head(NamedTuple):
    """Holds the next ticket of one lane. No two lanes have the same `served_at`, so tickets are never compared."""

    turn: Turn
    served_at: int
    ticket: Ticket


@dataclass(slots=True)
class _Lane:
    served_at: int  # Of tenants that hold equally many choices, the one that was served longest ago goes first.
    placed: int = 0  # Workers hold this many of the tenant's choices.
    # No two keys are equal, so tickets are never compared.
    order: list[tuple[QueueKey, Ticket]] = field(default_factory=list)

    def head(self, place: int) -> _Head | None:
        if place >= len(self.order):
            return None
        key, ticket = self.order[place]
        return _Head(turn_of(key, self.placed), self.served_at, ticket)


class Line:
    def __init__(self) -> None:
        self.choices = 0  # This many are queued in all.
        self._lanes: dict[str, _Lane] = {}  # Each tenant that has open choices is here, by name.
        self._filed: dict[Ticket, _Filing] = {}
        self._clock = count()

    def placed(self, tenant: str) -> int:
        """Counts the choices that workers hold for a tenant that has open ones."""
        return self._lanes[tenant].placed

    def due(self, passed_over: Counter[str]) -> Iterator[Ticket]:
        """Yields tickets in their turns, until the line is changed. It leaves out so many at the head of each lane.

        To ask for the next ticket is to pass over the last one, which is then counted in `passed_over`.
        """
        heads = [head for tenant, lane in self._lanes.items() if (head := lane.head(passed_over[tenant]))]
        heapq.heapify(heads)
        while heads:
            ticket = heapq.heappop(heads).ticket
            yield ticket
            passed_over[ticket.tenant] += 1
            if head := self._lanes[ticket.tenant].head(passed_over[ticket.tenant]):
                heapq.heappush(heads, head)

    def update(self, ticket: Ticket) -> None:
        """Files a ticket again. Call it after every change to the ticket."""
        before = self._filed.pop(ticket, _NOT_FILED)
        now = _Filing(key=ticket.key if ticket.queued else None, queued=ticket.queued, placed=len(ticket.placed))
        if now != _NOT_FILED:
            self._filed[ticket] = now
        self.choices += now.queued - before.queued

        lane = self._lanes.get(ticket.tenant) or _Lane(served_at=next(self._clock))
        if before.key:
            del lane.order[bisect_left(lane.order, (before.key,))]
        if now.key:
            insort(lane.order, (now.key, ticket))
        lane.placed += now.placed - before.placed
        if now.placed > before.placed:
            lane.served_at = next(self._clock)
        if lane.order or lane.placed:
            self._lanes[ticket.tenant] = lane
        else:
            self._lanes.pop(ticket.tenant, None)
