"""Keeps the sequences that are open, and what the running ones hold. Planning and committing both work on this.

A sequence either waits and has no slot, or runs and has a slot, pages and its adapter's place.
"""

from collections import deque
from collections.abc import Iterable

from ..api import Fault, Update
from .adapters import AdapterPlaces
from .host_tier import HostTier
from .memory import Memory
from .plan import Plan
from .sequence import Sequence


class OpenSequences:
    def __init__(self, memory: Memory, *, slots: int, adapter_places: int) -> None:
        self.memory = memory
        self.host: HostTier | None = None
        self.adapter_places = AdapterPlaces(adapter_places)
        self.free_slots = list(reversed(range(slots)))
        self.by_id: dict[str, Sequence] = {}
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # The oldest comes first.
        self.updates: list[Update] = []  # The next commit returns these.
        self.arrivals = 0

    def add(self, seq: Sequence) -> None:
        self.arrivals += 1
        self.by_id[seq.request.id] = seq
        self.waiting.append(seq)

    def abort(self, request_id: str) -> None:
        if seq := self.by_id.get(request_id):
            self.close(seq)
        self.updates = [update for update in self.updates if update.id != request_id]

    def reorder(self, request_ids: Iterable[str]) -> None:
        places = {id: place for place, id in enumerate(request_ids)}
        self.waiting = deque(sorted(self.waiting, key=lambda seq: places.get(seq.request.id, -1)))

    def start(self, seq: Sequence, reusable: int, plan: Plan) -> int | None:
        """Lets a waiting sequence run. Returns how many of its positions were cached, or None if it does not fit."""
        reused = self.memory.admit(seq, self.free_slots[-1], reusable, plan)
        if reused is None:
            return None
        self.waiting.remove(seq)
        self.running.append(seq)
        self.free_slots.pop()
        self.adapter_places.take(seq, plan, last_arrival=self.arrivals)
        return reused

    def preempt(self, seq: Sequence) -> None:
        self._release(seq)
        self.waiting.appendleft(seq)

    def close(self, seq: Sequence) -> None:
        del self.by_id[seq.request.id]
        if self.host:
            self.host.forget(seq)
        if seq.slot < 0:
            self.waiting.remove(seq)
        else:
            self._release(seq)

    def fail(self, seq: Sequence, error: str, fault: Fault) -> None:
        self.updates.append(Update(seq.request.id, seq.next_reported, [], finish="error", error=error, fault=fault))
        self.close(seq)

    def take_updates(self) -> list[Update]:
        updates = self.updates
        self.updates = []
        return updates

    def _release(self, seq: Sequence) -> None:
        """Stops a sequence from running. Finishing, aborting and preempting all come here."""
        self.running.remove(seq)
        self.memory.release(seq)
        self.adapter_places.release(seq)
        self.free_slots.append(seq.slot)
        seq.slot = -1
        seq.epoch += 1
