"""The choices that one worker holds for this frontend, and how much room it has for more."""

from collections import Counter

from paged_common.link.ordering import starting_order
from paged_inference_engine.api import Info, Stats

from .ticket import Assignment

# A frontend keeps a quarter as many choices waiting at a worker as that has slots, so that a slot is filled in the step
# after it falls free, however long our answer takes.
SLOTS_PER_SPARE = 4
FEWEST_SPARES = 2


class Workload:
    """Keeps the accounts of one link, from its `Welcome` to its end."""

    def __init__(self, info: Info, stats: Stats) -> None:
        self.stats = stats  # These are from the worker's last report, and cover all frontends.
        self.slots = info.max_num_seqs
        self.spares = max(self.slots // SLOTS_PER_SPARE, FEWEST_SPARES)
        self.sent = 0  # This many submits have gone down the link.
        self.counted = 0  # The stats include this many of them.
        self.waiting: dict[str, Assignment] = {}  # The worker has not started these. The oldest is first.
        self.running: dict[str, Assignment] = {}
        self._info = info
        self._waiting_tokens = 0

    @property
    def load(self) -> int:
        """Counts the requests of all frontends, with those of ours that are still on their way."""
        return self.stats.running + self.stats.waiting + self.sent - self.counted

    @property
    def free_slots(self) -> int:
        """Counts the slots that a newcomer could have. A worker that leaves requests waiting has none to offer."""
        return 0 if self.stats.waiting else self.slots - self.stats.running

    def could_start(self, assignment: Assignment) -> bool:
        """Says whether there is a slot and there are blocks for a choice, after all that is waiting there."""
        return self.load < self.slots and self._has_blocks(assignment)

    def has_room(self, assignment: Assignment) -> bool:
        """Says whether a choice could start now, or be one of the spares."""
        if len(self.waiting) < self.spares:
            return True
        return self._has_blocks(assignment) and self.load < self.slots + self.spares

    def add(self, assignment: Assignment) -> None:
        self.sent += 1
        assignment.number = self.sent
        self.waiting[assignment.id] = assignment
        self._waiting_tokens += self._pool_tokens_for(assignment)

    def remove(self, id: str) -> Assignment | None:
        if assignment := self.waiting.pop(id, None):
            self._waiting_tokens -= self._pool_tokens_for(assignment)
            return assignment
        return self.running.pop(id, None)

    def next_to_start(self) -> list[Assignment]:
        """Lists those that the step after the last report had room for. A crash in it leaves their start untold."""
        free_slots = max(self.slots - self.stats.running, 0)
        free_tokens = self._free_tokens
        step_tokens = 0
        starting = []
        waiting = [(assignment, assignment.key, assignment.ticket.tenant) for assignment in self.waiting.values()]
        running = Counter(assignment.ticket.tenant for assignment in self.running.values())
        for assignment in starting_order(waiting, running)[:free_slots]:
            step_is_full = step_tokens >= self._info.max_num_batched_tokens
            step_tokens += assignment.choice.length
            free_tokens -= self._pool_tokens_for(assignment)
            if step_is_full or free_tokens < 0:
                break
            starting.append(assignment)
        return starting

    @property
    def _free_tokens(self) -> int:
        return self.stats.free_blocks * self._info.limits.block_size

    def _pool_tokens_for(self, assignment: Assignment) -> int:
        return self._info.limits.held_tokens(assignment.choice.length)

    def _has_blocks(self, assignment: Assignment) -> bool:
        return self._waiting_tokens + self._pool_tokens_for(assignment) < self._free_tokens
