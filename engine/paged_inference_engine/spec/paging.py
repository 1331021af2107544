"""Works out from the parts' needs what a page is, and where in the pages each part's arrays lie. It needs no device.

A page is one block of every array that is kept for all positions. The first of these is the *main* array. Windows and
states have no memory of their own: they overlay the main array, in several pages of the same pool. So memory goes to
long contexts, to windows or to states as the traffic needs.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..api import Geometry, SetupError, StoreShape
from .memory import ITEM_BYTES, ArraySpec, Need

MAIN = 0  # This is the main array's index in `Paging.arrays`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Place:
    """Says where one array of a `Need` lies."""

    array: int  # This is an index into `Paging.arrays`.
    first: int  # It starts at this slab if it keeps all, at this head if it keeps a window, or at this row of a state.


@dataclass(frozen=True, slots=True, kw_only=True)
class Paging:
    geometry: Geometry
    arrays: tuple[ArraySpec, ...]  # A page holds one block of each.
    needs: tuple[Need | None, ...]  # These are as `ModelSpec.needs` gave them.
    places: dict[Need, tuple[Place, ...]]


def plan_pages(needs: Iterable[Need | None], block_size: int) -> Paging:
    needs = tuple(needs)
    distinct = [need for need in dict.fromkeys(needs) if need]
    whole = [need for need in distinct if need.keeps == "all"]
    windows = [need for need in distinct if need.keeps == "window"]
    states = [need for need in distinct if need.keeps == "state"]

    planner = _Planner(block_size)
    if all(need.arrays[0].spare_page for need in whole):  # The overlays cannot step over a spare page.
        planner.arrays.append(_main_for_windows(windows) if windows else _main_for_states(states, block_size))
    stores = []
    if whole:
        stores.append(planner.place_whole(whole))
    if windows:
        stores.append(planner.place_windows(windows))
    if states:
        stores.append(planner.place_states(states))
    page_bytes = block_size * sum(array.bytes for array in planner.arrays)
    geometry = Geometry(block_size=block_size, page_bytes=page_bytes, stores=tuple(stores))
    return Paging(geometry=geometry, arrays=tuple(planner.arrays), needs=needs, places=planner.places)


class _Planner:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self.arrays: list[ArraySpec] = []
        self.places: dict[Need, tuple[Place, ...]] = {}

    def place_whole(self, needs: list[Need]) -> StoreShape:
        """Stacks arrays that are alike into one, slab after slab."""
        for need in needs:
            self.places[need] = tuple(self._stack(array) for array in need.arrays)
        return StoreShape(keeps="all", pages_per_block=1)

    def place_windows(self, needs: list[Need]) -> StoreShape:
        """Lays the layers' heads side by side in the main array. Scales get an array with a place for each head."""
        main = self.arrays[MAIN]
        main_slabs, main_heads, main_dim = main.shape
        values, *companions = needs[0].arrays
        own_slabs, _, dim = values.shape
        alike = all(_without_heads(need.arrays[0]) == _without_heads(values) for need in needs)
        if not alike or values.dtype != main.dtype or main_heads * main_dim % dim or main_slabs % own_slabs:
            raise SetupError("the KV of this model's layers with a window cannot share pages with the others'")

        slab_heads = main_heads * main_dim // dim
        arrays = [MAIN]
        for companion in companions:
            arrays.append(self._find_or_add(replace(companion, shape=(main_slabs, slab_heads, companion.shape[2]))))
        heads = 0
        for need in needs:
            self.places[need] = tuple(Place(array=array, first=heads) for array in arrays)
            heads += need.arrays[0].shape[1]
        page_heads = main_slabs // own_slabs * slab_heads
        window = max(need.window for need in needs)
        return StoreShape(keeps="window", pages_per_block=math.ceil(heads / page_heads), window=window)

    def place_states(self, needs: list[Need]) -> StoreShape:
        """Numbers the rows of every layer's first array, then those of every layer's second, and so on."""
        main = self.arrays[MAIN]
        slab_bytes = self._block_size * main.bytes // main.shape[0]
        row_sizes = {array.shape[1] * ITEM_BYTES[array.dtype] for need in needs for array in need.arrays}
        row_bytes = row_sizes.pop()
        if row_sizes or slab_bytes % row_bytes:
            raise SetupError("this model's recurrent states cannot share pages with its KV")

        rows = 0
        for index in range(max(len(need.arrays) for need in needs)):
            for need in needs:
                if index < len(need.arrays):
                    self.places[need] = (*self.places.get(need, ()), Place(array=MAIN, first=rows))
                    rows += need.arrays[index].shape[0]
        return StoreShape(keeps="state", fixed_pages=math.ceil(rows * row_bytes / (self._block_size * main.bytes)))

    def _stack(self, array: ArraySpec) -> Place:
        for index, stacked in enumerate(self.arrays):
            slabs, *rest = stacked.shape
            if replace(array, shape=(slabs, *array.shape[1:])) == stacked:
                self.arrays[index] = replace(stacked, shape=(slabs + array.shape[0], *rest))
                return Place(array=index, first=slabs)
        self.arrays.append(array)
        return Place(array=len(self.arrays) - 1, first=0)

    def _find_or_add(self, array: ArraySpec) -> int:
        if array not in self.arrays:
            self.arrays.append(array)
        return self.arrays.index(array)


def _without_heads(array: ArraySpec) -> ArraySpec:
    slabs, _, dim = array.shape
    return replace(array, shape=(slabs, dim))


def _main_for_windows(needs: list[Need]) -> ArraySpec:
    """Where no layer keeps all positions, a page holds one block of the layers that have a window."""
    values = needs[0].arrays[0]
    slabs, heads, dim = values.shape
    return replace(values, shape=(slabs * len(needs), heads, dim))


def _main_for_states(needs: list[Need], block_size: int) -> ArraySpec:
    """Where no layer attends, a page holds one sequence's whole state."""
    first = needs[0].arrays[0]
    dim = first.shape[1]
    heads = math.ceil(dim / block_size)  # A slab then has room for a square matrix.
    rows = sum(array.shape[0] for need in needs for array in need.arrays)
    return replace(first, shape=(math.ceil(rows / (heads * block_size)), heads, dim))
