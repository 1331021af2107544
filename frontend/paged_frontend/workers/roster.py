"""Which workers there are to count on, and which of them may serve a request."""

from paged_inference_engine.api import Info

from .remote import Remote
from .ticket import Ticket


class Roster:
    def __init__(self, resume_timeout: float) -> None:
        self.remotes: dict[str, Remote] = {}  # The key is the address.
        self.ready: list[Remote] = []
        self.draining: list[Remote] = []  # These are still linked, to finish what no other worker can.
        self._expected: list[Remote] = []  # These are linked, or were lost so lately that requests still wait for them.
        # The next three describe the expected workers, and keep their values while there is none.
        self.info: Info | None = None  # This is from the one with the longest context.
        self.adapters: list[str] = []
        self._longest_context = 0
        self._resume_timeout = resume_timeout
        self.ordered_digest = ""  # Once an admin has ordered weights, requests start only on these.

    @property
    def linked(self) -> list[Remote]:
        return self.ready + self.draining

    def refresh(self, now: float) -> bool:
        """Sorts the workers by their present states, and returns whether anything has changed."""
        before = (self.ready, self.draining, self._expected)
        remotes = self.remotes.values()
        self.ready = [remote for remote in remotes if remote.ready]
        self.draining = [remote for remote in remotes if remote.linked and not remote.ready]
        self._expected = [remote for remote in remotes if remote.linked or now - remote.lost_at < self._resume_timeout]
        if largest := max(self._expected, key=lambda remote: remote.context, default=None):
            self.info = largest.welcome.info
            self.adapters = list(dict.fromkeys(name for remote in self._expected for name in remote.welcome.adapters))
            self._longest_context = largest.context
        return before != (self.ready, self.draining, self._expected)

    def eligible(self, ticket: Ticket) -> list[Remote]:
        """Returns the workers that may serve a request, which are the first of these sets that is not empty.

        1. The ready workers with its weights.
        2. The draining workers with its weights, if it has started.
        3. Any ready workers with the ordered weights, if it has none yet or can start over.

        A worker that is asleep is in none of them.
        """
        if ticket.generation.weights:
            if same := self._ready_with_weights_of(ticket) or self._draining_for(ticket):
                return same
            if not ticket.may_change_weights:
                return []
        needed = ticket.needed_context(self._longest_context)
        usable = [remote for remote in self.ready if remote.can_serve and self.has_ordered_weights(remote)]
        fitting = [remote for remote in usable if remote.context >= needed]
        return [remote for remote in fitting if remote.welcome.weights_with(ticket.adapter) is not None]

    def has_ordered_weights(self, remote: Remote) -> bool:
        return self.ordered_digest in ("", remote.welcome.condition.digest)

    def has_larger(self, remote: Remote, ticket: Ticket) -> bool:
        return any(other.context > remote.context and other.has_weights_of(ticket) for other in self._expected)

    def _ready_with_weights_of(self, ticket: Ticket) -> list[Remote]:
        """Lists those that the reply fits. A longer context on other weights is of no use to it, and does not count."""
        same = [remote for remote in self._expected if remote.has_weights_of(ticket)]
        needed = ticket.needed_context(max((remote.context for remote in same), default=0))
        return [remote for remote in same if remote.ready and remote.can_serve and remote.context >= needed]

    def _draining_for(self, ticket: Ticket) -> list[Remote]:
        if not ticket.generation.started_at:
            return []
        fitting = [remote for remote in self.draining if remote.context >= ticket.least_context]
        return [remote for remote in fitting if remote.can_serve and remote.has_weights_of(ticket)]
