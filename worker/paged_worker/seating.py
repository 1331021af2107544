"""The requests in the engine, from all frontends: which starts next, and which must give up its slot for that."""

from collections import Counter

from paged_common.link.messages import Submit
from paged_common.link.turns import SMALL_SHARE, Turn, turn
from paged_inference_engine.api import Update

Group = tuple[str, int]  # an HTTP request, and its priority


class Seating:
    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: dict[str, Submit] = {}  # in order of arrival
        self._running: dict[str, Submit] = {}  # oldest first, with any that the engine has set back for lack of blocks
        self._reading: set[str] = set()  # running, and not yet through their prompts
        self._held: Counter[Group] = Counter()  # running choices
        self._order: list[Submit] = []
        self._changed = False  # since `_order` was made
        self._short_of_blocks: Submit | None = None  # was first in line, in a step that had a slot and time for it

    def add(self, submit: Submit) -> None:
        self._waiting[submit.id] = submit
        self._changed = True

    def remove(self, id: str) -> None:
        if submit := self._running.pop(id, None):
            self._reading.discard(id)
            self._held[_group(submit)] -= 1
            if not self._held[_group(submit)]:
                del self._held[_group(submit)]
        self._waiting.pop(id, None)
        self._changed, self._short_of_blocks = True, None

    def note_step(self, updates: list[Update]) -> None:
        """Call it before removing those that have finished."""
        if not (self._waiting or self._reading):
            return
        could_start = self._waiting and not self._reading and len(self._running) < self._slots
        self._short_of_blocks = self._order[0] if could_start else None
        served: set[Group] = set()
        for update in updates:
            if submit := self._waiting.pop(update.id, None):
                self._running[update.id] = submit
                self._reading.add(update.id)
                self._held[_group(submit)] += 1
                served.add(_group(submit))
            elif update.id in self._reading and update.index >= len(self._running[update.id].tokens):
                self._reading.remove(update.id)
        if served:  # they have had a turn, so their other choices go to the back
            self._waiting = dict(sorted(self._waiting.items(), key=lambda item: _group(item[1]) in served))
            self._changed, self._short_of_blocks = True, None

    def arrange(self) -> tuple[list[str], list[str]]:
        """Before a step: the waiting in a new order, if there is one, and the running that have yielded to them."""
        if not self._waiting or not (self._changed or self._short_of_blocks):
            return [], []
        self._order = self._in_turn()
        if self._order[0] is self._short_of_blocks:  # how many must go is not known, so it is one in each step
            yielded = self._make_room(self._order[:1], free=0)
        else:
            yielded = self._make_room(self._order, free=self._slots - len(self._running))
        self._changed = bool(yielded)
        return [submit.id for submit in self._order], yielded

    def _in_turn(self) -> list[Submit]:
        ahead: Counter[Group] = Counter()
        turns: dict[str, Turn] = {}
        for arrival, submit in enumerate(self._waiting.values()):
            group = _group(submit)
            held = self._held[group] + ahead[group]
            turns[submit.id] = turn(submit.interrupted, submit.priority, held=held, arrival=arrival)
            ahead[group] += 1
        return sorted(self._waiting.values(), key=lambda submit: turns[submit.id])

    def _make_room(self, waiting: list[Submit], free: int) -> list[str]:
        yielded: list[str] = []
        starting: Counter[Group] = Counter()
        for submit in waiting:
            group = _group(submit)
            if free > 0:
                free -= 1
            elif leaver := self._who_yields_to(submit, held=self._held[group] + starting[group]):
                self.remove(leaver.id)
                yielded.append(leaver.id)
            else:
                break
            starting[group] += 1
        return yielded

    def _who_yields_to(self, submit: Submit, held: int) -> Submit | None:
        """The youngest choice of the largest batch. To an interrupted stream, also a reply that nobody is watching."""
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
            return next(other for other in youngest_first if _group(other) == largest)
        if goes_first:
            unwatched = (other for other in youngest_first if not other.streamed)
            return max(unwatched, key=lambda other: other.priority, default=None)
        return None


def _group(submit: Submit) -> Group:
    return submit.group or submit.id, submit.priority
