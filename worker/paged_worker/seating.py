"""The requests in the engine, from all frontends: which starts next, and which must give up its slot for that."""

from collections import Counter

from paged_common.link.messages import Submit
from paged_common.link.ordering import SMALL_SHARE, QueueKey, queue_key
from paged_inference_engine.api import Update

RequestKey = tuple[str, int]  # All choices of one HTTP request share a group's name and a priority.


class Seating:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: dict[str, Submit] = {}  # These are in order of arrival.
        self._running: dict[str, Submit] = {}  # The oldest is first. Those that the engine has preempted stay here.
        self._prefilling: set[str] = set()  # These are running, and not yet through their prompts.
        self._held: Counter[RequestKey] = Counter()  # This counts each request's running choices.
        self._order: list[Submit] = []
        self._changed = False  # It is true if `_order` is out of date.
        # This one was first in line and did not start, in a step that had a slot and time for it.
        self._short_of_blocks: Submit | None = None

    def add(self, submit: Submit) -> None:
        self._waiting[submit.id] = submit
        self._changed = True

    def remove(self, id: str) -> None:
        if submit := self._running.pop(id, None):
            self._prefilling.discard(id)
            self._held[_request_of(submit)] -= 1
            if not self._held[_request_of(submit)]:
                del self._held[_request_of(submit)]
        self._waiting.pop(id, None)
        self._changed = True
        self._short_of_blocks = None

    def note_step(self, updates: list[Update]) -> None:
        """Takes in which choices a step has started. Call it before removing those that have finished."""
        if not (self._waiting or self._prefilling):
            return
        could_start = self._waiting and not self._prefilling and len(self._running) < self._slots
        self._short_of_blocks = self._order[0] if could_start else None
        served: set[RequestKey] = set()
        for update in updates:
            if submit := self._waiting.pop(update.id, None):
                self._running[update.id] = submit
                self._prefilling.add(update.id)
                self._held[_request_of(submit)] += 1
                served.add(_request_of(submit))
            elif update.id in self._prefilling and update.index >= len(self._running[update.id].tokens):
                self._prefilling.remove(update.id)
        if served:  # These requests have been served, so their other choices go to the back.
            self._waiting = dict(sorted(self._waiting.items(), key=lambda item: _request_of(item[1]) in served))
            self._changed = True
            self._short_of_blocks = None

    def arrange(self) -> tuple[list[str], list[str]]:
        """Prepares a step. Returns the waiting ids if their order has changed, and the running ids that yield."""
        if not self._waiting or not (self._changed or self._short_of_blocks):
            return [], []
        self._order = self._sorted_waiting()
        if self._order[0] is self._short_of_blocks:  # How many must yield is not known, so one does in each step.
            yielded = self._make_room(self._order[:1], free=0)
        else:
            yielded = self._make_room(self._order, free=self._slots - len(self._running))
        self._changed = bool(yielded)
        return [submit.id for submit in self._order], yielded

    def _sorted_waiting(self) -> list[Submit]:
        ahead: Counter[RequestKey] = Counter()
        keys: dict[str, QueueKey] = {}
        for arrival, submit in enumerate(self._waiting.values()):
            request = _request_of(submit)
            held = self._held[request] + ahead[request]
            keys[submit.id] = queue_key(
                interrupted=submit.interrupted, priority=submit.priority, held=held, arrival=arrival
            )
            ahead[request] += 1
        return sorted(self._waiting.values(), key=lambda submit: keys[submit.id])

    def _make_room(self, waiting: list[Submit], free: int) -> list[str]:
        yielded: list[str] = []
        starting: Counter[RequestKey] = Counter()
        for submit in waiting:
            request = _request_of(submit)
            if free > 0:
                free -= 1
            elif leaver := self._who_yields_to(submit, held=self._held[request] + starting[request]):
                self.remove(leaver.id)
                yielded.append(leaver.id)
            else:
                break
            starting[request] += 1
        return yielded

    def _who_yields_to(self, submit: Submit, held: int) -> Submit | None:
        """Picks the youngest choice of the largest batch or, for an interrupted stream, a reply that nobody watches."""
        goes_first = submit.interrupted and held < SMALL_SHARE
        # Having yielded, a batch must not hold fewer than the other, or they would take the slot from each other.
        allowed = max(min(len(self._running) // 2, SMALL_SHARE), held + 1)
        batches = [
            (name, priority)
            for (name, priority), count in self._held.items()
            if count > allowed and (goes_first or priority >= submit.priority)
        ]
        youngest_first = reversed(self._running.values())
        if batches:
            largest = max(batches, key=self._held.__getitem__)
            return next(other for other in youngest_first if _request_of(other) == largest)
        if goes_first:
            unwatched = (other for other in youngest_first if not other.streamed)
            return max(unwatched, key=lambda other: other.priority, default=None)
        return None


def _request_of(submit: Submit) -> RequestKey:
    return submit.group or submit.id, submit.priority
