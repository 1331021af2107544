"""The requests that have choices queued, in the order of their turns."""

from bisect import bisect_left, insort

from paged_common.link.turns import Turn

from .ticket import Ticket


class Line:
    def __init__(self) -> None:
        self.choices = 0  # queued in all
        self._order: list[tuple[Turn, Ticket]] = []  # no two turns are equal, so tickets are never compared
        self._filed: dict[Ticket, tuple[Turn, int]] = {}  # with its turn and its queued choices at that time

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, place: int) -> Ticket:
        return self._order[place][1]

    def update(self, ticket: Ticket) -> None:
        """Call it after every change to the ticket."""
        if filed := self._filed.pop(ticket, None):
            turn, queued = filed
            del self._order[bisect_left(self._order, (turn,))]
            self.choices -= queued
        if ticket.queued:
            turn = ticket.turn
            self._filed[ticket] = turn, ticket.queued
            insort(self._order, (turn, ticket))
            self.choices += ticket.queued
