"""This store holds recurrent states, and the snapshots by which the prefix cache keeps them.

A running sequence's state is private, since it cannot be rewound. A snapshot is a copy of it at a block boundary. It is
as large as a thousand tokens' KV or more, so a sequence makes at most two, and ends a chunk at each.
"""

import math
from dataclasses import replace

from ..api import SetupError, StoreShape
from ..spec.memory import ITEM_BYTES, ArraySpec, Need
from ..spec.paging import MAIN, PagePlanner, Place
from .plan import Move, Plan
from .pool import PagePool
from .sequence import Sequence
from .store import UNLIMITED, Admission, Store, Wanted


class StateStore(Store):
    KEEPS = "state"

    def __init__(self, pool: PagePool, shape: StoreShape, *, index: int, block_size: int) -> None:
        super().__init__(pool, shape, index=index, block_size=block_size)
        self._cuts: dict[Sequence, list[int]] = {}  # A chunk must end at each of these positions, for a snapshot.
        self._due: dict[bytes, Sequence] = {}  # The next plan takes these snapshots. The key is their last block's.

    @classmethod
    def main_array(cls, needs: list[Need], block_size: int) -> ArraySpec:
        """Where no layer attends, a page holds one sequence's whole state."""
        first = needs[0].arrays[0]
        dim = first.shape[1]
        heads = math.ceil(dim / block_size)  # A slab then has room for a square matrix.
        rows = sum(array.shape[0] for need in needs for array in need.arrays)
        return replace(first, shape=(math.ceil(rows / (heads * block_size)), heads, dim))

    @classmethod
    def place(cls, needs: list[Need], planner: PagePlanner) -> StoreShape:
        """Numbers the rows of every layer's first array, then those of every layer's second, and so on."""
        page_bytes = planner.block_size * planner.main.bytes
        slab_bytes = page_bytes // planner.main.shape[0]
        row_sizes = {array.shape[1] * ITEM_BYTES[array.dtype] for need in needs for array in need.arrays}
        row_bytes = row_sizes.pop()
        if row_sizes or slab_bytes % row_bytes:
            raise SetupError("this model's recurrent states cannot share pages with its KV")

        rows = 0
        for index in range(max(len(need.arrays) for need in needs)):
            for need in needs:
                if index < len(need.arrays):
                    own_rows, dim = need.arrays[index].shape
                    place = Place(array=MAIN, shape=(-1, dim), dtype=need.arrays[index].dtype, first=rows)
                    planner.places[need] = (*planner.places.get(need, ()), place)
                    rows += own_rows
        return StoreShape(keeps=cls.KEEPS, fixed_pages=math.ceil(rows * row_bytes / page_bytes))

    def begin(self, running: list[Sequence], plan: Plan) -> None:
        """Takes the snapshots that are due, while their states are still at the cuts. One without room is skipped."""
        for digest, seq in self._due.items():
            if self._pool.has_room(self._shape.fixed_pages):
                pages = self._pool.take(self._shape.fixed_pages)
                plan.moves.append(Move(source=seq.held[self._index].pages, target=pages))
                self._pool.spoil(pages)
                self._pool.publish_whole(pages, self._identity(digest))
                self._pool.release(pages)
        self._due.clear()

    def usable(self, admission: Admission) -> int | None:
        """Returns the most leading blocks that end in a snapshot, or None if a later snapshot is one step away."""
        for count in range(admission.reused, 0, -1):
            digest = admission.hashes[count - 1]
            if self._find(digest):
                return count
            if digest in self._due:
                return None
        return 0

    def wants(self, admission: Admission) -> Wanted:
        snapshot = self._refresh(admission.hashes[admission.reused - 1]) if admission.reused else []
        return Wanted(fresh=self._shape.fixed_pages, copied=snapshot)

    def start(self, seq: Sequence, admission: Admission, wanted: Wanted, fresh: list[int], plan: Plan) -> None:
        """Copies the snapshot, if there is one. Otherwise the pages need no clearing: position 0 reads no state."""
        self._append(seq, fresh, plan)
        self._pool.spoil(fresh)
        if wanted.copied:
            plan.moves.append(Move(source=wanted.copied, target=fresh))
        self._cuts[seq] = self._choose_cuts(seq, admission) if admission.caches else []

    def reach(self, seq: Sequence, end: int, plan: Plan) -> int:
        cuts = self._cuts[seq]
        return cuts[0] if cuts else UNLIMITED

    def confirm(self, seq: Sequence, positions: int) -> int:
        cuts = self._cuts[seq]
        if cuts and cuts[0] == positions:
            self._due[self._digest_before(seq, cuts.pop(0))] = seq
        return min(positions, seq.lasting)  # Blocks after the last snapshot are of no use to others.

    def release(self, seq: Sequence) -> None:
        del self._cuts[seq]
        self._due = {digest: owner for digest, owner in self._due.items() if owner is not seq}
        self._pool.release(seq.held[self._index].pages)
        if seq.published:  # Its snapshot has aged while it ran, and should last as long as its blocks.
            self._refresh(self._digest_before(seq, seq.published * self._block_size))

    def _choose_cuts(self, seq: Sequence, admission: Admission) -> list[int]:
        """Cuts where this prompt parts from one that was seen before, and where a chat's next turn will go on from."""
        counts = sorted({len(admission.found), seq.lasting // self._block_size})
        ahead = [count * self._block_size for count in counts if count > admission.reused]
        return [position for position in ahead if not self._find(self._digest_before(seq, position))]

    def _refresh(self, digest: bytes) -> list[int]:
        """Returns the pages of the snapshot after that block, if any, and makes them the last to be evicted."""
        pages = self._find(digest)
        self._pool.touch(pages)
        return pages

    def _find(self, digest: bytes) -> list[int]:
        return self._pool.find_whole(self._identity(digest), self._shape.fixed_pages)

    def _digest_before(self, seq: Sequence, position: int) -> bytes:
        return seq.hashes(position // self._block_size, self._block_size)[-1]
