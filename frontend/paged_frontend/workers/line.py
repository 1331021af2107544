"""The requests that have choices queued, in the order in which they are due."""

from bisect import bisect_left, insort

from paged_common.link.ordering import QueueKey

from .ticket import Ticket


class Line:
    def __init__(self) -> None:
        self.choices = 0  # This many are queued in all.
        self._order: list[tuple[QueueKey, Ticket]] = []  # No two keys are equal, so tickets are never compared.
        self._filed: dict[Ticket, tuple[QueueKey, int]] = {}  # Each had this key and this many choices when filed.

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, place: int) -> Ticket:
        return self._order[place][1]

    def update(self, ticket: Ticket) -> None:
        """Files a ticket again. Call it after every change to the ticket."""
        if filed := self._filed.pop(ticket, None):
            key, queued = filed
            del self._order[bisect_left(self._order, (key,))]
            self.choices -= queued
        if ticket.queued:
            key = ticket.key
            self._filed[ticket] = (key, ticket.queued)
            insort(self._order, (key, ticket))
            self.choices += ticket.queued
