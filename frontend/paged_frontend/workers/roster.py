"""Which workers there are to count on, and which of them may serve a request."""

from paged_inference_engine.api import Info

from .remote import Remote
from .ticket import Ticket


class Roster:
    def __init__(self, resume_timeout: float) -> None:
        self.remotes: dict[str, Remote] = {}  # by address
        self.ready: list[Remote] = []
        self.info: Info | None = None  # of the expected worker with the longest context, or of the last such
        self.adapters: list[str] = []  # the names that the expected workers have, or the last such
        self._expected: list[Remote] = []  # ready, or lost so lately that requests still wait for them
        self._context = 0
        self._resume_timeout = resume_timeout

    def refresh(self, now: float) -> bool:
        """Returns whether anything has changed."""
        before = self.ready, self._expected
        self.ready = [remote for remote in self.remotes.values() if remote.ready]
        self._expected = [r for r in self.remotes.values() if r.ready or now - r.lost_at < self._resume_timeout]
        if largest := max(self._expected, key=lambda remote: remote.context, default=None):
            self.info, self._context = largest.welcome.info, largest.context
            self.adapters = list(dict.fromkeys(name for remote in self._expected for name in remote.welcome.adapters))
        return before != (self.ready, self._expected)

    def eligible(self, ticket: Ticket) -> list[Remote]:
        """The ready workers that its whole reply fits and, if there are any among them, only those with its weights."""
        need, weights = ticket.need(self._context), ticket.generation.weights
        fitting = [remote for remote in self.ready if remote.context >= need and ticket.suits(remote.welcome)]
        if weights is None:
            return fitting
        same = [remote for remote in fitting if remote.welcome.weights_with(ticket.adapter) == weights]
        return fitting if not same and ticket.may_change_weights else same

    def has_larger(self, remote: Remote, ticket: Ticket) -> bool:
        larger = [other.welcome for other in self._expected if other.context > remote.context]
        weights = remote.welcome.weights_with(ticket.adapter)
        return any(ticket.suits(other) and other.weights_with(ticket.adapter) == weights for other in larger)
