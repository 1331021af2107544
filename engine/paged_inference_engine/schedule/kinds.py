"""Lists the kinds of store, and lets those that a model uses decide what a page is."""

from collections.abc import Iterable

from ..api import Geometry
from ..spec.memory import Need
from ..spec.paging import PagePlanner, Paging
from .blocks import BlockStore
from .states import StateStore
from .store import Store
from .windows import WindowStore

# A model's stores come in this order. A new kind is one file with a subclass of `Store`, and one more name here.
KINDS: list[type[Store]] = [BlockStore, WindowStore, StateStore]


def kind_named(keeps: str) -> type[Store]:
    return {kind.KEEPS: kind for kind in KINDS}[keeps]


def plan_pages(needs: Iterable[Need | None], block_size: int) -> Paging:
    needs = tuple(needs)
    needs_by_kind: dict[type[Store], list[Need]] = {kind: [] for kind in KINDS}
    for need in dict.fromkeys(needs):
        if need:
            needs_by_kind[kind_named(need.keeps)].append(need)
    used = [(kind, own_needs) for kind, own_needs in needs_by_kind.items() if own_needs]

    main = next(array for kind, own_needs in used if (array := kind.main_array(own_needs, block_size)))
    planner = PagePlanner(main, block_size)
    stores = tuple(kind.place(own_needs, planner) for kind, own_needs in used)
    page_bytes = block_size * sum(array.bytes for array in planner.arrays)
    geometry = Geometry(block_size=block_size, page_bytes=page_bytes, stores=stores)
    return Paging(geometry=geometry, arrays=tuple(planner.arrays), needs=needs, places=planner.places)
