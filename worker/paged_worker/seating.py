"""The requests in the engine, from all frontends: which starts next, and which must give up its slot for that."""

from collections import Counter
from typing import NamedTuple

from paged_common.link.messages import Submit
from paged_common.link.ordering import SMALL_SHARE, QueueKey, queue_key, starting_order
from paged_inference_engine.api import Update


class RequestKey(NamedTuple):
    """All choices of one HTTP request share these."""

    group: str
    priority: int
    tenant: str


class Seating:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: dict[str, Submit] = {}  # These are in order of arrival.
        self._running: dict[str, Submit] = {}  # The oldest is first. Those that the engine has preempted stay here.
        self._prefilling: set[str] = set()  # These are running, and not yet through their prompts.
        self._held: Counter[RequestKey] = Counter()  # This counts each request's running choices.
        self._tenant_held: Counter[str] = Counter()  # This counts each tenant's running choices.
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
            self._tenant_held[submit.tenant] -= 1
            if not self._tenant_held[submit.tenant]:
                del self._tenant_held[submit.tenant]
        self._waiting.pop(id, None)
        self._changed = True
        self._short_of_blocks = None

    def note_step(self, updates: list[Update], *, is_restoring: bool = False) -> None:
        """Takes in which choices a step has started. Call it before removing those that have finished."""
        if not (self._waiting or self._prefilling):
            return
        could_start = self._waiting and not self._prefilling and len(self._running) < self._slots
        # A choice that waits for its pages from host memory has its blocks already, so nobody need yield to it.
        self._short_of_blocks = self._order[0] if could_start and not is_restoring else None
        served: set[RequestKey] = set()
        for update in updates:
            if submit := self._waiting.pop(update.id, None):
                self._running[update.id] = submit
                self._prefilling.add(update.id)
                self._held[_request_of(submit)] += 1
                self._tenant_held[submit.tenant] += 1
                served.add(_request_of(submit))
            elif update.id in self._prefilling and update.index >= len(self._running[update.id].tokens):
                self._prefilling.remove(update.id)
        if served:  # These requests have been served, so their other choices go to the back.
            self._waiting = dict(sorted(self._waiting.items(), key=lambda item: _request_of(item[1]) in served))
            self._changed = True
            self._short_of_blocks = None

    def arrange(self, *, lacks_adapter_place: bool) -> tuple[list[str], list[str]]:
        """Prepares a step. Returns the waiting ids if their order has changed, and the running ids that yield."""
        if not self._waiting or not (self._changed or self._short_of_blocks):
            return [], []
        self._order = self._sorted_waiting()
        free = self._slots - len(self._running)
        if lacks_adapter_place:
            # A slot is of no use to a choice that waits for its adapter's turn, so nobody yields to such a one.
            yielded = self._make_room([submit for submit in self._order if not submit.adapter], free=free)
        elif self._order[0] is self._short_of_blocks:  # How many must yield is not known, so one does in each step.
            yielded = self._make_room(self._order[:1], free=0)
        else:
            yielded = self._make_room(self._order, free=free)
        self._changed = bool(yielded) or lacks_adapter_place  # The engine said that of the order before this one.
        return [submit.id for submit in self._order], yielded

    def _sorted_waiting(self) -> list[Submit]:
        ahead: Counter[RequestKey] = Counter()
        waiting: list[tuple[Submit, QueueKey, str]] = []
        for arrival, submit in enumerate(self._waiting.values()):
            request = _request_of(submit)
            held = self._held[request] + ahead[request]
            key = queue_key(interrupted=submit.interrupted, priority=submit.priority, held=held, arrival=arrival)
            waiting.append((submit, key, submit.tenant))
            ahead[request] += 1
        return starting_order(waiting, running=self._tenant_held)

    def _make_room(self, waiting: list[Submit], free: int) -> list[str]:
        yielded: list[str] = []
        starting: Counter[RequestKey] = Counter()
        tenant_starting: Counter[str] = Counter()
        for submit in waiting:
            request = _request_of(submit)
            held = self._held[request] + starting[request]
            tenant_held = self._tenant_held[submit.tenant] + tenant_starting[submit.tenant]
            if free > 0:
                free -= 1
            elif leaver := self._from_larger_tenant(submit, tenant_held) or self._who_yields_to(submit, held):
                self.remove(leaver.id)
                yielded.append(leaver.id)
            else:
                break
            starting[request] += 1
            tenant_starting[submit.tenant] += 1
        return yielded

    def _may_keep(self, rival_holds: int) -> int:
        """Returns how many slots a batch or a tenant may hold while a rival waits.

        Having yielded, it must not hold fewer than the rival, or they would take the slot from each other.
        """
        return max(min(len(self._running) // 2, SMALL_SHARE), rival_holds + 1)

    def _from_larger_tenant(self, submit: Submit, tenant_held: int) -> Submit | None:
        """Picks a choice of the tenant that holds the most slots, if those are more than its share."""
        if self._tenant_held.keys() <= {submit.tenant}:
            return None
        youngest_first = reversed(self._running.values())
        rivals = [each for each in youngest_first if each.tenant != submit.tenant and each.priority >= submit.priority]
        counts = Counter(each.tenant for each in rivals)
        largest = max(counts, key=counts.__getitem__, default="")
        if counts[largest] <= self._may_keep(tenant_held):
            return None

        def dispensability(choice: Submit) -> tuple[int, int, bool]:
            return choice.priority, self._held[_request_of(choice)], not choice.streamed

        return max((each for each in rivals if each.tenant == largest), key=dispensability)

    def _who_yields_to(self, submit: Submit, held: int) -> Submit | None:
        """Picks the youngest choice of the largest batch or, for an interrupted stream, a reply that nobody watches.

        Only such a stream takes from another tenant's batch here, since that tenant may be within its share.
        """
        goes_first = submit.interrupted and held < SMALL_SHARE
        allowed = self._may_keep(held)
        batches = [request for request, count in self._held.items() if count > allowed]
        if not goes_first:
            batches = [each for each in batches if each.tenant == submit.tenant and each.priority >= submit.priority]
        youngest_first = reversed(self._running.values())
        if batches:
            largest = max(batches, key=self._held.__getitem__)
            return next(other for other in youngest_first if _request_of(other) == largest)
        if goes_first:
            unwatched = (other for other in youngest_first if not other.streamed)
            return max(unwatched, key=lambda other: other.priority, default=None)
        return None


def _request_of(submit: Submit) -> RequestKey:
    return RequestKey(submit.group or submit.id, submit.priority, submit.tenant)
