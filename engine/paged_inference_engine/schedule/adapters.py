"""Gives LoRA adapters their places on the device, where only so many fit at once.

An adapter keeps its place while any running sequence uses it. After that it stays until another needs the place.
"""

from dataclasses import dataclass

from ..api import Adapter
from .plan import Plan, Upload
from .sequence import Sequence


@dataclass(slots=True, eq=False)
class _Place:
    index: int
    adapter: Adapter | None = None
    holders: int = 0
    last_arrival: int = 0  # No later request had arrived when it last went from no holder to one.


class AdapterPlaces:
    def __init__(self, count: int) -> None:
        self._places = [_Place(index) for index in range(count)]
        self._by_adapter: dict[Adapter, _Place] = {}
        self._unheld = dict.fromkeys(self._places)  # The one that was used longest ago comes first.

    def has_room(self, seq: Sequence) -> bool:
        return seq.adapter is None or seq.adapter in self._by_adapter or bool(self._unheld)

    def may_overtake(self, seq: Sequence) -> bool:
        """Tells whether a sequence may start before one that waits for a place.

        An adapter serves the requests that were waiting when its turn began, so that they share steps. Later ones wait
        for its next turn, or it might never give up its place.
        """
        if seq.adapter is None:
            return True
        place = self._by_adapter.get(seq.adapter)
        return place is not None and seq.arrival <= place.last_arrival

    def take(self, seq: Sequence, plan: Plan, *, last_arrival: int) -> None:
        """Gives a starting sequence its adapter's place, and plans an upload if the adapter has none yet."""
        if seq.adapter is None:
            return
        place = self._by_adapter.get(seq.adapter)
        if place is None:
            place = next(iter(self._unheld))
            if place.adapter:
                del self._by_adapter[place.adapter]
            place.adapter = seq.adapter
            self._by_adapter[seq.adapter] = place
            plan.uploads.append(Upload(place.index, seq.adapter))
        if not place.holders:
            del self._unheld[place]
            place.last_arrival = last_arrival
        place.holders += 1
        seq.adapter_place = place.index

    def release(self, seq: Sequence) -> None:
        if seq.adapter is None:
            return
        place = self._places[seq.adapter_place]
        place.holders -= 1
        if not place.holders:
            self._unheld[place] = None
        seq.adapter_place = -1
