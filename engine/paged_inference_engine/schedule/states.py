"""Recurrent states, which take pages of the same pool as KV, and the snapshots by which the prefix cache keeps them.

A running sequence's state is private, since it cannot be rewound. A snapshot is a copy of it at a block boundary. It is
as large as a thousand tokens' KV or more, so a sequence makes at most two, and ends a chunk at each.
"""

from .plan import Move, Plan
from .pool import PagePool
from .sequence import Sequence


class States:
    def __init__(self, pool: PagePool, *, pages: int, block_size: int) -> None:
        self.pages = pages  # in one state
        self._pool, self._block_size = pool, block_size
        self._due: dict[bytes, Sequence] = {}  # snapshots that the next plan takes, by their last block's identity
        self._spoiled: set[int] = set()  # pages that last held a state, whose bits may read as NaN in KV

    def usable(self, cached: list[bytes]) -> int | None:
        """How many of these cached blocks lead up to a snapshot. None means that a later one is a step away."""
        for count in range(len(cached), 0, -1):
            if self._find(cached[count - 1]):
                return count
            if cached[count - 1] in self._due:
                return None
        return 0

    def refresh(self, block: bytes) -> list[int]:
        """The pages of the snapshot after that block, if there is one. They become the last to be evicted."""
        pages = self._find(block)
        self._pool.touch(pages)
        return pages

    def start(self, seq: Sequence, pages: list[int], snapshot: list[int], plan: Plan) -> None:
        """With no snapshot to copy, the pages need no clearing: nothing reads a state at position 0."""
        seq.state = pages
        self._spoiled.update(pages)
        if snapshot:
            plan.moves.append(Move(source=snapshot, target=pages))

    def choose_cuts(self, seq: Sequence, cached: int) -> None:
        """Where the next turn of a chat will go on from, and where this prompt parts from one that was seen before."""
        counts = sorted({cached, seq.lasting // self._block_size} - {0})
        ahead = [count * self._block_size for count in counts if count > seq.published]
        seq.cuts = [position for position in ahead if not self._find(self._block_before(seq, position))]

    def reached(self, seq: Sequence, position: int) -> None:
        if seq.cuts and seq.cuts[0] == position:
            self._due[self._block_before(seq, seq.cuts.pop(0))] = seq

    def take_snapshots(self, plan: Plan) -> None:
        """First in a plan, while the states are still at their cuts. One that finds no room is skipped."""
        for block, seq in self._due.items():
            if pages := self._pool.take(self.pages, []):
                plan.moves.append(Move(source=seq.state, target=pages))
                self._spoiled.update(pages)
                self._pool.publish_whole(pages, block)
                self._pool.release(pages)
        self._due.clear()

    def clear_for_kv(self, blocks: list[int], plan: Plan) -> None:
        if spoiled := [block for block in blocks if block in self._spoiled]:
            self._spoiled.difference_update(spoiled)
            plan.moves.append(Move(source=None, target=spoiled))

    def release(self, seq: Sequence) -> None:
        """Its snapshot has aged while it ran, and should now last as long as its blocks."""
        self._due = {block: owner for block, owner in self._due.items() if owner is not seq}
        self._pool.release(seq.state)
        seq.state, seq.cuts = [], []
        if seq.published:
            self.refresh(self._block_before(seq, seq.published * self._block_size))

    def _find(self, block: bytes) -> list[int]:
        return self._pool.find_whole(block, self.pages)

    def _block_before(self, seq: Sequence, position: int) -> bytes:
        return seq.hashes(position // self._block_size, self._block_size)[-1]
