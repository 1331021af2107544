"""This store serves layers with a sliding window. A sequence holds only the blocks that its next rows can see.

A block of these layers takes several pages. It is published before it is let go, so it stays in the prefix cache until
its pages are wanted. A prompt can start at any block whose whole window is there.
"""

import math
from dataclasses import replace

from ..api import SetupError, StoreShape
from ..spec.memory import ArraySpec, Need
from ..spec.paging import MAIN, PagePlanner, Place
from .plan import Plan
from .sequence import Sequence
from .store import Admission, Store, Wanted


class WindowStore(Store):
    KEEPS = "window"

    @classmethod
    def main_array(cls, needs: list[Need], block_size: int) -> ArraySpec:
        """Where no layer keeps all positions, a page holds one block of the layers that have a window."""
        values = needs[0].arrays[0]
        slabs, heads, dim = values.shape
        return replace(values, shape=(slabs * len(needs), heads, dim))

    @classmethod
    def place(cls, needs: list[Need], planner: PagePlanner) -> StoreShape:
        """Lays the layers' heads side by side in the main array. Scales get an array with a place for each head."""
        main = planner.main
        main_slabs, main_heads, main_dim = main.shape
        values, *companions = needs[0].arrays
        own_slabs, _, dim = values.shape
        alike = all(_without_heads(need.arrays[0]) == _without_heads(values) for need in needs)
        if not alike or values.dtype != main.dtype or main_heads * main_dim % dim or main_slabs % own_slabs:
            raise SetupError("the KV of this model's layers with a window cannot share pages with the others'")

        slab_heads = main_heads * main_dim // dim
        places = [Place(array=MAIN, shape=(slab_heads, planner.block_size, dim), dtype=values.dtype)]
        for companion in companions:
            width = companion.shape[2]
            array = planner.find_or_add(replace(companion, shape=(main_slabs, slab_heads, width)))
            places.append(Place(array=array, shape=(slab_heads, planner.block_size, width), dtype=companion.dtype))
        heads = 0
        for need in needs:
            planner.places[need] = tuple(replace(place, first=heads) for place in places)
            heads += need.arrays[0].shape[1]
        page_heads = main_slabs // own_slabs * slab_heads
        window = max(need.window for need in needs)
        return StoreShape(keeps=cls.KEEPS, pages_per_block=math.ceil(heads / page_heads), window=window)

    def begin(self, running: list[Sequence], plan: Plan) -> None:
        """Lets go of the blocks that no later row can see. A plan's rows all run together, so this waits until now."""
        index = self._index
        block_size = self._block_size
        window = self._shape.window
        for seq in running:
            held = seq.held[index]
            # Drafts in flight do not count. The first test is a quick one, which fails in most steps.
            if len(seq.tokens) - window >= (held.first_block + 1) * block_size:
                first = self._first_seen(min(seq.planned, len(seq.tokens) - 1))
                behind = (first - held.first_block) * self._shape.pages_per_block
                if behind > 0:
                    self._release_oldest_first(held.pages[:behind])
                    held.pages = held.pages[behind:]
                    held.first_block = first

    def usable(self, admission: Admission) -> int:
        """Returns the most leading blocks that end in a whole cached window."""
        count = admission.reused
        for block in reversed(range(admission.reused)):
            if not self._find(admission.hashes[block]):
                count = block
            elif block <= self._first_seen(count * self._block_size):
                return count
        return 0

    def wants(self, admission: Admission) -> Wanted:
        """Asks for one window at most. A long chunk takes more when it is planned, if more is free."""
        first = self._first_seen(admission.reused * self._block_size)
        cached = [page for digest in admission.hashes[first : admission.reused] for page in self._find(digest)]
        end = first + self._shape.blocks_held(admission.blocks - first, self._block_size)
        return Wanted(cached=cached, fresh=(end - admission.reused) * self._shape.pages_per_block)

    def start(self, seq: Sequence, admission: Admission, wanted: Wanted, fresh: list[int], plan: Plan) -> None:
        seq.held[self._index].first_block = self._first_seen(admission.reused * self._block_size)
        self._append_kv(seq, wanted.cached + fresh, plan)

    def reach(self, seq: Sequence, end: int, plan: Plan) -> int:
        return self._grow(seq, end, plan)

    def publish(self, seq: Sequence, block: int, digest: bytes) -> None:
        held = seq.held[self._index]
        count = self._shape.pages_per_block
        first = (block - held.first_block) * count
        self._pool.publish_whole(held.pages[first : first + count], self._identity(digest))

    def release(self, seq: Sequence) -> None:
        self._release_oldest_first(seq.held[self._index].pages)

    def _release_oldest_first(self, pages: list[int]) -> None:
        """Releases pages so that those of the earliest block are evicted first."""
        self._pool.release(pages[::-1])

    def _find(self, digest: bytes) -> list[int]:
        return self._pool.find_whole(self._identity(digest), self._shape.pages_per_block)

    def _first_seen(self, position: int) -> int:
        """Returns the first block that this position attends to."""
        return max(0, position + 1 - self._shape.window) // self._block_size


def _without_heads(array: ArraySpec) -> ArraySpec:
    slabs, _, dim = array.shape
    return replace(array, shape=(slabs, dim))
